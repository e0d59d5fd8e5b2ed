"""One connection, with batched reads and writes, and every way of ending it.

A pass of the loop reads every ready socket, then handles all that it read, then writes all that resulted.
Each stage runs from a warm cache, and a peer is woken once for many messages.
Any other event calls `catch_up` first, so batching never changes the order of events.
"""

import asyncio
import os
import socket
import struct
from contextlib import suppress
from time import monotonic
from typing import cast

from sidecar.net.tls import TlsSession

# A longer batch would make its clock, and so the budgets that it forwards, stale.
MOST_BATCHED_READS = 64
# More is handled or written at once, so that backpressure is felt before the next read.
MOST_BATCHED_BYTES = 16 * 1024
MOST_SALVAGED_BYTES = 1024 * 1024

_LINGER_ZERO = struct.pack("ii", 1, 0)
_reads: list[tuple["Link", bytes]] = []
_writers: list["Link"] = []
_scheduled = False


def catch_up() -> None:
    """Handle what has been read, and write what is to be sent."""
    now = monotonic()
    for link, data in _reads:
        try:
            link.received(data, now)
        except Exception as error:
            link.crashed(error)
    _reads.clear()
    for link in _writers:
        link.flush()
    _writers.clear()


def _schedule() -> None:
    global _scheduled
    _scheduled = True
    asyncio.get_running_loop().call_soon(_end_of_pass)


def _end_of_pass() -> None:
    global _scheduled
    try:
        catch_up()
    finally:
        _scheduled = False


class Link(asyncio.Protocol):
    __slots__ = ("transport", "tls", "outbox", "written", "blocked", "reading")

    transport: asyncio.Transport

    def __init__(self, tls: TlsSession | None = None) -> None:
        self.tls = tls
        self.outbox = b""
        self.written = False  # bytes have gone to the socket since the owner last cleared this
        self.blocked = False  # the peer is not taking what is written
        self.reading = True

    def received(self, data: bytes, now: float) -> None:
        raise NotImplementedError

    def crashed(self, error: Exception) -> None:
        """`received` has raised. This must not."""
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        _reads.append((self, data))
        if not _scheduled:
            _schedule()
        if len(data) > MOST_BATCHED_BYTES or len(_reads) == MOST_BATCHED_READS:
            catch_up()

    def send(self, data: bytes) -> None:
        self.outbox += data
        _writers.append(self)
        if not _scheduled:
            _schedule()

    def flush(self) -> None:
        data = self.outbox
        if data:
            self.outbox = b""
            if not self.transport.is_closing():
                self.written = True
                self.transport.write(data if self.tls is None else self.tls.encrypt(data))

    def unsent_bytes(self) -> int:
        return len(self.outbox) + self.transport.get_write_buffer_size()

    def read(self, reading: bool) -> None:
        """Start or stop reading."""
        if not reading:
            self.transport.pause_reading()
        elif not self.reading:
            self.transport.resume_reading()
        self.reading = reading

    def end_writing(self) -> None:
        """Half-close, once everything has been sent."""
        self.flush()
        if not self.transport.is_closing():
            self.transport.write_eof()

    def close(self, within_s: float) -> None:
        """Send what is left, if the peer takes it in time. The transport alone would wait for ever."""
        self.flush()
        if self.transport.get_write_buffer_size():
            asyncio.get_running_loop().call_later(within_s, self.transport.abort)
        self.transport.close()

    def drop(self) -> None:
        """Close now, and send nothing more."""
        self.outbox = b""
        self.transport.abort()

    def reset(self) -> None:
        """Close so that the peer gets an error, never an end that it could take for the message's."""
        self.flush()
        if not self.transport.is_closing():
            self._socket().setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_ZERO)
        self.drop()

    def was_reset(self) -> bool:
        """Ask at an end of file: libuv reports one for a reset that follows data closely."""
        return bool(self._socket().getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def salvage(self) -> bytes:
        """What is in the socket after a failed write closed the transport. Call in `connection_lost`."""
        with suppress(OSError):
            return os.read(self._socket().fileno(), MOST_SALVAGED_BYTES)
        return b""

    def _socket(self) -> socket.socket:
        return cast(socket.socket, self.transport.get_extra_info("socket"))
