"""Plain numbers, cheap to add to. They become metrics only when scraped."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from math import inf

from sidecar.core.causes import Cause
from sidecar.core.policy import Policy

SECONDS_BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0, inf),
)
RATIO_BOUNDS = (0.1, 0.25, 0.5, 0.75, 0.9, 1.0, inf)
MOST_RETIRED_ROUTES = 1000


class Histogram:
    __slots__ = ("bounds", "buckets", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.buckets = [0] * len(bounds)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.buckets[bisect_left(self.bounds, value)] += 1
        self.total += value


class RouteCounts:
    def __init__(self) -> None:
        self.begun = 0
        self.watching = 0
        self.abandoned = 0
        self.requests: defaultdict[int, int] = defaultdict(int)  # by status
        self.late_replies: defaultdict[int, int] = defaultdict(int)  # by status
        self.timeouts: defaultdict[tuple[str, str, str], int] = defaultdict(int)  # by cause, source, mode
        self.failures: defaultdict[str, int] = defaultdict(int)  # by cause
        self.ignored_headers: defaultdict[str, int] = defaultdict(int)  # by configured name
        self.duration = Histogram(SECONDS_BOUNDS)
        self.lateness = Histogram(SECONDS_BOUNDS)
        self.budget_used = Histogram(RATIO_BOUNDS)
        self.timeout_s: float | None = None  # None once the config no longer has the route

    @property
    def in_flight(self) -> int:
        return self.begun - sum(self.requests.values())

    def time(self, duration_s: float, share_of_limit: float) -> None:
        self.duration.observe(duration_s)
        self.budget_used.observe(share_of_limit)


# Direction, upstream and route: the labels of every per-route series.
Series = tuple[str, str, str]


class Ledger:
    """Keeps each route's counts across reloads, even those of a route that was taken out."""

    def __init__(self) -> None:
        self.routes: dict[Series, RouteCounts] = {}

    def configure(self, routes: Iterable[tuple[Series, Policy]]) -> None:
        """Take the routes of a new config. Routes that share a name share their counts."""
        current: dict[Series, RouteCounts] = {}
        for counts in self.routes.values():
            counts.timeout_s = None
        for series, policy in routes:
            counts = current[series] = current.get(series) or self.routes.get(series) or RouteCounts()
            counts.timeout_s = max(policy.timeout_s, counts.timeout_s or 0.0)
            # A series that is born at 1 hides its first timeout from rate() and from alerts.
            counts.timeouts.setdefault((Cause.RESPONSE_TIMEOUT.label, policy.timeout_source, policy.mode), 0)
        retired = [item for item in self.routes.items() if item[0] not in current]
        self.routes = dict(retired[-MOST_RETIRED_ROUTES:]) | current
