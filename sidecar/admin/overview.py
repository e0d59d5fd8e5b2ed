"""The routes that the status page draws, the worst first. Only those that it shows are sent."""

from collections import Counter
from collections.abc import Iterator
from heapq import nlargest
from operator import attrgetter
from typing import NamedTuple

from sidecar.admin.failing import Failing, Verdict, describe_trouble, name_route
from sidecar.admin.search import Search
from sidecar.config.settings import OTHER
from sidecar.core.lifecycle.cluster_info import OUTBOUND, ClusterInfo
from sidecar.core.routing.table import Route
from sidecar.core.stats.activity import KINDS
from sidecar.core.stats.counts import FINE_BOUNDS
from sidecar.net.turns import in_slices

MOST_ROWS = 1000
MOST_UNCALLED = 8
_WELL = Verdict(False, 0.0, 0, 0)


class _Row(NamedTuple):
    rank: tuple[Verdict, float, float, int]
    cluster: ClusterInfo
    route: Route


class Overview:
    def __init__(self, whole_life: bool, search: Search, rows: int, now: float) -> None:
        self._whole_life, self._search, self._most_rows, self._now = whole_life, search, rows, now
        self._failing = Failing()
        self._rows: list[_Row] = []
        self._fallbacks: list[
            _Row
        ] = []  # any path leads to a default, so those show only if nothing else does
        self._uncalled: list[str] = []
        self._sharers: Counter[int] = Counter()  # the routes that have one `RouteCounts`
        self._total = self._found = self._observed = 0

    def survey(self, clusters: list[ClusterInfo]) -> Iterator[None]:
        """It pauses after each slice of time."""
        for rows in in_slices(row for cluster in clusters for row in self._consider(cluster)):
            self._keep([row for row in rows if row])
            yield None
        if not self._found:
            self._keep(self._fallbacks)

    def _keep(self, rows: list[_Row]) -> None:
        self._found += len(rows)
        self._rows = nlargest(self._most_rows, self._rows + rows, key=attrgetter("rank"))

    def _consider(self, cluster: ClusterInfo) -> Iterator[_Row | None]:
        taken = {route.key for route in self._search.routes_taken(cluster)}
        is_used = False
        for route in cluster.routes.routes:
            self._total += 1
            self._observed += route.policy.observe
            self._sharers[id(route.counts)] += 1
            is_used = is_used or route.counts.begun > 0
            row = self._rank(cluster, route)
            if self._search.finds_route(cluster, route, self._causes(row)) or (
                route.key and route.key in taken
            ):
                yield row
            else:
                self._fallbacks += [row] * (route.key in taken)
                yield None
        if cluster.direction == OUTBOUND and cluster.upstream_name != OTHER and not is_used:
            self._uncalled.append(cluster.upstream_name)

    def _rank(self, cluster: ClusterInfo, route: Route) -> _Row:
        verdict = self._failing.consider(cluster, route, self._now)
        gist, policy = route.activity.gist(self._whole_life, self._now), route.policy
        failed = gist.failed / max(gist.requests, gist.failed, 1)
        used = FINE_BOUNDS[gist.slowest] / (policy.timeout_s + (policy.upload_s or 0))
        return _Row(
            (verdict or _WELL, failed, used if gist.slowest >= 0 else 0, gist.requests), cluster, route
        )

    def _causes(self, row: _Row) -> Iterator[str]:
        if row.rank[1]:
            yield from (
                cause for cause, _, _ in row.route.activity.tally(self._whole_life, self._now).troubles
            )

    def summary(self) -> dict[str, object]:
        return {
            "failing": self._failing.describe(self._now),
            "route_counts": {"all": self._total, "found": self._found, "observed": self._observed},
            "uncalled": {"count": len(self._uncalled), "names": self._uncalled[:MOST_UNCALLED]},
        }

    def rows(self) -> Iterator[dict[str, object]]:
        for (verdict, *_), cluster, route in self._rows:
            tally, policy = route.activity.tally(self._whole_life, self._now), route.policy
            yield name_route(cluster, route) | {
                "state": "well" if verdict is _WELL else verdict.state,
                "timeout_ms": round(policy.timeout_s * 1000, 3),
                "upload_ms": policy.upload_s and round(policy.upload_s * 1000, 3),
                "mode": policy.mode,
                "requests": tally.requests,
                "in_flight": route.counts.in_flight if self._sharers[id(route.counts)] == 1 else None,
                "troubles": [describe_trouble(*each) for each in tally.troubles.items()],
                # Each has its index into the bounds, its kind, its count and its mean.
                "buckets": [
                    (*divmod(key, KINDS), bucket.count, round(bucket.total_s / bucket.count * 1000, 3))
                    for key, bucket in tally.buckets.items()
                ],
            }
