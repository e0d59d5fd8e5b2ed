"""One stream of one connection: what it may send, what waits to be sent, and what it lets the peer send.

- Data waits here, not in the socket's backlog, while either window or the socket is full.
- The peer gets its window back only as its data is passed on. So a stream holds at most one window.
- A stream is closed once both ends have ended, or either has reset it. Its connection then forgets it.
"""

from typing import TYPE_CHECKING, Protocol

from sidecar.http2.compression import Field
from sidecar.http2.frames import FRAME_BYTES, LEAST_STREAM_WINDOW, PING, RST_STREAM, WINDOW_UPDATE, WORD
from sidecar.net.memory import Charge

if TYPE_CHECKING:
    from sidecar.http2.connection import Connection


class StreamUser(Protocol):
    def got_fields(self, fields: list[Field], now: float) -> None: ...

    def got_data(self, data: bytes, now: float) -> None: ...

    def got_reset(self, code: int, now: float) -> None: ...

    def made_progress(self, now: float) -> None:
        """Some of what waited has gone."""


class Stream:
    # Most streams never change these, so they do not pay for setting them.
    queued = 0
    _queue: bytearray | None = None
    _ends = False  # the end of the stream waits behind the queue
    _trailers: list[Field] | None = None
    _closes_once_sent = False
    _charge: Charge | None = None
    _passed_on = 0  # of the unacknowledged bytes, too few to be worth a frame

    def __init__(self, connection: "Connection", stream_id: int) -> None:
        self.connection = connection
        self.id = stream_id
        self.user: StreamUser | None = None
        self.send_window = connection.initial_window
        self.unacknowledged = 0  # bytes received, for which the peer has not got its window back
        self.got_end = self.sent_end = self.closed = False
        connection.streams[stream_id] = self

    def send_fields(self, fields: list[Field], end: bool) -> None:
        if self.queued:
            self._trailers = fields
        elif not self.closed:
            self.connection.write_fields(self.id, fields, end)
            if end:
                self._ended_sending()

    def send_data(self, data: bytes, end: bool) -> None:
        connection, size = self.connection, len(data)
        if self.closed or not (size or end):
            return
        if not self.queued and (not size or size <= self._allowance()):
            self._write(data, end)
            return
        if self._queue is None:
            self._queue = bytearray()
        self._queue += data
        self.queued += size
        self._ends = end
        connection.waiting[self] = None
        self.pump()

    def pump(self) -> bool:
        """Send what may now be sent. Return whether there was any."""
        queue, before = self._queue, self.queued
        while queue and (size := min(self._allowance(), self.queued)) > 0:
            data = bytes(queue[:size])
            del queue[:size]
            self.queued -= size
            self._write(data, self._ends and not self.queued)
        if before and not self.queued:
            self.connection.waiting.pop(self, None)
            if self._trailers is not None:
                self.send_fields(self._trailers, True)
        self._recharge()
        return self.queued < before

    def _recharge(self) -> None:
        """Its request has already been charged for the least window."""
        self._charge = (
            Charge(self.queued - LEAST_STREAM_WINDOW) if self.queued > LEAST_STREAM_WINDOW else None
        )

    def acknowledge(self, still_held: int) -> None:
        """Give the peer its window back, but for the bytes that have yet to be passed on."""
        self._passed_on = self.unacknowledged - still_held
        self.give_window_back()

    def give_window_back(self) -> None:
        passed_on = self._passed_on
        if passed_on >= self.connection.own_window // 4 and not (self.got_end or self.closed):
            self.unacknowledged, self._passed_on = self.unacknowledged - passed_on, 0
            self.connection.write(WINDOW_UPDATE, 0, self.id, WORD.pack(passed_on))

    def discard_queue(self) -> None:
        if self.queued:
            self.queued, self._queue, self._trailers, self._charge = 0, None, None, None
            self.connection.waiting.pop(self, None)

    def reset(self, code: int) -> None:
        """Let go of it, and tell the peer if it is still open."""
        self.user = None
        if not self.closed:
            self.connection.write(RST_STREAM, 0, self.id, WORD.pack(code))
            self.connection.note_reset(self)
            self.close()

    def close_once_sent(self) -> None:
        """The reply is whole, so the caller need send no more of its request (RFC 9113, 8.1)."""
        self.user = None
        self._closes_once_sent = True
        if self.sent_end and not self.closed:
            self._stop_peer()

    def _stop_peer(self) -> None:
        """It is reset once the ping is answered. curl 7 drops a reply that it reads together with a reset."""
        self.connection.write(PING, 0, 0, self.id.to_bytes(8))

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.discard_queue()
            self.connection.forget(self)

    def _allowance(self) -> int:
        connection = self.connection
        return 0 if connection.blocked else min(min(self.send_window, connection.send_window), FRAME_BYTES)

    def _write(self, data: bytes, end: bool) -> None:
        self.send_window -= len(data)
        self.connection.write_data(self.id, data, end)
        if end:
            self._ended_sending()

    def _ended_sending(self) -> None:
        self.sent_end = True
        if self.got_end:
            self.close()
        elif self._closes_once_sent:
            self._stop_peer()
