"""The task that opens a connection which could not be made at once."""

import asyncio
import socket
from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.permits import Permit
from sidecar.net.dial import Dialer
from sidecar.net.memory import Charge
from sidecar.net.reactor import reactor
from sidecar.net.resolver import DialError
from sidecar.net.tls import TLS_SESSION_BYTES, TlsSession

OWN_BYTES: Final = 8 * 1024  # with its socket


class ConnectListener:
    """It hears once, unless it cancels."""

    def connected(self, sock: socket.socket, tls: TlsSession | None) -> None:
        raise NotImplementedError

    def unreachable(self, cause: Cause, why: str, error: str) -> None:
        raise NotImplementedError

    def crashed(self, error: Exception) -> None:
        raise NotImplementedError


class PendingConnect:
    def __init__(
        self, dialer: Dialer, alpn: str, avoided: frozenset[str], permit: Permit, listener: ConnectListener
    ) -> None:
        """The permit is released unless the listener is given a socket."""
        self._permit = permit
        self._listener: ConnectListener | None = listener
        self._charge = Charge(OWN_BYTES + TLS_SESSION_BYTES * dialer.upstream.endpoint.secure)
        self._on_loop = Permit(reactor.tasks)
        self._task = asyncio.create_task(dialer.dial(alpn, avoided))
        self._task.add_done_callback(self._done)

    def cancel(self) -> None:
        self._listener = None
        self._task.cancel()

    def _done(self, task: asyncio.Task[tuple[socket.socket, TlsSession | None]]) -> None:
        self._on_loop.release()
        self._charge.set(0)
        listener, failed = self._listener, task.cancelled() or task.exception() is not None
        self._listener = None
        if failed or listener is None:
            self._permit.release()
        if listener is None:
            if not failed:
                task.result()[0].close()
            return
        try:
            listener.connected(*task.result())
        except Exception as error:
            if isinstance(error, DialError):
                listener.unreachable(error.cause, error.why, str(error))
            else:
                listener.crashed(error)
            error.__traceback__ = None  # it holds this frame, and so the task that holds it
