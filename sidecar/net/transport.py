"""One connection: batched reads and writes, backpressure, and every way of ending it.

asyncio's own transports cost more for each request, and a task for each connection. They also close
when a write fails, which loses a reply (a 413) that is already in the socket, and report a reset that
follows data closely as an orderly close.
"""

import asyncio
import fcntl
import mmap
import os
import socket
import struct
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic, thread_time
from typing import Final

from sidecar.net.alarm import schedule, soon
from sidecar.net.footprint import Metered, rounds
from sidecar.net.memory import SMALL_BYTES, memory
from sidecar.net.poller import READABLE, WRITABLE, has_input, poller
from sidecar.net.tls import TLS_BUFFER_BYTES, TLS_SESSION_BYTES, TlsSession

READ_BYTES: Final = 120 * 1024
LARGE_READ_BYTES: Final = 360 * 1024  # while only a few connections are busy
FEW_BUSY: Final = 4  # with more, such reads would push each other out of the cache
BULK_BYTES: Final = 16 * 1024
NOTABLE_BYTES: Final = 8 * 1024  # in one read or write, after which the socket's buffers are measured
OWN_BYTES: Final = 3 * 1024  # with half of an ordinary request
# Tiny chunks make a read dear. So reads start smaller, and grow only while they are quickly handled.
FIRST_READ_BYTES: Final = 16 * 1024
LEAST_READ_BYTES: Final = 4 * 1024
LONGEST_READ_S: Final = 0.001
MOST_CATCH_UP_READS: Final = 64
LONGEST_CATCH_UP_S: Final = 0.002  # of CPU time, so that a pause in the middle does not end it
CLOSE_WITHIN_S: Final = 30.0

# These cost less to call than a socket's own methods.
_read: Final = os.read
_write: Final = os.write
_LINGER_ZERO: Final = struct.pack("ii", 1, 0)
_buffer: Final = mmap.mmap(-1, LARGE_READ_BYTES, mmap.MAP_PRIVATE)  # a slice of this is bytes, in one copy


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
resting: Final[deque["Transport"]] = deque()
newcomers: Final[deque["Transport"]] = deque()


def _as_text(end: tuple[object, ...]) -> str:
    return f"{end[0]} {end[1]}".removeprefix("::ffff:")


class Transport(Metered):
    __slots__ = (
        *("_descriptor", "_read_bytes", "fetched", "tls", "open", "_outbox", "written"),
        *("reading", "is_resting", "blocked", "at_eof", "_broken", "_backlog", "_events"),
        *("_when_sent", "answered", "address", "_client_end", "_has_yielded"),
    )

    def __init__(
        self, sock: socket.socket, tls: TlsSession | None = None, own_bytes: int = OWN_BYTES
    ) -> None:
        super().__init__(sock, own_bytes if tls is None else own_bytes + TLS_SESSION_BYTES)
        self._read_bytes = FIRST_READ_BYTES
        self.is_resting = self._has_yielded = False
        self.fetched: bytes | None = None  # in this turn, and not yet handled
        self._descriptor = sock.fileno()  # -1 once it has closed, since another may then get the number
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
        poller.register(self._descriptor, READABLE)
        transports[self._descriptor] = self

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
        """The address and port from which the connection was made. Without NAT, both ends agree on it.

        A machine may use one port for connections to different places, so within one the other end is added.
        """
        if not self._client_end:
            with suppress(OSError):
                ours, theirs = self._socket.getsockname(), self._socket.getpeername()
                client, server = (ours, theirs) if is_ours else (theirs, ours)
                if client:
                    self._client_end = _as_text(client)
                    if client[0] == server[0] or self._client_end.startswith("127."):
                        self._client_end += f" {_as_text(server)}"
        return self._client_end

    # Reading

    def fetch(self) -> bytes | None:
        """Empty at the end of input. None if nothing has come."""
        try:
            size = min(self._read_bytes, BULK_BYTES) if memory.is_tight else self._read_bytes
            if size <= BULK_BYTES or self._last_read_bytes > BULK_BYTES:
                data = _read(self._descriptor, size)
            else:  # so much memory of its own would be mostly waste
                data = _buffer[: self._socket.recv_into(_buffer, size)]
            self._last_read_bytes = len(data)
            if len(data) > (SMALL_BYTES if self._is_held else NOTABLE_BYTES):
                self.note_bulk(len(data))
            elif self._is_unread:
                self.measure()
            return data if self.tls is None else self._decrypted(self.tls, data)
        except BlockingIOError:
            return None
        except OSError:
            self._broken = True
            return b""

    def took(self, seconds: float, size: int) -> None:
        """To handle a read of this size."""
        if seconds > LONGEST_READ_S:
            self._read_bytes = max(size // 4, LEAST_READ_BYTES)
        if seconds > LONGEST_READ_S or (4 * seconds > LONGEST_READ_S and size <= BULK_BYTES):
            self.rest()
        elif 4 * seconds < LONGEST_READ_S and 2 * size >= self._read_bytes:
            most = LARGE_READ_BYTES if len(rounds.busy.members) <= FEW_BUSY else READ_BYTES
            self._read_bytes = min(4 * self._read_bytes, most)

    def rest(self, goes_first: bool = False) -> None:
        """It is dear, so it is not read until its turn among those that are."""
        if self.open and not self.is_resting:
            self.is_resting = True
            self._watch()
            (resting.appendleft if goes_first else resting.append)(self)
            if not schedule.is_watched:
                schedule.wake()

    def yields_as_newcomer(self) -> bool:
        """In a crowd, a new caller's first read waits for its turn among those of other new callers."""
        if not self._is_unread or self._has_yielded:
            return False
        self._has_yielded = self.is_resting = True
        self._watch()
        newcomers.append(self)
        return True

    def end_rest(self) -> None:
        self.is_resting = False
        self._watch()

    def note_bulk(self, size: int) -> None:
        if self.tls is not None and not self.tls.has_carried_bulk:
            self.tls.has_carried_bulk = True
            self._own_bytes += TLS_BUFFER_BYTES
        super().note_bulk(size)

    def _decrypted(self, tls: TlsSession, records: bytes) -> bytes | None:
        data = tls.decrypt(records)
        if data and tls.ended:
            self.report_end_of_tls()
        return data

    def report_end_of_tls(self) -> None:
        """If it came behind data. The peer may wait for us to close, so the socket would never say so."""
        if self.tls is not None and self.tls.ended:
            soon(partial(self._guarded, self._end_if_reading))

    def _end_if_reading(self) -> None:
        if self.reading and not self.at_eof:
            self.end_input()

    def catch_up(self, reads: int = MOST_CATCH_UP_READS) -> None:
        """Send what can be sent, and handle what has come, without waiting for a turn."""
        if self._backlog:
            self._send_backlog()
        ends_at = inf
        for _ in range(reads):
            data, self.fetched = self.fetched, None
            if data is None and self.open and self.reading and not self.at_eof:
                data = self.fetch() if has_input(self._descriptor) else None
            if data is None or not self.open:
                return
            if not data:
                self.end_input()
                return
            ends_at = min(ends_at, thread_time() + LONGEST_CATCH_UP_S)
            self.received(data, monotonic())
            if thread_time() > ends_at:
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
            if reading:
                self.report_end_of_tls()
            else:
                self.measure()

    # Writing

    def send(self, data: bytes) -> None:
        self._outbox = self._outbox + data if self._outbox else data  # compiled, `+` always copies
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
        self.write_to_socket(data if self.tls is None else self.tls.encrypt(data))

    def write_to_socket(self, data: bytes) -> None:
        if self.blocked:
            self._backlog += data
            self.measure()
            return
        try:
            sent = _write(self._descriptor, data)
        except OSError as error:
            sent = self._taken_despite(error, data)
        self._sent_bytes += sent
        if sent < len(data):
            self._keep_back(data[sent:])
        elif sent > NOTABLE_BYTES:
            self.note_bulk(sent)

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
            sent = _write(self._descriptor, self._backlog)
        except OSError as error:
            sent = self._taken_despite(error, self._backlog)
        self._sent_bytes += sent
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
        self.measure()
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
        reads = self.reading and not (self.at_eof or self.is_resting)
        events = (READABLE if reads else 0) | (WRITABLE if self.blocked else 0)
        if events == self._events or not self.open:
            return
        if not events:  # epoll would go on reporting a hang-up
            poller.unregister(self._descriptor)
        elif self._events:
            poller.modify(self._descriptor, events)
        else:
            poller.register(self._descriptor, events)
        self._events = events

    # Memory

    def held_bytes(self) -> int:
        return len(self._backlog)

    def is_being_read(self) -> bool:
        return self.reading

    def end_stall(self) -> None:
        self._guarded(self.make_way)

    def make_way(self) -> None:
        """It has held memory for too long, and there is too little."""
        self._lose()

    def vanished(self) -> None:
        self._guarded(self._lose)

    def _lose(self) -> None:
        self._broken = True
        self._set_linger_zero()
        self.end_input()
        self.drop()

    # Ending

    def end_writing(self) -> None:
        """Half-close, once everything has been sent."""
        self.end_tls()
        self._once_sent(self._shut_down)

    def end_tls(self) -> None:
        """Without this, a peer takes the close for a cut."""
        self.flush()
        if self.tls is not None and self.open and (record := self.tls.closing_record()):
            self.write_to_socket(record)

    def close(self) -> None:
        """Once everything has been sent, if the peer takes it in time."""
        self._once_sent(self.drop)
        if self.open:
            self.read(False)
            asyncio.get_running_loop().call_later(CLOSE_WITHIN_S, self.reset)

    def reset(self) -> None:
        """Close so that the peer gets an error, never an end that it could take for the message's."""
        self.flush()
        self._set_linger_zero()
        self.drop()

    def _set_linger_zero(self) -> None:
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_ZERO)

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
            poller.unregister(self._descriptor)
        del transports[self._descriptor]
        self._descriptor = -1
        self.leave_account()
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
