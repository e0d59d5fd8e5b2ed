"""Proposes a limit for each route, from what the pods of one service have measured."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import ceil

from msgspec import Struct

from sidecar.advice.tail import Durations, least_bucket, likely_bucket, samples_needed
from sidecar.config.written import CUSTOM_CAP, as_yaml
from sidecar.core.durations import format_duration
from sidecar.core.lifecycle.cluster_info import INBOUND
from sidecar.core.stats.status import RouteStatus, Status, Written

TOLERANCE = 0.1
FIRM_TAIL = 5  # with fewer samples than this beyond it, a percentile swings from one day to the next
WIDEST_ALIGNED = 60

MEASURED, TOO_FEW, HIDDEN, SHARED = "measured", "too_few_samples", "tail_hidden", "shared_name"


class Wishes(Struct, frozen=True, kw_only=True):
    percentile: float = 99.9
    headroom: float = 0.5
    least_s: float = 0.01  # below this, one pause of the machine is a timeout


class Suggestion(Struct, kw_only=True):
    direction: str
    upstream: str
    route: str
    key: str | None
    verdict: str
    current_ms: float
    suggested_ms: float | None = None
    percentile_ms: float | None = None
    at_least_ms: float | None = None  # what the limit must be, if there is no suggestion
    samples: int
    late: int
    hidden: int
    timeout_rate: float
    comment: str = ""
    other_keys: dict[str, Written]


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
        _validator(route, measured[route.series], newest.bounds_ms, wishes, len(limits[route.series]) > 1)
        for route in newest.routes
    ]


def _validator(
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
        verdict=TOO_FEW,
        current_ms=route.timeout_ms,
        samples=samples,
        late=sum(sum(each.late.values()) for each in counts),
        hidden=durations.hidden.total(),
        timeout_rate=timeouts / requests,
        other_keys=route.own_keys,
    )
    facts = [_count(samples, "sample") + (f" ({result.late:,} late)" if result.late else "")]
    facts.append(f"{_percent(result.timeout_rate)} timeouts at today's {_duration(route.timeout_ms)}")
    if not samples:
        result.comment = "kept: too few samples (none)" + (f"; {facts[1]}" if timeouts else "")
        return result

    # An inner 504 or a wait with no end marks a request as unlike the others, so they cannot speak for it.
    stuck = min(sum(each.inner_timeouts + each.overdue for each in counts), result.hidden)
    bucket = likely_bucket(durations, share) if stuck <= samples * (1 - share) + 1e-9 else None
    floor_ms = [0.0, *bounds_ms][min(least_bucket(durations, share), len(bounds_ms))]
    if shared:
        result.verdict, verdict = (
            SHARED,
            "kept: it shares its name, and so its counts, with a route of another limit",
        )
    elif bucket is not None and bucket < len(bounds_ms):
        low_ms, high_ms = [bounds_ms[0], *bounds_ms][bucket], bounds_ms[bucket]
        fitting_ms = _roundest(low_ms * (1 + wishes.headroom), high_ms * (1 + wishes.headroom))
        result.verdict, result.percentile_ms = MEASURED, _roundest(low_ms, high_ms)
        result.suggested_ms = max(fitting_ms, wishes.least_s * 1000)
        verdict = f"{name} is {'about' if bucket else 'under'} {_duration(result.percentile_ms)}"
        verdict += ", raised to --min" if result.suggested_ms > fitting_ms else ""
        verdict += ", upload included" if route.upload_ms else ""
        verdict += f", allowing for {result.hidden:,} cut short" if result.hidden else ""
        verdict += ", from a thin tail" if samples * (1 - share) < FIRM_TAIL - 1e-6 else ""
    else:
        reasons = []
        if samples < samples_needed(share):
            reasons.append(f"too few samples ({name} needs {samples_needed(share):,})")
        if result.hidden:
            result.verdict = TOO_FEW if reasons else HIDDEN
            reasons.append(f"the tail is hidden by {_hiders(result.hidden, counts)}")
        verdict = f"kept: {', and '.join(reasons) or 'it is slower than can be measured'}"
        if floor_ms:
            result.at_least_ms = round(floor_ms * (1 + wishes.headroom), 3)
            verdict += f"; lower bound: at least {_duration(result.at_least_ms)}"
    result.comment = f"{verdict}; {', '.join(facts)}"
    return result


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
            parts.append(_count(count, kind) if kind == "inner 504" else f"{count:,} {kind}")
            hidden -= count
    return " and ".join(parts)


def _roundest(low_ms: float, high_ms: float) -> float:
    """The plainest number that is within the tolerance of everything from one to the other."""
    middle = 2 / (1 / low_ms + 1 / high_ms)
    least, most = high_ms * (1 - TOLERANCE), low_ms * (1 + TOLERANCE)
    candidates = (float(f"{middle:.{digits}g}") for digits in (1, 2))
    return next((each for each in candidates if least < each < most), float(f"{middle:.3g}"))


def _duration(ms: float) -> str:
    return f"{ms / 1000:.12g}s" if ms > 1000 and ms % 1000 else format_duration(ms / 1000)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _percent(share: float) -> str:
    return f"{ceil(share * 10_000 - 1e-6) / 100:g}%"  # up, so that 0% means none


def as_config(suggestions: Sequence[Suggestion]) -> Iterator[str]:
    """Pasting loses nothing: a route with no suggestion keeps its limit, and each its other keys."""
    in_outbound = False
    for (direction, upstream), grouped in groupby(suggestions, lambda each: (each.direction, each.upstream)):
        *routes, default = cluster = list(grouped)
        indent = "" if direction == INBOUND else " " * 6
        if direction == INBOUND or routes:
            if direction != INBOUND:
                yield from () if in_outbound else ("outbound:", "  dependencies:")
                yield f"    {as_yaml(upstream)}:"
                in_outbound = True
            yield f"{indent}routes:{'' if routes else ' {}'}"
            rows = [row for each in sorted(routes, key=_by_path) for row in _rows(each)]
            width = max((len(text) for text, _ in rows if len(text) <= WIDEST_ALIGNED), default=0)
            yield from (
                f"{indent}  {text:{width}}  # {note}" if note else f"{indent}  {text}" for text, note in rows
            )
        if default.samples:
            # Not written as a key, since it also limits operations that have yet to be seen.
            whose = "requests" if direction == INBOUND else f"calls to {as_yaml(upstream)}"
            fits = f"`timeout: {_duration(default.suggested_ms)}` would do: " if default.suggested_ms else ""
            yield f"{indent if len(cluster) > 1 else ''}# For {whose} with no route, {fits}{default.comment}"


def _by_path(suggestion: Suggestion) -> tuple[str, str]:
    key = suggestion.key or ""
    return key[key.find("/") :], key


def _rows(suggestion: Suggestion) -> Iterator[tuple[str, str]]:
    key, limit = as_yaml(suggestion.key or ""), _duration(suggestion.suggested_ms or suggestion.current_ms)
    if not suggestion.other_keys:
        yield f"{key}: {limit}", suggestion.comment
        return
    yield f"{key}:", ""
    yield f"  timeout: {limit}", suggestion.comment
    for name, value in suggestion.other_keys.items():
        if (name, value) == ("server_cap", CUSTOM_CAP):  # with no value, the file is refused until it has one
            yield (
                f"  {name}:",
                "copy this from your file: it may hold secrets, so the admin port does not show it",
            )
        else:
            yield f"  {as_yaml(name)}: {as_yaml(value)}", ""
