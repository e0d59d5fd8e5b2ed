"""Keeps idle connections to one upstream."""

from time import monotonic
from typing import Final

from sidecar.http1.upstream import UpstreamConnection
from sidecar.net.alarm import Alarm
from sidecar.net.dial import Dialer
from sidecar.net.room import Room

SWEEP_EVERY_S: Final = 0.1


class Pool:
    def __init__(self, dialer: Dialer, room: Room, keepalive_s: float, age_s: float) -> None:
        self.dialer = dialer
        self.room = room
        self.keepalive_s = keepalive_s
        self.age_s = age_s
        self._idle: dict[UpstreamConnection, None] = {}
        self._alarm = Alarm(self._sweep)
        self._by_source: dict[str, Pool] = {}

    def for_source(self, source: str) -> "Pool":
        """Its twin, whose connections come from this address. It is closed along with this one."""
        if source not in self._by_source:
            dialer = Dialer(self.dialer.upstream, source)
            self._by_source[source] = Pool(dialer, self.room, self.keepalive_s, self.age_s)
        return self._by_source[source]

    def take(self, now: float) -> UpstreamConnection | None:
        """The most recently used, so that the surplus of a burst grows stale and is closed."""
        while self._idle:
            connection = self._idle.popitem()[0]
            if now < connection.stale_at:
                connection.written = False
                return connection
            connection.drop()
        return None

    def give_back(self, connection: UpstreamConnection, now: float) -> None:
        stale_at = now + self.keepalive_s
        if stale_at > connection.retire_at:
            stale_at = connection.retire_at
        if stale_at <= now:
            connection.drop()
            return
        if not connection.reading:
            connection.read(True)
        connection.stale_at = stale_at
        self._idle[connection] = None
        if stale_at < self._alarm.rings_at:
            self._alarm.ring_by(stale_at)

    def evict(self, connection: UpstreamConnection) -> None:
        if connection in self._idle:
            connection.drop()

    def evict_oldest(self) -> bool:
        """Return whether there was one."""
        for connection in self._idle:
            connection.drop()
            return True
        return any(pool.evict_oldest() for pool in self._by_source.values())

    def forget(self, connection: UpstreamConnection) -> None:
        """It has closed."""
        self._idle.pop(connection, None)
        self.room.taken -= 1

    def close(self) -> None:
        """Connections that are in use close when their requests end."""
        self.keepalive_s = 0.0
        self._alarm.discard()
        while self._idle:
            self._idle.popitem()[0].drop()
        for pool in self._by_source.values():
            pool.close()

    def _sweep(self) -> None:
        now = monotonic()
        for connection in [connection for connection in self._idle if connection.stale_at <= now]:
            connection.drop()
        if self._idle:
            self._alarm.ring_by(max(min(idle.stale_at for idle in self._idle), now + SWEEP_EVERY_S))
