"""The requests that wait in the sidecar for a place at the upstream."""

from collections import OrderedDict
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
    cohort: Cohort | None = None  # while `auto` counts it
    is_awaited = False  # it is at the upstream, and its caller is waiting for nothing else
    urgency = 0.0  # one over its budget
    slow_caller_at = inf  # when its caller will have held it up for too long to be counted

    def __init__(self, load: RouteLoad, budget_s: float) -> None:
        self.load = load
        self.budget_s = budget_s


def _oldest(line: OrderedDict[Ticket, None]) -> Ticket:
    return next(iter(line))


class WaitQueue:
    def __init__(self) -> None:
        self.count = 0
        self._bytes = 0
        self._by_route: dict[RouteLoad, OrderedDict[Ticket, None]] = {}

    def add(self, ticket: Ticket) -> None:
        line = self._by_route.get(ticket.load)
        if line is None:
            line = self._by_route[ticket.load] = OrderedDict()
        line[ticket] = None
        self.count += 1
        self._bytes += ticket.size

    def grow(self, ticket: Ticket, size: int) -> None:
        ticket.size += size
        self._bytes += size

    def remove(self, ticket: Ticket) -> None:
        line = self._by_route[ticket.load]
        del line[ticket]
        if not line:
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
        return _oldest(lines[min(lines, key=lambda load: (load.priority, -len(lines[load])))])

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
        newest = next(reversed(line))
        too_many = best.is_failing or (per_s and len(line) > per_s * (newest.shed_at - now))
        return newest if too_many else _oldest(line)
