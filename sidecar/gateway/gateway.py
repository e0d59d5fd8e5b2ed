"""One side of the sidecar, inbound or outbound: its ports, and the callers who are connected to them."""

import socket
from time import monotonic
from typing import Protocol

from sidecar.core.causes import Cause
from sidecar.core.exchange import Exchange
from sidecar.core.lane import INBOUND
from sidecar.core.policy import Limits
from sidecar.gateway.destination import Destination
from sidecar.gateway.directory import Directory
from sidecar.http1.caller import CallerConnection
from sidecar.http1.replies import render_failure
from sidecar.http1.request_shape import RequestHead
from sidecar.net.refusals import Refusals
from sidecar.net.source_address import LOCAL, source_for


class Caller(Protocol):
    @property
    def busy(self) -> bool:
        """Whether closing now would cost the caller a reply."""

    def close_if_idle(self) -> None: ...

    def shut_down(self) -> None:
        """The drain is over."""


class Gateway:
    def __init__(self, limits: Limits, capacity: int, refusals: Refusals) -> None:
        """`capacity` is how many callers the descriptors allow."""
        self.callers: set[Caller] = set()
        self.streams = 0  # of HTTP/2, in flight
        self.draining = False
        self.limits = limits
        self.refusals = refusals
        self._capacity = capacity

    @property
    def connection_limit(self) -> int:
        return min(self.limits.connections or self._capacity, self._capacity)


class Port:
    """A reload changes where its new requests go. Those in flight keep their route and their connection."""

    def __init__(
        self, gateway: Gateway, destination: Destination, directory: Directory | None = None
    ) -> None:
        self.gateway = gateway
        # With a directory, each request names its own, and this one only counts those that do not.
        self.destination = destination
        self.directory = directory
        self._tunnelled: set[str] = set()

    def admit(self, sock: socket.socket, peer: str) -> None:
        gateway = self.gateway
        if len(gateway.callers) < gateway.connection_limit:
            source = source_for(sock, peer) if self.destination.lane.direction == INBOUND else LOCAL
            gateway.callers.add(CallerConnection(sock, peer.encode(), source, self))
            return
        now = monotonic()
        request, exchange = self.unreadable(now)
        failure = exchange.fail(Cause.OVERLOADED, now, "too many callers are connected")
        gateway.refusals.refuse(sock, render_failure(failure, request, keep_alive=False))

    def admit_http2(self, sock: socket.socket, peer: bytes, source: str, data: bytes, now: float) -> None:
        """`data` has already been read."""
        from sidecar.http2 import caller  # only now, so that a pod with no HTTP/2 spends no memory on it

        connection = caller.CallerConnection(sock, peer, source, self)
        self.gateway.callers.add(connection)
        try:
            connection.received(data, now)
        except Exception as error:
            connection.crashed(error)

    def unreadable(self, began_at: float) -> tuple[RequestHead, Exchange]:
        """For a request that must fail before its route is known."""
        request, lane = RequestHead.unreadable(), self.destination.lane
        return request, Exchange(lane, lane.routes.default, request, began_at)

    def tunnels(self, request: RequestHead) -> bool:
        """Whether it is a CONNECT that is ours to answer. On any other port, that is the upstream's."""
        return self.directory is not None and request.shape.asks.connect

    def note_cut(self) -> None:
        self.destination.lane.books.emit(
            "cut", {"detail": "a caller had not read the end of its reply at shutdown"}
        )

    def note_tunnel(self, destination: Destination) -> None:
        lane = destination.lane
        if destination.listed and lane.upstream_name not in self._tunnelled:
            self._tunnelled.add(lane.upstream_name)
            detail = "a tunnel hides its requests: call a port of its own (`listen`) to give them deadlines"
            lane.books.emit("tunnelled", {"upstream": lane.upstream_name, "detail": detail})
