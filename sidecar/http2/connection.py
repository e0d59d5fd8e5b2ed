"""What a caller's and an upstream's connection have in common: frames, settings and flow control.

- A frame that breaks RFC 9113 ends its connection, with a GOAWAY that says why.
- Frames for a stream that we have reset are dropped, since they may have been on their way.
- A read is handled in slices, so that other connections get their turn.
"""

import socket
from math import inf
from time import monotonic
from typing import Final

from sidecar.core.message.syntax import other_protocol
from sidecar.http2.compression import Decoder, Field
from sidecar.http2.frames import (
    ACK,
    CONNECTION_WINDOW,
    CONTINUATION,
    DATA,
    DEFAULT_WINDOW,
    ENABLE_PUSH,
    END_HEADERS,
    END_STREAM,
    ENHANCE_YOUR_CALM,
    FLOW_CONTROL_ERROR,
    FRAME_BYTES,
    FRAME_SIZE_ERROR,
    GARBLED,
    GOAWAY,
    HAS_PRIORITY,
    HEADER_BYTES,
    HEADER_TABLE_SIZE,
    HEADERS,
    INITIAL_WINDOW_SIZE,
    LARGEST,
    LEAST_STREAM_WINDOW,
    LOST,
    MAX_CONCURRENT_STREAMS,
    MAX_FRAME_SIZE,
    MAX_HEADER_LIST_SIZE,
    PADDED,
    PING,
    PRIORITY,
    PROTOCOL_ERROR,
    PUSH_PROMISE,
    RST_STREAM,
    SETTING,
    SETTINGS,
    STREAM_CLOSED,
    STREAM_WINDOW,
    WINDOW_UPDATE,
    WORD,
    ConnectionFault,
    read_header,
    unpadded,
    word,
)
from sidecar.http2.stream import Stream
from sidecar.http2.writer import FrameWriter
from sidecar.net.memory import SMALL_BYTES, memory
from sidecar.net.tls import TlsSession
from sidecar.net.transport import MOST_CATCH_UP_READS, resting

# A head above its limit fails alone. At this many times the limit it is not even decoded.
HEAD_TOLERANCE: Final = 4

OWN_BYTES: Final = 24 * 1024  # with HPACK's two tables
WINDOWS_SHARE: Final = 0.5  # of the memory budget, which the windows of all streams together may come to
# One read can hold thousands of frames. The clock is looked at after so many, a head counting for four.
FRAMES_UNTIMED: Final = 32
LONGEST_SLICE_S: Final = 0.001
MOST_LAST_SLICES: Final = 8


class Connection(FrameWriter):
    def __init__(self, sock: socket.socket, tls: TlsSession | None, head_limit: int) -> None:
        super().__init__(sock, tls, OWN_BYTES)
        self.head_limit = head_limit
        self.streams: dict[int, Stream] = {}
        self.waiting: dict[Stream, None] = {}  # those with data to send, the longest wait first
        self.last_id = 0  # the highest that has been opened
        self.initial_window = DEFAULT_WINDOW
        self.own_window = _affordable_window(1)  # that each stream gives the peer
        self.heard_at = 0.0
        self.most_streams = LARGEST
        self.greeted = False  # the peer's first SETTINGS has come
        self.fault = ""  # why it was given up, after which nothing more is read
        self.head_began_at: float | None = None  # of one that has come only in part
        self.most_decoded_bytes = HEAD_TOLERANCE * head_limit
        self._decoder = Decoder(self.most_decoded_bytes)
        self._unread = b""  # the beginning of a frame or, between two slices, whole frames too
        self._has_whole_frames = False
        self._unacknowledged = 0
        self._block: bytearray | None = None  # a head that is still being continued
        self._block_id = self._block_flags = 0

    # What a subclass is told

    def stream_began(self, stream_id: int, fields: list[Field], end: bool, now: float) -> None:
        raise ConnectionFault(PROTOCOL_ERROR, "it answered a stream that was never opened")

    def stream_closed(self) -> None:
        raise NotImplementedError

    def settings_changed(self) -> None:
        """The peer's have, or have first come."""

    def going_away(self, last_id: int) -> None:
        """The peer has sent GOAWAY."""

    def ping_answered(self, number: int) -> None:
        """The peer has read all that came before our ping."""

    def note_reset(self, stream: Stream) -> None:
        """We have reset it."""

    def came_after_end(self, stream_id: int, kind: int, now: float) -> None:
        """A head or data, for a stream that has closed."""

    def faulted(self, fault: ConnectionFault) -> None:
        raise NotImplementedError

    # Flow control

    def greet(self, setting: int, value: int) -> None:
        ours = {setting: value, INITIAL_WINDOW_SIZE: self.own_window, MAX_HEADER_LIST_SIZE: self.head_limit}
        self.write(SETTINGS, 0, 0, b"".join([SETTING.pack(*pair) for pair in ours.items()]))
        self.write(WINDOW_UPDATE, 0, 0, WORD.pack(CONNECTION_WINDOW - DEFAULT_WINDOW))

    def fit_window(self) -> None:
        """To the memory that there is. It grows again only with room to spare, so that it does not flap."""
        window = _affordable_window(1)
        if window >= self.own_window:
            window = max(_affordable_window(2), self.own_window)
        if window != self.own_window:
            self.own_window = window
            self.write(SETTINGS, 0, 0, SETTING.pack(INITIAL_WINDOW_SIZE, window))
            for stream in self.streams.values():
                stream.give_window_back()

    def flow_changed(self) -> None:
        if not self.blocked:
            self.read(True)
            self._pump(monotonic())

    def _pump(self, now: float) -> None:
        for stream in list(self.waiting):
            if self.blocked or self.send_window <= 0:
                return
            self._pump_stream(stream, now)

    def _pump_stream(self, stream: Stream, now: float) -> None:
        if stream.pump():
            if stream.queued:  # to the back of the line
                self.waiting[stream] = self.waiting.pop(stream)
            if stream.user is not None:
                stream.user.made_progress(now)

    # Reading

    def received(self, data: bytes, now: float) -> None:
        is_its_turn = not data
        if self._unread:
            data = self._unread + data
        at, size, self.heard_at = 0, len(data), now
        untimed, is_cut_short = FRAMES_UNTIMED, False
        slice_ends_at = 0.0 if resting and not is_its_turn else inf  # many slices in one turn would add up
        try:
            while size - at >= HEADER_BYTES and self.open and not self.fault:
                length, kind, flags, stream_id = read_header(data, at)
                end = at + HEADER_BYTES + length
                if not self.greeted and (kind != SETTINGS or flags & ACK):
                    why = other_protocol(data) or "it does not begin like HTTP/2"
                    raise ConnectionFault(PROTOCOL_ERROR, why)
                if length > FRAME_BYTES:
                    raise ConnectionFault(FRAME_SIZE_ERROR, "a frame is too large")
                if end > size:
                    break
                self._frame(kind, flags, stream_id, data[at + HEADER_BYTES : end], now)
                at = end
                untimed -= 4 if kind == HEADERS else 1
                if untimed <= 0:
                    untimed, slice_ends_at = FRAMES_UNTIMED, min(slice_ends_at, monotonic() + LONGEST_SLICE_S)
                    if is_cut_short := monotonic() > slice_ends_at:
                        break
        except ConnectionFault as fault:
            self.give_up(fault)
        self._unread = b"" if self.fault or at == size else data[at:]
        self._has_whole_frames = is_cut_short
        if is_cut_short:
            self.rest()
            return
        if not self.greeted and (why := other_protocol(self._unread)):  # an alert is shorter than any frame
            self.give_up(ConnectionFault(PROTOCOL_ERROR, why))
        if self.head_began_at is None and (self._block is not None or _begins_a_head(self._unread)):
            self.head_began_at = now

    def end_rest(self) -> None:
        super().end_rest()
        self.received(b"", monotonic())

    def catch_up(self, reads: int = MOST_CATCH_UP_READS) -> None:
        if self.open and self._has_whole_frames:  # the socket's end must not overtake those
            self.received(b"", monotonic())
        else:
            super().catch_up(reads)

    def held_bytes(self) -> int:
        unread = len(self._unread) if self._has_whole_frames else 0
        return super().held_bytes() + unread + (0 if self._block is None else len(self._block))

    def _frame(self, kind: int, flags: int, stream_id: int, payload: bytes, now: float) -> None:
        if self._block is not None:
            self._continue_head(self._block, kind, flags, stream_id, payload, now)
        elif kind == HEADERS and stream_id:
            if flags & HAS_PRIORITY:
                _check_dependency(stream_id, payload[1:] if flags & PADDED else payload)
            if flags & (PADDED | HAS_PRIORITY):
                payload = unpadded(payload, flags, 5 if flags & HAS_PRIORITY else 0)
            if flags & END_HEADERS:
                self._fields(stream_id, flags, payload, now)
            else:
                self._block, self._block_id, self._block_flags = bytearray(payload), stream_id, flags
        elif kind == DATA:
            self._data(stream_id, flags, payload, now)
        elif kind == WINDOW_UPDATE:
            self._window_update(stream_id, word(payload) & LARGEST, now)
        elif kind == RST_STREAM:
            code = word(payload)
            if stream := self._stream(stream_id):
                self.end_stream(stream, code, now)
        elif kind == SETTINGS and not stream_id and len(payload) % 6 == 0 and not (flags & ACK and payload):
            if not flags & ACK:
                self._settings(payload, now)
        elif kind == PING and not stream_id and len(payload) == 8:
            if flags & ACK:
                self.ping_answered(int.from_bytes(payload))
            else:
                self.write(PING, ACK, 0, payload)
        elif kind == GOAWAY and not stream_id and len(payload) >= 8:
            self.going_away(word(payload[:4]) & LARGEST)
        elif kind == PRIORITY and stream_id and len(payload) == 5:
            _check_dependency(stream_id, payload)
        elif kind <= CONTINUATION:
            misplaced = kind in (HEADERS, PUSH_PROMISE, CONTINUATION) or (kind == PRIORITY) != bool(stream_id)
            raise ConnectionFault(PROTOCOL_ERROR if misplaced else FRAME_SIZE_ERROR, "a frame is not valid")

    def _stream(self, stream_id: int) -> Stream | None:
        """None if it has closed."""
        stream = self.streams.get(stream_id)
        if stream is None and (stream_id > self.last_id or not stream_id & 1):
            raise ConnectionFault(PROTOCOL_ERROR, "a frame is for a stream that was never opened")
        return stream

    def _continue_head(
        self, block: bytearray, kind: int, flags: int, stream_id: int, payload: bytes, now: float
    ) -> None:
        if kind != CONTINUATION or stream_id != self._block_id:
            raise ConnectionFault(PROTOCOL_ERROR, "a head was interrupted")
        block += payload
        if len(block) > self.most_decoded_bytes:
            raise ConnectionFault(ENHANCE_YOUR_CALM, "a head is far above the limit on its size")
        if flags & END_HEADERS:
            self._block = None
            self._fields(stream_id, self._block_flags, bytes(block), now)

    def _fields(self, stream_id: int, flags: int, block: bytes, now: float) -> None:
        fields = self._decoder.decode(block)  # even for a closed stream, to keep the table in step
        if stream_id > self.last_id and stream_id & 1:
            self.stream_began(stream_id, fields, bool(flags & END_STREAM), now)
        elif (stream := self._stream(stream_id)) is not None:
            self._note_end(stream, flags)
            if stream.user is not None:
                stream.user.got_fields(fields, now)
        else:
            self.came_after_end(stream_id, HEADERS, now)
        self.head_began_at = None

    def _data(self, stream_id: int, flags: int, payload: bytes, now: float) -> None:
        stream, size = self._stream(stream_id), len(payload)
        self._unacknowledged += size
        if self._unacknowledged >= CONNECTION_WINDOW // 16:
            self.write(WINDOW_UPDATE, 0, 0, WORD.pack(self._unacknowledged))
            self._unacknowledged = 0
        data = unpadded(payload, flags) if flags & PADDED else payload
        if stream is None:
            self.came_after_end(stream_id, DATA, now)
        else:
            if size > SMALL_BYTES:
                self.fit_window()
            stream.unacknowledged += size
            if stream.unacknowledged > STREAM_WINDOW:
                raise ConnectionFault(FLOW_CONTROL_ERROR, "it sent more than its window")
            self._note_end(stream, flags)
            if stream.user is not None:
                stream.user.got_data(data, now)

    def _note_end(self, stream: Stream, flags: int) -> None:
        if stream.got_end:
            raise ConnectionFault(STREAM_CLOSED, "a frame follows the end of its stream")
        if flags & END_STREAM:
            stream.got_end = True
            if stream.sent_end:
                stream.close()

    def _window_update(self, stream_id: int, increment: int, now: float) -> None:
        if not increment:
            raise ConnectionFault(PROTOCOL_ERROR, "a window grew by nothing")
        if not stream_id:
            self.send_window = _grown(self.send_window, increment)
            if self.send_window <= increment:  # otherwise it was not this window that held anything back
                self._pump(now)
        elif (stream := self._stream(stream_id)) is not None:
            stream.send_window += increment
            if stream.send_window <= LARGEST:
                self._pump_stream(stream, now)
                return
            user = stream.user
            stream.reset(FLOW_CONTROL_ERROR)
            if user is not None:
                user.got_reset(FLOW_CONTROL_ERROR, now)

    def _settings(self, payload: bytes, now: float) -> None:
        window = self.initial_window
        for setting, value in SETTING.iter_unpack(payload):
            if setting == INITIAL_WINDOW_SIZE:
                window = _grown(0, value)
            elif setting == MAX_CONCURRENT_STREAMS:
                self.most_streams = value
            elif setting == HEADER_TABLE_SIZE:
                self._encoder.limit_table(value)
            elif (setting == ENABLE_PUSH and value > 1) or (
                setting == MAX_FRAME_SIZE and not FRAME_BYTES <= value < 2**24
            ):
                raise ConnectionFault(PROTOCOL_ERROR, "a setting is out of range")
        growth, self.initial_window, self.greeted = window - self.initial_window, window, True
        self.write(SETTINGS, ACK, 0, b"")
        if growth:
            for stream in self.streams.values():
                stream.send_window = _grown(stream.send_window, growth)
            self._pump(now)
        self.settings_changed()

    # Ending

    def forget(self, stream: Stream) -> None:
        del self.streams[stream.id]
        self.stream_closed()

    def end_stream(self, stream: Stream, code: int, now: float) -> None:
        """The peer has reset it, or gone."""
        user, stream.user = stream.user, None
        stream.close()
        if user is not None:
            user.got_reset(code, now)

    def end_streams(self) -> None:
        for stream in list(self.streams.values()):
            try:
                self.end_stream(stream, GARBLED if self.fault else LOST, monotonic())
            except Exception as error:
                self.crashed(error)

    def give_up(self, fault: ConnectionFault) -> None:
        self.fault = str(fault)
        self.faulted(fault)

    def ended(self, broken: bool) -> None:
        while self.open and self._has_whole_frames and not broken:  # its last replies may be among them
            self.received(b"", monotonic())
        self.drop()

    def write_failed(self) -> None:
        for _ in range(MOST_LAST_SLICES):  # a GOAWAY or a last reply may be waiting
            self.catch_up()
        self.drop()


def _begins_a_head(unread: bytes) -> bool:
    return len(unread) > 3 and unread[3] == HEADERS


def _affordable_window(room: int) -> int:
    window = STREAM_WINDOW
    while window > LEAST_STREAM_WINDOW and (
        memory.is_tight or room * window * memory.streams > WINDOWS_SHARE * memory.budget
    ):
        window //= 4
    return window


def _check_dependency(stream_id: int, priority: bytes) -> None:
    if int.from_bytes(priority[:4]) & LARGEST == stream_id:
        raise ConnectionFault(PROTOCOL_ERROR, "a stream depends on itself")


def _grown(window: int, growth: int) -> int:
    if window + growth > LARGEST:
        raise ConnectionFault(FLOW_CONTROL_ERROR, "a window grew too large")
    return window + growth
