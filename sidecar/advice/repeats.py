"""Says whether a request would be retried or hedged, and finds hedges that can never be sent."""

import re
from collections.abc import Iterator

from msgspec import Struct

from sidecar.advice.remark import ADVICE, Remark
from sidecar.config.origins import Traced
from sidecar.core.durations import format_duration
from sidecar.core.lifecycle.cluster_info import ClusterSettings
from sidecar.core.lifecycle.exchange import IDEMPOTENT_METHODS, Exchange
from sidecar.core.lifecycle.tries import last_start_s
from sidecar.core.routing.keys import parse_key
from sidecar.core.routing.policy import AUTO_HEDGE, NO_HEDGE, Policy
from sidecar.core.routing.table import Route
from sidecar.upstream.replay import LARGE_REPLAY_BYTES

_GRPC_METHOD = re.compile(r"/\w+(?:\.\w+)+/[A-Z]\w*")


class Verdict(Struct):
    repeated: bool
    why: str


class Repeats(Struct):
    if_not_sent: Verdict
    if_failed: Verdict  # after the upstream may have seen it
    if_slow: Verdict


class _Obstacle(Struct):
    key: str
    why: str
    fix: str


def _obstacle_to_hedge(policy: Policy, limit_s: float, concurrency: int) -> _Obstacle | None:
    """Whatever the request is."""
    if policy.hedge_s >= last_start_s(policy, limit_s):
        half = format_duration(max(round(limit_s / 2, 3), 0.001))
        why = f"with a limit of {format_duration(limit_s)}, no time would be left for it"
        return _Obstacle("timeout", why, f"write `hedge: auto`, or a delay below {half}")
    if policy.detached_s:
        return _Obstacle("detached", "detached work is never cancelled", "write `hedge: none` here")
    if 1 in (policy.route_concurrency, concurrency):
        return _Obstacle("concurrency", "only one request may run at once", "raise `concurrency`")
    return None


# For `explain`


def repeats_of(exchange: Exchange, body_bytes: int) -> Repeats:
    policy, retry = exchange.policy, exchange.policy.retry
    if policy.observe:
        return Repeats(*[Verdict(False, "the route is only observed")] * 3)
    unsafe = ""
    if not exchange.idempotent:
        unsafe = "it is not idempotent, and the work may have been done"
    elif body_bytes > LARGE_REPLAY_BYTES:
        unsafe = "its body is too large to keep"
    if retry is None:
        off = Verdict(False, "`retry` is off")
        return Repeats(off, off, _if_slow(exchange, unsafe))
    failures = " or ".join([*map(str, retry.statuses), "a lost connection"])
    if_failed = Verdict(True, f"after {failures}, up to {retry.tries} tries in all, within the retry budget")
    if unsafe or retry.tries == 1:
        if_failed = Verdict(False, unsafe or "`retry` allows one try")
    return Repeats(Verdict(True, "until its time is nearly up"), if_failed, _if_slow(exchange, unsafe))


def _if_slow(exchange: Exchange, unsafe: str) -> Verdict:
    policy = exchange.policy
    if policy.hedge_s == NO_HEDGE:
        return Verdict(False, "`hedge` is off")
    limit_s = min(exchange.deadline.stated(passed=True)[0], policy.timeout_s)
    obstacle = _obstacle_to_hedge(policy, limit_s, exchange.cluster.admission.concurrency)
    if unsafe or obstacle:
        return Verdict(False, obstacle.why if obstacle and not unsafe else unsafe)
    when = f"after {format_duration(policy.hedge_s)}"
    if policy.hedge_s == AUTO_HEDGE:
        when = "once it is much slower than the route's recent replies"
    return Verdict(True, f"a second try starts {when}, within the retry budget")


# For `check`


def remarks_on_hedges(config: Traced) -> Iterator[Remark]:
    said = set()
    for cluster in config.settings.clusters:
        for route in cluster.routes.routes:
            remark = None if route.policy.hedge_s == NO_HEDGE else _remark_on(config, cluster, route)
            if remark is not None and (remark.place, remark.other_place) not in said:
                said.add((remark.place, remark.other_place))
                yield remark


def _remark_on(config: Traced, cluster: ClusterSettings, route: Route) -> Remark | None:
    policy, own = route.policy, config.place_of(cluster, route)
    hedge = config.origin_of(cluster, route, "hedge") or own
    is_own = hedge.path[:-1] == own.path  # one that it only inherits may well be meant for other routes
    kind, obstacle = "hedge_never_fires", _obstacle_to_hedge(policy, policy.timeout_s, cluster.concurrency)
    if not _may_be_idempotent(route):
        fix = "write `idempotent: true` if it is safe to run twice, or take `hedge` out"
        kind, obstacle = "hedge_not_idempotent", _Obstacle("idempotent", "it is not idempotent", fix)
    if obstacle is None or not (is_own or (obstacle.key == "timeout" and route.key)):
        return None
    other = config.origin_of(cluster, route, obstacle.key) or own
    if not other.known:
        return None
    return Remark(
        level=ADVICE,
        kind=kind,
        place=hedge.place,
        message=f"{route.key or 'a request with no route'} of {cluster.name} asks for a hedge",
        other_place=other.place,
        other_message=f"{obstacle.why}, so none is ever sent",
        fix=obstacle.fix,
    )


def _may_be_idempotent(route: Route) -> bool:
    if route.policy.idempotent is not None:
        return route.policy.idempotent
    method = parse_key(route.key).method if route.key else None
    return method in IDEMPOTENT_METHODS if method else not _GRPC_METHOD.fullmatch(route.key)
