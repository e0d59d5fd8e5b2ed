"""Plain numbers, cheap to add to. They become metrics only when scraped."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from math import inf
from typing import Final, NamedTuple

SECONDS_BOUNDS: Final[tuple[float, ...]] = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0, inf),
)
RATIO_BOUNDS: Final = (0.1, 0.25, 0.5, 0.75, 0.9, 1.0, inf)
# Each is at most a fifth above the last, so the middle of a bucket is within 10% of all that is in it.
_STEPS: Final = (100, 115, 130, 150, 175, 200, 225, 250, 300, 360, 400, 450, 500, 600, 700, 800, 900)
FINE_BOUNDS: Final[tuple[float, ...]] = (
    *[step * 10**power / 100_000 for power in range(7) for step in _STEPS],
    10_000.0,
    inf,
)
_COARSE_ENDS: Final = [0, *[FINE_BOUNDS.index(bound) + 1 for bound in SECONDS_BOUNDS]]

_LEAST_RATIO_BOUND: Final = 0.1


class Latency(NamedTuple):
    """How long the upstream really took: counts by index into FINE_BOUNDS, the buckets' upper ends."""

    answered: dict[int, int]
    late: dict[int, int]  # answered after the caller had been let go
    hidden: dict[int, int]  # at least this long: given up on, or cut short by a limit further in


class Histogram(NamedTuple):
    bounds: Sequence[float]
    buckets: Sequence[float]
    total: float


class Timings:
    """Of something rare, so that it takes no room until it has happened."""

    def __init__(self) -> None:
        self._buckets: list[int] = []
        self._total_s = 0.0

    def add(self, seconds: float) -> None:
        if not self._buckets:
            self._buckets = [0] * len(SECONDS_BOUNDS)
        self._buckets[bisect_left(SECONDS_BOUNDS, seconds)] += 1
        self._total_s += seconds

    @property
    def histogram(self) -> Histogram:
        return Histogram(SECONDS_BOUNDS, self._buckets, self._total_s)


class RouteCounts:
    def __init__(self) -> None:
        self.begun = 0
        self._duration_total_s = self._ratio_total = 0.0
        self._durations = [0] * len(FINE_BOUNDS)
        self._last_bucket = 0
        # The usual status and the usual ratio are not counted: they are what is left of the total.
        self._other_ratios = [0] * len(RATIO_BOUNDS)
        self._other_statuses: defaultdict[int, int] = defaultdict(int)
        self.timeouts: defaultdict[tuple[str, str, str], int] = defaultdict(int)  # by cause, source, mode
        self.failures: defaultdict[str, int] = defaultdict(int)  # by cause
        self.ignored_headers: defaultdict[str, int] = defaultdict(int)  # by configured name
        self.retries: defaultdict[str, int] = defaultdict(int)  # by reason
        self.denied_retries: defaultdict[str, int] = defaultdict(int)  # by reason
        self.hedges: defaultdict[str, int] = defaultdict(int)  # by result
        self.timeout_s: float | None = None  # None once the config no longer has the route
        self.watching = 0
        self.queued = 0
        self.abandoned = 0
        self.inner_timeouts = 0  # the upstream's own, passed on to the caller
        self.late_inner_timeouts = 0
        self.call_timeouts = 0  # the upstream's other errors that followed a call's timeout
        self.linked = 0  # the calls whose parent was found
        self.late_replies: defaultdict[int, int] = defaultdict(int)  # by status
        # Those of `requests` and of `late_replies` that had a gRPC status, by both statuses.
        self.grpc_statuses: defaultdict[tuple[int, int], int] = defaultdict(int)
        self.late_grpc_statuses: defaultdict[tuple[int, int], int] = defaultdict(int)
        self.lateness = Timings()
        self.waits = Timings()  # in the queue
        self._unanswered: defaultdict[int, int] = defaultdict(int)
        self._late: defaultdict[int, int] = defaultdict(int)
        self._hidden: defaultdict[int, int] = defaultdict(int)

    def _bucket_of(self, duration_s: float) -> int:
        bucket = self._last_bucket  # which is usually right again, and much quicker than a search
        if duration_s > FINE_BOUNDS[bucket] or (bucket and duration_s <= FINE_BOUNDS[bucket - 1]):
            bucket = self._last_bucket = bisect_left(FINE_BOUNDS, duration_s)
        return bucket

    def count_request(self, status: int, duration_s: float, share_of_limit: float) -> int:
        """Return its duration's index into FINE_BOUNDS."""
        bucket = self._bucket_of(duration_s)
        self._durations[bucket] += 1
        self._duration_total_s += duration_s
        self._ratio_total += share_of_limit
        if share_of_limit > _LEAST_RATIO_BOUND:
            self._other_ratios[bisect_left(RATIO_BOUNDS, share_of_limit)] += 1
        if status != 200:
            self._other_statuses[status] += 1
        return bucket

    def count_late_reply(self, status: int, grpc_status: int, late_s: float) -> None:
        self.late_replies[status] += 1
        if grpc_status >= 0:
            self.late_grpc_statuses[status, grpc_status] += 1
        self.lateness.add(late_s)

    def count_unanswered(self, duration_s: float) -> None:
        """A request counted with this duration says nothing of how long an answer takes."""
        self._unanswered[self._bucket_of(duration_s)] += 1

    def count_tail(self, duration_s: float, seen: bool) -> None:
        """Its answer took this long or, if it was never seen, longer."""
        (self._late if seen else self._hidden)[bisect_left(FINE_BOUNDS, duration_s)] += 1

    @property
    def latency(self) -> Latency:
        ended = enumerate(self._durations)
        answered = [(index, count - self._unanswered.get(index, 0)) for index, count in ended if count]
        return Latency({index: n for index, n in answered if n}, dict(self._late), dict(self._hidden))

    @property
    def _ended(self) -> int:
        return sum(self._durations)

    @property
    def requests(self) -> dict[int, int]:
        """By status."""
        usual = self._ended - sum(self._other_statuses.values())
        return ({200: usual} if usual else {}) | self._other_statuses

    @property
    def in_flight(self) -> int:
        return self.begun - self._ended

    @property
    def duration(self) -> Histogram:
        fine = self._durations
        buckets = [sum(fine[start:end]) for start, end in pairwise(_COARSE_ENDS)]
        return Histogram(SECONDS_BOUNDS, buckets, self._duration_total_s)

    @property
    def budget_used(self) -> Histogram:
        buckets = [self._ended - sum(self._other_ratios), *self._other_ratios[1:]]
        return Histogram(RATIO_BOUNDS, buckets, self._ratio_total)
