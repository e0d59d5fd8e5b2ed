"""The status page, probes and metrics. Nothing here changes state, or depends on the service."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from itertools import islice
from time import monotonic
from typing import Protocol

from aiohttp.web_exceptions import HTTPMethodNotAllowed, HTTPNotFound
from aiohttp.web_request import BaseRequest
from aiohttp.web_response import Response, StreamResponse, json_response
from aiohttp.web_server import Server

from sidecar import __version__
from sidecar.admin.history import History
from sidecar.admin.overview import MOST_ROWS, Overview
from sidecar.admin.page import status_page
from sidecar.admin.pieces import Sender, json_pieces
from sidecar.admin.requests import describe_record, is_local, is_timeout
from sidecar.admin.routes import describe_counts, describe_policy
from sidecar.admin.search import LONGEST, Search
from sidecar.admin.unrouted import describe_unrouted
from sidecar.config.settings import Settings
from sidecar.config.state import ConfigState
from sidecar.core.failure.reply import as_text
from sidecar.core.lifecycle.cluster_info import ClusterInfo, Registries
from sidecar.core.network import Address
from sidecar.core.stats.counts import FINE_BOUNDS
from sidecar.core.stats.recent import Record
from sidecar.core.stats.status import ConfigStatus, Rejection, Status, UnroutedKind
from sidecar.net.descriptors import MOST_ADMIN_CONNECTIONS
from sidecar.net.listener import Listener
from sidecar.net.turns import in_slices
from sidecar.telemetry.lag import LoopLag

IDLE_S = 120.0
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
RECENT_ON_THE_PAGE = 20


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def _id_in(request: BaseRequest) -> str | None:
    return (request.path.startswith("/requests/") and request.path.removeprefix("/requests/")) or None


def _only_for_loopback() -> Response:
    return json_response({"detail": "paths and ids are shown to 127.0.0.1 and ::1 only"}, status=403)


class Subject(Protocol):
    registries: Registries
    settings: Settings
    config_state: ConfigState
    lag: LoopLag

    @property
    def ready(self) -> bool: ...

    @property
    def clusters(self) -> list[ClusterInfo]: ...

    def metrics(self) -> Iterator[bytes]: ...


class AdminServer:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._adoptions: set[asyncio.Task[object]] = set()
        self._sender = Sender()
        self.history = History(subject.registries, lambda: subject.clusters)
        self._instance, self._started = os.urandom(8).hex(), datetime.now(UTC)
        self._handlers: dict[str, Callable[[BaseRequest], Awaitable[StreamResponse]]] = {
            "/": self._page,
            "/overview": self._overview,
            "/status": self._status,
            "/healthz": self._healthz,
            "/readyz": self._readyz,
            "/metrics": self._metrics,
            "/routes": self._routes,
            "/unrouted": self._unrouted,
            "/requests": self._requests,
        }
        self._server = Server(
            self._handle, access_log=None, keepalive_timeout=IDLE_S, handler_cancellation=True
        )

    def start(self, address: Address) -> Address:
        self._listener = Listener(address, self._admit, batch=1)
        return self._listener.address

    def _admit(self, sock: socket.socket, _peer: str) -> None:
        """The oldest connection makes way, so that a probe always gets in."""
        server = self._server
        for connection in server.connections[: 1 - MOST_ADMIN_CONNECTIONS]:
            if connection.transport is not None:
                connection.transport.abort()
        task = asyncio.create_task(asyncio.get_running_loop().connect_accepted_socket(server, sock))
        self._adoptions.add(task)
        task.add_done_callback(self._adoptions.discard)

    async def _handle(self, request: BaseRequest) -> StreamResponse:
        handler = self._handlers.get("/requests" if _id_in(request) else request.path)
        if handler is None:
            raise HTTPNotFound
        if request.method not in ("GET", "HEAD"):
            raise HTTPMethodNotAllowed(request.method, ("GET", "HEAD"))
        return await handler(request)

    async def _page(self, _: BaseRequest) -> Response:
        return await asyncio.to_thread(status_page)

    async def _healthz(self, _: BaseRequest) -> Response:
        return Response(text="ok\n")

    async def _readyz(self, _: BaseRequest) -> Response:
        return Response(text="ready\n") if self._subject.ready else Response(status=503, text="draining\n")

    async def _metrics(self, request: BaseRequest) -> StreamResponse:
        return await self._sender.send(request, self._subject.metrics(), METRICS_TYPE)

    async def _routes(self, request: BaseRequest) -> StreamResponse:
        routes = (
            describe_policy(cluster, route)
            for cluster in self._subject.clusters
            for route in cluster.routes.routes
        )
        return await self._sender.send(request, json_pieces({"routes": []}, routes))

    async def _status(self, request: BaseRequest) -> StreamResponse:
        pieces = json_pieces(self._describe_process(request), describe_counts(self._subject.clusters))
        return await self._sender.send(request, pieces)

    async def _overview(self, request: BaseRequest) -> StreamResponse:
        rows, text = request.query.get("rows", "20"), request.query.get("filter", "")
        if not _is_count(rows) or len(text) > LONGEST:
            detail = f"write a number of rows, and a filter of at most {LONGEST} characters"
            return json_response({"detail": detail}, status=400)
        pieces = self._overview_pieces(request, Search(text), min(int(rows), MOST_ROWS))
        return await self._sender.send(request, pieces)

    def _overview_pieces(self, request: BaseRequest, search: Search, rows: int) -> Iterator[bytes]:
        """An empty piece is a pause."""
        subject, whole_life, now = self._subject, request.query.get("since") == "start", monotonic()
        history, spans = self.history.describe(whole_life, now), subject.registries.spans
        overview = Overview(whole_life, search, rows, now)
        for _ in overview.survey(subject.clusters):
            yield b""
        recent: list[Record] = []
        records = subject.registries.recent.records() if is_local(request) else []
        for found in in_slices(
            each if is_timeout(each) and search.finds_record(each) else None for each in records
        ):
            recent += filter(None, found)
            yield b""
        document = overview.summary() | {
            "process": self._describe_process(request),
            "directions": sorted({cluster.direction for cluster in subject.clusters}),
            "history": history,
            "certificates": {
                ".".join(place): (pair.valid_from, pair.valid_until)
                for place, pair in subject.settings.pairs.items()
            },
            "spans": subject.settings.tracing and {"exported": spans.exported, "dropped": spans.dropped},
            "recent": [describe_record(record) for record in recent[:RECENT_ON_THE_PAGE]],
            "routes": [],
        }
        yield from json_pieces(document, overview.rows())

    def _describe_process(self, request: BaseRequest) -> Status:
        subject, state, local = self._subject, self._subject.config_state, is_local(request)
        errors = state.errors if local else None
        return Status(
            service=subject.settings.service,
            version=__version__,
            instance=self._instance,
            started=self._started,
            time=datetime.now(UTC),
            ready=subject.ready,
            loop_lag_ms=round(subject.lag.worst_s * 1000, 1),
            local=local,
            config=ConfigStatus(
                digest=subject.settings.digest,
                loaded=state.loaded,
                reloads=state.reloads,
                restart_needed=state.restart_needed,
                rejected=Rejection(time=state.rejected, errors=errors) if state.rejected else None,
            ),
            bounds_ms=[round(bound * 1000, 2) for bound in FINE_BOUNDS[:-1]],
        )

    async def _unrouted(self, request: BaseRequest) -> StreamResponse:
        if not is_local(request):
            return _only_for_loopback()
        return await self._sender.send(request, self._unrouted_pieces())

    def _unrouted_pieces(self) -> Iterator[bytes]:
        kinds: list[UnroutedKind] = []
        for found in in_slices(describe_unrouted(self._subject.registries.unrouted, self._subject.settings)):
            kinds += filter(None, found)
            yield b""
        yield from json_pieces({"requests": []}, kinds)

    async def _requests(self, request: BaseRequest) -> StreamResponse:
        if not is_local(request):
            return _only_for_loopback()
        wanted, newest = _id_in(request), request.query.get("timeouts")
        if newest is not None and not _is_count(newest):
            return json_response({"detail": "write how many, like ?timeouts=20"}, status=400)
        records = self._subject.registries.recent.records()
        if wanted is not None:
            wanted = as_text(wanted.encode(errors="surrogateescape"))
            records = [record for record in records if record.descends_from(wanted)]
        if newest is not None:
            records = list(islice(filter(is_timeout, records), int(newest)))
        pieces = json_pieces({"requests": []}, map(describe_record, records))
        return await self._sender.send(request, pieces, status=404 if wanted and not records else 200)
