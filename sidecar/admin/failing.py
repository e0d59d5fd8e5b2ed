"""The routes that are failing now, by upstream: the top of the status page."""

from heapq import nlargest
from operator import attrgetter
from typing import NamedTuple

from sidecar.core.failure.causes import Cause
from sidecar.core.lifecycle.cluster_info import ClusterInfo
from sidecar.core.routing.table import Route
from sidecar.core.stats.incident import Incident, Trouble

MOST_UPSTREAMS = 8
MOST_ROUTES = 5  # of each
SERIOUS_SHARE = 0.05
_CALLERS_FAULTS = {cause.label for cause in Cause if cause.status < 500}


class Verdict(NamedTuple):
    is_serious: bool
    weight: float  # many failures count, and so does a large share
    failed: int
    judged: int

    @property
    def state(self) -> str:
        return "failing" if self.is_serious else "troubled"


def judge(incident: Incident, requests: int) -> Verdict:
    failed = harmed = 0
    for (cause, _, mode), count, _ in incident.sightings():
        failed += count
        harmed += count * (mode == "enforce" and cause not in _CALLERS_FAULTS)
    judged = max(incident.judged(requests), failed)  # an observed timeout comes before its request ends
    return Verdict(harmed >= SERIOUS_SHARE * judged, failed * failed / judged, failed, judged)


def describe_trouble(trouble: Trouble, count: int) -> dict[str, object]:
    cause, source, mode = trouble
    return {"cause": cause, "limit_source": source, "mode": mode, "count": count}


def name_route(cluster: ClusterInfo, route: Route) -> dict[str, object]:
    return {
        "direction": cluster.direction,
        "upstream": cluster.upstream_name,
        "route": route.label,
        "key": route.key,
    }


class _Case(NamedTuple):
    verdict: Verdict
    route: Route
    incident: Incident


class _Group:
    def __init__(self, cluster: ClusterInfo) -> None:
        self.cluster = cluster
        self.count = 0
        self.worst: list[_Case] = []

    def describe(self, now: float) -> dict[str, object]:
        return {
            "direction": self.cluster.direction,
            "upstream": self.cluster.upstream_name,
            "state": self.worst[0].verdict.state,
            "count": self.count,
            "routes": [self._describe_case(case, now) for case in self.worst],
        }

    def _describe_case(self, case: _Case, now: float) -> dict[str, object]:
        verdict, route, incident = case
        return name_route(self.cluster, route) | {
            "state": verdict.state,
            "failed": verdict.failed,
            "judged": verdict.judged,
            "began_s": round(now - incident.began_at, 1),
            "last_s": round(now - incident.last_at, 1),
            "troubles": [
                describe_trouble(trouble, count) | {"limit_ms": last.limit_ms, "culprit": last.culprit}
                for trouble, count, last in incident.sightings()
            ],
        }


class Failing:
    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], _Group] = {}

    def consider(self, cluster: ClusterInfo, route: Route, now: float) -> Verdict | None:
        """Return None if the route is well."""
        incident = route.activity.incident(now)
        if incident is None:
            return None
        verdict = judge(incident, route.activity.all_requests)
        group = self._groups.setdefault((cluster.direction, cluster.upstream_name), _Group(cluster))
        group.count += 1
        cases = [*group.worst, _Case(verdict, route, incident)]
        group.worst = sorted(cases, key=attrgetter("verdict"), reverse=True)[:MOST_ROUTES]
        return verdict

    def describe(self, now: float) -> dict[str, object]:
        worst = nlargest(MOST_UPSTREAMS, self._groups.values(), key=lambda group: group.worst[0].verdict)
        return {"count": len(self._groups), "upstreams": [group.describe(now) for group in worst]}
