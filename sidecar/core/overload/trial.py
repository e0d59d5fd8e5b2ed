"""A limit is on trial for as long as it lasts, and fails in any of three ways.

- The last requests that were sent without it are answered in time after all. It was a false alarm.
- Its own requests miss, or stay slow, for longer than a backlog should take to drain.
- It is full, and yields fewer replies in time than came without it.
"""

from math import inf
from typing import Final

from sidecar.core.overload.queue import Ticket
from sidecar.core.overload.route_load import RouteLoad

# The time that it has to work, in budgets, by the size of the backlog. After a relapse it has the least.
LEAST_PATIENCE: Final = 3.0
MOST_PATIENCE: Final = 7.0
YIELD_BUDGETS: Final = 2.5  # over which its replies in time are counted
SCOUT_SHARE: Final = 1 / 3  # of the requests in progress, the last to be sent
USUAL_DOUBT: Final = 0.4  # the share of those scouts that must be answered to show a false alarm
# Of its latest requests, the share that must succeed to prove it, and below which it relapses.
PROVING_SHARE: Final = 0.7
RELAPSE_SHARE: Final = 0.55


class Trial:
    def __init__(self, witness: RouteLoad, doubt: float, now: float) -> None:
        self.witness, self.crowd, self.began_at = witness, witness.awaited, now
        drain_budgets = 3 * self.crowd / (witness.clears(now) + 0.1)
        self.ends_at = now + min(max(drain_budgets, LEAST_PATIENCE), MOST_PATIENCE) * witness.budget_s
        self.was_false_alarm = False
        self.began_at_stop = witness.has_stopped
        self.unlimited_per_s = 0.0  # the replies in time that the held routes had without it
        self.replies = 0.0
        self._full_since_at = now
        self._first_scout = witness.sent - SCOUT_SHARE * self.crowd
        self._scouts_needed = doubt * max(SCOUT_SHARE * self.crowd, 4.0)
        self._success = RELAPSE_SHARE

    @property
    def is_proven(self) -> bool:
        return self.ends_at == inf

    def yields_less(self, is_full: bool, now: float) -> bool:
        """By more than chance explains. The count starts again whenever it is not full."""
        span_s = now - self._full_since_at
        if is_full and self.is_proven and span_s < YIELD_BUDGETS * self.witness.budget_s:
            return False
        replies, self.replies, self._full_since_at = self.replies, 0.0, now
        return is_full and self.is_proven and replies + replies**0.5 < 0.9 * self.unlimited_per_s * span_s

    def wait_for_drain(self, now: float) -> None:
        self.ends_at = max(self.ends_at, now + 1.5 * self.witness.budget_s)

    def note_earlier_reply(self, ticket: Ticket, latency_s: float, weight: float, now: float) -> None:
        load = ticket.load
        if latency_s > 1.5 * load.usual_s and now < self.began_at + (MOST_PATIENCE - 0.5) * load.budget_s:
            self.wait_for_drain(now)
        if load is self.witness and ticket.number > self._first_scout:
            self._scouts_needed -= weight
            self.was_false_alarm = self._scouts_needed < 0

    def note_outcome(self, success: float, weight: float, now: float) -> None:
        self._success += (success - self._success) * weight / 6
        if self._success > PROVING_SHARE:
            self.ends_at = inf
        elif self.is_proven and self._success < RELAPSE_SHARE:
            self.ends_at = now + LEAST_PATIENCE * self.witness.budget_s
