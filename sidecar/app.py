"""Wiring, signals and the order of shutdown."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from time import monotonic, time
from types import FunctionType
from typing import TYPE_CHECKING, Protocol

from sidecar import __version__
from sidecar.admin.server import AdminServer
from sidecar.config.certificates import untimely
from sidecar.config.errors import ConfigError
from sidecar.config.reload import Reloader
from sidecar.config.settings import Settings
from sidecar.config.source import Source
from sidecar.config.state import ConfigState
from sidecar.core.lifecycle.cluster_info import INBOUND, ClusterInfo, ClusterSettings, Registries
from sidecar.downstream.port import ListenerGroup
from sidecar.listeners.manager import ListenerManager
from sidecar.net.descriptors import claim_descriptors
from sidecar.net.memory import memory
from sidecar.net.process_memory import ProcessMemory
from sidecar.net.transport import LARGE_READ_BYTES, Transport
from sidecar.pki.contexts import client_context, server_context
from sidecar.telemetry.lag import LoopLag
from sidecar.telemetry.libraries import LibraryLogHandler
from sidecar.telemetry.metrics import ProcessFacts, exposition

if TYPE_CHECKING:
    from sidecar.tracing.exporter import Exporter

DRAIN_POLL_S = 0.02
EXPIRY_POLL_S = 5.0
LEAVE_IDLE_S = 2.0  # connections in steady use have been told to close by then


class EventLog(Protocol):
    dropped: int

    def emit(self, event: str, fields: Mapping[str, object]) -> None: ...


def _tune_interpreter() -> None:
    # Requests leave no reference cycles, and a full collection would delay every deadline.
    gc.collect()
    gc.freeze()
    gc.set_threshold(2000, 5, 100_000)
    # malloc maps fresh pages for every block above 128 KiB, until it has once freed a larger one.
    bytearray(2 * LARGE_READ_BYTES)
    # The loop gets the interpreter back promptly from the thread that parses a new config.
    sys.setswitchinterval(0.00005)


def _prepare(settings: Settings) -> None:
    """Slow work that a config needs, done before it is in force."""
    for cluster in settings.clusters:
        if cluster.upstream.endpoint.secure:
            client_context(cluster.upstream.verify, cluster.upstream.ca_pem, cluster.upstream.pair)
        if cluster.listen_tls is not None:
            server_context(cluster.listen_tls)
    if settings.tracing is not None:
        import_module("sidecar.tracing.exporter")
        if settings.tracing.is_secure:
            client_context(True, settings.tracing.ca_pem, settings.tracing.pair)


def _keeps_callers(old: ClusterSettings, new: ClusterSettings) -> bool:
    """Whether every caller that the old config let in would get in under the new."""
    before, after = old.listen_tls, new.listen_tls
    if before is None or after is None:
        return before is after
    if before.client_ca_pem is None or after.client_ca_pem is None:
        return after.client_ca_pem is None
    return before.client_ca_pem.strip() in after.client_ca_pem


def _close_idle_later(group: ListenerGroup) -> None:
    callers = set(group.callers)

    def close_idle() -> None:
        for caller in callers & group.callers:
            caller.close_if_idle()

    asyncio.get_running_loop().call_later(LEAVE_IDLE_S, close_idle)


def _count_routes(settings: Settings) -> int:
    return sum(len(cluster.routes.routes) - 1 for cluster in settings.clusters)


class App:
    def __init__(self, source: Source, log: EventLog) -> None:
        self._reloader = Reloader(source)
        self.settings = settings = self._reloader.first_settings()
        self._admin = settings.admin
        self.registries = Registries(settings.limits, log.emit)
        self._log = log
        self.lag = LoopLag()
        self.config_state = ConfigState()
        self._stopping = asyncio.Event()
        self._hurried = asyncio.Event()
        self._exporter: Exporter | None = None
        _prepare(settings)
        self._memory = ProcessMemory(settings.limits.memory_bytes)
        self._listeners = ListenerManager(settings, self.registries, claim_descriptors())

    @property
    def ready(self) -> bool:
        return not self._stopping.is_set()

    @property
    def clusters(self) -> list[ClusterInfo]:
        return self._listeners.clusters

    @property
    def _connections(self) -> int:
        return sum(len(group.callers) for group in self._listeners.groups.values())

    @property
    def _connection_limit(self) -> int:
        return sum(group.connection_limit for group in self._listeners.groups.values())

    def metrics(self) -> Iterator[bytes]:
        facts = ProcessFacts(
            config_digest=self.settings.digest,
            reloads=self.config_state.reloads,
            loop_lag_s=self.lag.worst_s,
            log_dropped=self._log.dropped,
            spans_exported=self.registries.spans.exported,
            spans_dropped=self.registries.spans.dropped,
            connections=self._connections,
            connection_limit=self._connection_limit,
            detached=len(self.registries.recent.running),
            memory_limit_bytes=memory.limit,
            buffered_bytes=memory.held,
            links=len(self.registries.parents),
            certificates={".".join(place): pair for place, pair in self.settings.pairs.items()},
        )
        return exposition(self._listeners.stats, self.clusters, facts)

    async def serve(self, started: Callable[[Mapping[str, object]], None] | None = None) -> None:
        """Until a signal says to stop. `started` is given the fields of that event, addresses included."""
        loop = asyncio.get_running_loop()
        logging.getLogger().addHandler(LibraryLogHandler(self._log.emit))
        loop.add_signal_handler(signal.SIGTERM, self._stopping.set)
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        loop.add_signal_handler(signal.SIGHUP, self._reloader.insist)
        loop.add_signal_handler(signal.SIGUSR1, self._leave)

        self._export_spans()
        self._listeners.listen()
        admin = AdminServer(self)
        admin_address = admin.start(self._admin)
        _tune_interpreter()
        facts = self._facts(str(admin_address))
        self._log.emit("started", facts)
        if started is not None:
            started(facts)
        chores = [
            loop.create_task(self.lag.measure()),
            loop.create_task(self._memory.watch()),
            loop.create_task(admin.history.record()),
            loop.create_task(self._watch_expiry()),
            loop.create_task(self._reloader.watch(_prepare, self._apply, self._reject)),
        ]
        await self._stopping.wait()
        await self._drain()
        for chore in chores:
            chore.cancel()

    def _facts(self, admin: str) -> dict[str, object]:
        settings = self.settings
        return {
            "version": __version__,
            "compiled": not isinstance(Transport.send, FunctionType),
            "service": settings.service,
            **self._listeners.addresses(),
            "admin": admin,
            **({"tls": True} if settings.inbound and settings.inbound.listen_tls else {}),
            **({"upstream": str(settings.inbound.upstream.endpoint)} if settings.inbound else {}),
            **({"tracing": str(settings.tracing)} if settings.tracing else {}),
            "routes": _count_routes(settings),
            "connection_limit": self._connection_limit,
            "memory_limit": memory.limit,
        }

    def _export_spans(self) -> None:
        """If a reload turns tracing off, the spans that have begun still go where they would have."""
        tracing, service = self.settings.tracing, self.settings.service
        if tracing is not None and self._exporter is not None:
            self._exporter.tracing, self._exporter.service = tracing, service
        elif tracing is not None:
            from sidecar.tracing.exporter import Exporter

            self._exporter = Exporter(self.registries, tracing, service)

    def _interrupt(self) -> None:
        """A second Ctrl-C stops at once."""
        (self._hurried if self._stopping.is_set() else self._stopping).set()

    def _leave(self) -> None:
        """A native sidecar gets SIGTERM only after its service has gone. Callers must move before that."""
        if (group := self._listeners.groups.get(INBOUND)) is None:
            return
        group.draining = True
        self._log.emit("leaving", {"connections": len(group.callers)})
        _close_idle_later(group)

    async def _watch_expiry(self) -> None:
        """It is no reason to stop: other traffic may not need the certificate, and a renewal may be near."""
        said: set[str] = set()
        while True:
            found = {untimely(pair, time()): place for place, pair in self.settings.pairs.items()}
            for detail in filter(None, found.keys() - said):
                self._log.emit("certificate_invalid", {"key": ".".join(found[detail]), "detail": detail})
            said = set(found)
            await asyncio.sleep(EXPIRY_POLL_S)

    def _apply(self, settings: Settings) -> None:
        group, old, new = self._listeners.groups.get(INBOUND), self.settings.inbound, settings.inbound
        if group is not None and old and new and not _keeps_callers(old, new):
            for caller in list(group.callers):
                caller.ask_to_leave()
            _close_idle_later(group)
        self.settings = settings
        unapplied = self._listeners.configure(settings)
        self._export_spans()
        self._memory.configure(settings.limits.memory_bytes)
        self._log.emit("config_reloaded", {"digest": settings.digest, "routes": _count_routes(settings)})
        if settings.admin != self._admin:
            unapplied.append("admin")
        self.config_state.note_applied(unapplied)
        for key in unapplied:
            self._log.emit("restart_needed", {"key": key, "detail": f"a new {key} address needs a restart"})

    def _reject(self, error: ConfigError) -> None:
        self.config_state.note_rejected(error.lines)
        self._log.emit("config_rejected", {"detail": "the last good config stays", "errors": error.lines})

    async def _drain(self) -> None:
        """Inbound first: the requests that are finishing still need their calls."""
        groups, drain, registries = self._listeners.groups, self.settings.drain, self.registries
        if INBOUND in groups:
            groups[INBOUND].draining = True
        self._log.emit("draining", {"connections": self._connections})
        with suppress(TimeoutError):
            await asyncio.wait_for(self._hurried.wait(), drain.delay_s)

        ends_at = monotonic() + drain.timeout_s
        for direction, group in groups.items():
            group.draining = True
            self._listeners.stop_listening(direction)
            while True:
                await asyncio.sleep(DRAIN_POLL_S)  # first, or a request on its way would pass for idleness
                for caller in list(group.callers):
                    caller.close_if_idle()
                busy = any(caller.busy for caller in group.callers) or any(
                    record.direction == direction for record in registries.recent.running
                )
                if not busy or self._hurried.is_set() or monotonic() >= ends_at:
                    break
            for caller in list(group.callers):
                caller.shut_down()
        while registries.watches.give_up_oldest("shutdown") or registries.detached_watches.give_up_oldest(
            "shutdown"
        ):
            pass
        if self._exporter is not None:
            await self._exporter.close()
        self._log.emit("stopped", {})
