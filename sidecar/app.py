"""Wiring, signals and the order of shutdown."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import monotonic
from types import FunctionType

from sidecar import __version__
from sidecar.admin.server import AdminServer
from sidecar.config.errors import ConfigError
from sidecar.config.reload import Reloader
from sidecar.config.settings import Settings
from sidecar.config.source import Source
from sidecar.core.lane import Lane, Pulse
from sidecar.core.ledger import Ledger
from sidecar.core.policy import Address
from sidecar.core.watches import Watches
from sidecar.http1.gateway import Gateway
from sidecar.net.descriptors import claim_descriptors
from sidecar.net.link import serve_links
from sidecar.net.listener import Listener
from sidecar.net.tls import client_context
from sidecar.telemetry.lag import LoopLag
from sidecar.telemetry.log import LibraryLogHandler, Log
from sidecar.telemetry.metrics import ProcessFacts, exposition

DRAIN_POLL_S = 0.02


def _tune_interpreter() -> None:
    # Requests leave no reference cycles, and a full collection would delay every deadline.
    gc.collect()
    gc.freeze()
    gc.set_threshold(2000, 5, 1000)
    # The loop gets the interpreter back promptly from the thread that parses a new config.
    sys.setswitchinterval(0.0002)


def _prepare(settings: Settings) -> None:
    """Slow work that a config needs, done before it is in force."""
    upstream = settings.upstream
    if upstream.endpoint.secure:
        client_context(upstream.verify, upstream.ca_pem)


class App:
    def __init__(self, source: Source, log: Log) -> None:
        self._reloader = Reloader(source)
        self._settings = settings = self._reloader.first_settings
        self._log = log
        self._ledger = Ledger()
        self._pulse = Pulse()
        self._watches = Watches(settings.limits.watches)
        self._lag = LoopLag()
        self._reloads = {"ok": 0, "rejected": 0}
        self._stopping = asyncio.Event()
        self._hurried = asyncio.Event()
        _prepare(settings)
        self._gateway = Gateway(
            self._lane_for(settings), settings.upstream, settings.limits, claim_descriptors()
        )

    @property
    def ready(self) -> bool:
        return not self._stopping.is_set()

    @property
    def lanes(self) -> list[Lane]:
        return [self._gateway.lane]

    def metrics(self) -> Iterator[bytes]:
        facts = ProcessFacts(
            config_digest=self._settings.digest,
            reloads=self._reloads,
            loop_lag_s=self._lag.worst_s,
            log_dropped=self._log.dropped,
            connections=len(self._gateway.callers),
            connection_limit=self._gateway.connection_limit,
        )
        return exposition(self._ledger, facts)

    async def serve(self, started: Callable[[Address, Address], None] | None = None) -> None:
        """Until a signal says to stop. `started` is given the proxy's and the admin addresses."""
        loop, settings = asyncio.get_running_loop(), self._settings
        logging.getLogger().addHandler(LibraryLogHandler(self._log))
        loop.add_signal_handler(signal.SIGTERM, self._stopping.set)
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        loop.add_signal_handler(signal.SIGHUP, self._reloader.insist)

        serve_links()
        listener = Listener(settings.listen, self._gateway.admit)
        admin = await AdminServer(self).start(settings.admin)
        _tune_interpreter()
        self._log.emit(
            "started",
            {
                "version": __version__,
                "compiled": not isinstance(serve_links, FunctionType),
                "service": settings.service,
                "listen": str(listener.address),
                "admin": str(admin),
                "upstream": str(settings.upstream.endpoint),
                "routes": len(settings.routes.routes) - 1,
                "connection_limit": self._gateway.connection_limit,
            },
        )
        if started is not None:
            started(listener.address, admin)
        chores = [
            loop.create_task(self._lag.measure()),
            loop.create_task(self._reloader.watch(_prepare, self._apply, self._reject)),
        ]
        await self._stopping.wait()
        await self._drain(listener)
        for chore in chores:
            chore.cancel()

    def _interrupt(self) -> None:
        """A second Ctrl-C stops at once."""
        (self._hurried if self._stopping.is_set() else self._stopping).set()

    def _lane_for(self, settings: Settings) -> Lane:
        lane = Lane(
            direction="inbound",
            service=settings.service,
            upstream_name=settings.service,
            address=str(settings.upstream.endpoint),
            connect_s=settings.upstream.connect_s,
            routes=settings.routes,
            deadline_headers=settings.deadline_headers,
            pulse=self._pulse,
            watches=self._watches,
            emit=self._log.emit,
            access_log=settings.access_log,
        )
        self._ledger.adopt([lane])
        return lane

    def _apply(self, settings: Settings) -> None:
        self._settings = settings
        self._watches.limit = settings.limits.watches
        self._gateway.configure(self._lane_for(settings), settings.upstream, settings.limits)
        self._reloads["ok"] += 1
        self._log.emit(
            "config_reloaded", {"digest": settings.digest, "routes": len(settings.routes.routes) - 1}
        )
        for key in ("listen", "admin"):
            if getattr(settings, key) != getattr(self._reloader.first_settings, key):
                self._log.emit(
                    "restart_needed", {"key": key, "detail": f"a new {key} address needs a restart"}
                )

    def _reject(self, error: ConfigError) -> None:
        self._reloads["rejected"] += 1
        self._log.emit("config_rejected", {"detail": "the last good config stays", "errors": error.lines})

    async def _drain(self, listener: Listener) -> None:
        gateway, settings = self._gateway, self._settings
        gateway.draining = True
        self._log.emit("draining", {"connections": len(gateway.callers)})
        with suppress(TimeoutError):
            await asyncio.wait_for(self._hurried.wait(), settings.drain.delay_s)
        listener.close()

        ends_at = monotonic() + settings.drain.timeout_s
        while True:
            await asyncio.sleep(DRAIN_POLL_S)  # first, so that a request on its way is not taken for idleness
            for caller in list(gateway.callers):
                caller.close_if_idle()
            busy = any(caller.busy for caller in gateway.callers)
            if not busy or self._hurried.is_set() or monotonic() >= ends_at:
                break

        for caller in list(gateway.callers):
            caller.shut_down()
        while self._watches.give_up_oldest("shutdown"):
            pass
        self._log.emit("stopped", {})
