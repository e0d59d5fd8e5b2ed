"""Connections to an upstream. Each serves one request at a time, and is kept while it is idle."""

import socket
from time import monotonic
from typing import Final

from sidecar.core.permits import Permit
from sidecar.http1.replies import reply_reader, reply_templates
from sidecar.net.alarm import Alarm
from sidecar.net.tls import TlsSession
from sidecar.net.transport import Transport
from sidecar.upstream.attempt import Attempt
from sidecar.upstream.connector import Connector
from sidecar.upstream.pool import Dial, Pool, Unwanted

SWEEP_EVERY_S: Final = 0.1


class ConnectionUser(Attempt):
    """What a connection tells the attempt that it serves. Each is as in `Transport`."""

    def received(self, data: bytes, now: float) -> None:
        raise NotImplementedError

    def ended(self, broken: bool) -> None:
        raise NotImplementedError

    def flow_changed(self) -> None:
        raise NotImplementedError


class Http1Connection(Transport):
    __slots__ = ("pool", "user", "heads", "retire_at", "stale_at", "_permit")

    def __init__(
        self, sock: socket.socket, tls: TlsSession | None, pool: "Http1Pool", permit: Permit
    ) -> None:
        super().__init__(sock, tls)
        self.pool = pool
        self.user: ConnectionUser | None = None
        self.heads = reply_reader()
        self.retire_at = self.stale_at = monotonic() + pool.age_s
        self._permit = permit

    def received(self, data: bytes, now: float) -> None:
        if self.user is None:  # nobody asked for this, so the connection is out of step
            self.pool.evict(self)
        else:
            self.user.received(data, now)

    def ended(self, broken: bool) -> None:
        if self.user is None:
            self.pool.evict(self)
        else:
            self.user.ended(broken)

    def flow_changed(self) -> None:
        if self.user is not None:
            self.user.flow_changed()

    def held_bytes(self) -> int:
        return super().held_bytes() + self.heads.size

    def make_way(self) -> None:
        if self.user is not None:
            self.user.listener.give_way()
        super().make_way()

    def closed(self) -> None:
        self.user = None
        self.pool.forget(self)
        self._permit.release()

    def crashed(self, error: Exception) -> None:
        if self.user is not None:
            self.user.crashed(error)
        self.drop()


class Http1Pool(Pool):
    def __init__(self, connector: Connector, keepalive_s: float, age_s: float) -> None:
        super().__init__(connector.dialer, connector.quota, "http/1.1", multiplexed=False)
        self.age_s = age_s
        self.proxy = connector.upstream.proxy if connector.ends_at_proxy else None
        self.origin = f"http://{connector.upstream.endpoint.authority}".encode()  # as that is told it
        self.templates = reply_templates()
        self._keepalive_s = keepalive_s
        self._idle: dict[Http1Connection, None] = {}
        self._alarm = Alarm(self._sweep)

    def take(self, unwanted: Unwanted | None, now: float) -> Transport | None:
        """The most recently used, so that the surplus of a burst grows stale and is closed."""
        while (connection := self._pop_idle(unwanted)) is not None:
            if now < connection.stale_at:
                connection.written = False
                return connection
            connection.drop()
        return None

    def _pop_idle(self, unwanted: Unwanted | None) -> Http1Connection | None:
        if unwanted is None:
            return self._idle.popitem()[0] if self._idle else None
        for connection in reversed(self._idle):
            if not unwanted.covers(connection):
                del self._idle[connection]
                return connection
        return None

    def open(self, sock: socket.socket, tls: TlsSession | None, permit: Permit, dial: Dial) -> Transport:
        return Http1Connection(sock, tls, self, permit)

    def has_room(self, connection: Transport) -> bool:
        return True

    def keep_if_unused(self, connection: Transport, now: float) -> None:
        if isinstance(connection, Http1Connection) and connection.open and connection.user is None:
            self.give_back(connection, now)

    def give_back(self, connection: Http1Connection, now: float) -> None:
        stale_at = min(now + self._keepalive_s, connection.retire_at)
        if stale_at <= now:
            connection.drop()
            return
        connection.read(True)
        connection.stale_at = stale_at
        self._idle[connection] = None
        self._alarm.ring_by(stale_at)

    def evict(self, connection: Http1Connection) -> None:
        if connection in self._idle:
            connection.drop()

    def evict_idle(self) -> bool:
        for connection in self._idle:
            connection.drop()
            return True
        return False

    def forget(self, connection: Http1Connection) -> None:
        """It has closed."""
        self._idle.pop(connection, None)
        self.count_connection(-1)

    def close(self) -> None:
        self._keepalive_s = 0.0
        self._alarm.discard()
        while self._idle:
            self._idle.popitem()[0].drop()

    def _sweep(self) -> None:
        now = monotonic()
        for connection in [connection for connection in self._idle if connection.stale_at <= now]:
            connection.drop()
        if self._idle:
            self._alarm.ring_by(max(min(idle.stale_at for idle in self._idle), now + SWEEP_EVERY_S))


def shared_pool(connector: Connector) -> Pool:
    if connector.shared_pool is None:
        connector.shared_pool = Http1Pool(connector, connector.upstream.keepalive_s, connector.age_s)
    return connector.shared_pool
