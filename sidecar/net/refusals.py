"""Tells callers why they are refused, at the cost of a few descriptors however many they are."""

import asyncio
import socket
from contextlib import suppress

from sidecar.net.descriptors import MOST_REFUSALS
from sidecar.net.transport import Transport

LINGER_S = 1.0


class Refusals:
    """Closing a socket with a request unread resets it, which may destroy the answer. So each lingers."""

    def __init__(self) -> None:
        self._lingering: dict[socket.socket, asyncio.TimerHandle] = {}
        self.handshakes: set[Transport] = set()  # of callers that can be told only over TLS

    def make_room_for_handshake(self) -> bool:
        has_room = len(self.handshakes) < MOST_REFUSALS // 2
        if has_room:
            self._make_room()
        return has_room

    def _make_room(self) -> None:
        if len(self._lingering) + len(self.handshakes) >= MOST_REFUSALS:
            self._close(next(iter(self._lingering)))

    def refuse(self, sock: socket.socket, answer: bytes) -> None:
        self._make_room()
        with suppress(OSError):
            sock.send(answer)
            sock.shutdown(socket.SHUT_WR)
        loop = asyncio.get_running_loop()
        self._lingering[sock] = loop.call_later(LINGER_S, self._close, sock)
        loop.add_reader(sock, self._on_readable, sock)

    def _on_readable(self, sock: socket.socket) -> None:
        if not _discard_input(sock):
            self._close(sock)

    def _close(self, sock: socket.socket) -> None:
        self._lingering.pop(sock).cancel()
        asyncio.get_running_loop().remove_reader(sock)
        _discard_input(sock)
        sock.close()


def _discard_input(sock: socket.socket) -> bool:
    """Return whether more may come."""
    try:
        return bool(sock.recv(64 * 1024))
    except OSError as error:
        return isinstance(error, BlockingIOError)
