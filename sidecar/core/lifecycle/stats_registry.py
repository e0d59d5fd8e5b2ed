"""Keeps each route's counts across reloads, even those of a route that was taken out."""

from collections.abc import Iterable

from sidecar.core.failure.causes import Cause
from sidecar.core.routing.table import RouteTable
from sidecar.core.stats.activity import Activity
from sidecar.core.stats.counts import RouteCounts

MOST_RETIRED_ROUTES = 1000

# Direction, upstream and route: the labels of every per-route series.
Series = tuple[str, str, str]


class StatsRegistry:
    def __init__(self) -> None:
        self.routes: dict[Series, RouteCounts] = {}
        self._activities: dict[Series, Activity] = {}  # by the route's key, and only of those in force

    def adopt(self, tables: Iterable[tuple[str, str, RouteTable]]) -> None:
        """Give new routes the counts that go with their labels: those given, and their own."""
        current: dict[Series, RouteCounts] = {}
        earlier, self._activities = self._activities, {}
        for counts in self.routes.values():
            counts.timeout_s = None
        for direction, upstream, table in tables:
            for route in table.routes:
                series, policy = (direction, upstream, route.label), route.policy
                keyed = direction, upstream, route.key
                route.activity = self._activities[keyed] = earlier.get(keyed) or Activity()
                known = current.get(series) or self.routes.get(series)
                counts = route.counts = current[series] = known or RouteCounts()
                counts.timeout_s = max(policy.timeout_s, counts.timeout_s or 0.0)
                # A series that is born at 1 hides its first timeout from rate(), and so from alerts.
                counts.timeouts.setdefault(
                    (Cause.RESPONSE_TIMEOUT.label, policy.timeout_source, policy.mode), 0
                )
        retired = [item for item in self.routes.items() if item[0] not in current]
        self.routes = dict(retired[-MOST_RETIRED_ROUTES:]) | current
