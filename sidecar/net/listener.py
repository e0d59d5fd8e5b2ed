"""Listening sockets. They accept in batches, so that callers do not queue before their clock has started."""

import asyncio
import errno
import socket
from collections.abc import Callable

from sidecar.core.network import EVERY_ADDRESS, Address
from sidecar.net import poller, sockets

BACKLOG = 65535  # the kernel lowers it to net.core.somaxconn
ACCEPT_BATCH = 256
STARVED_PAUSE_S = 0.02
OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class ListenError(Exception):
    pass


def _bind(address: Address) -> socket.socket:
    host, port = address.host, address.port
    if host in (EVERY_ADDRESS, "::") and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("::", port), family=socket.AF_INET6, backlog=BACKLOG, dualstack_ipv6=True
        )
    if host == EVERY_ADDRESS:
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=BACKLOG)


class Listener:
    def __init__(
        self, address: Address, accepted: Callable[[socket.socket, str], None], batch: int = ACCEPT_BATCH
    ) -> None:
        """`accepted` is given each connection, with the peer's address."""
        try:
            self._socket = _bind(address)
        except OSError as error:
            reason = (error.strerror or str(error)).partition(" (while")[0]
            raise ListenError(f"cannot listen on {address}: {reason}") from error
        self._socket.setblocking(False)
        sockets.prepare(self._socket)
        self.address = Address(*self._socket.getsockname()[:2])
        self._accepted = accepted
        self._batch = batch
        self._listen()

    def close(self) -> None:
        """Those who are already queued get in: they believe that they are connected."""
        for _ in range(BACKLOG // self._batch):
            if not self._accept_batch():
                break
        poller.remove_reader(self._socket.fileno())
        self._socket.close()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            poller.add_reader(self._socket.fileno(), self._accept_batch)

    def _accept_batch(self) -> bool:
        """Return whether more may be queued."""
        for _ in range(self._batch):
            try:
                sock, peer = self._socket.accept()
            except OSError as error:
                if error.errno in OUT_OF_RESOURCES:  # the socket stays readable, so the loop would spin
                    poller.remove_reader(self._socket.fileno())
                    asyncio.get_running_loop().call_later(STARVED_PAUSE_S, self._listen)
                return False
            sock.setblocking(False)
            self._accepted(sock, peer[0].removeprefix("::ffff:"))
        return True
