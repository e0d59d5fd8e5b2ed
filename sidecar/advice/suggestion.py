"""Proposes a limit for each route, from what the pods of one service have measured."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import ceil

from msgspec import Struct

from sidecar.advice.tail import Durations, least_bucket, likely_bucket, samples_needed
from sidecar.config.settings import OTHER
from sidecar.core.durations import format_duration
from sidecar.core.lifecycle.cluster_info import OUTBOUND
from sidecar.core.routing.keys import Pattern, parse_key
from sidecar.core.routing.table import DEFAULT_LABEL
from sidecar.core.stats.status import RouteStatus, Status, Written

TOLERANCE = 0.1
FIRM_TAIL = 5  # with fewer samples than this beyond it, a percentile swings from one day to the next

MEASURED, TOO_FEW, HIDDEN, SHARED = "measured", "too_few_samples", "tail_hidden", "shared_name"
COARSE, DISCOVERED = "within_bucket", "discovered"
TOO_SLOW = "it is slower than can be measured"
SHARES_ITS_NAME = "it shares its name, and so its counts, with a route of another limit"


class Wishes(Struct, frozen=True, kw_only=True):
    percentile: float = 99.9
    headroom: float = 0.5
    least_s: float = 0.01  # below this, one pause of the machine is a timeout

    def __str__(self) -> str:
        return f"p{self.percentile:g} plus {self.headroom * 100:g}%, late replies too"


class Suggestion(Struct, kw_only=True):
    direction: str
    upstream: str
    route: str
    key: str | None
    verdict: str = TOO_FEW
    current_ms: float
    suggested_ms: float | None = None
    percentile_ms: float | None = None
    at_least_ms: float | None = None  # what the limit must be, if there is no suggestion
    samples: int = 0
    late: int = 0
    hidden: int = 0
    timeout_rate: float = 0.0
    comment: str = ""
    other_keys: dict[str, Written] = {}
    margin_ms: float = 0.0
    detached_ms: float | None = None
    address: str | None = None  # of a dependency that is only proposed
    is_pinned: bool = False  # its limit cannot be written, as when it comes from a variable

    @property
    def limit_ms(self) -> float:
        return self.suggested_ms or self.current_ms

    @property
    def is_default(self) -> bool:
        return self.key is None and self.route == DEFAULT_LABEL

    @property
    def pattern(self) -> Pattern | None:
        return parse_key(self.key) if self.key else None

    def keep(self, why: str) -> None:
        if self.suggested_ms:
            self.comment = f"kept: {why}; {as_duration(self.suggested_ms)} would do: {self.comment}"
        self.suggested_ms = None


class Proposal(Struct, kw_only=True):
    """For one service."""

    service: str
    pods: int
    percentile: float
    notes: list[str]
    routes: list[Suggestion]


def by_upstream(suggestions: Sequence[Suggestion]) -> dict[tuple[str, str], list[Suggestion]]:
    """By direction and upstream, with the service's own routes first."""
    groups: dict[tuple[str, str], list[Suggestion]] = {}
    for each in sorted(suggestions, key=lambda each: each.direction == OUTBOUND):
        groups.setdefault((each.direction, each.upstream), []).append(each)
    return groups


def notes_on_uncalled(routes: Sequence[Suggestion], called: set[str]) -> Iterator[str]:
    for name in dict.fromkeys(each.upstream for each in routes if each.direction == OUTBOUND):
        if name != OTHER and name not in called:
            yield (
                f"{name} has had no calls. If the service does call it, the calls bypass the sidecar: "
                "its URL may be https://, or its client may ignore http_proxy."
            )


def propose(pods: Sequence[Status], wishes: Wishes) -> Proposal:
    """The pods are those of one service."""
    name, routes, since = pods[0].service, suggest(pods, wishes), min(pod.started for pod in pods)
    notes = [f"{name}: {wishes}, from {counted(len(pods), 'pod')} since {since:%Y-%m-%d %H:%M} UTC."]
    if len({pod.config.digest for pod in pods}) > 1:
        notes.append("The pods' configs differ. These are the routes of the one that was loaded last.")
    if any(each.verdict == HIDDEN for each in routes):
        notes.append("A hidden tail shows with `mode: observe` or a longer `grace`, here and further in.")
    calls = (route for pod in pods for route in pod.routes if route.direction == OUTBOUND)
    notes += notes_on_uncalled(routes, {call.upstream for call in calls if call.requests or call.in_flight})
    return Proposal(service=name, pods=len(pods), percentile=wishes.percentile, notes=notes, routes=routes)


def suggest(pods: Sequence[Status], wishes: Wishes) -> list[Suggestion]:
    """The routes are those of the newest config. Every pod's counts for them are added up."""
    newest = max(pods, key=lambda pod: pod.config.loaded)
    measured: dict[tuple[str, str, str], list[RouteStatus]] = {}
    limits: dict[tuple[str, str, str], set[float]] = {}
    for pod in pods:
        for route in {route.series: route for route in pod.routes}.values():  # one name, one set of counts
            measured.setdefault(route.series, []).append(route)
    for route in newest.routes:
        limits.setdefault(route.series, set()).add(route.timeout_ms)
    return [
        _suggest_for(route, measured[route.series], newest.bounds_ms, wishes, len(limits[route.series]) > 1)
        for route in newest.routes
    ]


def _suggest_for(
    route: RouteStatus, counts: list[RouteStatus], bounds_ms: list[float], wishes: Wishes, shared: bool
) -> Suggestion:
    durations = Durations(Counter(), Counter())
    for each in counts:
        durations.seen.update(each.answered)
        durations.seen.update(each.late)
        durations.hidden.update(each.hidden)
    samples, share, name = durations.total, wishes.percentile / 100, f"p{wishes.percentile:g}"
    timeouts = sum(sum(each.timeouts.values()) + sum(each.observed.values()) for each in counts)
    # An observed request is counted as a timeout before it has ended.
    requests = max(sum(each.requests for each in counts), timeouts, 1)
    result = Suggestion(
        direction=route.direction,
        upstream=route.upstream,
        route=route.route,
        key=route.key,
        current_ms=route.timeout_ms,
        samples=samples,
        late=sum(sum(each.late.values()) for each in counts),
        hidden=durations.hidden.total(),
        timeout_rate=timeouts / requests,
        other_keys=route.own_keys,
        margin_ms=route.margin_ms,
        detached_ms=route.detached_ms,
    )
    facts = facts_of(result)
    if not samples:
        result.comment = "kept: too few samples (none)" + (f"; {facts[1]}" if timeouts else "")
        return result

    # An inner 504 or a wait with no end marks a request as unlike the others, so they cannot speak for it.
    stuck = min(sum(each.inner_timeouts + each.overdue for each in counts), result.hidden)
    bucket = likely_bucket(durations, share) if stuck <= samples * (1 - share) + 1e-9 else None
    floor_ms = [0.0, *bounds_ms][min(least_bucket(durations, share), len(bounds_ms))]
    if shared:
        result.verdict, verdict = SHARED, f"kept: {SHARES_ITS_NAME}"
    elif bucket is not None and bucket < len(bounds_ms):
        low_ms, high_ms = [bounds_ms[0], *bounds_ms][bucket], bounds_ms[bucket]
        fitting_ms = _roundest(low_ms * (1 + wishes.headroom), high_ms * (1 + wishes.headroom))
        result.verdict, result.percentile_ms = MEASURED, _roundest(low_ms, high_ms)
        result.suggested_ms = max(fitting_ms, wishes.least_s * 1000)
        verdict = f"{name} is {'about' if bucket else 'under'} {as_duration(result.percentile_ms)}"
        verdict += ", raised to --min" if result.suggested_ms > fitting_ms else ""
        verdict += ", upload included" if route.upload_ms else ""
        verdict += f", allowing for {result.hidden:,} cut short" if result.hidden else ""
        verdict += ", from a thin tail" if samples * (1 - share) < FIRM_TAIL - 1e-6 else ""
    else:
        reasons = []
        if samples < samples_needed(share):
            reasons.append(too_few(wishes))
        if result.hidden:
            result.verdict = TOO_FEW if reasons else HIDDEN
            reasons.append(f"the tail is hidden by {_hiders(result.hidden, counts)}")
        verdict = f"kept: {', and '.join(reasons) or TOO_SLOW}"
        verdict += note_lower_bound(result, floor_ms, wishes)
    result.comment = f"{verdict}; {', '.join(facts)}"
    return result


def too_few(wishes: Wishes) -> str:
    return f"too few samples (p{wishes.percentile:g} needs {samples_needed(wishes.percentile / 100):,})"


def note_lower_bound(result: Suggestion, floor_ms: float, wishes: Wishes) -> str:
    """The percentile is at least `floor_ms`. Return what its comment gains."""
    if not floor_ms:
        return ""
    result.at_least_ms = round(floor_ms * (1 + wishes.headroom), 3)
    return f"; lower bound: at least {as_duration(result.at_least_ms)}"


def facts_of(result: Suggestion) -> list[str]:
    return [
        counted(result.samples, "sample") + (f" ({result.late:,} late)" if result.late else ""),
        f"{_percent(result.timeout_rate)} timeouts at today's {as_duration(result.current_ms)}",
    ]


def _hiders(hidden: int, counts: list[RouteStatus]) -> str:
    kinds = {
        "inner 504": sum(each.inner_timeouts for each in counts),
        "abandoned": sum(each.abandoned for each in counts),
        "still running": sum(each.overdue for each in counts),
        "cut short": hidden,
    }
    parts = []
    for kind, most in kinds.items():
        if count := min(most, hidden):
            parts.append(counted(count, kind) if kind == "inner 504" else f"{count:,} {kind}")
            hidden -= count
    return " and ".join(parts)


def _roundest(low_ms: float, high_ms: float) -> float:
    """The plainest number that is within the tolerance of everything from one to the other."""
    middle = 2 / (1 / low_ms + 1 / high_ms)
    least, most = high_ms * (1 - TOLERANCE), low_ms * (1 + TOLERANCE)
    candidates = (float(f"{middle:.{digits}g}") for digits in (1, 2))
    return next((each for each in candidates if least < each < most), float(f"{middle:.3g}"))


def as_duration(ms: float) -> str:
    return f"{ms / 1000:.12g}s" if ms > 1000 and ms % 1000 else format_duration(ms / 1000)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _percent(share: float) -> str:
    return f"{ceil(share * 10_000 - 1e-6) / 100:g}%"  # up, so that 0% means none
