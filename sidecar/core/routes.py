"""Finds the most specific route for a request. The order of the routes never matters."""

from collections.abc import Iterable
from typing import Protocol

from msgspec import Struct

from sidecar.core.paths import query_of, segments_of
from sidecar.core.policy import Policy
from sidecar.core.route_keys import Kind, Pattern, Segment

DEFAULT_LABEL = "default"


class Request(Protocol):
    """What the core needs to know of a request, in any version of HTTP."""

    method: bytes
    target: bytes
    request_id: bytes

    def values(self, name: bytes) -> list[bytes]:
        """The values of the header with this lower-case name."""


class Route(Struct, frozen=True):
    label: str
    policy: Policy
    key: str = ""


class _Candidate:
    __slots__ = ("route", "pattern", "methods", "conditional", "rank")

    def __init__(self, pattern: Pattern, route: Route) -> None:
        self.route = route
        self.pattern = pattern
        self.methods = (b"GET", b"HEAD") if pattern.method == b"GET" else pattern.method and (pattern.method,)
        self.conditional = bool(pattern.query or pattern.headers)
        self.rank = (
            [segment.kind for segment in pattern.segments],
            pattern.method is None,
            pattern.method == b"GET",  # for a HEAD request, a HEAD route comes first
            -len(pattern.query) - len(pattern.headers),
            -route.policy.timeout_s,
            route.key,
        )

    def conditions_hold(self, request: Request) -> bool:
        query = query_of(request.target) if self.pattern.query else []
        return all(
            any(name == sent_name and value in (None, sent_value or b"") for sent_name, sent_value in query)
            for name, value in self.pattern.query
        ) and all(value in request.values(name) for name, value in self.pattern.headers)


class _Node:
    """The routes that share their first segments."""

    __slots__ = ("literals", "partials", "parameter", "otherwise", "ending", "rest")

    def __init__(self) -> None:
        self.literals: dict[bytes, _Node] = {}
        self.partials: dict[Segment, _Node] = {}
        self.parameter: _Node | None = None
        self.otherwise: _Node | None = None  # where a segment that is no literal leads, without a search
        self.ending: list[_Candidate] = []
        self.rest: list[_Candidate] = []

    def add(self, candidate: _Candidate) -> None:
        node = self
        for segment in candidate.pattern.segments:
            if segment.kind is Kind.REST:
                node.rest.append(candidate)
                return
            if segment.kind is Kind.LITERAL:
                child = node.literals.setdefault(segment.texts[0], _Node())
            elif segment.kind is Kind.PARTIAL:
                child = node.partials.setdefault(segment, _Node())
            else:
                child = node.parameter = node.parameter or _Node()
            node.otherwise = _DEAD_END if node.partials else node.parameter
            node = child
        node.ending.append(candidate)

    def search(self, segments: list[bytes], depth: int, request: Request) -> _Candidate | None:
        if depth == len(segments):
            return _first_fit(self.ending, request) or _first_fit(self.rest, request)
        segment = segments[depth]
        depth += 1
        child = self.literals.get(segment)
        if child is not None and (found := child.search(segments, depth, request)):
            return found
        if self.partials and (found := self._search_partials(segments, depth, request)):
            return found
        if self.parameter is not None and (found := self.parameter.search(segments, depth, request)):
            return found
        return _first_fit(self.rest, request)

    def _search_partials(self, segments: list[bytes], depth: int, request: Request) -> _Candidate | None:
        # No partial segment is more specific than another, so what follows them decides.
        found = (
            child.search(segments, depth, request)
            for partial, child in self.partials.items()
            if partial.matches_partly(segments[depth - 1])
        )
        return min(filter(None, found), key=lambda candidate: candidate.rank, default=None)


_DEAD_END = _Node()


def _first_fit(candidates: list[_Candidate], request: Request) -> _Candidate | None:
    for candidate in candidates:
        if (not candidate.methods or request.method in candidate.methods) and (
            not candidate.conditional or candidate.conditions_hold(request)
        ):
            return candidate
    return None


class RouteTable:
    def __init__(self, routes: Iterable[tuple[Pattern, Route]], default_policy: Policy) -> None:
        candidates = sorted((_Candidate(*route) for route in routes), key=lambda candidate: candidate.rank)
        self.default = Route(DEFAULT_LABEL, default_policy)
        self.routes = [*(candidate.route for candidate in candidates), self.default]
        self._root = _Node()
        for candidate in candidates:
            self._root.add(candidate)

    def match(self, request: Request) -> Route:
        segments = segments_of(request.target)
        if segments is None:
            return self.default
        # Usually the most specific turn at every step leads to a route, and nothing need be searched.
        node = self._root
        for segment in segments:
            child = node.literals.get(segment, node.otherwise)
            if child is None:
                candidates = node.rest
                break
            node = child
        else:
            candidates = node.ending
        found = _first_fit(candidates, request) or self._root.search(segments, 0, request)
        return self.default if found is None else found.route
