"""Spaces out the requests of a hog: a route that stopped answering, after which another route stalled.

Its requests may hold workers long after their callers have gone, where no count of places can see them. The
gap doubles while others stall, and halves while none does. Any reply in time ends it.
"""

from math import inf
from typing import Final

from sidecar.core.overload.route_load import RouteLoad

FIRST_GAP_BUDGETS: Final = 2.0
LONGEST_GAP_BUDGETS: Final = 5.0
STEP_BUDGETS: Final = 3.0  # for which a stall counts, and the least time between two halvings


class Hogs:
    def __init__(self) -> None:
        self._victim: RouteLoad | None = None  # of the routes that stall, the last to have been answered
        self._stalls_until_at = -inf

    def note_miss(self, load: RouteLoad, sent_at: float, now: float) -> None:
        victim = (
            self._victim if self._victim and self._victim.stalls and now < self._stalls_until_at else None
        )
        stalls_too = not load.gap_s and load.stalls > 1 and load.chance < 0.03
        if stalls_too and (victim is None or load.prompt_at >= victim.prompt_at):
            self._victim, self._stalls_until_at = load, now + STEP_BUDGETS * load.budget_s
            return
        stopped_at = load.stalled_at + 0.7 * min(load.usual_s, load.budget_s)
        if load.has_stopped and victim is not None and victim.prompt_at > stopped_at:
            if sent_at > load.gap_set_at:
                gap_s = max(2 * load.gap_s, FIRST_GAP_BUDGETS * load.budget_s)
                load.gap_s, load.gap_set_at = min(gap_s, LONGEST_GAP_BUDGETS * load.budget_s), now
                load.next_at = max(load.next_at, now + load.gap_s - load.budget_s)
        elif load.gap_s and now > load.gap_set_at + max(STEP_BUDGETS * load.budget_s, 5 * load.recent_s):
            load.gap_s, load.gap_set_at = load.gap_s / 2 if load.gap_s > load.budget_s / 4 else 0.0, now


def space_out(load: RouteLoad, now: float) -> None:
    """One of its requests goes. If none has for some time, what was known of it has expired."""
    if now > load.next_at + STEP_BUDGETS * load.budget_s:
        load.gap_s = 0.0
    load.next_at = now + load.gap_s
