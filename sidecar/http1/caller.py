"""A caller's connection: one request at a time, and the limits that run between requests.

    idle ─► reading a head ─► relaying ─► idle
                 └───────────────┴──────► lingering ─► closed

- While relaying, the exchange says what is due. At other times `_due_at` does.
- Nothing more is read while bytes are queued, so a pipeline of any length holds one read's worth.
"""

import asyncio
import socket
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Final

from sidecar.core.causes import Cause
from sidecar.core.exchange import Exchange
from sidecar.core.failure import Failure, describe_crash
from sidecar.core.messages import BadMessage
from sidecar.http1.pool import Pool
from sidecar.http1.proxy_form import resolve
from sidecar.http1.relay import Relay
from sidecar.http1.replies import render_failure
from sidecar.http1.request_shape import RequestHead
from sidecar.http1.requests import HTTP2_BEGINNING, request_reader
from sidecar.net.alarm import Alarm
from sidecar.net.link import Link

if TYPE_CHECKING:
    from sidecar.gateway.destination import Destination
    from sidecar.gateway.gateway import Port

# Closing on unread bytes sends a reset, which can destroy the reply (RFC 9112, 9.6).
LINGER_SILENCE_S: Final = 5.0
LINGER_S: Final = 30.0
IN_FLIGHT_BYTES: Final = 14_000  # TCP sends this much at once, so a drain need not wait for it


class CallerConnection(Link):
    __slots__ = (
        *("port", "gateway", "relay", "alarm", "queued", "_peer", "_source", "_heads"),
        *("_head_began_at", "_due_at", "_lingering_since_at", "_private_pool"),
    )

    def __init__(self, sock: socket.socket, peer: bytes, source: str, port: "Port") -> None:
        super().__init__(sock)
        self.port = port
        self.gateway = gateway = port.gateway
        self.relay: Relay | None = None
        self.alarm = Alarm(self._ring)
        self.queued = b""
        self._peer = peer
        self._source = source
        self._heads = request_reader()
        self._head_began_at: float | None = None
        self._lingering_since_at: float | None = None
        self._private_pool: Pool | None = None
        self._wait_until(monotonic() + gateway.limits.caller_idle_s)

    # Events

    def received(self, data: bytes, now: float) -> None:
        if self.relay is not None:
            self.relay.request_data(data, now)
            return
        if self._lingering_since_at is not None:
            self._due_at = min(now + LINGER_SILENCE_S, self._lingering_since_at + LINGER_S)
            return
        if self.blocked:
            self.keep(data)
            return
        port = self.port
        destination, head = port.destination, None
        try:
            head, data = self._heads.take(data, self.gateway.limits.head_bytes)
            if head is None:
                self._await_rest_of_head(now)
                return
            if port.directory is not None:
                destination, head = resolve(head, port.directory)
            elif self._source:
                destination = destination.called_from(self._source)
            request = destination.parser.parse(head, self._peer)
        except BadMessage as fault:
            if head == HTTP2_BEGINNING:
                self.flush()
                port.admit_http2(
                    self.release(), self._peer, self._source, HTTP2_BEGINNING + b"\r\n\r\n" + data, now
                )
            else:
                self._refuse_unread(Cause.BAD_REQUEST, str(fault), fault.status)
            return
        lane, began_at = destination.lane, self._head_began_at
        tunnels = port.tunnels(request)
        if tunnels:
            port.note_tunnel(destination)
        route = lane.tunnel_route() if tunnels else lane.routes.match(request)
        exchange = Exchange(lane, route, request, began_at or now)
        if began_at is not None:
            self._head_began_at = None
            exchange.head_was_slow(now)
        self.relay = relay = Relay(self, exchange, request, self._pool_for(request, destination), tunnels)
        relay.start(data, now)

    def ended(self, broken: bool) -> None:
        if broken:
            self.drop()
        elif self.relay is not None:
            self.relay.caller_ended()
        else:
            self._linger(monotonic())

    def write_failed(self) -> None:
        self.drop()

    def closed(self) -> None:
        self.gateway.callers.discard(self)
        self.alarm.discard()
        if self._private_pool is not None:
            self._private_pool.close()
        if self.relay is not None:
            self.relay.caller_lost()

    def flow_changed(self) -> None:
        if self.relay is not None:
            self.relay.exchange.moved(monotonic())
            self.relay.steer()
        elif self._lingering_since_at is None:
            self._take_queued()
        elif self.at_eof and not self.blocked:
            self._linger(monotonic())

    def _ring(self) -> None:
        try:
            now = monotonic()
            if now >= self._next_due_at():
                # After a pause (CPU throttling), what came in time is still in the sockets.
                if self.relay is not None and self.relay.upstream is not None:
                    self.relay.upstream.catch_up()
                self.catch_up()
            if self.open and now >= self._next_due_at():
                if self.relay is not None:
                    self.relay.expire(monotonic())
                else:
                    self._wait_is_over(now)
            self.alarm.ring_by(self._next_due_at())
        except Exception as error:
            self.crashed(error)

    def _next_due_at(self) -> float:
        return self._due_at if self.relay is None else self.relay.exchange.deadline.due_at

    def _wait_is_over(self, now: float) -> None:
        limits, lingering_since_at = self.gateway.limits, self._lingering_since_at
        if lingering_since_at is None and self._head_began_at is not None:
            request, exchange = self.port.unreadable(self._head_began_at)
            self._refuse(request, exchange.head_timed_out(self._due_at - self._head_began_at, now))
        elif not self._owes_reply:
            self.drop()
        elif lingering_since_at is not None and now < lingering_since_at + limits.caller_idle_s:
            self._wait_until(min(now + LINGER_SILENCE_S, lingering_since_at + limits.caller_idle_s))
        else:
            self.reset()

    # Requests

    def _await_rest_of_head(self, now: float) -> None:
        if self._head_began_at is None and self._heads.partial is not None:
            self._head_began_at = now
            self._wait_until(now + self.gateway.limits.head_timeout_s)

    def keep(self, data: bytes) -> None:
        self.queued += data
        self.read(False)

    def _take_queued(self) -> None:
        if self.relay is not None or self.blocked or self._lingering_since_at is not None:
            return
        data, self.queued = self.queued, b""
        if data and self.open:
            try:
                self.received(data, monotonic())
            except Exception as error:
                self.crashed(error)
        self._steer()

    def _steer(self) -> None:
        if self.relay is None:
            self.read(not self.queued)
        else:
            self.relay.steer()

    def _pool_for(self, request: RequestHead, destination: "Destination") -> Pool:
        shared, private = destination.pool, self._private_pool
        if not request.shape.private and (private is None or private.dialer is not shared.dialer):
            return shared
        if private is None or private.dialer is not shared.dialer:
            if private is not None:
                private.close()
            private = self._private_pool = Pool(
                shared.dialer, shared.room, self.gateway.limits.caller_idle_s, inf
            )
        return private

    # Endings

    def relay_ended(self, keep_alive: bool, now: float) -> None:
        relay, self.relay = self.relay, None
        if not keep_alive or self.at_eof:
            self._linger(now, said_all=relay is not None and relay.request.is_last and not self.queued)
            return
        self._due_at = due_at = now + self.gateway.limits.caller_idle_s
        if due_at < self.alarm.rings_at:
            self.alarm.ring_by(due_at)
        if not self.reading:  # later, or a long pipeline of refusals would recurse
            asyncio.get_running_loop().call_soon(self._take_queued)

    def cut(self) -> None:
        self.relay = None
        self.reset()

    def crashed(self, error: Exception) -> None:
        """An exception ends this caller's request, and nothing else."""
        self.port.destination.lane.books.emit("error", describe_crash(error))
        try:
            if self.relay is not None:
                self.relay.abort()
            else:
                self._refuse_unread(Cause.INTERNAL_ERROR)
        except Exception:
            self.cut()

    @property
    def _owes_reply(self) -> bool:
        return self.undelivered_bytes() > (self._lingering_since_at is not None)  # our FIN counts as one

    @property
    def busy(self) -> bool:
        if self.relay is not None or self._owes_reply:
            return True
        return self._lingering_since_at is None and (self._head_began_at is not None or bool(self.queued))

    def close_if_idle(self) -> None:
        if not self.busy and self._lingering_since_at is None:
            self._linger(monotonic())

    def shut_down(self) -> None:
        if self.relay is not None:
            self.relay.shut_down()
        elif self._owes_reply:
            self.port.note_cut()
            if self.unsent_bytes():  # otherwise the kernel may yet deliver it all
                self.reset()
        elif self.busy:
            self._refuse_unread(Cause.SHUTDOWN)

    def _refuse_unread(self, cause: Cause, why: str = "", status: int = 0) -> None:
        now = monotonic()
        request, exchange = self.port.unreadable(self._head_began_at or now)
        self._refuse(request, exchange.fail(cause, now, why, status=status))

    def _refuse(self, request: RequestHead, failure: Failure) -> None:
        self.send(render_failure(failure, request, keep_alive=False))
        self._linger(monotonic())

    def _linger(self, now: float, said_all: bool = False) -> None:
        self.flush()
        done = (said_all or self.at_eof) and not self.blocked and self.undelivered_bytes() <= IN_FLIGHT_BYTES
        if done or not self.open:
            self.drop()
        elif self._lingering_since_at is None:
            self._lingering_since_at = now
            self.queued = b""
            self.end_writing()
            self.read(True)
            self._wait_until(now + min(LINGER_SILENCE_S, self.gateway.limits.caller_idle_s))

    def _wait_until(self, due_at: float) -> None:
        self._due_at = due_at
        self.alarm.ring_by(due_at)
