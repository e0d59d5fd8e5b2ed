"""A caller's connection: one request at a time, and the limits that run between requests.

    idle ─► reading a head ─► relaying ─► idle
                 └───────────────┴──────► lingering ─► closed

- While relaying, the exchange says what is due. At other times `_due_at` does.
- Nothing more is read while bytes are queued, so a pipeline of any length holds one read's worth.
"""

import socket
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import Failure, describe_crash
from sidecar.core.lifecycle.admit import open_exchange
from sidecar.core.message.syntax import BadMessage
from sidecar.downstream.port import Peer
from sidecar.http1.pool import Http1Pool, shared_pool
from sidecar.http1.proxy_form import foresee, is_our_tunnel, resolve, suits_a_proxy
from sidecar.http1.relay import Http1Relay
from sidecar.http1.replies import render_failure
from sidecar.http1.request_shape import PLAIN
from sidecar.http1.requests import HTTP2_BEGINNING, Http1Request, RequestParser, request_reader
from sidecar.net.alarm import Alarm, soon
from sidecar.net.memory import OUT_OF_MEMORY, SMALL_BYTES, memory
from sidecar.net.tls import TlsSession
from sidecar.net.transport import Transport
from sidecar.upstream.cluster import Cluster
from sidecar.upstream.connector import Connector
from sidecar.upstream.dispatch import expire_due
from sidecar.upstream.pool import Pool

# Closing on unread bytes sends a reset, which can destroy the reply (RFC 9112, 9.6).
LINGER_SILENCE_S: Final = 5.0
LINGER_S: Final = 30.0
IN_FLIGHT_BYTES: Final = 14_000  # TCP sends this much at once, so a drain need not wait for it


# Takes over a connection that speaks HTTP/2, with the bytes that have been read.
HandOver = Callable[[socket.socket, TlsSession | None, Peer, bytes, float], None]


class Http1Caller(Transport):
    __slots__ = (
        *("port", "group", "relay", "alarm", "queued", "_peer", "_hand_over", "_heads", "_parser"),
        *("_head_began_at", "_due_at", "_lingering_since_at", "_private_pool", "_was_asked_to_leave"),
    )

    def __init__(self, sock: socket.socket, tls: TlsSession | None, peer: Peer, hand_over: HandOver) -> None:
        super().__init__(sock, tls)
        self._was_asked_to_leave = False
        self.port = peer.port
        self.group = group = peer.port.group
        self.relay: Http1Relay | None = None
        self.alarm = Alarm(self._ring)
        self.queued = b""
        self._peer = peer
        self._hand_over = hand_over
        self._parser: RequestParser | None = None
        self._heads = request_reader()
        self._head_began_at: float | None = None
        self._lingering_since_at: float | None = None
        self._private_pool: Http1Pool | None = None
        self._wait_until(monotonic() + group.caller_idle_s)

    @property
    def head_limit(self) -> int:
        return self.group.head_bytes

    @property
    def is_leaving(self) -> bool:
        return self.group.draining or self._was_asked_to_leave

    # Events

    def received(self, data: bytes, now: float) -> None:
        if self.relay is not None:
            self.relay.received(data, now)
            return
        if self._lingering_since_at is not None:
            self._due_at = min(now + LINGER_SILENCE_S, self._lingering_since_at + LINGER_S)
            return
        if self.blocked:
            self.keep(data)
            return
        head = None
        try:
            cluster, request, data = self._recognize(data)
            if cluster is None or request is None:
                head, data = self._heads.take(data, self.head_limit)
                if head is None:
                    self._await_rest_of_head(now)
                    return
                cluster, head = resolve(head, self._peer)
                request = self._parser_for(cluster).parse(head, self._peer.address, self._peer.identity)
        except BadMessage as fault:
            if head == HTTP2_BEGINNING:
                self.flush()
                data = HTTP2_BEGINNING + b"\r\n\r\n" + data
                self._hand_over(self.release(), self.tls, self._peer, data, now)
            else:
                self._refuse_unread(Cause.BAD_REQUEST, str(fault), fault.status)
            return
        if request.try_token:
            request.came_from = self.client_end(False)
        tunnel = is_our_tunnel(request, self.port)
        if tunnel:
            self.port.note_tunnel(cluster)
        exchange = open_exchange(cluster.info, request, tunnel, self._head_began_at or now, now)
        self._head_began_at = None
        self.relay = relay = Http1Relay(
            self, exchange, request, self._pool_for(request, cluster.connector), tunnel
        )
        relay.begin(data, now)

    def ended(self, broken: bool) -> None:
        if broken:
            self.drop()
        elif self.relay is not None:
            self.relay.caller_half_closed(monotonic())
        else:
            self._linger(monotonic())

    def write_failed(self) -> None:
        self.drop()

    def closed(self) -> None:
        self.group.callers.discard(self)
        self.alarm.discard()
        if self._private_pool is not None:
            self._private_pool.close()
        if self.relay is not None:
            self.relay.caller_lost(monotonic())

    def flow_changed(self) -> None:
        if self.relay is not None:
            now = monotonic()
            self.relay.exchange.moved(now)
            self.relay.update_backpressure(now)
        elif self._lingering_since_at is None:
            self._take_queued()
        elif self.at_eof and not self.blocked:
            self._linger(monotonic())

    def _ring(self) -> None:
        try:
            now = monotonic()
            if self.relay is not None:
                expire_due([self.relay], self, now)
            elif now >= self._due_at:
                self.catch_up()
                if self.open and now >= self._next_due_at() and not self._is_relaying():
                    self._wait_is_over(now)
            self.alarm.ring_by(self._next_due_at())
        except Exception as error:
            self.crashed(error)

    def _is_relaying(self) -> bool:
        return self.relay is not None

    def _next_due_at(self) -> float:
        return self._due_at if self.relay is None else self.relay.exchange.deadline.due_at

    def _wait_is_over(self, now: float) -> None:
        limits, lingering_since_at = self.group.limits, self._lingering_since_at
        if lingering_since_at is None and self._head_began_at is not None:
            limit_s = self._due_at - self._head_began_at
            self._refuse(self.port.too_slow("its head never finished", limit_s, self._head_began_at))
        elif not self._owes_reply:
            self.end_tls()
            self.drop()
        elif lingering_since_at is not None and now < lingering_since_at + limits.caller_idle_s:
            self._wait_until(min(now + LINGER_SILENCE_S, lingering_since_at + limits.caller_idle_s))
        else:
            self.reset()

    # Requests

    def _recognize(self, data: bytes) -> tuple[Cluster | None, Http1Request | None, bytes]:
        peer = self._peer
        cluster, beginning = foresee(data, peer)
        if cluster is None or self._heads.partial is not None:
            return None, None, data
        limit = self.head_limit - (len(data) - len(beginning))
        request, rest = self._parser_for(cluster).recognize(beginning, limit, peer.address, peer.identity)
        return cluster, request, data if request is None else rest

    def _parser_for(self, cluster: Cluster) -> RequestParser:
        if self._parser is None or self._parser.edits is not cluster.edits:
            self._parser = RequestParser(cluster.edits)
        return self._parser

    def _await_rest_of_head(self, now: float) -> None:
        if self._heads.size > SMALL_BYTES:
            self.measure()
        if self._head_began_at is None and self._heads.partial is not None:
            self._head_began_at = now
            self._wait_until(now + self.group.limits.head_timeout_s)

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
        self._update_reading()

    def _update_reading(self) -> None:
        if self.relay is None:
            self.read(not self.queued)
        else:
            self.relay.update_backpressure(monotonic())

    def _pool_for(self, request: Http1Request, connector: Connector) -> Pool:
        private = self._private_pool
        if connector.proxy_may_read and suits_a_proxy(request):
            connector = connector.to_proxy()
        if private is not None and private.dialer is connector.dialer:
            return private
        if not request.shape.private:
            return shared_pool(connector)
        if private is not None:
            private.close()
        self._private_pool = Http1Pool(connector, self.group.caller_idle_s, inf)
        self._private_pool.is_private = True
        return self._private_pool

    # Endings

    def relay_ended(self, keep_alive: bool, now: float) -> None:
        relay, self.relay = self.relay, None
        if not keep_alive or self.at_eof:
            self._linger(now, said_all=relay is not None and relay.request.is_last and not self.queued)
            return
        self._wait_until(now + self.group.caller_idle_s)
        if not self.reading:  # later, or a long pipeline of refusals would recurse
            soon(self._take_queued)

    def cut(self) -> None:
        self.relay = None
        self.reset()

    def held_bytes(self) -> int:
        return super().held_bytes() + self._heads.size + len(self.queued)

    def is_finished(self) -> bool:
        return self._lingering_since_at is not None

    def make_way(self) -> None:
        if self.relay is not None:
            self.relay.give_way()
        elif self._heads.partial is not None and not self.undelivered_bytes():
            self._refuse_unread(Cause.OVERLOADED, OUT_OF_MEMORY)
        elif self._owes_reply:
            self.reset()
        else:
            self.drop()

    def crashed(self, error: Exception) -> None:
        """An exception ends this caller's request, and nothing else."""
        self.port.emit("error", describe_crash(error))
        try:
            if self.relay is not None:
                self.relay.abort(monotonic())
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

    def ask_to_leave(self) -> None:
        self._was_asked_to_leave = True

    def close_if_idle(self) -> None:
        if not self.busy and self._lingering_since_at is None:
            self._linger(monotonic())

    def shut_down(self) -> None:
        if self.relay is not None:
            self.relay.fail(Cause.SHUTDOWN, monotonic())
        elif self._owes_reply:
            self.port.note_cut()
            if self.unsent_bytes():  # otherwise the kernel may yet deliver it all
                self.reset()
        elif self.busy:
            self._refuse_unread(Cause.SHUTDOWN)

    def _refuse_unread(self, cause: Cause, why: str = "", status: int = 0) -> None:
        self._refuse(self.port.refuse(cause, why, self._head_began_at or monotonic(), status))

    def _refuse(self, failure: Failure) -> None:
        self.send(render_failure(failure, PLAIN, keep_alive=False))
        self._linger(monotonic())

    def _linger(self, now: float, said_all: bool = False) -> None:
        self.end_tls()
        done = (said_all or self.at_eof) and not self.blocked and self.undelivered_bytes() <= IN_FLIGHT_BYTES
        if done or not self.open:
            self.drop()
        elif self._lingering_since_at is None:
            self._lingering_since_at = now
            self.queued, self._heads.partial = b"", None
            if memory.is_tight:
                self.measure()
            self.end_writing()
            self.read(True)
            self._wait_until(now + min(LINGER_SILENCE_S, self.group.caller_idle_s))

    def _wait_until(self, due_at: float) -> None:
        self._due_at = due_at
        self.alarm.ring_by(due_at)
