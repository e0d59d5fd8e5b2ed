"""Describes a route: its policy for /routes, and its counts for /status."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import asdict, replace
from math import inf

from sidecar.config.written import CUSTOM_CAP, route_keys, written_hedge
from sidecar.core.durations import whole_ms
from sidecar.core.failure.causes import Cause
from sidecar.core.lifecycle.cluster_info import ClusterInfo
from sidecar.core.routing.policy import Policy
from sidecar.core.routing.table import Route
from sidecar.core.stats.counts import FINE_BOUNDS, RouteCounts
from sidecar.core.stats.status import RouteStatus, Written


def describe_policy(cluster: ClusterInfo, route: Route) -> dict[str, object]:
    policy = route.policy
    return {
        "direction": cluster.direction,
        "upstream": cluster.upstream_name,
        "route": route.label,
        "key": route.key or None,
        "timeout_ms": whole_ms(policy.timeout_s),
        "upload_ms": policy.upload_s and whole_ms(policy.upload_s),
        "stream": policy.stream.value,
        "stream_ms": None if policy.stream_s == inf else whole_ms(policy.stream_s),
        "idle_ms": whole_ms(policy.idle_s),
        "margin_ms": whole_ms(policy.margin_s),
        "grace_ms": whole_ms(policy.watch_s(cluster.admission.concurrency)),
        "inherit": policy.inherit,
        "idempotent": policy.idempotent,
        "propagate": policy.propagate,
        "retry": policy.retry and asdict(policy.retry),
        "hedge": written_hedge(policy.hedge_s),
        "detached_ms": policy.detached_s and whole_ms(policy.detached_s),
        "server_cap": policy.server_cap is not None,  # its literals may be secret
        "reveal_calls": policy.reveal_calls,
        "mode": policy.mode,
        "concurrency": policy.route_concurrency or None,
        "priority": policy.priority,
    }


def describe_counts(clusters: list[ClusterInfo]) -> Iterator[RouteStatus]:
    for cluster in clusters:
        for route in cluster.routes.routes:
            policy = route.policy
            status = RouteStatus(
                direction=cluster.direction,
                upstream=cluster.upstream_name,
                route=route.label,
                key=route.key or None,
                timeout_ms=round(policy.timeout_s * 1000, 3),
                upload_ms=policy.upload_s and round(policy.upload_s * 1000, 3),
                margin_ms=round(policy.margin_s * 1000, 3),
                detached_ms=policy.detached_s and round(policy.detached_s * 1000, 3),
                mode=policy.mode,
                own_keys=_own_keys(route, cluster.routes.default.policy),
            )
            if route.counts.begun:
                _add_counts(status, route.counts)
                _add_unended(status, route.counts, policy)
            yield status


def _own_keys(route: Route, outer: Policy) -> dict[str, Written]:
    keys: dict[str, Written] = {"name": route.label} if route.key not in ("", route.label) else {}
    policy = replace(route.policy, timeout_s=outer.timeout_s, timeout_source=outer.timeout_source)
    if policy != outer:
        inherited = route_keys(outer)
        for key, value in route_keys(policy).items():
            differs = (
                policy.server_cap != outer.server_cap if value == CUSTOM_CAP else value != inherited[key]
            )
            if differs and value is not None:
                keys[key] = value
    return keys


def _add_counts(status: RouteStatus, counts: RouteCounts) -> None:
    for (cause, _, mode), count in counts.timeouts.items():
        if count:
            by_cause = status.observed if mode == "observe" else status.timeouts
            by_cause[cause] = by_cause.get(cause, 0) + count
    status.requests, status.in_flight = sum(counts.requests.values()), counts.in_flight
    status.inner_timeouts = counts.inner_timeouts + counts.late_inner_timeouts
    status.failures = dict(counts.failures)
    status.late_replies, status.abandoned = sum(counts.late_replies.values()), counts.abandoned
    status.answered, status.late, status.hidden = counts.latency


def _add_unended(status: RouteStatus, counts: RouteCounts, policy: Policy) -> None:
    """Requests that are past the limit and still unanswered are the tail too, and may be all of it."""
    if not (counts.watching or (status.observed and status.in_flight)):
        return
    at_limit = bisect_right(FINE_BOUNDS, policy.timeout_s)
    passed = counts.timeouts.get((Cause.RESPONSE_TIMEOUT.label, policy.timeout_source, policy.mode), 0)
    if policy.observe:
        ended = [*status.answered.items(), *status.hidden.items()]
        ended_late = sum(count for bucket, count in ended if bucket >= at_limit)
        unended = status.overdue = max(min(passed - ended_late, status.in_flight), 0)
    else:
        unended = min(passed, counts.watching)
    if unended:
        status.hidden[at_limit] = status.hidden.get(at_limit, 0) + unended
