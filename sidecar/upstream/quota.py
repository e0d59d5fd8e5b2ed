"""Counts the connections to upstreams, and those being opened, against the descriptor limit."""

from sidecar.core.lifecycle.watch_list import WatchList
from sidecar.core.permits import Permit, Usage


class Evictor:
    def evict_idle(self) -> bool:
        """Close an idle connection. Return whether there was one."""
        raise NotImplementedError


class ConnectionQuota(Usage):
    def __init__(self, limit: int, watches: WatchList) -> None:
        self.pools: dict[Evictor, None] = {}  # of every protocol, while they have connections
        self._limit = limit
        self._watches = watches

    def acquire(self) -> Permit | None:
        """Idle connections make way, and then watches."""
        while self.taken >= self._limit:  # a watch on an HTTP/2 stream may not free its connection
            if not (
                any(pool.evict_idle() for pool in self.pools) or self._watches.give_up_oldest("descriptors")
            ):
                return None
        return Permit(self)
