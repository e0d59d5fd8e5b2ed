"""Who may go to one upstream now. A request that goes has a place, and one that may not waits its turn."""

from collections.abc import Callable
from math import inf
from typing import Final

from sidecar.core.overload.controller import Controller
from sidecar.core.overload.queue import Ticket, WaitQueue
from sidecar.core.overload.route_load import RouteLoad

# In place of a number, for `concurrency`.
NO_LIMIT: Final = 0
AUTO: Final = -1

LOOKS_IN_A_BUDGET: Final = 8


class Admission:
    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.auto, self.queue = Controller(), WaitQueue()
        self.loads: dict[str, RouteLoad] = {}  # by the route's key
        self.gate: object = None  # whoever gives the queue its clock
        # Called while a request waits. That request is not to be sent from inside the call.
        self.on_room: Callable[[], None] = lambda: None
        self.at_work = 0  # the places that are held
        self.slow_callers: dict[Ticket, float] = {}  # with when each stops being awaited
        self._review_at = -inf

    @property
    def limit(self) -> float:
        if self.concurrency != AUTO:
            return float(self.concurrency) or inf
        return inf if self.auto.limit is None else float(int(self.auto.limit.room))

    def configure(self, concurrency: int) -> None:
        self.concurrency = concurrency
        if concurrency != AUTO and self.auto.limit is not None:
            self.auto.let_off(list(self.auto.limit.held))
        self.made_room()

    def configure_route(self, load: RouteLoad, limit: int, rank: int, is_observed: bool) -> None:
        if (rank, is_observed) != (load.rank, load.is_observed):
            self.auto.let_off([load])
        load.limit, load.rank, load.is_observed = limit, rank, is_observed

    def is_auto(self, load: RouteLoad) -> bool:
        return self.concurrency == AUTO and not load.is_observed

    def may_go_at_once(self, load: RouteLoad, now: float) -> bool:
        if self.concurrency == AUTO:
            self.review(load, now)
        may_go = self._may_go(load, now)
        has_no_limit = self.concurrency <= 0 and not (load.is_held or load.gap_s or load.limit)
        return may_go and (has_no_limit or not self.queue.count)

    def wait(self, ticket: Ticket, ends_at: float) -> None:
        ticket.ends_at, ticket.shed_at = ends_at, ends_at - ticket.load.needs_s(ticket.budget_s)
        self.queue.add(ticket)

    def next_to_go(self, now: float) -> Ticket | None:
        """It has left the queue, and is to take its place before the next is asked for."""
        if not self.queue.count or 0 < self.concurrency <= self.at_work:
            return None
        return self.queue.take_next(lambda load: self._may_go(load, now), now)

    def shed(self, ticket: Ticket, now: float) -> None:
        self.queue.remove(ticket, True)
        if self.auto.limit is not None and ticket.load.is_held:
            self.auto.limit.note_shed(ticket.load, now)

    def look_again(self, now: float) -> float:
        """What `auto` allows depends on the time too. Return when to ask next, if nothing else happens."""
        load = self.queue.any_load()
        if load is None or self.concurrency != AUTO:
            return inf
        self.review(load, now)
        return self._review_at

    def made_room(self) -> None:
        if self.queue.count and not 0 < self.concurrency <= self.at_work:
            self.on_room()

    def _may_go(self, load: RouteLoad, now: float) -> bool:
        if 0 < load.limit <= load.at_work or 0 < self.concurrency <= self.at_work:
            return False
        return not self.is_auto(load) or self.auto.admits(load, now)

    def review(self, load: RouteLoad, now: float) -> None:
        if now >= self._review_at or self._review_at > now + load.budget_s:
            first = load if self.auto.limit is None else self.auto.limit.first
            self._review_at = now + min(first.budget_s, load.budget_s) / LOOKS_IN_A_BUDGET
            for ticket in [ticket for ticket, until_at in self.slow_callers.items() if until_at <= now]:
                del self.slow_callers[ticket]
                self.set_awaited(ticket, False)
            self.auto.review(now)

    def set_awaited(self, ticket: Ticket, is_awaited: bool) -> None:
        if is_awaited != ticket.is_awaited:
            ticket.is_awaited, load, change = is_awaited, ticket.load, 1 if is_awaited else -1
            load.awaited += change
            if self.auto.limit is not None and load.is_held:
                self.auto.limit.awaited[load.rank] += change
