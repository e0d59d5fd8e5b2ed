"""Feeds the timeline, and describes it for the status page."""

import asyncio
from collections import Counter
from collections.abc import Callable
from math import inf
from time import monotonic

from sidecar.core.lifecycle.cluster_info import INBOUND, ClusterInfo, Registries
from sidecar.core.stats.activity import KEPT_MINUTES, MINUTE_S
from sidecar.core.stats.timeline import KEPT_S, Load, Step, Timeline, UpstreamKey, busiest

SAMPLE_EVERY_S = 1.0


class History:
    def __init__(self, registries: Registries, clusters: Callable[[], list[ClusterInfo]]) -> None:
        self._registries = registries
        self._clusters = clusters
        self._timeline = Timeline(self._counts(), monotonic())

    async def record(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_EVERY_S)
            self._sample(monotonic())

    def _counts(self) -> dict[str, int]:
        parents = self._registries.parents
        return {
            f"{direction}.{fate}": count
            for direction, totals in self._registries.totals.items()
            for fate, count in totals.by_fate().items()
        } | {"calls": parents.calls, "linked": parents.linked_calls}

    def _sample(self, now: float) -> None:
        loads = {}
        for cluster in self._clusters():
            admission = cluster.admission
            if cluster.direction == INBOUND or admission.queue.count or admission.limit != inf:
                load = Load(admission.queue.count, admission.at_work, admission.limit)
                loads[cluster.direction, cluster.upstream_name] = load
        self._timeline.sample(self._counts(), loads, now)

    def describe(self, whole_life: bool, now: float) -> dict[str, object]:
        """Times are seconds before now."""
        self._sample(now)
        span_s = KEPT_S if whole_life else KEPT_MINUTES * MINUTE_S
        steps = self._timeline.steps(span_s)
        totals: Counter[str] = Counter(self._counts() if whole_life else {})
        worst: dict[UpstreamKey, Load] = {}
        for step in steps:
            totals.update({} if whole_life else step.counts)
            worst |= {key: load.worst_of(worst.get(key, load)) for key, load in step.loads.items()}
        return {
            # A young process has less to show.
            "span_s": min(span_s, MINUTE_S * (1 + (now - steps[0].began_at) // MINUTE_S)),
            "totals": totals,
            "steps": [
                {"from": round(now - step.began_at, 3), "to": round(now - step.ended_at, 3), **step.counts}
                for step in steps
            ],
            "loads": [_describe_load(key, steps) for key in sorted(busiest(worst.items()))],
        }


def _describe_load(key: UpstreamKey, steps: list[Step]) -> dict[str, object]:
    """JSON writes an endless limit as null."""
    loads = [step.loads.get(key) for step in steps]
    return {"direction": key[0], "upstream": key[1], "steps": [load and tuple(load) for load in loads]}
