"""The requests that wait in the sidecar for a place at the upstream."""

from collections.abc import Callable
from math import inf
from typing import Final

from sidecar.core.overload.route_load import RouteLoad

MOST_QUEUED: Final = 10_000
MOST_QUEUED_BYTES: Final = 32 * 1024 * 1024


class Cohort:
    """The places that were given at about one time."""

    size = 0
    replies = 0
    counts = True


class Ticket:
    """One request's claim to a place."""

    waiter: object = None  # whoever is to be told, while it waits
    size = 0  # the bytes that it holds while it waits
    shed_at = 0.0
    older: "Ticket | None" = None  # its neighbours, while it waits
    newer: "Ticket | None" = None
    cohort: Cohort | None = None  # while `auto` counts it
    is_awaited = False  # it is at the upstream, and its caller is waiting for nothing else
    urgency = 0.0  # one over its budget
    slow_caller_at = inf  # when its caller will have held it up for too long to be counted

    def __init__(self, load: RouteLoad, budget_s: float) -> None:
        self.load = load
        self.budget_s = budget_s


class _Line:
    """One route's tickets, linked in the order of their arrival. It is never empty."""

    def __init__(self, first: Ticket) -> None:
        self.oldest = self.newest = first
        self.length = 1


class WaitQueue:
    def __init__(self) -> None:
        self.count = 0
        self._bytes = 0
        self._by_route: dict[RouteLoad, _Line] = {}

    def add(self, ticket: Ticket) -> None:
        line = self._by_route.get(ticket.load)
        if line is None:
            self._by_route[ticket.load] = _Line(ticket)
        else:
            ticket.older, line.newest.newer = line.newest, ticket
            line.newest = ticket
            line.length += 1
        self.count += 1
        self._bytes += ticket.size

    def grow(self, ticket: Ticket, size: int) -> None:
        ticket.size += size
        self._bytes += size

    def remove(self, ticket: Ticket) -> None:
        line, older, newer = self._by_route[ticket.load], ticket.older, ticket.newer
        ticket.older = ticket.newer = None
        line.length -= 1
        if older is not None:
            older.newer = newer
        elif newer is not None:
            line.oldest = newer
        if newer is not None:
            newer.older = older
        elif older is not None:
            line.newest = older
        else:
            del self._by_route[ticket.load]
        self.count -= 1
        self._bytes -= ticket.size

    def any_load(self) -> RouteLoad | None:
        return next(iter(self._by_route), None)

    def surplus(self) -> Ticket | None:
        """If it is too full: of the lowest priority, the oldest request of the longest line."""
        if self.count <= MOST_QUEUED and self._bytes <= MOST_QUEUED_BYTES:
            return None
        lines = self._by_route
        return lines[min(lines, key=lambda load: (load.priority, -lines[load].length))].oldest

    def next(self, may_go: Callable[[RouteLoad], bool], per_s: float, now: float) -> Ticket | None:
        """The highest priority, and then the route that has the least at the upstream.

        Requests go in turn while the last of them would still be in time. Otherwise the newest goes first,
        since it has the best chance, and the oldest are shed.
        """
        best: RouteLoad | None = None
        for load in self._by_route:
            outranks = best is None or (load.priority, best.at_work) > (best.priority, load.at_work)
            if outranks and may_go(load):
                best = load
        if best is None:
            return None
        line = self._by_route[best]
        too_many = best.is_failing or (per_s and line.length > per_s * (line.newest.shed_at - now))
        return line.newest if too_many else line.oldest
