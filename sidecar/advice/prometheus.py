"""Proposes limits from the sidecars' metrics in Prometheus.

A bucket there says only that a request took between one bound and the next, which is two to five times more.
So the percentile is known only as a range, and a limit is based on the top of it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from math import inf
from typing import NamedTuple

from msgspec import Struct

from sidecar.advice.nesting import round_up
from sidecar.advice.suggestion import (
    COARSE,
    HIDDEN,
    MEASURED,
    TOO_SLOW,
    Proposal,
    Suggestion,
    Wishes,
    as_duration,
    counted,
    facts_of,
    note_lower_bound,
    notes_on_uncalled,
    too_few,
)
from sidecar.advice.tail import samples_needed
from sidecar.core.durations import format_duration
from sidecar.core.failure.causes import Cause
from sidecar.core.lifecycle.cluster_info import OUTBOUND
from sidecar.core.routing.keys import parse_key
from sidecar.core.routing.policy import Policy
from sidecar.core.stats.counts import SECONDS_BOUNDS

_SERVICE = "sidecar_service"
_SERIES = (_SERVICE, "direction", "upstream", "route")
_LIMIT = "sidecar_route_timeout_seconds"
_CUT_WHILE_RUNNING = (Cause.RESPONSE_TIMEOUT.label, Cause.BODY_TIMEOUT.label, Cause.SEND_TIMEOUT.label)


class Sample(Struct, gc=False):
    metric: dict[str, str]
    value: tuple[float, float]


def queries(since_s: float, selector: str) -> dict[str, str]:
    window = f"{max(round(since_s), 1)}s"

    def series(name: str, *labels: str) -> str:
        return f"{name}{{{','.join(filter(None, (*labels, selector)))}}}"

    def pods(label: str, *labels: str) -> str:
        default = f"""last_over_time({series(_LIMIT, 'route="default"', *labels)}[{window}])"""
        named = f'label_replace({default}, "{_SERVICE}", "$1", "{label}", "(.*)")'
        return f"topk without({_SERVICE}) (1, group without(direction, upstream, route) ({named}))"

    # The series of calls do not name their service, but the same pod's inbound ones do. A worker has none.
    workers = pods("job", 'direction="outbound"', 'upstream="other"')
    owners = f"""({pods("upstream", 'direction="inbound"')} or ignoring({_SERVICE}) {workers})"""

    def by_route(how: str, expression: str, *more: str) -> str:
        join = f"* ignoring({', '.join((*_SERIES, *more))}) group_left({_SERVICE}) {owners}"
        return f"{how} by({', '.join((*_SERIES, *more))}) (({expression}) {join})"

    def total(name: str, *more: str, among: str = "") -> str:
        """increase() alone would lose all that a pod had counted by its first scrape."""
        counter = series(f"sidecar_{name}", among)
        last, span = f"last_over_time({counter}[{window}])", f"{counter}[{window}]"
        grown = f"(increase({span}) and resets({span}) > 0) or ({last} - {counter} offset {window}) or {last}"
        return f"{by_route('sum', grown, *more)} > 0"

    return {
        "pods": f"count by({_SERVICE}) {owners}",
        "limit": by_route("max", series(_LIMIT)),
        "longest_limit": by_route("max", f"max_over_time({series(_LIMIT)}[{window}])"),
        "shortest_limit": by_route("min", f"min_over_time({series(_LIMIT)}[{window}])"),
        # Most of the series are these, and Prometheus gives each query only one core.
        "durations:short": total("request_duration_seconds_bucket", "le", among='le=~"0.*"'),
        "durations:long": total("request_duration_seconds_bucket", "le", among='le!~"0.*"'),
        "lateness": total("late_reply_seconds_bucket", "le"),
        "timeouts": total("timeouts_total", "cause", "source", "mode"),
        "inner_timeouts": total("inner_timeouts_total"),
        "failures": total("failures_total", "cause"),
    }


class _Bucket(NamedTuple):
    low_ms: float
    high_ms: float
    requests: float


class _History:
    """Of one route."""

    def __init__(self) -> None:
        self.samples: dict[str, list[Sample]] = {}

    def value(self, name: str) -> float:
        return sum(each.value[1] for each in self.samples.get(name, ()))

    def buckets(self, name: str) -> Iterator[_Bucket]:
        below = sorted(
            (float(each.metric["le"]) * 1000, each.value[1]) for each in self.samples.get(name, ())
        )
        counted_so_far = 0.0
        for high_ms, count in below:
            if count > counted_so_far:
                yield _Bucket(_BOUND_BELOW.get(high_ms, 0.0), high_ms, count - counted_so_far)
                counted_so_far = count

    def cuts(self) -> Counter[bool]:
        """Requests that were cut while the upstream worked, by whether the route's own limit did it."""
        cuts = Counter[bool]()
        for each in self.samples.get("timeouts", ()):
            if each.metric.get("mode") == "enforce" and each.metric.get("cause") in _CUT_WHILE_RUNNING:
                cuts[each.metric.get("source") in ("route", "default")] += round(each.value[1])
        return cuts


_BOUND_BELOW = {high * 1000: low * 1000 for low, high in pairwise(SECONDS_BOUNDS)}


def _percentile_within(buckets: list[_Bucket], beyond: float) -> tuple[float, float]:
    """What it would be if every request lay at the bottom of its bucket, and if at the top."""

    def from_the_top(ends: list[tuple[float, float]]) -> float:
        ends, passed = sorted(ends, reverse=True), 0.0
        for end_ms, count in ends:
            passed += count
            if passed > beyond + 1e-9:
                return end_ms
        return ends[-1][0]

    return (
        from_the_top([(each.low_ms, each.requests) for each in buckets]),
        from_the_top([(each.high_ms, each.requests) for each in buckets]),
    )


def _real_durations(history: _History, result: Suggestion) -> list[_Bucket]:
    """A request that was cut stands in the histogram at its limit. Here it moves to when its reply came."""
    cuts, lateness = history.cuts(), list(history.buckets("lateness"))
    least_ms, most_ms = history.value("shortest_limit") * 1000, history.value("longest_limit") * 1000
    result.late = round(sum(each.requests for each in lateness))
    unseen, inner = max(cuts.total() - result.late, 0), round(history.value("inner_timeouts"))
    result.hidden = unseen + inner
    buckets, to_move = [], float(cuts[True] if least_ms == most_ms else 0)
    for bucket in history.buckets("durations"):
        moved = min(to_move, bucket.requests) if bucket.high_ms > most_ms >= bucket.low_ms else 0.0
        buckets.append(bucket._replace(requests=bucket.requests - moved))
    cut_at_ms = 0.0 if cuts[False] else least_ms  # a caller's own deadline may have been far shorter
    buckets += [_Bucket(cut_at_ms + low, most_ms + high, count) for low, high, count in lateness]
    buckets += [_Bucket(cut_at_ms, inf, unseen), _Bucket(0.0, inf, inner)]
    return [each for each in buckets if each.requests > 0]


def _suggest_for(series: tuple[str, ...], history: _History, wishes: Wishes) -> Suggestion:
    _, direction, upstream, label = series
    limit_ms = round((history.value("limit") or history.value("longest_limit")) * 1000, 3)
    result = Suggestion(
        direction=direction,
        upstream=upstream,
        route=label,
        key=_key_in(label),
        current_ms=limit_ms,
        margin_ms=Policy().margin_s * 1000,
    )
    requests = sum(each.requests for each in history.buckets("durations"))
    result.samples = max(round(requests - history.value("failures")), 0)
    result.timeout_rate = min(history.value("timeouts") / max(requests, 1), 1)
    if not result.samples:
        result.comment = "kept: too few samples (none)"
        return result
    share, name, more = wishes.percentile / 100, f"p{wishes.percentile:g}", 1 + wishes.headroom
    low_ms, high_ms = _percentile_within(_real_durations(history, result), result.samples * (1 - share))
    if result.samples < samples_needed(share):
        verdict = f"kept: {too_few(wishes)}"
    elif high_ms == inf:
        result.verdict = HIDDEN
        verdict = f"kept: the tail is hidden by {counted(result.hidden, 'request')} with no reply"
        verdict = verdict if result.hidden else f"kept: {TOO_SLOW}"
    else:
        most = as_duration(high_ms)
        verdict = (
            f"{name} is between {as_duration(low_ms)} and {most}" if low_ms else f"{name} is under {most}"
        )
        enough_ms = round(round_up(max(high_ms * more / 1000, wishes.least_s)) * 1000, 3)
        if (
            max(low_ms * more, wishes.least_s * 1000) <= limit_ms < enough_ms
            and not result.timeout_rate > 1 - share
        ):
            result.verdict, verdict = COARSE, f"kept: {verdict}, and the buckets cannot tell where"
        else:
            result.verdict, result.percentile_ms, result.suggested_ms = MEASURED, high_ms, enough_ms
    if not result.suggested_ms:
        verdict += note_lower_bound(result, low_ms, wishes)
    result.comment = f"{verdict}; {', '.join(facts_of(result))}"
    return result


def _key_in(label: str) -> str | None:
    """A route's label is its key, unless it has a name."""
    with suppress(ValueError):
        return label if parse_key(label) else None
    return None


def suggest_from(answers: Mapping[str, list[Sample]], since_s: float, wishes: Wishes) -> list[Proposal]:
    """`answers` are those to `queries`."""
    services: dict[str, dict[tuple[str, ...], _History]] = {}
    for name, samples in answers.items():
        for sample in samples if name != "pods" else ():
            series = tuple([sample.metric.get(label, "") for label in _SERIES])
            routes = services.setdefault(series[0], {})
            history = routes.get(series) or routes.setdefault(series, _History())
            history.samples.setdefault(name.partition(":")[0], []).append(sample)
    pods = {each.metric.get(_SERVICE, ""): round(each.value[1]) for each in answers["pods"]}
    proposals = []
    for service, histories in sorted(services.items()):
        in_force = "limit" if any("limit" in each.samples for each in histories.values()) else "longest_limit"
        suggestions = [
            _suggest_for(series, history, wishes)
            for series, history in sorted(histories.items())
            if in_force in history.samples
        ]
        called = {
            series[2]
            for series, each in histories.items()
            if series[1] == OUTBOUND and each.value("durations")
        }
        count = pods.get(service, 0)
        notes = [
            f"{service}: {wishes}, from {counted(count, 'pod')} over the last {format_duration(since_s)}, "
            "as far as Prometheus has kept it.",
            "Its buckets are coarse, so a limit is based on the top of one. The admin ports know within 10%.",
            *notes_on_uncalled(suggestions, called),
        ]
        proposals.append(
            Proposal(
                service=service, pods=count, percentile=wishes.percentile, notes=notes, routes=suggestions
            )
        )
    return proposals
