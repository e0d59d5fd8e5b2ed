"""Finds limits that nest badly. The inner limit should fail first, because it knows the cause."""

from collections.abc import Iterator, Sequence
from math import ceil, floor, inf, log10

from msgspec import Struct

from sidecar.advice.overlap import Path, meetings, plainest, sample_request
from sidecar.advice.remark import ADVICE, FINDING, Remark
from sidecar.advice.repeats import remarks_on_hedges
from sidecar.config.origins import Origin, Traced
from sidecar.config.settings import OTHER
from sidecar.core.durations import format_duration, less_margin
from sidecar.core.lifecycle.cluster_info import ClusterSettings
from sidecar.core.message.request import Request
from sidecar.core.routing.keys import Kind, Pattern, parse_key
from sidecar.core.routing.policy import Policy, StreamMode
from sidecar.core.routing.table import Route, RouteTable


class _Side(Struct):
    """A route, in its config."""

    config: Traced
    cluster: ClusterSettings
    route: Route

    def origin_of(self, key: str) -> Origin:
        """If the key has its built-in default, the route's own place."""
        return self.config.origin_of(self.cluster, self.route, key) or self.config.place_of(
            self.cluster, self.route
        )


class _Clash(Struct):
    """One of the owner's limits, and the caller's wait that it has to fit into."""

    owner: _Side
    owner_key: str
    limit_s: float
    caller_key: str
    wait_s: float
    same_operation: bool

    @property
    def is_finding(self) -> bool:
        return self.same_operation and self.wait_s <= self.limit_s


def owners_of(dependency: str, configs: Sequence[Traced]) -> list[Traced]:
    name = dependency.lower()
    return [
        config for config in configs if config.settings.inbound and config.settings.service.lower() == name
    ]


def remarks_on(config: Traced, configs: Sequence[Traced]) -> list[Remark]:
    """About this config's hedges, and the calls that it lists."""
    outbound = config.settings.outbound
    remarks: list[Remark] = []
    for cluster in outbound.dependencies.values() if outbound else ():
        for owner in owners_of(cluster.name, configs):
            remarks += _against_owner(config, cluster, owner)
    remarks += [*_against_parents(config), *remarks_on_hedges(config)]
    return sorted(remarks, key=lambda each: (len(each.place), each.place, each.other_place))  # by line


# A call against the service that answers it


def _against_owner(config: Traced, cluster: ClusterSettings, owner: Traced) -> Iterator[Remark]:
    inbound = owner.settings.inbound
    assert inbound is not None
    uncovered = dict.fromkeys(_left_to_the_default(cluster.routes, inbound.routes), False)
    calls = reached_by_calls(cluster.routes, inbound.routes) | {cluster.routes.default: uncovered}
    for call, reached in calls.items():
        caller = _Side(config, cluster, call)
        clashes = [
            clash
            for own, same_operation in reached.items()
            for clash in _clashes(caller, _Side(owner, inbound, own), same_operation)
        ]
        kinds: dict[tuple[str, bool], list[_Clash]] = {}
        for clash in clashes:
            kinds.setdefault((clash.owner_key, clash.same_operation), []).append(clash)
        for alike in kinds.values():
            worst = max(alike, key=lambda clash: (clash.is_finding, clash.limit_s))
            others = {clash.owner.route for clash in alike if clash.is_finding} - {worst.owner.route}
            yield _describe(caller, worst, len(others))


def reached_by_calls(ours: RouteTable, theirs: RouteTable) -> dict[Route, dict[Route, bool]]:
    """For each listed call, the owner's routes that it can reach, and whether each is the same operation."""
    calls, owns = (
        {parse_key(route.key): route for route in each.routes if route.key} for each in (ours, theirs)
    )
    reached: dict[Route, dict[Route, bool]] = {route: {} for route in calls.values()}
    for call, own, path in meetings(list(calls), list(owns)):
        request = sample_request(path, call, own)
        if ours.match(request) is calls[call] and theirs.match(request) is owns[own]:
            found = reached[calls[call]]
            found[owns[own]] = found.get(owns[own], False) or _is_same_operation(call, own, path)
    for call, route in calls.items():
        # A call that meets one of the owner's operations is not also judged by those that do not exist.
        if not any(reached[route].values()) and ours.match(request := _plainest_request(call)) is route:
            reached[route][theirs.match(request)] = True
    return reached


def _left_to_the_default(ours: RouteTable, theirs: RouteTable) -> Iterator[Route]:
    """The owner's routes for which the caller lists nothing."""
    for own in theirs.routes[:-1]:
        request = _plainest_request(parse_key(own.key))
        if ours.match(request) is ours.default and theirs.match(request) is own:
            yield own


def _plainest_request(pattern: Pattern) -> Request:
    return sample_request(tuple(map(plainest, pattern.segments)), pattern)


def _is_same_operation(call: Pattern, own: Pattern, path: Path) -> bool:
    """`*` stands for all below it. But a caller of /stock/{sku} may well never call /stock/export."""
    asked = call.query | {(name, None) for name, _ in call.query}
    if not (own.query <= asked and own.headers <= call.headers):
        return False
    return all(
        segment.kind is Kind.REST or text == plainest(segment)
        for segment, text in zip(call.segments, path, strict=False)
    )


def _clashes(caller: _Side, owner: _Side, same_operation: bool) -> Iterator[_Clash]:
    call, own = caller.route.policy, owner.route.policy
    pairs = [("timeout", own.timeout_s, "timeout", call.timeout_s)]
    if own.upload_s and not any(
        side.route.key.upper().startswith(("GET ", "HEAD ")) for side in (caller, owner)
    ):
        pairs.append(
            (
                "upload",
                own.upload_s,
                "upload" if call.upload_s else "timeout",
                call.upload_s or call.timeout_s,
            )
        )
    if own.stream_s != inf:
        streams = call.stream is StreamMode.ALWAYS
        pairs.append(
            (
                "stream",
                own.stream_s,
                "stream" if streams else "timeout",
                call.stream_s if streams else call.timeout_s,
            )
        )
    for owner_key, limit_s, caller_key, wait_s in pairs:
        wait_s += call.detached_s or 0.0
        known = caller.origin_of(caller_key).known and owner.origin_of(owner_key).known
        told_s = less_margin(wait_s, call.margin_s) if own.inherit and not call.detached_s else wait_s
        if known and told_s <= limit_s + 1e-9:
            yield _Clash(owner, owner_key, limit_s, caller_key, wait_s, same_operation)


def _describe(caller: _Side, clash: _Clash, others: int) -> Remark:
    name, own, margin_s = caller.cluster.name, clash.owner.route, caller.route.policy.margin_s
    wait, limit = format_duration(clash.wait_s), format_duration(clash.limit_s)
    enough = format_duration(enough_around(clash.limit_s, margin_s))
    kind, why = "limit_never_fires", "so that limit can never fire"
    otherwise = f"lower the limit of {name}" if own.key else f"give {name} a route for it, below {wait}"
    fix = f"write `{clash.owner_key}: {enough}` on the call's route, or {otherwise}"
    if not clash.same_operation:
        kind, why = "covers_slower_route", "and this call's route covers that too"
        why = why if caller.route.key else "and no route of the caller names that"
        fix = f"if that is ever called, list `{own.key}: {enough}` under {name}"
    elif not clash.is_finding:
        kind, why = (
            "within_margin",
            f"but is told less, since the call's margin is {format_duration(margin_s)}",
        )
    what = {"timeout": "", "upload": "the upload of ", "stream": "the stream of "}[clash.owner_key]
    more = f" (nor can {others} more)" if others and clash.is_finding else ""
    call = f"{caller.route.key} of" if caller.route.key else "any other call to"
    return Remark(
        level=FINDING if clash.is_finding else ADVICE,
        kind=kind,
        place=caller.origin_of(clash.caller_key).place,
        message=f"{caller.config.settings.service} waits {wait} for {call} {name}",
        other_place=clash.owner.origin_of(clash.owner_key).place,
        other_message=f"{name} allows {what}{own.key or 'a request with no route'} {limit}, {why}{more}",
        fix=fix,
    )


# A call against the requests that could cause it


def _whole_s(policy: Policy) -> float:
    body_s = policy.stream_s if policy.stream is StreamMode.ALWAYS else 0.0
    return (policy.upload_s or 0.0) + policy.timeout_s + body_s + (policy.detached_s or 0.0)


def _against_parents(config: Traced) -> Iterator[Remark]:
    inbound, service = config.settings.inbound, config.settings.service
    if inbound is None:
        return
    parents = [_Side(config, inbound, route) for route in inbound.routes.routes]
    if config.unknown and not all(parent.origin_of("timeout").known for parent in parents):
        return
    longest = max(parents, key=lambda parent: _whole_s(parent.route.policy))
    longest_s, seen = _whole_s(longest.route.policy), set()
    for cluster in reversed(
        config.settings.clusters[1:]
    ):  # the outermost first, so that a shared limit is named once
        for route in reversed(cluster.routes.routes):
            if route.policy.timeout_s < longest_s or route.policy.detached_s:
                continue
            stated = config.origin_of(cluster, route, "timeout")
            if stated in seen or (stated and not stated.known):
                continue
            seen.add(stated)
            call = "a call" if cluster.name == OTHER else f"{route.key or 'a call'} to {cluster.name}"
            yield Remark(
                level=ADVICE,
                kind="outlasts_every_parent",
                place=(stated or config.place_of(cluster, route)).place,
                message=f"{call} may take {format_duration(route.policy.timeout_s)}",
                other_place=longest.origin_of("timeout").place,
                other_message=f"no request to {service} has more than {format_duration(longest_s)}, "
                "so the request fails before its call does",
                fix=f"unless it is background work, give the call less than {format_duration(longest_s)}",
            )


def enough_around(inner_s: float, margin_s: float) -> float:
    """A limit within which the inner one has time to fail first, and to say so."""
    return round_up(inner_s + max(inner_s / 10, 2 * margin_s))


def round_up(seconds: float) -> float:
    """To two digits, and to whole milliseconds."""
    step_ms = max(10 ** (floor(log10(seconds * 1000)) - 1), 1)
    return float(ceil(seconds * 1000 / step_ms - 1e-9) * step_ms / 1000)
