"""One limit, which the suffering routes of an upstream share. It exists only while it holds some route.

A reply with time to spare raises it, and a slow reply or a miss lowers it. It is on trial for as long as it
lasts. It fails if the last requests before it are answered in time after all, if its own requests miss or
stay slow once a backlog should have drained, or if it sheds and yields fewer replies than came without that.
Its proof expires with age, and when the overload eases: a limit can be the cause of what it sheds.
"""

from math import inf
from typing import Final

from sidecar.core.overload.queue import Ticket
from sidecar.core.overload.route_load import RouteLoad

LEAST_LIMIT: Final = 2.0
BROUGHT_SHARE: Final = 0.45  # of what a route gets through in a budget, which it adds to the limit
USED_SHARE: Final = 0.6  # of the limit. One that is used less does not rise.
BRIEF_BUDGETS: Final = 2.0  # for which a route is held on suspicion
LONG_BUDGETS: Final = 16.0  # and after a backlog, so that the next burst finds the limit in place
LIFE_BUDGETS: Final = 64.0  # after which only new evidence can begin it again
WARY_BUDGETS: Final = 7.0  # for which it rises slowly, after it has let a higher priority suffer
LEAST_PATIENCE: Final = 3.0  # the budgets that it has to work in, by the size of the backlog
MOST_PATIENCE: Final = 7.0
YIELD_BUDGETS: Final = 2.5  # over which its replies in time are counted
EASIER_SHARE: Final = 1 / 3  # of the most that it has shed. Less, in two counts running, ends it.
SCOUT_SHARE: Final = 1 / 3  # of the requests in progress, the last to be sent
PROVING_SHARE: Final = 0.7  # of its latest requests, which must succeed to prove it
RELAPSE_SHARE: Final = 0.55


class AutoLimit:
    def __init__(self, witness: RouteLoad, doubt: float, now: float) -> None:
        """It is a false alarm if the share `doubt` of the witness's scouts is answered in time."""
        self.first = self._witness = witness  # the held route with the highest priority and the least time
        self.held: dict[RouteLoad, float] = {}  # until when
        self.awaited = [0, 0, 0]  # on held routes, by rank
        self._size, self._backlog = 1.0, float(witness.stalls)  # stalls count until a later reply comes
        self._began_at, self._crowd, self._success = now, witness.awaited, RELAPSE_SHARE
        drain_budgets = 3 * self._crowd / (witness.clears(now) + 0.1)
        self._fails_at = now + min(max(drain_budgets, LEAST_PATIENCE), MOST_PATIENCE) * witness.budget_s
        self._first_scout = witness.sent - SCOUT_SHARE * self._crowd
        self._scouts_needed = doubt * max(SCOUT_SHARE * self._crowd, 4.0)
        self._answered_at = self._wary_until_at = -inf
        self._free_per_s = 0.0  # the most replies in time that the held routes have had with nothing shed
        self._counted_since_at, self._replies, self._shed, self._was_proven = now, 0.0, 0, False
        self._most_shed = self._easier_counts = 0
        self.hold(witness, BRIEF_BUDGETS, now)

    @property
    def room(self) -> float:
        return max(self._size - self._backlog, LEAST_LIMIT)

    def in_the_way(self, load: RouteLoad) -> int:
        """Requests of lower priority are not."""
        return sum(self.awaited[: load.rank + 1])

    def hold(self, load: RouteLoad, budgets: float, now: float) -> None:
        if (load.rank, load.budget_s) < (self.first.rank, self.first.budget_s):
            self.first = load
        if not load.is_held:
            load.is_held = True
            if now < self._began_at + self.first.budget_s:
                self._free_per_s += load.yields_per_s(now)
            self.awaited[load.rank] += load.awaited
            self._size += BROUGHT_SHARE * load.clears(now) * min(self.first.budget_s / load.budget_s, 1.0)
        self.held[load] = max(self.held.get(load, now), now + budgets * load.budget_s)

    def let_off(self, load: RouteLoad) -> None:
        del self.held[load]
        load.is_held = False
        self.awaited[load.rank] -= load.awaited
        if load is self.first:
            self.first = min(self.held, key=lambda each: (each.rank, each.budget_s), default=load)

    def note_miss(self, ticket: Ticket, has_stopped: bool, now: float) -> None:
        load, is_stall = ticket.load, ticket.sent_at > self._answered_at
        if load.is_slowed(now) and (load.is_held or load.stalls):
            self.hold(load, LONG_BUDGETS, now)
        elif has_stopped or (is_stall and load.stalled_at < inf and not load.has_stopped):
            self.hold(load, BRIEF_BUDGETS, now)
        self._backlog += is_stall and load.is_held
        if load.is_held and ticket.sent_at > self._began_at:
            self._note_outcome(0, 1 if is_stall else 0.5, now)
            if is_stall or load.is_slowed(now):
                self._lower(1, load, now)

    def note_shed(self, load: RouteLoad, now: float) -> None:
        self._shed += 1
        if self._fails_at == inf:
            self.hold(load, LONG_BUDGETS, now)

    def note_reply(self, ticket: Ticket, latency_s: float, weight: float, now: float) -> bool:
        """Return whether it shows a false alarm. Its `weight` is 0 if it is late."""
        load = ticket.load
        if weight == 1:
            self._answered_at = max(self._answered_at, ticket.sent_at)
        if ticket.sent_at <= self._began_at:
            if load is self._witness and ticket.number > self._first_scout:
                self._scouts_needed -= weight
                if self._scouts_needed < 0:
                    load.excuse(self._crowd, now)
        elif weight:
            self._replies += weight
            spare = load.spare(latency_s, self.first)
            if load.rank == self.first.rank:
                self._note_outcome(min(1 + spare, 1.0), weight, now)
            self._backlog = min(self._backlog, self._size) * (1 - 0.6 * weight)
            if spare < 0:
                self._lower(-spare * weight / 2, load, now)
            elif self.in_the_way(load) + 1 > USED_SHARE * self._size:
                self._size += spare * weight / (self._size if now < self._wary_until_at else 1)
        return self._scouts_needed < 0

    def review(self, now: float) -> list[RouteLoad]:
        """Return the routes that it has no more reason to hold."""
        first, below = self.first, self._below(self.first)
        serves_priority = below > self.awaited[first.rank]  # which may cost the others any number of replies
        if below > self.room:  # they have yet to drain
            self._fails_at = max(self._fails_at, now + 1.5 * first.budget_s)
        if self._yields_less(serves_priority or not self._was_proven, now) or now > self._fails_at:
            for load in self.held:  # so that the same slowness is no new evidence
                load.usual_s = max(load.usual_s, load.recent_s)
                if self._was_proven:
                    load.excuse(0, now)
            return list(self.held)
        if self._fails_at < inf:
            return []
        has_expired = self._easier_counts > 1 or now > self._began_at + LIFE_BUDGETS * first.budget_s
        if has_expired and all(load.rank == first.rank for load in self.held):  # or a flood would get in
            return list(self.held)
        if serves_priority and sum(self.awaited) + 2 > self.room:  # it is well because they wait
            self.hold(first, LONG_BUDGETS, now)
        return [load for load, until_at in self.held.items() if now > until_at and load.rank == first.rank]

    def _yields_less(self, is_exempt: bool, now: float) -> bool:
        """Than with nothing shed, by more than chance explains. It ends one count, and starts the next."""
        span_s, replies, shed = now - self._counted_since_at, self._replies, self._shed
        if not is_exempt and span_s < YIELD_BUDGETS * self.first.budget_s:
            return False
        self._counted_since_at, self._replies, self._shed = now, 0.0, 0
        if is_exempt:
            return False
        self._most_shed = max(self._most_shed, shed)
        self._easier_counts = self._easier_counts + 1 if 0 < shed < EASIER_SHARE * self._most_shed else 0
        if not shed:
            self._free_per_s = max(self._free_per_s, replies / span_s)
        return shed > 0 and self._fails_at == inf and replies + replies**0.5 < 0.9 * self._free_per_s * span_s

    def _note_outcome(self, success: float, weight: float, now: float) -> None:
        self._success += (success - self._success) * weight / 6
        if self._success > PROVING_SHARE:
            self._fails_at, self._was_proven = inf, True
        elif self._fails_at == inf and self._success < RELAPSE_SHARE:
            self._fails_at = now + LEAST_PATIENCE * self.first.budget_s

    def _below(self, load: RouteLoad) -> int:
        return sum(self.awaited[load.rank + 1 :])

    def _lower(self, step: float, load: RouteLoad, now: float) -> None:
        if self._below(load) > self.awaited[load.rank]:  # its few requests speak against all those below
            step *= max(self._size / 2 / (load.awaited + 1), 1.0)
            self._wary_until_at = now + WARY_BUDGETS * load.budget_s
        self._size = max(self._size - step, LEAST_LIMIT)
