"""Where a request's time went: the calls that it caused."""

from typing import Final

from sidecar.core.deadlines.deadline import Deadline
from sidecar.core.durations import whole_ms

MOST_CALLS: Final = 32


class Call:
    __slots__ = (
        "upstream",
        "route",
        "parent_id",
        "began_at",
        "ended_at",
        "result",
        "timed_out",
        "gave_up",
        "deadline",
    )

    def __init__(self, upstream: str, route: str, parent_id: bytes, began_at: float) -> None:
        self.upstream = upstream
        self.route = route
        self.parent_id = parent_id
        self.began_at = began_at
        self.ended_at = 0.0
        self.result: int | str = "running"  # then its status, or the cause of its failure
        self.timed_out = False  # here, or at the dependency's own limit
        self.gave_up = False  # it has been retried as far as it should be
        self.deadline: Deadline | None = None  # while its parent binds it

    def end(self, result: int | str, timed_out: bool, now: float) -> None:
        self.result, self.timed_out, self.ended_at, self.deadline = result, timed_out, now, None

    def took_s(self, now: float) -> float:
        return (self.ended_at or now) - self.began_at

    def describe(self, now: float) -> dict[str, object]:
        ms = whole_ms(self.took_s(now))
        return {"upstream": self.upstream, "route": self.route, "ms": ms, "result": str(self.result)}


def add_call(calls: list[Call], call: Call) -> None:
    """Past the limit, the quickest makes way: it explains the least."""
    if len(calls) == MOST_CALLS:
        now = call.began_at
        calls.remove(min(calls, key=lambda kept: (not kept.ended_at, kept.timed_out, kept.took_s(now))))
    calls.append(call)
