"""Finds the most specific route for a request. The order of the routes never matters."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from typing import Any, Final

from sidecar.core.message.paths import query_of, segments_of
from sidecar.core.message.request import Request
from sidecar.core.overload.route_load import RouteLoad
from sidecar.core.routing.keys import Kind, Pattern, Segment
from sidecar.core.routing.policy import Policy, StreamMode
from sidecar.core.stats.activity import Activity
from sidecar.core.stats.counts import RouteCounts

DEFAULT_LABEL: Final = "default"
# Until its config is in force. Most routes of a new config then get the counts that they had before.
UNCOUNTED: Final = RouteCounts()
UNSEEN: Final = Activity()


class Route:
    __slots__ = ("policy", "counts", "activity", "label", "key", "load")

    def __init__(self, label: str, policy: Policy, key: str = "") -> None:
        self.policy = policy
        self.counts = UNCOUNTED
        self.activity = UNSEEN
        self.label = label
        self.key = key
        self.load: RouteLoad | None = None  # at the upstream that it was last used for

    def but(self, **changes: Any) -> "Route":
        """Counted as this route, under another policy."""
        route = Route(self.label, replace(self.policy, **changes), self.key)
        route.counts, route.activity = self.counts, self.activity
        return route


class _Candidate:
    __slots__ = ("route", "pattern", "methods", "rank")

    def __init__(self, pattern: Pattern, route: Route) -> None:
        self.route = route
        self.pattern = pattern
        self.methods = {b"GET": (b"GET", b"HEAD"), None: ()}.get(pattern.method, (pattern.method,))
        self.rank = (
            [segment.kind for segment in pattern.segments],
            pattern.method is None,
            pattern.method == b"GET",  # for a HEAD request, a HEAD route comes first
            -len(pattern.query) - len(pattern.headers),
            -route.policy.timeout_s,
            route.key,
        )

    def fits(self, request: Request) -> bool:
        if self.methods and request.method not in self.methods:
            return False
        query = query_of(request.target) if self.pattern.query else []
        return all(
            any(name == sent_name and value in (None, sent_value or b"") for sent_name, sent_value in query)
            for name, value in self.pattern.query
        ) and all(value in request.values(name) for name, value in self.pattern.headers)


_EMPTY: Final[dict[Any, Any]] = {}  # shared and never changed, so that it stays in the CPU's cache


class _Node:
    """The routes that share their first segments."""

    __slots__ = (
        "literals",
        "otherwise",
        "by_method",
        "any_method",
        "partials",
        "parameter",
        "rest",
        "ending",
    )

    def __init__(self) -> None:
        self.literals: dict[bytes, _Node] = _EMPTY
        self.partials: dict[Segment, _Node] = _EMPTY
        self.parameter: _Node | None = None
        self.rest: _Node | None = None
        self.ending: list[_Candidate] = []  # the most specific first
        # What is known without a search: where a segment that is no literal leads, and which route ends here.
        self.otherwise: _Node | None = None
        self.by_method: dict[bytes | None, Route | None] = _EMPTY
        self.any_method: Route | None = None

    def child(self, segment: Segment) -> "_Node":
        if segment.kind is Kind.LITERAL:
            self.literals = self.literals or {}
            return self.literals.setdefault(segment.texts[0], _Node())
        if segment.kind is Kind.PARTIAL:
            self.partials = self.partials or {}
            child = self.partials.setdefault(segment, _Node())
        elif segment.kind is Kind.PARAMETER:
            child = self.parameter = self.parameter or _Node()
        else:
            child = self.rest = self.rest or _Node()
        self.otherwise = _DEAD_END if self.partials else self.parameter
        return child

    def end(self, candidate: _Candidate) -> None:
        """Called with the most specific first."""
        sure = None if candidate.pattern.query or candidate.pattern.headers else candidate.route
        if candidate.methods:
            self.by_method = dict.fromkeys(candidate.methods, sure) | self.by_method
        elif all(earlier.methods for earlier in self.ending):
            self.any_method = sure
        self.ending.append(candidate)

    def search(self, segments: list[bytes], depth: int, request: Request) -> _Candidate | None:
        found = None
        if depth == len(segments):
            found = self._first_fit(request)
        else:
            if child := self.literals.get(segments[depth]):
                found = child.search(segments, depth + 1, request)
            if self.partials and not found:
                found = self._search_partials(segments, depth, request)
            if self.parameter and not found:
                found = self.parameter.search(segments, depth + 1, request)
        return self.rest._first_fit(request) if self.rest and not found else found

    def _search_partials(self, segments: list[bytes], depth: int, request: Request) -> _Candidate | None:
        # No partial segment is more specific than another, so what follows them decides.
        found = [
            child.search(segments, depth + 1, request)
            for partial, child in self.partials.items()
            if partial.matches_partly(segments[depth])
        ]
        return min(filter(None, found), key=lambda candidate: candidate.rank, default=None)

    def _first_fit(self, request: Request) -> _Candidate | None:
        for candidate in self.ending:
            if candidate.fits(request):
                return candidate
        return None


_DEAD_END: Final = _Node()


class RouteTable:
    def __init__(self, routes: Iterable[tuple[Pattern, Route]], default_policy: Policy) -> None:
        candidates = sorted((_Candidate(*route) for route in routes), key=lambda candidate: candidate.rank)
        self.default = Route(DEFAULT_LABEL, default_policy)
        self.routes = [*(candidate.route for candidate in candidates), self.default]
        self._root = _Node()
        self._default_stream: Route | None = None
        for candidate in candidates:
            reduce(_Node.child, candidate.pattern.segments, self._root).end(candidate)

    def match(self, request: Request) -> Route:
        segments = segments_of(request.target)
        if segments is None:
            return self.default
        # Usually the most specific turn at every step leads to a route, and nothing need be searched.
        node = self._root
        for segment in segments:
            child = node.literals.get(segment, node.otherwise)
            if child is None:
                node = node.rest or _DEAD_END
                break
            node = child
        route = node.by_method.get(request.method, node.any_method)
        if route is not None:
            return route
        found = self._root.search(segments, 0, request)
        if found is not None:
            return found.route
        if not request.is_rpc or self.default.policy.stream is not StreamMode.AUTO:
            return self.default
        # Nothing on the wire says whether a method streams, and taking a stream for unary would cut it.
        if self._default_stream is None:  # not before, since a reload gives the default its counts
            self._default_stream = self.default.but(stream=StreamMode.ALWAYS)
        return self._default_stream
