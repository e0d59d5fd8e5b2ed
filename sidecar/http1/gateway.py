"""Serves one lane over HTTP/1.1: admits callers, and holds what their requests share."""

import socket
from time import monotonic

from sidecar.core.causes import Cause
from sidecar.core.exchange import Exchange
from sidecar.core.lane import Lane
from sidecar.core.policy import Address, Limits, Upstream
from sidecar.http1.caller import CallerConnection
from sidecar.http1.pool import Pool, Room
from sidecar.http1.replies import render_failure
from sidecar.http1.request_shape import RequestHead
from sidecar.http1.requests import RequestParser
from sidecar.net.dial import Dialer
from sidecar.net.refusals import Refusals


class Gateway:
    def __init__(self, lane: Lane, upstream: Upstream, limits: Limits, capacity: int) -> None:
        """`capacity` is how many callers the descriptors allow, and as many connections to the upstream."""
        self.callers: set[CallerConnection] = set()
        self.draining = False
        self._capacity = capacity
        self._refusals = Refusals()
        self._upstream = upstream
        self.pool = Pool(
            Dialer(upstream), Room(capacity, self._make_room), upstream.keepalive_s, limits.connection_age_s
        )
        self.configure(lane, upstream, limits)

    def configure(self, lane: Lane, upstream: Upstream, limits: Limits) -> None:
        """For new requests. Those in flight keep their route, their limit and their connection."""
        self.lane = lane
        self.limits = limits
        self.connection_limit = min(limits.connections or self._capacity, self._capacity)
        address = upstream.endpoint.address
        host = str(address) if isinstance(address, Address) else "localhost"
        self.parser = RequestParser(lane.deadline_headers.names, host.encode())
        if (upstream, limits.connection_age_s) != (self._upstream, self.pool.age_s):
            self._upstream = upstream
            self.pool.close()
            self.pool = Pool(Dialer(upstream), self.pool.room, upstream.keepalive_s, limits.connection_age_s)

    def admit(self, sock: socket.socket, peer: str) -> None:
        if len(self.callers) < self.connection_limit:
            self.callers.add(CallerConnection(sock, peer.encode(), self))
            return
        now = monotonic()
        request, exchange = self.unreadable(now)
        self._refusals.refuse(
            sock, render_failure(exchange.fail(Cause.OVERLOADED, now), request, keep_alive=False)
        )

    def unreadable(self, began_at: float) -> tuple[RequestHead, Exchange]:
        """For a request that must fail before its route is known."""
        request = RequestHead.unreadable()
        return request, Exchange(self.lane, self.lane.routes.default, request, began_at)

    def _make_room(self) -> bool:
        return self.pool.evict_oldest() or self.lane.watches.give_up_oldest("descriptors")
