"""A connection to the upstream. It serves one request at a time, and tells its user what arrives."""

import asyncio
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from sidecar.http1.replies import reply_reader
from sidecar.net.link import Link, catch_up
from sidecar.net.tls import TlsSession

if TYPE_CHECKING:
    from sidecar.http1.pool import Pool


class User(Protocol):
    def reply_data(self, upstream: "UpstreamConnection", data: bytes, now: float) -> None: ...

    def upstream_closed(self, broken: bool) -> None:
        """No more will come. `broken`: by a reset or an error, not by an orderly close."""

    def steer(self) -> None:
        """The connection has become blocked, or free again."""

    def crashed(self, error: Exception) -> None: ...


class UpstreamConnection(Link):
    __slots__ = ("pool", "user", "heads", "retire_at", "stale_at", "_made")

    def __init__(
        self,
        pool: "Pool",
        tls: TlsSession | None,
        retire_at: float,
        made: Callable[["UpstreamConnection"], None],
    ) -> None:
        """`made` is called before anything is read, so that nothing arrives with nobody to hear it."""
        super().__init__(tls)
        self.pool = pool
        self.user: User | None = None
        self.heads = reply_reader()
        self.retire_at = retire_at
        self.stale_at = retire_at
        self._made = made

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._made(self)
        del self._made

    def received(self, data: bytes, now: float) -> None:
        if self.tls is not None:
            self._received_records(self.tls, data, now)
        elif self.user is not None:
            self.user.reply_data(self, data, now)
        else:  # nobody asked for this, so the connection is out of step
            self.pool.evict(self)

    def _received_records(self, tls: TlsSession, records: bytes, now: float) -> None:
        try:
            data = tls.decrypt(records)
        except ssl.SSLError:
            self._ended(broken=True)
            return
        if data and self.user is not None:
            self.user.reply_data(self, data, now)
        elif data:
            self.pool.evict(self)
        if tls.ended:
            self._ended(broken=False)

    def crashed(self, error: Exception) -> None:
        if self.user is not None:
            self.user.crashed(error)

    def eof_received(self) -> bool:
        catch_up()
        self._ended(broken=self.user is not None and self.was_reset())
        return True  # a tunnel may still have bytes to send

    def connection_lost(self, error: Exception | None) -> None:
        if self.user is not None and error is not None and (data := self.salvage()):
            self.data_received(data)
        catch_up()
        self._ended(broken=True)
        self.pool.forget(self)

    def pause_writing(self) -> None:
        self.blocked = True
        if self.user is not None:
            self.user.steer()

    def resume_writing(self) -> None:
        self.blocked = False
        if self.user is not None:
            self.user.steer()

    def _ended(self, broken: bool) -> None:
        user = self.user
        if user is None:
            self.pool.evict(self)
            return
        try:
            user.upstream_closed(broken)
        except Exception as error:
            user.crashed(error)
