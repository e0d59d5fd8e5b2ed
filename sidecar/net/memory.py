"""The account of what traffic makes the process hold, in its own memory and in the kernel's socket buffers.

The budget is the limit, less a reserve and less what the process holds for other reasons. As it fills:

    TIGHT     reads, socket buffers and HTTP/2 windows shrink, and large bodies are not kept for a retry
    CROWDED   heavy requests are refused
    PRESSED   whatever has been stalled for a while is ended, so that requests which behave still fit
    FULL      every new request is refused
    all of it whatever is stalled is ended at once, since admitted requests can still grow
"""

from collections import OrderedDict
from collections.abc import Callable
from time import monotonic
from typing import Final

from sidecar.core.network import USUAL_MEMORY_BYTES
from sidecar.net.alarm import Alarm

TIGHT: Final = 0.5
CROWDED: Final = 0.7
PRESSED: Final = 0.8
FULL: Final = 0.9
RESERVE: Final = 0.15  # of the limit, for what grows between two looks
LEAST_BUDGET: Final = 0.1  # of the limit. Memory that is free but not yet given back must not stop traffic.
STALLED_S: Final = 0.5
STALLED_S_WHEN_FULL: Final = 0.1
MOST_ENDED_AT_ONCE: Final = 32
SMALL_BYTES: Final = 2048  # a head or a body of this size is part of its connection's or stream's own charge

OUT_OF_MEMORY: Final = "it is near its limit on memory"

# Ends whatever is holding memory, and so frees it.
GiveWay = Callable[[], None]


class Memory:
    def __init__(self) -> None:
        self.held = 0
        self.in_kernel = 0  # of that
        self.promised = 0  # what socket buffers may have grown by, whether or not they are full
        self.streams = 0  # of HTTP/2, in flight
        self.limit = self.budget = self._tight = self._crowded = self._pressed = 0
        self._stalled: OrderedDict[GiveWay, float] = OrderedDict()  # since when, the longest first
        self._relief = Alarm(self._relieve)
        self.fit(USUAL_MEMORY_BYTES, 0)

    def fit(self, limit: int, other_bytes: int) -> None:
        """`other_bytes` is what the process holds that is not in this account."""
        self.limit = limit
        self.budget = budget = int(max((1 - RESERVE) * limit - other_bytes, LEAST_BUDGET * limit))
        self._tight, self._crowded = int(TIGHT * budget), int(CROWDED * budget)
        self._pressed = int(PRESSED * budget)
        self.add(0)

    def add(self, size: int) -> None:
        self.held += size
        if self.held > self._pressed and self._stalled:
            self._relief.ring_by(monotonic() + (0.0 if self.held > self.budget else STALLED_S_WHEN_FULL / 5))

    @property
    def is_tight(self) -> bool:
        return self.held > self._tight

    @property
    def is_crowded(self) -> bool:
        return self.held > self._crowded

    @property
    def is_full(self) -> bool:
        return self.held > FULL * self.budget

    def note_stalled(self, give_way: GiveWay, has_moved: bool, now: float) -> None:
        if has_moved or give_way not in self._stalled:
            self._stalled[give_way] = now
            self._stalled.move_to_end(give_way)

    def forget(self, give_way: GiveWay) -> None:
        self._stalled.pop(give_way, None)

    def _relieve(self) -> None:
        now = monotonic()
        for _ in range(MOST_ENDED_AT_ONCE):
            if self.held <= self._pressed or not self._stalled:
                break
            give_way, since_at = next(iter(self._stalled.items()))
            if self.held <= self.budget and now < since_at + (
                STALLED_S_WHEN_FULL if self.is_full else STALLED_S
            ):
                break
            del self._stalled[give_way]
            give_way()
        self.add(0)


memory: Final = Memory()


class Charge:
    """Bytes in the account, for as long as their owner keeps this."""

    def __init__(self, size: int) -> None:
        self._size = size
        memory.add(size)

    def set(self, size: int) -> None:
        earlier, self._size = self._size, size
        memory.add(size - earlier)

    def __del__(self) -> None:
        memory.held -= self._size
