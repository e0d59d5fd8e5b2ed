"""The last half hour of the whole sidecar, for the status page's charts. Routes do not add to its size."""

from collections import deque
from collections.abc import Iterable, Mapping
from heapq import nlargest
from itertools import pairwise
from math import inf
from typing import NamedTuple

STEP_S = 5.0
KEPT_S = 1800.0
MOST_UPSTREAMS = 8

# A direction, and an upstream's name.
UpstreamKey = tuple[str, str]


class Load(NamedTuple):
    """Of one upstream. Over a step, it is the worst that was seen."""

    queued: int
    at_work: int
    limit: float

    def worst_of(self, other: "Load") -> "Load":
        return Load(
            max(self.queued, other.queued), max(self.at_work, other.at_work), min(self.limit, other.limit)
        )

    @property
    def pressure(self) -> tuple[int, bool, int]:
        return self.queued, self.limit != inf, self.at_work


class Point(NamedTuple):
    at: float
    counts: tuple[int, ...]  # since the start
    loads: dict[UpstreamKey, Load]  # over the step that ends here


class Step(NamedTuple):
    began_at: float
    ended_at: float
    counts: dict[str, int]
    loads: dict[UpstreamKey, Load]


def busiest(loads: Iterable[tuple[UpstreamKey, Load]]) -> dict[UpstreamKey, Load]:
    return dict(nlargest(MOST_UPSTREAMS, loads, key=lambda each: each[1].pressure))


class Timeline:
    def __init__(self, counts: Mapping[str, int], now: float) -> None:
        """`counts` always have the same names, and never fall."""
        self._names = tuple(counts)
        self._running = Point(now, tuple(counts.values()), {})
        self._points = deque([self._running], maxlen=round(KEPT_S / STEP_S) + 1)

    def sample(self, counts: Mapping[str, int], loads: Mapping[UpstreamKey, Load], now: float) -> None:
        earlier = {} if self._running is self._points[-1] else self._running.loads
        merged = earlier | {key: load.worst_of(earlier.get(key, load)) for key, load in loads.items()}
        self._running = Point(now, tuple(counts.values()), busiest(merged.items()))
        if now - self._points[-1].at >= STEP_S:
            self._points.append(self._running)

    def steps(self, within_s: float) -> list[Step]:
        """Up to the last sample, the oldest first."""
        points = list(self._points)
        if self._running is not points[-1]:
            points.append(self._running)
        return [
            Step(start.at, end.at, self._between(start, end), end.loads)
            for start, end in pairwise(points)
            if end.at > self._running.at - within_s
        ]

    def _between(self, start: Point, end: Point) -> dict[str, int]:
        pairs = zip(self._names, start.counts, end.counts, strict=True)
        return {name: after - before for name, before, after in pairs if after != before}
