"""The requests that are being watched for a late reply, oldest first."""

from collections import OrderedDict
from collections.abc import Callable

GiveUp = Callable[[str], None]


class WatchList:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._open: OrderedDict[GiveUp, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    def add(self, give_up: GiveUp) -> None:
        """`give_up` is called with the reason, if the watch has to make way."""
        self._open[give_up] = None
        while len(self._open) > self.limit:
            self.give_up_oldest("watch_limit")

    def discard(self, give_up: GiveUp) -> None:
        self._open.pop(give_up, None)

    def give_up_oldest(self, reason: str) -> bool:
        """Return whether there was one."""
        if not self._open:
            return False
        give_up, _ = self._open.popitem(last=False)
        give_up(reason)
        return True
