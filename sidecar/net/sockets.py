"""What the kernel holds for a socket and knows of its peer, and the options that bound both."""

import socket
import struct
from contextlib import suppress
from typing import Final

USUAL_RECEIVE_BYTES: Final = 128 * 1024  # at first. The kernel grows a buffer that is read quickly.
NARROW_RECEIVE_BYTES: Final = 16 * 1024
UNSENT_BYTES: Final = 256 * 1024  # beside those on their way, which the network bounds
WIDE_UNSENT_BYTES: Final = 4 * 1024 * 1024  # for a few at a time, which then need fewer wake-ups
NARROW_UNSENT_BYTES: Final = 16 * 1024

# Not Final, which would compile them in, so that a test can shorten them.
QUIET_S = 15  # after which the peer's kernel is asked whether it is still there
PROBE_EVERY_S = 5
VANISHED_AFTER_S = 30

_SO_MEMINFO: Final = 55
_SO_BUF_LOCK: Final = 72
_RECEIVE_LOCK: Final = 2
_MEMINFO: Final = struct.Struct("II12xI")  # received, the most that may be, and queued to send
# Retransmissions and window probes with no answer, segments unacknowledged, and ms since an acknowledgement.
_TCP_INFO: Final = struct.Struct("2xBB20xI28xI")


def _set(sock: socket.socket, **tcp_options: int) -> None:
    for name, value in tcp_options.items():
        with suppress(AttributeError, OSError):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def prepare(sock: socket.socket) -> None:
    """For a listener, whose connections inherit all this, or for a connection to another machine."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probes = (VANISHED_AFTER_S - QUIET_S) // PROBE_EVERY_S
    _set(sock, TCP_NODELAY=1, TCP_NOTSENT_LOWAT=UNSENT_BYTES)
    _set(sock, TCP_KEEPIDLE=QUIET_S, TCP_KEEPINTVL=PROBE_EVERY_S, TCP_KEEPCNT=probes)


def limit_unsent(sock: socket.socket, size: int) -> None:
    _set(sock, TCP_NOTSENT_LOWAT=size)


def start_receiving(sock: socket.socket, narrow: bool) -> None:
    """For a listener or before a connect, since a window that has been offered cannot be taken back."""
    size = NARROW_RECEIVE_BYTES if narrow else USUAL_RECEIVE_BYTES
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size // 2)  # the kernel doubles it
    hold_receive_buffer(sock, size, False)


def hold_receive_buffer(sock: socket.socket, size: int, is_held: bool) -> None:
    """Stop it growing from its present size, or let it grow again."""
    try:
        sock.setsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK, _RECEIVE_LOCK * is_held)
    except OSError:  # before Linux 5.14 it can only be set, and for good
        with suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, size // 2)


def buffers(sock: socket.socket) -> tuple[int, int, int]:
    """The bytes that wait to be read, the most that may, and those that wait to be sent or acknowledged."""
    try:
        return _MEMINFO.unpack(sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size))
    except (OSError, struct.error):
        return 0, 0, 0


def has_vanished(sock: socket.socket) -> bool:
    """Keepalive rests while data waits. TCP_USER_TIMEOUT would also end a reader that only pauses."""
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmissions, probes, unacknowledged, silent_ms = _TCP_INFO.unpack(info)
    except (AttributeError, OSError, struct.error):
        return False
    return bool((retransmissions * unacknowledged > 0 or probes > 2) and silent_ms > 1000 * VANISHED_AFTER_S)
