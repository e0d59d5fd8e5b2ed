"""One connection: batched reads and writes, backpressure, and every way of ending it.

asyncio's own transports cost more for each request, and a task for each connection. They also close
when a write fails, which loses a reply (a 413) that is already in the socket, and report a reset that
follows data closely as an orderly close.
"""

import asyncio
import fcntl
import mmap
import socket
import struct
import termios
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Final

from sidecar.net.alarm import soon
from sidecar.net.poller import READABLE, WRITABLE, poller
from sidecar.net.tls import TlsSession

READ_BYTES: Final = 120 * 1024  # from 128 KiB, malloc maps fresh pages for every read
BULK_BYTES: Final = 16 * 1024
MOST_CATCH_UP_READS: Final = 64
CLOSE_WITHIN_S: Final = 30.0

_LINGER_ZERO: Final = struct.pack("ii", 1, 0)
_buffer: Final = mmap.mmap(-1, READ_BYTES)  # a slice of this is bytes, in one copy


class Batch:
    """The transports that have something to send. While it is open, they wait for each other."""

    def __init__(self) -> None:
        self.is_open = False
        self.writers: list[Transport] = []

    def flush(self) -> None:
        if self.writers:
            for transport in self.writers:
                transport.flush()
            self.writers.clear()


batch: Final = Batch()
transports: Final[dict[int, "Transport"]] = {}


class Transport:
    __slots__ = (
        *(
            "_socket",
            "_recv_into",
            "_send",
            "_in_bulk",
            "tls",
            "open",
            "_outbox",
            "written",
            "reading",
            "blocked",
        ),
        *("at_eof", "_broken", "_backlog", "_events", "_when_sent", "answered", "address", "_client_end"),
    )

    def __init__(self, sock: socket.socket, tls: TlsSession | None = None) -> None:
        self._socket = sock
        self._recv_into, self._send = sock.recv_into, sock.send
        self._in_bulk = False
        self.tls = tls
        self.open = True
        self._outbox = b""  # what this turn has to send
        self.written = False  # bytes have gone to the socket since the owner last cleared this
        self.reading = True
        self.blocked = False  # the socket has not taken everything
        self.at_eof = False  # no more will come
        self.answered = False  # the peer has replied to a request on it
        self.address = ""  # of an upstream whose name has several
        self._client_end = ""
        self._broken = False
        self._backlog = b""
        self._when_sent: Callable[[], None] | None = None
        self._events = READABLE
        poller.register(sock.fileno(), READABLE)
        transports[sock.fileno()] = self

    # What a subclass is told

    def received(self, data: bytes, now: float) -> None:
        raise NotImplementedError

    def ended(self, broken: bool) -> None:
        """No more will come. `broken`: by a reset or an error. That may follow an orderly end."""
        raise NotImplementedError

    def flow_changed(self) -> None:
        """`blocked` has."""
        raise NotImplementedError

    def closed(self) -> None:
        raise NotImplementedError

    def crashed(self, error: Exception) -> None:
        """One of the above has raised. This must not."""
        raise NotImplementedError

    def client_end(self, is_ours: bool) -> str:
        """The address and port from which the connection was made. Without NAT, both ends agree on it."""
        if not self._client_end:
            with suppress(OSError):
                end = self._socket.getsockname() if is_ours else self._socket.getpeername()
                self._client_end = f"{end[0]} {end[1]}".removeprefix("::ffff:") if end else ""
        return self._client_end

    # Reading

    def fetch(self) -> bytes | None:
        """Empty at the end of input. None if nothing has come."""
        try:
            # Memory of its own saves a copy if much is coming, and is mostly waste if not.
            data = self._socket.recv(READ_BYTES) if self._in_bulk else _buffer[: self._recv_into(_buffer)]
            self._in_bulk = len(data) > BULK_BYTES
            return data if self.tls is None else self._decrypted(self.tls, data)
        except BlockingIOError:
            return None
        except OSError:
            self._broken = True
            return b""

    def _decrypted(self, tls: TlsSession, records: bytes) -> bytes | None:
        data = tls.decrypt(records)
        if data and tls.ended:  # the peer may wait for us to close, so the socket would never say so
            soon(partial(self._guarded, self.end_input))
        return data

    def catch_up(self, reads: int = MOST_CATCH_UP_READS) -> None:
        """Send what can be sent, and handle what has come, without waiting for a turn."""
        if self._backlog:
            self._send_backlog()
        for _ in range(reads):
            data = self.fetch() if self.open and self.reading and not self.at_eof else None
            if data:
                self.received(data, monotonic())
                continue
            if data is not None:
                self.end_input()
            return

    def end_input(self) -> None:
        if self.open:
            self.at_eof = True
            self._watch()
            self.ended(self._broken)

    def read(self, reading: bool) -> None:
        """Start or stop reading."""
        if reading is not self.reading:
            self.reading = reading
            self._watch()

    # Writing

    def send(self, data: bytes) -> None:
        self._outbox += data
        if batch.is_open:
            batch.writers.append(self)
        else:
            self.flush()

    def flush(self) -> None:
        data = self._outbox
        if not data:
            return
        self._outbox = b""
        self.written = True
        if self.tls is not None:
            data = self.tls.encrypt(data)
        if self.blocked:
            self._backlog += data
            return
        try:
            sent = self._send(data)
        except OSError as error:
            sent = self._taken_despite(error, data)
        if sent < len(data):
            self._keep_back(data[sent:])

    def backlog_bytes(self) -> int:
        """Those that the socket would not take."""
        return len(self._backlog)

    def unsent_bytes(self) -> int:
        return len(self._outbox) + len(self._backlog)

    def undelivered_bytes(self) -> int:
        """With those in the kernel, which are lost if the peer writes after our close, or the pod goes."""
        try:
            queued: int = struct.unpack("i", fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))[0]
            if queued:
                self._socket.getpeername()  # which fails after a reset, when the count means nothing
        except (OSError, ValueError):
            queued = 0
        return self.unsent_bytes() + queued

    def _send_backlog(self) -> None:
        try:
            sent = self._send(self._backlog)
        except OSError as error:
            sent = self._taken_despite(error, self._backlog)
        self._keep_back(self._backlog[sent:])

    def _taken_despite(self, error: OSError, data: bytes) -> int:
        if isinstance(error, BlockingIOError):
            return 0
        # The peer takes no more, but what it has already sent is still there to read.
        if not self._broken and self.open:
            self._broken = True
            soon(partial(self._guarded, self.write_failed))
        return len(data)

    def write_failed(self) -> None:
        if self.at_eof:
            self.end_input()

    def _keep_back(self, backlog: bytes) -> None:
        self._backlog = backlog
        if self.blocked is not bool(backlog):
            self.blocked = not self.blocked
            self._watch()
            if not backlog and self._when_sent is not None:
                self._once_sent(self._when_sent)
            if self.open:
                self._guarded(self.flow_changed)

    def _guarded(self, event: Callable[[], None]) -> None:
        try:
            event()
        except Exception as error:
            self.crashed(error)

    def _watch(self) -> None:
        events = (READABLE if self.reading and not self.at_eof else 0) | (WRITABLE if self.blocked else 0)
        if events == self._events or not self.open:
            return
        if not events:  # epoll would go on reporting a hang-up
            poller.unregister(self._socket.fileno())
        elif self._events:
            poller.modify(self._socket.fileno(), events)
        else:
            poller.register(self._socket.fileno(), events)
        self._events = events

    # Ending

    def end_writing(self) -> None:
        """Half-close, once everything has been sent."""
        self._once_sent(self._shut_down)

    def close(self) -> None:
        """Once everything has been sent, if the peer takes it in time."""
        self._once_sent(self.drop)
        if self.open:
            self.read(False)
            asyncio.get_running_loop().call_later(CLOSE_WITHIN_S, self.reset)

    def reset(self) -> None:
        """Close so that the peer gets an error, never an end that it could take for the message's."""
        self.flush()
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_ZERO)
        self.drop()

    def drop(self) -> None:
        """Close now, and send nothing more."""
        if self.open:
            self._let_go(closing=True)

    def release(self) -> socket.socket:
        """End as by `drop`, but leave the socket open for another transport."""
        self._let_go(closing=False)
        return self._socket

    def _let_go(self, closing: bool) -> None:
        self.open = False
        if self._events:
            poller.unregister(self._socket.fileno())
        del transports[self._socket.fileno()]
        if closing:
            self._socket.close()
        self._outbox = self._backlog = b""
        self._when_sent = None
        self.closed()

    def _once_sent(self, action: Callable[[], None]) -> None:
        self.flush()
        self._when_sent = action if self._backlog else None
        if not self._backlog:
            action()

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
