"""Where a request's time went: the calls that it caused."""

from typing import Final

from sidecar.core.deadlines.deadline import Deadline
from sidecar.core.durations import whole_ms
from sidecar.core.message.trace_context import TraceContext
from sidecar.core.routing.table import DEFAULT_LABEL

MOST_CALLS: Final = 32


class Call:
    __slots__ = (
        "upstream",
        "route",
        "began_at",
        "ended_at",
        "result",
        "culprit",
        "parent_id",
        "parents_span",
        "gave_up",
        "deadline",
    )

    def __init__(self, upstream: str, route: str, parent_id: bytes, began_at: float) -> None:
        self.upstream = upstream
        self.route = route
        self.parent_id = parent_id
        self.parents_span: TraceContext | None = None
        self.began_at = began_at
        self.ended_at = 0.0
        self.result = "running"  # then its status, or the cause of its failure
        self.culprit = ""  # if it timed out, here or further in: the innermost call that is known to have
        self.gave_up = False  # it has been retried as far as it should be
        self.deadline: Deadline | None = None  # while its parent binds it

    def end(self, result: str, culprit: str, now: float) -> None:
        self.result, self.culprit, self.ended_at, self.deadline = result, culprit, now, None

    @property
    def timed_out(self) -> bool:
        return self.culprit != ""

    def took_s(self, now: float) -> float:
        return (self.ended_at or now) - self.began_at

    def describe(self, now: float) -> dict[str, object]:
        ms = whole_ms(self.took_s(now))
        return {"upstream": self.upstream, "route": self.route, "ms": ms, "result": self.result}


def add_call(calls: list[Call], call: Call) -> None:
    """Past the limit, the quickest makes way: it explains the least."""
    if len(calls) == MOST_CALLS:
        now = call.began_at
        calls.remove(min(calls, key=lambda kept: (not kept.ended_at, kept.timed_out, kept.took_s(now))))
    calls.append(call)


def culprit_text(upstream: str, route: str, result: str, took_s: float) -> str:
    """As a culprit is named."""
    return f"{upstream}{'' if route == DEFAULT_LABEL else ' ' + route}: {result} after {whole_ms(took_s)} ms"


def longest_timed_out(calls: list[Call]) -> Call | None:
    longest = None
    for call in calls:
        if call.timed_out and (longest is None or call.took_s(0.0) > longest.took_s(0.0)):
            longest = call
    return longest


def culprit_among(calls: list[Call], parent_s: float, now: float) -> str:
    """Of a parent that has run out of time: a call that timed out, or else one that took most of it."""
    late_call = longest_timed_out(calls)
    if late_call is not None:
        return late_call.culprit
    for call in calls:
        if call.took_s(now) > parent_s / 2:
            return culprit_text(call.upstream, call.route, call.result, call.took_s(now))
    return ""
