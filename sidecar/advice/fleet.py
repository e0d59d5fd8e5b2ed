"""Raises suggested limits until those of several services nest, so that the inner one fails first."""

from collections.abc import Sequence

from sidecar.advice.nesting import enough_around, reached_by_calls
from sidecar.advice.suggestion import Proposal, Suggestion, as_duration, by_upstream
from sidecar.core.lifecycle.cluster_info import INBOUND, OUTBOUND
from sidecar.core.routing.keys import parse_key
from sidecar.core.routing.policy import Policy
from sidecar.core.routing.table import Route, RouteTable

# A call that grew more than this no longer reflects what was measured, and so says nothing of its parents.
MOST_GROWTH = 2


class Routes:
    """One upstream's suggestions, as a table that can match requests."""

    def __init__(self, suggestions: Sequence[Suggestion]) -> None:
        listed = {
            Route(each.route, Policy(timeout_s=each.limit_ms / 1000), each.key): each
            for each in suggestions
            if each.key
        }
        self.table = RouteTable([(parse_key(route.key), route) for route in listed], Policy())
        self.suggestions = listed | {
            self.table.default: next(each for each in suggestions if each.is_default)
        }


def _in_force_ms(suggestion: Suggestion) -> float:
    """The limit of requests with no route is never written."""
    return suggestion.current_ms if suggestion.is_default else suggestion.limit_ms


def _calls_of(caller: Proposal, owners: dict[str, Routes]) -> list[tuple[Suggestion, list[Suggestion]]]:
    """Each with the routes that answer it."""
    calls = []
    for (direction, name), suggestions in by_upstream(caller.routes).items():
        if direction == OUTBOUND and (owner := owners.get(name.lower())):
            ours = Routes(suggestions)
            for call, reached in reached_by_calls(ours.table, owner.table).items():
                if same := [owner.suggestions[own] for own, is_same in reached.items() if is_same]:
                    calls.append((ours.suggestions[call], same))
    return calls


class _Raises:
    def __init__(self) -> None:
        self.count = 0
        self._before: dict[int, tuple[float, str]] = {}

    def around(self, outer: Suggestion, inner_ms: float, what: str) -> None:
        enough_ms = round(enough_around(inner_ms / 1000, outer.margin_ms / 1000) * 1000, 3)
        if outer.limit_ms + (outer.detached_ms or 0) < enough_ms and not outer.is_pinned:
            _, comment = self._before.setdefault(id(outer), (outer.limit_ms, outer.comment))
            outer.suggested_ms = enough_ms
            outer.comment = f"raised above the {as_duration(inner_ms)} of {what}; "
            outer.comment += comment.removeprefix("kept: ")
            self.count += 1

    def is_slight(self, suggestion: Suggestion) -> bool:
        before = self._before.get(id(suggestion))
        return before is not None and suggestion.limit_ms <= MOST_GROWTH * before[0]


def nest(proposals: Sequence[Proposal]) -> None:
    if len(proposals) < 2:
        return
    inbound = {each.service: by_upstream(each.routes).get((INBOUND, each.service), []) for each in proposals}
    owners = {name.lower(): Routes(routes) for name, routes in inbound.items() if routes}
    calls, raises = {each.service: _calls_of(each, owners) for each in proposals}, _Raises()
    for rounds_left in reversed(range(len(proposals))):  # no chain is longer, and a circle must end
        count = raises.count
        for call, answering in (each for own in calls.values() for each in own):
            slowest = max(answering, key=_in_force_ms)
            raises.around(call, _in_force_ms(slowest), f"{slowest.upstream}'s own limit")
        if raises.count == count or not rounds_left:
            break
        for service, own in calls.items():
            _raise_parents(inbound[service], [call for call, _ in own if raises.is_slight(call)], raises)


def _raise_parents(routes: list[Suggestion], calls: list[Suggestion], raises: _Raises) -> None:
    """Counts do not say which request made a call. Any that takes at least as long may have."""
    measured = sorted((each for each in routes if each.percentile_ms and each.key), key=_percentile_ms)
    waiting = sorted((each for each in calls if each.percentile_ms), key=_percentile_ms, reverse=True)
    longest: Suggestion | None = None
    for route in measured:
        while waiting and _percentile_ms(waiting[-1]) <= _percentile_ms(route):
            call = waiting.pop()
            longest = call if longest is None or call.limit_ms > longest.limit_ms else longest
        if longest is not None:
            raises.around(route, longest.limit_ms, f"a call to {longest.upstream} that it may make")


def _percentile_ms(suggestion: Suggestion) -> float:
    return suggestion.percentile_ms or 0.0
