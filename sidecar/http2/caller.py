"""A caller's connection: a relay for each stream, one timer for them all, and its own limits."""

import socket
from math import inf
from time import monotonic
from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import describe_crash
from sidecar.core.lifecycle.admit import open_exchange
from sidecar.core.message.syntax import BadMessage
from sidecar.downstream.port import Peer
from sidecar.http2.compression import Field
from sidecar.http2.connection import Connection
from sidecar.http2.frames import (
    ENHANCE_YOUR_CALM,
    HEADERS,
    LARGEST,
    LEAST_STREAM_WINDOW,
    MAX_CONCURRENT_STREAMS,
    MOST_STREAMS,
    NO_ERROR,
    PING,
    PREFACE,
    PROTOCOL_ERROR,
    REFUSED_STREAM,
    STREAM_CLOSED,
    ConnectionFault,
)
from sidecar.http2.heads import FieldLayout, validate
from sidecar.http2.pool import Http2Pool
from sidecar.http2.relay import Http2Relay, send_failure
from sidecar.http2.requests import Http2Request
from sidecar.http2.stream import Stream
from sidecar.net.alarm import Alarm
from sidecar.net.memory import memory
from sidecar.net.tls import TlsSession
from sidecar.upstream.cluster import Cluster
from sidecar.upstream.cluster_map import NO_HOST
from sidecar.upstream.connector import Connector
from sidecar.upstream.dispatch import Dispatcher, expire_due

# Streams that the caller resets or botches cost it little. Each that ends well earns one back.
MOST_WASTED_STREAMS: Final = 1000.0
WASTED_STREAMS_PER_S: Final = 100.0
MOST_REMEMBERED_RESETS: Final = 256
# Any reply may stall, so each request is charged the least window from the start.
REQUEST_BYTES: Final = 5 * 1024 + LEAST_STREAM_WINDOW
LINGER_S: Final = 5.0
NOTICE_S: Final = 1.0  # between the two GOAWAYs, for a caller that answers no ping
FAREWELL_BYTES: Final = 3 * 17 + 1  # those GOAWAYs, the ping and the FIN
# A caller sends window updates as it reads, and fails if we have closed. Most close when they have read all.
# One that does not is given the time to read at this rate.
SLOWEST_READ_BYTES_PER_S: Final = 100_000
LONGEST_READ_S: Final = 60.0


class Http2Caller(Connection):
    def __init__(self, sock: socket.socket, tls: TlsSession | None, peer: Peer) -> None:
        super().__init__(sock, tls, peer.port.group.limits.head_bytes)
        self.relays: dict[Dispatcher, None] = {}
        self.group = peer.port.group
        self.alarm = Alarm(self._ring)
        self._pools: dict[Connector, Http2Pool] = {}
        self._port = peer.port
        self._peer = peer
        self._read_by_at = 0.0  # until then the caller may still be reading its replies
        self._preface = PREFACE  # what is still to come of it
        self._notice_ends_at = inf  # set only between the two GOAWAYs
        self._leaving = False  # the last GOAWAY has been sent
        self._lingering = self._was_asked_to_leave = False
        self._waste_allowed = MOST_WASTED_STREAMS
        self._waste_counted_at = self._idle_since_at = monotonic()
        self._reset_ids: dict[int, None] = {}  # of the streams that we reset while they could still send
        self._forgotten_id = 0  # the highest that has left those
        self._begun: list[Dispatcher] = []
        self.greet(MAX_CONCURRENT_STREAMS, MOST_STREAMS)
        self.alarm.ring_by(self._own_due_at())

    # Events

    def received(self, data: bytes, now: float) -> None:
        if self._lingering:
            self._has_whole_frames = False
            return
        if self._preface:
            expected, self._preface = self._preface[: len(data)], self._preface[len(data) :]
            if not data.startswith(expected):
                self.give_up(ConnectionFault(PROTOCOL_ERROR, "it does not begin like HTTP/2"))
            data = data[len(expected) :]
        super().received(data, now)
        if self._begun:  # only now, because a request's body usually comes in the same read
            begun, self._begun = self._begun, []
            for relay in begun:
                relay.start(True, now)
        if self.head_began_at is not None:
            self.alarm.ring_by(self._own_due_at())

    def stream_began(self, stream_id: int, fields: list[Field], end: bool, now: float) -> None:
        self.last_id, port, began_at = stream_id, self._port, self.head_began_at
        stream = Stream(self, stream_id)
        stream.got_end = end
        if self._leaving or len(self.streams) > MOST_STREAMS:
            stream.reset(REFUSED_STREAM)  # which tells the caller that it may safely try again
            self.count_waste(now)
            return
        try:
            layout = validate(fields, self.head_limit)
            request = Http2Request(fields, layout)
            cluster = self._cluster_of(fields, layout)
        except BadMessage as fault:
            sent = [(name, value) for name, value, _ in fields]
            failure = port.refuse(Cause.BAD_REQUEST, str(fault), now, fault.status, sent)
            send_failure(stream, failure, False, is_malformed=fault.status == 400 and str(fault) != NO_HOST)
            self._stream_ended(now)
            self.count_waste(now)
            return
        request.edit(cluster.edits, self._peer.address, self._peer.identity)
        if request.try_token:
            request.came_from = self.client_end(False)
        exchange = open_exchange(cluster.info, request, False, began_at or now, now)
        relay = Http2Relay(self, stream, exchange, request, self._pool_for(cluster.connector))
        self.relays[relay] = None
        self.group.streams += 1
        memory.streams += 1
        memory.add(REQUEST_BYTES)
        if not end:
            self.fit_window()
        if self.group.streams > self.group.connection_limit:
            relay.fail(Cause.OVERLOADED, now, "too many streams are in flight")
        else:
            self._begun.append(relay)
            relay.begin(now)
        if self.group.draining or self._was_asked_to_leave:
            self._give_notice()

    def _cluster_of(self, fields: list[Field], layout: FieldLayout) -> Cluster:
        cluster_map, found = self._port.cluster_map, None
        if cluster_map is None:
            return self._peer.default_cluster()
        if layout.is_request and layout.authority_at:
            found = cluster_map.by_host(fields[layout.authority_at[0]][1])
        if found is None:
            raise BadMessage(NO_HOST)
        return found

    def _pool_for(self, connector: Connector) -> Http2Pool:
        pool = self._pools.get(connector)
        if pool is None:
            in_use = {relay.pool for relay in self.relays}
            self._pools = {
                key: kept for key, kept in self._pools.items() if kept.connections or kept in in_use
            }
            pool = self._pools[connector] = Http2Pool(connector, self.head_limit, self._port.emit)
        return pool

    def relay_ended(self, relay: Dispatcher, went_well: bool, now: float) -> None:
        del self.relays[relay]
        self.group.streams -= 1
        memory.streams -= 1
        memory.held -= REQUEST_BYTES
        if went_well and self._waste_allowed < MOST_WASTED_STREAMS:
            self._waste_allowed += 1.0
        self._stream_ended(now)

    def _stream_ended(self, now: float) -> None:
        if not self.relays:
            reading_s = max(self._read_by_at - now, 0.0) + self.data_bytes / SLOWEST_READ_BYTES_PER_S
            self._read_by_at, self.data_bytes = now + min(reading_s, LONGEST_READ_S), 0
            self._idle_since_at = now
            self.alarm.ring_by(0.0 if self._leaving else self._own_due_at())

    def count_waste(self, now: float) -> None:
        earned, self._waste_counted_at = (now - self._waste_counted_at) * WASTED_STREAMS_PER_S, now
        self._waste_allowed = min(self._waste_allowed + earned, MOST_WASTED_STREAMS) - 1.0
        if self._waste_allowed < 0 and not self._leaving:
            why = "too many of its streams were reset or refused"
            self._port.emit("goaway", {"direction": self._port.cluster.info.direction, "detail": why})
            self._leave(ENHANCE_YOUR_CALM, why)

    def note_reset(self, stream: Stream) -> None:
        if not stream.got_end:
            self._reset_ids[stream.id] = None
            if len(self._reset_ids) > MOST_REMEMBERED_RESETS:
                self._forgotten_id = max(self._forgotten_id, max(self._reset_ids))
                self._reset_ids.clear()

    def came_after_end(self, stream_id: int, kind: int, now: float) -> None:
        if stream_id in self._reset_ids or stream_id <= self._forgotten_id:
            return
        if kind == HEADERS:
            raise ConnectionFault(STREAM_CLOSED, "a head is for a stream that has closed")
        stream = Stream(self, stream_id)
        stream.reset(STREAM_CLOSED)
        self.count_waste(now)

    def make_way(self) -> None:
        for relay in list(self.relays):
            relay.give_way()
        super().make_way()

    def stream_closed(self) -> None:
        if self._leaving and not self.streams:
            self.alarm.ring_by(0.0)  # later, since the stream's last frame may not have been written

    # Time

    def _own_due_at(self) -> float:
        limits = self.group.limits
        if self._lingering:
            return max(self._idle_since_at + LINGER_S, self._read_by_at)
        if self.head_began_at is not None or not self.greeted:
            return (self.head_began_at or self._idle_since_at) + limits.head_timeout_s
        if self.relays or self._notice_ends_at != inf:
            return self._notice_ends_at
        return self._idle_since_at + limits.caller_idle_s

    def _ring(self) -> None:
        try:
            now = monotonic()
            expire_due(list(self.relays), self, now)
            if now >= self._own_due_at():
                self.catch_up()
            if now >= self._own_due_at():
                self._wait_is_over()
            elif self._leaving and not (self.streams or self.relays):
                self._linger()
            self.alarm.ring_by(
                min([self._own_due_at(), *[relay.exchange.deadline.due_at for relay in self.relays]])
            )
        except Exception as error:
            self.crashed(error)

    def _wait_is_over(self) -> None:
        if self._lingering:
            now = monotonic()
            if self._owes_reply and now < self._idle_since_at + self.group.limits.caller_idle_s:
                self._read_by_at = now + LINGER_S
            else:
                self.drop()
        elif self.head_began_at is not None or not self.greeted:
            self.give_up(ConnectionFault(ENHANCE_YOUR_CALM, "a head never finished"))
        elif self._notice_ends_at != inf:
            self._leave(NO_ERROR, "")
        elif self._leaving:
            self._linger()
        else:
            self._give_notice()

    # Endings

    def _give_notice(self) -> None:
        """Streams that are already on their way are still served (RFC 9113, 6.8)."""
        if self._notice_ends_at == inf and not self._leaving:
            self.write_goaway(LARGEST, NO_ERROR, "")
            self.write(PING, 0, 0, bytes(8))
            self._notice_ends_at = monotonic() + NOTICE_S
            self.alarm.ring_by(self._notice_ends_at)

    def ping_answered(self, number: int) -> None:
        """It is that of a stream whose reply is whole, or 0 for the notice."""
        stream = self.streams.get(number)
        if stream is not None and stream.sent_end and stream.user is None:
            stream.reset(NO_ERROR)
        elif not number and self._notice_ends_at != inf:
            self._notice_ends_at = 0.0  # after this read: an answer may overtake the last streams
            self.alarm.ring_by(0.0)

    def _leave(self, code: int, why: str) -> None:
        """Streams that have begun run on."""
        if not self._leaving:
            self._leaving, self._notice_ends_at = True, inf
            self.write_goaway(self.last_id, code, why)
            self.stream_closed()

    def _linger(self) -> None:
        """Closing on unread bytes sends a reset, which can destroy the last replies."""
        if self.open and not self._lingering:
            self._lingering, self._idle_since_at = True, monotonic()
            self._end_relays()
            self.end_writing()
            self.alarm.ring_by(self._idle_since_at + LINGER_S)

    def faulted(self, fault: ConnectionFault) -> None:
        self._port.refuse(Cause.BAD_REQUEST, self.fault, monotonic())
        self._leaving = False  # even after an orderly GOAWAY
        self._leave(fault.code, self.fault)
        self._linger()

    def closed(self) -> None:
        self.group.callers.discard(self)
        self.alarm.discard()
        self._end_relays()

    def _end_relays(self, cause: Cause = Cause.CALLER_GONE) -> None:
        if cause is Cause.CALLER_GONE:
            self.end_streams()
        for relay in list(self.relays):
            relay.fail(cause, monotonic())
        for pool in self._pools.values():
            pool.close()

    def crashed(self, error: Exception) -> None:
        self._port.emit("error", describe_crash(error))
        self.drop()

    @property
    def _owes_reply(self) -> bool:
        self.flush()
        return self.undelivered_bytes() > FAREWELL_BYTES

    @property
    def busy(self) -> bool:
        if self._owes_reply or self.streams or self.relays or self._notice_ends_at != inf:
            return True
        return monotonic() < self._read_by_at

    def ask_to_leave(self) -> None:
        self._was_asked_to_leave = True

    def close_if_idle(self) -> None:
        self._give_notice()

    def shut_down(self) -> None:
        if self._owes_reply:
            self._port.note_cut()
        self._leave(NO_ERROR, "")
        self._end_relays(Cause.SHUTDOWN)
        self.flush()
