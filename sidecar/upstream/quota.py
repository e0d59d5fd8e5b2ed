"""Counts the connections to upstreams, and those being opened, against the descriptor limit."""

from sidecar.core.lifecycle.watch_list import WatchList
from sidecar.core.permits import Permit, Usage
from sidecar.net.transport import Transport


class ConnectionQuota(Usage):
    def __init__(self, limit: int, watches: WatchList) -> None:
        self.idle: dict[Transport, None] = {}  # of every pool, the oldest first
        self._limit = limit
        self._watches = watches

    def acquire(self) -> Permit | None:
        """Idle connections make way, and then watches."""
        while self.taken >= self._limit:  # a watch on an HTTP/2 stream may not free its connection
            if self.idle:
                oldest = next(iter(self.idle))
                del self.idle[oldest]
                oldest.close()
            elif not self._watches.give_up_oldest("descriptors"):
                return None
        return Permit(self)
