"""Gathers the frames that one connection has to send, and writes them together at the end of the turn.

A peer that does not read is not read either, so what it provokes cannot pile up.
"""

import socket
from typing import Final

from sidecar.http2.compression import Encoder, Field
from sidecar.http2.frames import (
    CONTINUATION,
    DATA,
    DEFAULT_WINDOW,
    END_HEADERS,
    END_STREAM,
    FRAME_BYTES,
    GOAWAY,
    HEADERS,
    WORD,
    header,
)
from sidecar.net.alarm import schedule
from sidecar.net.tls import TlsSession
from sidecar.net.transport import Transport, batch

MOST_BACKLOG_BYTES: Final = 1024 * 1024
# Only writing shows that the socket is full. Data alone must never fill the backlog: two peers that each
# stopped reading the other would never start again.
MOST_UNFLUSHED_BYTES: Final = MOST_BACKLOG_BYTES // 4


class FrameWriter(Transport):
    def __init__(self, sock: socket.socket, tls: TlsSession | None, own_bytes: int) -> None:
        super().__init__(sock, tls, own_bytes)
        self.send_window = DEFAULT_WINDOW
        self.data_bytes = 0  # written since the owner last cleared this
        self._encoder = Encoder()
        self._frames: list[bytes] = []
        self._unflushed = 0  # bytes of data among them

    def write(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        frames = self._frames
        if not frames:
            batch.writers.append(self)
            if not schedule.is_watched:
                schedule.wake()
        frames.append(header(kind, flags, stream_id, len(payload)))
        frames.append(payload)

    def write_data(self, stream_id: int, data: bytes, end: bool) -> None:
        self.write(DATA, END_STREAM if end else 0, stream_id, data)
        self.send_window -= len(data)
        self.data_bytes += len(data)
        self._unflushed += len(data)
        if self._unflushed > MOST_UNFLUSHED_BYTES:
            self.flush()

    def write_fields(self, stream_id: int, fields: list[Field], end: bool) -> None:
        block, kind, flags = self._encoder.encode(fields), HEADERS, END_STREAM if end else 0
        while len(block) > FRAME_BYTES:
            self.write(kind, flags, stream_id, block[:FRAME_BYTES])
            block, kind, flags = block[FRAME_BYTES:], CONTINUATION, 0
        self.write(kind, flags | END_HEADERS, stream_id, block)

    def write_goaway(self, last_id: int, code: int, why: str) -> None:
        self.write(GOAWAY, 0, 0, WORD.pack(last_id) + WORD.pack(code) + why.encode())

    def flush(self) -> None:
        if self._frames:
            if self.open:
                if self._outbox:
                    self._frames.insert(0, self._outbox)
                self._outbox = b"".join(self._frames)
            self._frames.clear()
            self._unflushed = 0
        super().flush()
        if self.blocked and self.is_clogged:
            self.read(False)

    @property
    def is_clogged(self) -> bool:
        return self.unsent_bytes() > MOST_BACKLOG_BYTES
