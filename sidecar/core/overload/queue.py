"""The requests that wait in the sidecar for a place at the upstream."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from sidecar.core.overload.route_load import RouteLoad

MOST_QUEUED: Final = 10_000
MOST_QUEUED_BYTES: Final = 32 * 1024 * 1024
MOST_TENANTS: Final = 1000  # that wait for one route. A further one waits among the requests that name none.


def tenant_of(value: bytes) -> int:
    """Of `fair_by`. It is never 0, which stands for an upstream without that key."""
    return hash(value) | 1


class Ticket:
    """One request's claim to a place."""

    tenant = 0
    waiter: object = None  # whoever is to be told, while it waits
    size = 0  # the bytes that it holds while it waits
    ends_at = 0.0
    shed_at = 0.0
    sent_at = 0.0  # moved on by the time that was its caller's
    number = 0  # among those that its route has sent
    is_awaited = False  # it is at the upstream, and its caller is waiting for nothing else

    def __init__(self, load: RouteLoad, budget_s: float) -> None:
        self.load = load
        self.budget_s = budget_s


class _Line:
    """One tenant's tickets for one route, in the order of their arrival. It is never empty."""

    def __init__(self) -> None:
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()
        self.is_overrun = False


class WaitQueue:
    def __init__(self) -> None:
        self.count = 0
        self._bytes = 0
        self._lines: dict[RouteLoad, dict[int, _Line]] = {}
        self._places: dict[int, int] = {}  # of each tenant that holds any

    def add(self, ticket: Ticket) -> None:
        lines = self._lines.setdefault(ticket.load, {})
        if len(lines) >= MOST_TENANTS and ticket.tenant not in lines:
            ticket.tenant = tenant_of(b"")
        line = lines[ticket.tenant] = lines.get(ticket.tenant) or _Line()
        line.tickets[ticket] = None
        self.count += 1
        self._bytes += ticket.size

    def grow(self, ticket: Ticket, size: int) -> None:
        ticket.size += size
        self._bytes += size

    def remove(self, ticket: Ticket, is_shed: bool = False) -> None:
        lines = self._lines[ticket.load]
        line = lines[ticket.tenant]
        del line.tickets[ticket]
        line.is_overrun |= is_shed
        if not line.tickets:
            del lines[ticket.tenant]
            if not lines:
                del self._lines[ticket.load]
        self.count -= 1
        self._bytes -= ticket.size

    def count_place(self, tenant: int, change: int) -> None:
        if places := self._places.pop(tenant, 0) + change:
            self._places[tenant] = places

    def any_load(self) -> RouteLoad | None:
        return next(iter(self._lines), None)

    def surplus(self) -> Ticket | None:
        """If it is too full: of the lowest priority, the oldest request of the longest line."""
        if self.count <= MOST_QUEUED and self._bytes <= MOST_QUEUED_BYTES:
            return None
        lines = [(load.rank, line.tickets) for load, each in self._lines.items() for line in each.values()]
        return next(iter(max(lines, key=lambda line: (line[0], len(line[1])))[1]))

    def take_next(self, may_go: Callable[[RouteLoad], bool], now: float) -> Ticket | None:
        """The highest priority, then the tenant that holds the fewest places, then the route that does.

        A line goes in turn until one of it is out of time. Then the newest, which has the best chance, goes.
        """
        best: _Line | None = None
        best_order = (0, 0, 0)
        for load, lines in self._lines.items():
            if not may_go(load):
                continue
            for tenant, line in lines.items():
                order = (load.rank, self._places.get(tenant, 0), load.at_work)
                if best is None or order < best_order:
                    best, best_order = line, order
                if not order[1]:
                    break
        if best is None:
            return None
        ticket = next(iter(best.tickets))
        best.is_overrun |= ticket.ends_at - now < 1.2 * ticket.load.recent_s
        if best.is_overrun:
            ticket = next(reversed(best.tickets))
        lines = self._lines[ticket.load] = self._lines.pop(ticket.load)  # equals take turns
        lines[ticket.tenant] = lines.pop(ticket.tenant)
        self.remove(ticket)
        return ticket
