"""Listening sockets. They accept in batches, so that callers do not queue before their clock has started."""

import asyncio
import errno
import socket
from collections.abc import Callable
from math import inf
from time import monotonic

from sidecar.core.network import EVERY_ADDRESS, Address
from sidecar.net import poller, sockets
from sidecar.net.alarm import Alarm
from sidecar.net.footprint import must_start_narrow
from sidecar.net.transport import transports

BACKLOG = 65535  # the kernel lowers it to net.core.somaxconn
ACCEPT_BATCH = 256
LONGEST_BATCH_S = 0.001  # the rest are accepted after the next turn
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
        self._is_narrow = False
        self._goes_on = Alarm(self._take_turn)
        self._listen()

    def close(self) -> None:
        """Those who are already queued get in: they believe that they are connected."""
        self._goes_on.discard()
        for _ in range(BACKLOG // self._batch):
            if not self._accept_batch(inf):
                break
        poller.remove_reader(self._socket.fileno())
        self._socket.close()

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            poller.add_reader(self._socket.fileno(), self._take_turn)

    def _take_turn(self) -> None:
        if self._accept_batch(monotonic() + LONGEST_BATCH_S) and self._batch == ACCEPT_BATCH:
            self._goes_on.ring_by(monotonic())  # the poller would put it behind every busy connection
        is_narrow = must_start_narrow(len(transports))
        if is_narrow != self._is_narrow:
            self._is_narrow = is_narrow
            sockets.start_receiving(self._socket, is_narrow)

    def _accept_batch(self, ends_at: float) -> bool:
        """Return whether more may be queued."""
        for _ in range(self._batch):
            if monotonic() > ends_at:
                break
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
