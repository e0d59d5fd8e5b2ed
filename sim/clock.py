"""Virtual time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order = count()

    @property
    def next_at(self) -> float:
        return self._events[0][0] if self._events else inf

    def at(self, when: float, action: Callable[..., None], *arguments: object) -> None:
        heappush(self._events, (max(when, self.now), next(self._order), action, arguments))

    def run_until(self, when: float) -> None:
        while self._events and self._events[0][0] <= when:
            self.now, _, action, arguments = heappop(self._events)
            action(*arguments)
        self.now = when
