"""Tells callers who are over the limit so, at the cost of a few descriptors however many they are."""

import asyncio
import socket
from contextlib import suppress

from sidecar.net.descriptors import MOST_REFUSALS

LINGER_S = 1.0


class Refusals:
    """Closing a socket with a request unread resets it, which may destroy the answer. So each lingers."""

    def __init__(self) -> None:
        self._lingering: dict[socket.socket, asyncio.TimerHandle] = {}

    def refuse(self, sock: socket.socket, answer: bytes) -> None:
        if len(self._lingering) == MOST_REFUSALS:
            self._close(next(iter(self._lingering)))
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
