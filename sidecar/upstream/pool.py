"""Finds a connection for an attempt: one that is open, or else a new one.

A protocol says which of its connections can take a request, and how to make one of a socket.
"""

import socket
from time import monotonic

from sidecar.core.failure.causes import Cause
from sidecar.core.permits import Permit
from sidecar.net.addresses import NONE, AddressHealth
from sidecar.net.dial import Dialer
from sidecar.net.footprint import must_start_narrow
from sidecar.net.pending_connect import ConnectListener, PendingConnect
from sidecar.net.tls import TlsSession
from sidecar.net.transport import Transport
from sidecar.upstream.quota import ConnectionQuota, Evictor


class Waiter:
    """It hears of one of the first three, unless it leaves its `dial`."""

    dial: "Dial | None" = None
    tried: list[Transport] | None = None  # by its request, so it wants none of these

    def connected(self, connection: Transport, now: float) -> None:
        raise NotImplementedError

    def unreachable(self, cause: Cause, why: str, error: str) -> None:
        raise NotImplementedError

    def crashed(self, error: Exception) -> None:
        raise NotImplementedError

    def dialing(self, now: float) -> None:
        raise NotImplementedError


class Unwanted:
    def __init__(self, connections: list[Transport], addresses: frozenset[str]) -> None:
        self._connections = connections
        self.addresses = addresses

    def covers(self, connection: Transport) -> bool:
        return connection in self._connections or connection.address in self.addresses


class Pool(Evictor):
    def __init__(self, dialer: Dialer, quota: ConnectionQuota, alpn: str, multiplexed: bool) -> None:
        self.dialer = dialer
        self.health: AddressHealth = dialer.health
        self.is_private = False  # its connection has been authenticated, so no other will do
        self.quota = quota
        self.alpn = alpn
        self.multiplexed = multiplexed
        self._open_connections = 0
        self.shared_dial: Dial | None = None  # that of a multiplexed pool, which later waiters join

    # What a protocol does

    def take(self, unwanted: Unwanted | None, now: float) -> Transport | None:
        """An open connection that can take a request."""
        raise NotImplementedError

    def open(self, sock: socket.socket, tls: TlsSession | None, permit: Permit, dial: "Dial") -> Transport:
        """It releases the permit when it closes. A multiplexed one tells the dial when it is ready."""
        raise NotImplementedError

    def has_room(self, connection: Transport) -> bool:
        raise NotImplementedError

    def keep_if_unused(self, connection: Transport, now: float) -> None:
        """It has been offered to those who waited for it."""

    def close(self) -> None:
        """Connections that are in use close when their requests end."""
        raise NotImplementedError

    # For every protocol

    def acquire(self, waiter: Waiter, reuse: bool, now: float) -> None:
        connection = self.take(self._unwanted_by(waiter, now), now) if reuse else None
        if connection is not None:
            waiter.connected(connection, now)
        else:
            waiter.dialing(now)
            self.join_dial([waiter], now)

    def _unwanted_by(self, waiter: Waiter, now: float) -> Unwanted | None:
        health = self.health
        if waiter.tried is None and now >= health.avoids_until_at:
            return None
        tried = waiter.tried or []
        return Unwanted(tried, health.to_avoid([connection.address for connection in tried], now))

    def count_connection(self, change: int) -> None:
        """One has opened or closed."""
        self._open_connections += change
        if not self._open_connections:
            del self.quota.pools[self]
        elif self._open_connections == change:
            self.quota.pools[self] = None

    def join_dial(self, waiters: list[Waiter], now: float) -> None:
        under_way, unwanted = self.shared_dial, self._unwanted_by(waiters[0], now)
        avoided = NONE if unwanted is None else unwanted.addresses
        if under_way is not None and not avoided.issubset(under_way.avoided):
            under_way = None
        dial = under_way or Dial(self, avoided, now)
        for waiter in waiters:
            waiter.dial = dial
            dial.waiters[waiter] = None
        if under_way is None:
            dial.start()


class Dial(ConnectListener):
    """A connection being opened. It lasts while someone waits for it, and no longer than `connect`."""

    def __init__(self, pool: Pool, avoided: frozenset[str], now: float) -> None:
        self.avoided = avoided  # the addresses that are tried last
        self.waiters: dict[Waiter, None] = {}
        self.connection: Transport | None = None
        self._pool = pool
        self._began_at = now
        self._pending: PendingConnect | None = None

    def start(self) -> None:
        pool = self._pool
        if pool.multiplexed:
            pool.shared_dial = self
        self._permit = permit = pool.quota.acquire()
        pool.dialer.is_narrow = not pool.multiplexed and must_start_narrow(pool.quota.taken)
        if permit is None:
            self.unreachable(Cause.OVERLOADED, "too many connections are open", "")
        elif sock := pool.dialer.dial_now(self.avoided):
            self.connected(sock, None)
        else:
            self._pending = PendingConnect(pool.dialer, pool.alpn, self.avoided, permit, self)

    def leave(self, waiter: Waiter, now: float) -> None:
        del self.waiters[waiter]
        waiter.dial = None
        if self.waiters and now < self._began_at + self._pool.dialer.upstream.connect_s:
            return
        pending, connection = self._pending, self.connection
        others = self._end()
        if connection is not None:
            connection.drop()
        elif pending is not None:
            pending.cancel()
        elif self._permit is not None:
            self._permit.release()
        if others:
            self._pool.join_dial(others, now)

    def connected(self, sock: socket.socket, tls: TlsSession | None) -> None:
        assert self._permit is not None
        self.connection = self._pool.open(sock, tls, self._permit, self)
        self.connection.address = self._pool.dialer.address_of(sock)
        self._pool.count_connection(1)
        if not self._pool.multiplexed:
            self.connection.expect_reply(self._pool.dialer.is_narrow)
            self.ready()

    def ready(self) -> None:
        pool, connection, now = self._pool, self.connection, monotonic()
        if connection is None:
            return
        left_over = []
        for waiter in self._end():
            if not pool.has_room(connection):
                left_over.append(waiter)
                continue
            try:
                waiter.connected(connection, now)
            except Exception as error:
                waiter.crashed(error)
        pool.keep_if_unused(connection, now)
        if left_over:
            pool.join_dial(left_over, now)

    def unreachable(self, cause: Cause, why: str, error: str) -> None:
        for waiter in self._end():
            waiter.unreachable(cause, why, error)

    def crashed(self, error: Exception) -> None:
        for waiter in self._end():
            waiter.crashed(error)

    def _end(self) -> list[Waiter]:
        waiters, self.waiters, self.connection, self._pending = list(self.waiters), {}, None, None
        for waiter in waiters:
            waiter.dial = None
        if self._pool.shared_dial is self:
            self._pool.shared_dial = None
        return waiters
