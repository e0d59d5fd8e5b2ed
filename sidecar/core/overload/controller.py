"""`concurrency: auto`. It begins a limit on evidence, and tells it what happens until it holds no route.

The evidence is that a route has slowed and is crowded, that it has stopped answering, or that it stalls
behind a lower priority. Routes of lower priority are held with it.
"""

from math import inf
from typing import Final

from sidecar.core.overload.auto_limit import BRIEF_BUDGETS, AutoLimit
from sidecar.core.overload.hogs import Hogs
from sidecar.core.overload.queue import Ticket
from sidecar.core.overload.route_load import SLOWED, RouteLoad

DOUBT: Final = 0.4  # see `AutoLimit`
JOINING_SHARE: Final = 0.7  # of what it gets through in a budget, with which a slowed route joins a limit


class Controller:
    def __init__(self) -> None:
        self.limit: AutoLimit | None = None
        self._hogs = Hogs()
        self._lowest_slowed: RouteLoad | None = None

    def admits(self, load: RouteLoad, now: float) -> bool:
        """A request that asks is evidence too, even from the queue, or a false alarm would let all go."""
        if load.gap_s:
            return now >= load.next_at
        limit = self.limit
        if limit is not None and load.rank > limit.first.rank:
            limit.hold(load, 0, now)
        elif not load.is_held and load.is_slowed(now):
            if limit is None and load.is_crowded(now):
                limit = self.limit = AutoLimit(load, DOUBT, now)
            elif limit is not None and load.awaited > JOINING_SHARE * load.clears(now):
                limit.hold(load, BRIEF_BUDGETS, now)
        return limit is None or not load.is_held or limit.in_the_way(load) + 1 <= limit.room

    def note_miss(self, ticket: Ticket, has_stopped: bool, now: float) -> None:
        load = ticket.load
        self._hogs.note_miss(load, ticket.sent_at, now)
        if load.gap_s:
            self.let_off([load])
        elif self.limit is not None:
            self.limit.note_miss(ticket, has_stopped, now)
        elif has_stopped or (load.stalls and self._waits_behind_lower(load)):
            self.limit = AutoLimit(load, DOUBT if has_stopped else inf, now)

    def note_reply(self, ticket: Ticket, latency_s: float, weight: float, now: float) -> None:
        load, lowest = ticket.load, self._lowest_slowed
        if load.recent_s > SLOWED * load.usual_s and (
            not lowest or load.rank >= lowest.rank or not lowest.awaited
        ):
            self._lowest_slowed = load
        if self.limit is not None and load.is_held and self.limit.note_reply(ticket, latency_s, weight, now):
            self.let_off(list(self.limit.held))

    def review(self, now: float) -> None:
        if self.limit is not None:
            self.let_off(self.limit.review(now))

    def let_off(self, loads: list[RouteLoad]) -> None:
        for load in loads:
            if self.limit is not None and load.is_held:
                self.limit.let_off(load)
                self.limit = self.limit if self.limit.held else None

    def _waits_behind_lower(self, load: RouteLoad) -> bool:
        lower = self._lowest_slowed
        if lower is None or lower.rank <= load.rank or lower.awaited < 2:
            return False
        return lower.recent_s > SLOWED * lower.usual_s + load.slack_s
