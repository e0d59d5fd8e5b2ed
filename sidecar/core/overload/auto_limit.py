"""One limit, which the suffering routes of an upstream share. Any other route passes it by.

It begins when a route has slowed and has more in progress than it gets through in a budget, or has stopped
answering. A reply with time to spare raises it, and a slow reply or a miss lowers it. A route that suffers
brings those of lower priority under it too. A route is let off when its evidence has expired, and all are
when the limit fails its trial.
"""

from math import inf
from typing import Final

from sidecar.core.overload.queue import Ticket
from sidecar.core.overload.route_load import SLOWED, RouteLoad
from sidecar.core.overload.trial import USUAL_DOUBT, Trial

LEAST_LIMIT: Final = 2.0
BROUGHT_SHARE: Final = 0.45  # of what a route gets through in a budget, which it adds to the limit
BRIEF_BUDGETS: Final = 2.0  # for which a route is held on suspicion
LONG_BUDGETS: Final = 16.0  # and after a backlog, so that the next burst finds the limit in place
WARY_BUDGETS: Final = 7.0  # for which a false alarm, or the harm to a higher priority, is remembered


class AutoLimit:
    def __init__(self) -> None:
        self.first: RouteLoad | None = None  # the held route with the highest priority and the least time
        self.awaited = [0, 0, 0]  # on held routes, by rank
        self._held: dict[RouteLoad, float] = {}  # until when
        self._limit = self._backlog = 0.0  # stalls keep their places until a later request is answered
        self._trial: Trial | None = None  # the latest
        self._lowest_slowed: RouteLoad | None = None
        self._answered_at = self._wary_until_at = -inf

    @property
    def room(self) -> float:
        return max(self._limit - self._backlog, LEAST_LIMIT)

    def has_room(self, load: RouteLoad) -> bool:
        """Requests of lower priority are not in its way."""
        return sum(self.awaited[: load.rank + 1]) + 1 <= self.room

    # Evidence

    def note_arrival(self, load: RouteLoad, now: float) -> None:
        first, last = self.first, self._trial
        if first is not None and load.rank > first.rank:
            self._hold(load, 0, now)
        elif load.is_held or not load.is_slowed(now):
            return
        elif first is not None:
            if load.awaited > 0.7 * load.clears(now):
                self._hold(load, BRIEF_BUDGETS, now)
        elif load.awaited > load.clears(now) + 2:
            if not (last and last.was_false_alarm and now < last.began_at + WARY_BUDGETS * load.budget_s):
                self._begin(load, USUAL_DOUBT, now)
            elif load is not last.witness or load.awaited > 1.3 * last.crowd:
                self._begin(load, 1.75 * USUAL_DOUBT, now)

    def note_miss(self, ticket: Ticket, has_stopped: bool, now: float) -> None:
        load, is_stall = ticket.load, ticket.sent_at > self._answered_at
        if self.first is None or self._trial is None:
            if has_stopped or (load.stalls and self._waits_behind_lower(load)):
                self._begin(load, USUAL_DOUBT if has_stopped else inf, now)
            self.note_arrival(load, now)
            return
        if load.is_slowed(now) and (load.is_held or load.stalls):
            self._hold(load, LONG_BUDGETS, now)
        elif has_stopped or (is_stall and load.stalled_at < inf and not load.has_stopped):
            self._hold(load, BRIEF_BUDGETS, now)
        self._backlog += is_stall and load.is_held
        if load.is_held and ticket.sent_at > self._trial.began_at:
            self._trial.note_outcome(0, 1 if is_stall else 0.5, now)
            if is_stall:
                self._lower(1, load, now)
            elif load.is_slowed(now):
                self._limit = max(self._limit - 0.7, LEAST_LIMIT)

    def note_error(self, load: RouteLoad, now: float) -> None:
        if load.is_held and self._trial is not None:
            self._trial.note_outcome(0, 0.5, now)

    def note_shed(self, load: RouteLoad, now: float) -> None:
        if load.is_held and self._trial is not None and self._trial.is_proven:
            self._hold(load, LONG_BUDGETS, now)

    def note_reply(self, ticket: Ticket, latency_s: float, weight: float, now: float) -> None:
        """Its `weight` is 0 if it is late."""
        load, first, trial, lowest = ticket.load, self.first, self._trial, self._lowest_slowed
        if load.recent_s > SLOWED * load.usual_s:
            if lowest is None or load.rank >= lowest.rank or not lowest.awaited:
                self._lowest_slowed = load
            elif not load.is_held and load.spare(load.recent_s, load) < 0 and self._waits_behind_lower(load):
                self._begin(load, inf, now)
        if first is None or trial is None or not load.is_held:
            return
        if load.rank == first.rank and load.is_slowed(now):
            self._hold(load, LONG_BUDGETS if trial.is_proven else BRIEF_BUDGETS, now)
        if weight == 1:
            self._answered_at = max(self._answered_at, ticket.sent_at)
        if ticket.sent_at <= trial.began_at:
            trial.note_earlier_reply(ticket, latency_s, weight, now)
            if trial.was_false_alarm:
                if trial.began_at_stop:
                    load.excused_until_at = now + LONG_BUDGETS * load.budget_s
                self.lift()
        elif weight:
            trial.replies += weight
            spare = load.spare(latency_s, first)
            if load.rank == first.rank:
                trial.note_outcome(min(1 + spare, 1.0), weight, now)
            self._backlog = min(self._backlog, self._limit) * (1 - 0.6 * weight)
            used = sum(self.awaited[: load.rank + 1]) + 1
            if spare < 0:
                self._lower(-spare * weight / 2, load, now)
            elif (
                used > (1 if self._is_outnumbered(load) else 0.6) * self._limit
            ):  # one that is not in use stays
                self._limit += spare * weight / (self._limit if now < self._wary_until_at else 1)

    def _below(self, load: RouteLoad) -> int:
        return sum(self.awaited[load.rank + 1 :])

    def _is_outnumbered(self, load: RouteLoad) -> bool:
        """Otherwise the lower priorities are too few to be what slows it."""
        return self._below(load) > self.awaited[load.rank]

    def _waits_behind_lower(self, load: RouteLoad) -> bool:
        lower = self._lowest_slowed
        if lower is None or lower.rank <= load.rank or lower.awaited < 2:
            return False
        return lower.recent_s > SLOWED * lower.usual_s + load.slack_s

    def _lower(self, step: float, load: RouteLoad, now: float) -> None:
        if self._is_outnumbered(load):  # its few requests speak against all those of lower priority
            step *= max(self._limit / 2 / (load.awaited + 1), 1.0)
            self._wary_until_at = now + WARY_BUDGETS * load.budget_s
        self._limit = max(self._limit - step, LEAST_LIMIT)

    # Who is held

    def _begin(self, load: RouteLoad, doubt: float, now: float) -> None:
        if self.first is None:
            self._limit, self._backlog, self._trial = 1.0, float(load.stalls), Trial(load, doubt, now)
        self._hold(load, BRIEF_BUDGETS, now)

    def _hold(self, load: RouteLoad, budgets: float, now: float) -> None:
        first = self.first
        if first is None or (load.rank, load.budget_s) < (first.rank, first.budget_s):
            first = self.first = load
        if not load.is_held:
            load.is_held = True
            if self._trial is not None and now < self._trial.began_at + first.budget_s:
                self._trial.unlimited_per_s += load.yields_per_s(now)
            self.awaited[load.rank] += load.awaited
            self._limit += BROUGHT_SHARE * load.clears(now) * min(first.budget_s / load.budget_s, 1.0)
        self._held[load] = max(self._held.get(load, now), now + budgets * load.budget_s)

    def review(self, now: float) -> None:
        first, trial = self.first, self._trial
        if first is None or trial is None:
            return
        if self._below(first) > self.room:
            trial.wait_for_drain(now)
        is_full = sum(self.awaited) + 2 > self.room
        serves_priority = self._is_outnumbered(first)  # which may cost the lower ones any number of replies
        if trial.yields_less(is_full and not serves_priority, now) or now > trial.ends_at:
            for load in self._held:  # so that the same slowness is no new evidence
                load.usual_s = max(load.usual_s, load.recent_s)
                if trial.is_proven:
                    load.excused_until_at = now + LONG_BUDGETS * load.budget_s
            self.lift()
        elif trial.is_proven:
            if is_full and serves_priority:  # it is well because they wait
                self._hold(first, LONG_BUDGETS, now)
            self.let_off([each for each, at in self._held.items() if now > at and each.rank == first.rank])

    def lift(self) -> None:
        self.let_off(list(self._held))

    def let_off(self, loads: list[RouteLoad]) -> None:
        for load in loads:
            if self._held.pop(load, None) is not None:
                load.is_held = False
                self.awaited[load.rank] -= load.awaited
        if self.first is not None and not self.first.is_held:
            self.first = min(self._held, key=lambda each: (each.rank, each.budget_s), default=None)
