"""A caller's connection: a relay for each stream, one timer for them all, and its own limits."""

import socket
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Final

from sidecar.core.causes import Cause
from sidecar.core.exchange import Exchange
from sidecar.core.failure import describe_crash
from sidecar.core.lane import Lane
from sidecar.core.messages import BadMessage
from sidecar.gateway.directory import NO_HOST
from sidecar.http2.compression import Field
from sidecar.http2.connection import Connection
from sidecar.http2.frames import (
    ENHANCE_YOUR_CALM,
    LARGEST,
    MAX_CONCURRENT_STREAMS,
    MOST_STREAMS,
    NO_ERROR,
    PING,
    PREFACE,
    PROTOCOL_ERROR,
    REFUSED_STREAM,
    ConnectionFault,
)
from sidecar.http2.heads import Layout, judge
from sidecar.http2.relay import Relay
from sidecar.http2.requests import Request
from sidecar.http2.stream import Stream
from sidecar.http2.upstream import Line
from sidecar.net.alarm import Alarm
from sidecar.net.dial import Dialer

if TYPE_CHECKING:
    from sidecar.gateway.destination import Destination
    from sidecar.gateway.gateway import Port

# Streams that the caller resets or botches cost it little. Each that ends well earns one back.
MOST_WASTED_STREAMS: Final = 1000.0
WASTED_STREAMS_PER_S: Final = 100.0
LINGER_S: Final = 5.0
NOTICE_S: Final = 1.0  # between the two GOAWAYs, for a caller that answers no ping
FAREWELL_BYTES: Final = 3 * 17 + 1  # those GOAWAYs, the ping and the FIN
# A caller sends window updates as it reads, and fails if we have closed. Most close when they have read all.
# One that does not is given the time to read at this rate.
SLOWEST_READ_BYTES_PER_S: Final = 100_000
LONGEST_READ_S: Final = 60.0


class CallerConnection(Connection):
    def __init__(self, sock: socket.socket, peer: bytes, source: str, port: "Port") -> None:
        super().__init__(sock, None, port.gateway.limits.head_bytes)
        self.relays: dict[Relay, None] = {}
        self.gateway = port.gateway
        self.lines: dict[Dialer, Line] = {}
        self.alarm = Alarm(self._ring)
        self._port = port
        self._peer = peer
        self._source = source
        self._read_by_at = 0.0  # until then the caller may still be reading its replies
        self._preface = PREFACE  # what is still to come of it
        self._notice_ends_at = inf  # set only between the two GOAWAYs
        self._leaving = False  # the last GOAWAY has been sent
        self._lingering = False
        self._waste_allowed = MOST_WASTED_STREAMS
        self._waste_counted_at = self._idle_since_at = monotonic()
        self._begun: list[Relay] = []
        self.greet(MAX_CONCURRENT_STREAMS, MOST_STREAMS)
        self.alarm.ring_by(self._own_due_at())

    # Events

    def received(self, data: bytes, now: float) -> None:
        if self._lingering:
            return
        if self._preface:
            expected, self._preface = self._preface[: len(data)], self._preface[len(data) :]
            if not data.startswith(expected):
                self.give_up(ConnectionFault(PROTOCOL_ERROR, "it does not begin like HTTP/2"))
            data = data[len(expected) :]
        super().received(data, now)
        for relay in self._begun:  # only now, because a request's body usually comes in the same read
            if not relay.caller.got_end:
                relay.steer(now)
        self._begun.clear()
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
        destination = port.destination
        try:
            layout = judge(fields, self.head_limit)
            request = Request(fields, layout)
            if port.directory is not None:
                destination = self._destination_of(fields, layout)
            elif self._source:
                destination = destination.called_from(self._source)
        except BadMessage as fault:
            request, lane = Request(fields, None), destination.lane
            relay = Relay(self, stream, Exchange(lane, lane.routes.default, request, now), request)
            relay.fail(Cause.BAD_REQUEST, str(fault), status=fault.status)
            self.count_waste(now)
            return
        request.address_to(destination, layout, self._peer)
        lane = destination.lane
        exchange = Exchange(lane, lane.routes.match(request), request, began_at or now)
        if began_at is not None:
            exchange.head_was_slow(now)
        relay = Relay(self, stream, exchange, request)
        if self.gateway.streams > self.gateway.connection_limit:
            relay.fail(Cause.OVERLOADED, "too many streams are in flight")
        else:
            self._begun.append(relay)
            relay.start(self._line_to(destination, lane), now)
        if self.gateway.draining:
            self._give_notice()

    def _destination_of(self, fields: list[Field], layout: Layout) -> "Destination":
        directory, found = self._port.directory, None
        if directory is not None and layout.is_request and layout.authority_at:
            found = directory.by_host(fields[layout.authority_at[0]][1])
        if found is None:
            raise BadMessage(NO_HOST)
        return found

    def _line_to(self, destination: "Destination", lane: Lane) -> Line:
        pool = destination.pool
        return self.lines.get(pool.dialer) or Line(self, pool.dialer, pool.room, pool.age_s, lane.books.emit)

    def relay_ended(self, relay: Relay, went_well: bool, now: float) -> None:
        del self.relays[relay]
        self.gateway.streams -= 1
        if went_well and self._waste_allowed < MOST_WASTED_STREAMS:
            self._waste_allowed += 1.0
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
            lane = self._port.destination.lane
            lane.books.emit("goaway", {"direction": lane.direction, "detail": why})
            self._leave(ENHANCE_YOUR_CALM, why)

    def stream_closed(self) -> None:
        if self._leaving and not self.streams:
            self.alarm.ring_by(0.0)  # later, since the stream's last frame may not have been written

    # Time

    def _own_due_at(self) -> float:
        limits = self.gateway.limits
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
            due = [relay for relay in self.relays if relay.exchange.deadline.due_at <= now]
            # After a pause (CPU throttling), what came in time is still in the sockets.
            for line in {relay.line for relay in due if relay.line is not None}:
                line.catch_up()
            if due or now >= self._own_due_at():
                self.catch_up()
            for relay in due:
                if relay in self.relays and relay.exchange.deadline.due_at <= now:
                    relay.expire(monotonic())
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
            if self._owes_reply and now < self._idle_since_at + self.gateway.limits.caller_idle_s:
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
        now = monotonic()
        self._port.unreadable(now)[1].fail(Cause.BAD_REQUEST, now, self.fault)
        self._leaving = False  # even after an orderly GOAWAY
        self._leave(fault.code, self.fault)
        self._linger()

    def closed(self) -> None:
        self.gateway.callers.discard(self)
        self.alarm.discard()
        self._end_relays()

    def _end_relays(self, cause: Cause = Cause.CALLER_GONE) -> None:
        if cause is Cause.CALLER_GONE:
            self.end_streams()
        for relay in list(self.relays):
            relay.fail(cause)
        for line in list(self.lines.values()):
            line.close()

    def crashed(self, error: Exception) -> None:
        self._port.destination.lane.books.emit("error", describe_crash(error))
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

    def close_if_idle(self) -> None:
        self._give_notice()

    def shut_down(self) -> None:
        if self._owes_reply:
            self._port.note_cut()
        self._leave(NO_ERROR, "")
        self._end_relays(Cause.SHUTDOWN)
        self.flush()
