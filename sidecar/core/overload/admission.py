"""Who may go to one upstream now. A request that goes has a place, and one that may not waits its turn.

- A place is held until the upstream has finished with it, which may be after its caller has had a 504.
- Under `auto`, a request that others have long overtaken is in no queue, and no longer counts.
- Under `auto`, a request is never shed while no other caller is waiting.
"""

from collections.abc import Callable
from math import inf
from typing import Final

from sidecar.core.overload.auto_limit import CHECKING, LEAST_WINDOW, LIMITING, OPEN, AutoLimit
from sidecar.core.overload.queue import Cohort, Ticket, WaitQueue
from sidecar.core.overload.route_load import USUAL_INFLATION, RouteLoad

# In place of a number, for `concurrency`.
NO_LIMIT: Final = 0
AUTO: Final = -1

LOOKS_IN_A_BUDGET: Final = 20


class Admission:
    def __init__(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.auto = AutoLimit()
        self.queue = WaitQueue()
        self.loads: dict[str, RouteLoad] = {}  # by the route's key
        self.gate: object = None  # whoever gives the queue its clock
        # Called while a request waits. That request is not to be sent from inside the call.
        self.on_room: Callable[[], None] = lambda: None
        self.at_work = 0  # the places that are held
        self.awaited = 0  # those of them whose callers still wait
        self.counted = 0  # those of them that `auto` counts
        self.shed_at = -inf
        self.in_time_at = -inf  # of the last reply in time
        self.overtaken_at = -inf  # when that reply's request was sent
        self.slow_callers: dict[Ticket, None] = {}  # that are still counted
        self._scout_due_at = -inf
        self._urgency = 0.0  # the sum over those that are awaited
        self._oldest_cohort, self._older_cohort, self._cohort = Cohort(), Cohort(), Cohort()
        self._hogs_sought_at = self._slow_callers_sought_at = -inf

    @property
    def limit(self) -> float:
        if self.concurrency != AUTO:
            return float(self.concurrency) or inf
        return inf if self.auto.limit == inf else float(int(self.auto.limit))

    def configure(self, concurrency: int) -> None:
        if concurrency != self.concurrency:
            self.concurrency, self.auto = concurrency, AutoLimit()
            for load in self.loads.values():
                load.hog_limit, load.suspect_until_at = 0, -inf
        self.made_room()

    # Who goes

    def may_go_at_once(self, ticket: Ticket, now: float) -> bool:
        ticket.load.note_budget(ticket.budget_s)
        self.review(ticket.load, now)
        return not self.queue.count and self._may_go(ticket.load, now)

    def wait(self, ticket: Ticket, ends_at: float) -> None:
        ticket.shed_at = ends_at - ticket.load.needs_s(ticket.budget_s)
        self.queue.add(ticket)

    def next_to_go(self, now: float) -> Ticket | None:
        """It has left the queue, and is to take its place before the next is asked for."""
        if not self.queue.count or self._is_full(now):
            return None
        ticket = self.queue.next(lambda load: self._may_go(load, now), self.auto.throughput.per_s, now)
        if ticket is not None:
            self.queue.remove(ticket)
        return ticket

    def time_is_up(self, ticket: Ticket, now: float) -> bool:
        """It has left the queue. Return whether it is shed, and not sent after all."""
        self.queue.remove(ticket)
        if self.concurrency == AUTO and not (self.awaited or self.queue.count or ticket.load.is_full):
            return False
        self.shed_at = now
        return True

    def look_again(self, now: float) -> float:
        """What `auto` allows depends on the time too. Return when to ask next, if nothing else happens."""
        load = self.queue.any_load()
        if load is None or self.concurrency != AUTO:
            return inf
        self.review(load, now)
        return now + load.budget_s / LOOKS_IN_A_BUDGET

    def made_room(self) -> None:
        if self.queue.count and not 0 < self.concurrency <= self.at_work:
            self.on_room()

    def _is_full(self, now: float) -> bool:
        """For every route alike, so that none need be looked at."""
        if self.concurrency != AUTO:
            return 0 < self.concurrency <= self.at_work
        is_answering = self.auto.state == LIMITING and now < self.in_time_at + self.auto.budget_s
        return is_answering and self.awaited > 0 and self.counted + 1 > self.auto.limit

    def _may_go(self, load: RouteLoad, now: float) -> bool:
        if load.is_full:
            return False
        if self.concurrency != AUTO:
            return not self._is_full(now)
        if not self.awaited and self.queue.count <= 1 and now > self.shed_at + load.budget_s:
            return True
        if now < load.suspect_until_at:
            return False
        if load.hog_limit and (load.at_work >= load.hog_limit or now < load.rests_until_at):
            return False
        if self._is_silent(load, now):
            # Nothing is answered in time, so one at a time asks.
            return now >= load.rests_until_at and not (load.at_work and self.awaited)
        needs_scout = self.auto.state == CHECKING and now >= self._scout_due_at
        return self.counted + 1 <= self.auto.limit or not self.awaited or needs_scout

    def _is_silent(self, load: RouteLoad, now: float) -> bool:
        """Beside a route that failed while others were answered, a silence may be only a lull in those."""
        return (
            load.is_failing and now > self.in_time_at + load.budget_s and not self._has_been_overtaken(load)
        )

    # What `auto` makes of it

    def review(self, load: RouteLoad, now: float) -> None:
        """At each arrival and, during an overload, now and then."""
        if self.concurrency != AUTO:
            return
        if now > self._slow_callers_sought_at and self.slow_callers:
            self._slow_callers_sought_at = now + load.patience_s
            self._discount_slow_callers(now)
        auto, silent = self.auto, self._is_silent(load, now)
        if auto.state != OPEN:
            auto.review(self.counted, self.queue.count, self.shed_at, silent, now)
        elif 2 * self.counted > auto.throughput.per_s * load.budget_s or silent:
            budget_s = self.awaited / self._urgency if self.awaited else load.budget_s
            crowded = self.awaited > auto.tolerated(budget_s) or (
                self.counted > auto.tolerated(load.budget_s) and load.is_held_up(now)
            )
            if (crowded and auto.is_slowed(now)) or (silent and auto.baseline_s and self.awaited > 1):
                auto.begin(self.counted, budget_s, load.budget_s, now)
        if load.is_held_up(now) and now > self._hogs_sought_at + load.budget_s / 10:
            self._limit_hogs(load, now)
        if load.misses and load.suspect_until_at < load.slow_since_at < now - load.budget_s:
            self._hold_suspect(load, now)

    def _hold_suspect(self, load: RouteLoad, now: float) -> None:
        """It alone has stopped answering. It waits, once, while it shows whether the others suffer for it."""
        if load.is_failing and load.awaited > 1 and self._has_been_overtaken(load):
            load.suspect_until_at = now + load.budget_s

    def _has_been_overtaken(self, load: RouteLoad) -> bool:
        return self.overtaken_at > max(load.slow_since_at, load.answered_until_at + load.baseline_s)

    def _limit_hogs(self, victim: RouteLoad, now: float) -> None:
        """A hog is a route that turned slow while the others were still answered, and now holds them up."""
        self._hogs_sought_at = now
        for load in self.loads.values():
            slow_s = now - load.slow_since_at
            overtaken = self._has_been_overtaken(load)
            if load.slow_since_at >= victim.slow_since_at:
                continue
            if not overtaken and victim.is_failing and now > load.rests_until_at + load.budget_s:
                load.rest(now)  # it is only the likelier of the two, so this counts while nothing is answered
            if not overtaken or load.at_work < 2:
                continue
            too_slow = slow_s > max(victim.budget_s, USUAL_INFLATION * load.baseline_s or load.budget_s)
            if too_slow and (load.misses or victim.misses) and now > load.hog_limited_at + slow_s / 2:
                load.hog_limit, load.hog_limited_at = max(load.hog_limit // 2, 1), now

    def _discount_slow_callers(self, now: float) -> None:
        for ticket in [ticket for ticket in self.slow_callers if ticket.slow_caller_at <= now]:
            del self.slow_callers[ticket]
            self.stop_counting(ticket)
            self.stop_awaiting(ticket)

    # What a place reports

    def start_counting(self, ticket: Ticket) -> None:
        if ticket.cohort is None:
            ticket.cohort = self._cohort
            self._cohort.size += 1
            self.counted += 1
        if not ticket.is_awaited:
            ticket.is_awaited = True
            self.awaited += 1
            ticket.load.awaited += 1
            ticket.urgency = 1 / max(ticket.budget_s, ticket.load.budget_s / 2)
            self._urgency += ticket.urgency

    def stop_counting(self, ticket: Ticket) -> None:
        cohort = ticket.cohort
        if cohort is not None:
            ticket.cohort = None
            cohort.size -= 1
            if cohort.counts:
                self.counted -= 1

    def stop_awaiting(self, ticket: Ticket) -> None:
        if ticket.is_awaited:
            ticket.is_awaited = False
            self.awaited -= 1
            ticket.load.awaited -= 1
            self._urgency = self._urgency - ticket.urgency if self.awaited else 0.0

    def note_reply(self, cohort: Cohort) -> None:
        cohort.replies += 1
        if cohort is self._cohort and cohort.replies >= max(LEAST_WINDOW, self.counted):
            self._retire_cohort()

    def is_scout(self, load: RouteLoad, now: float) -> bool:
        """Of a request that has just been counted."""
        if self.auto.state != CHECKING or self.counted <= self.auto.limit:
            return False
        self._scout_due_at = now + max(load.baseline_s, load.budget_s / LOOKS_IN_A_BUDGET)
        return True

    def found_no_queue(self) -> None:
        """A scout, or the first reply after a silence, has overtaken whatever is at the upstream."""
        if self.auto.state == CHECKING:
            self.auto.lift()
        for _ in range(3):
            self._retire_cohort()

    def _retire_cohort(self) -> None:
        self._oldest_cohort.counts = False
        self.counted -= self._oldest_cohort.size
        self._oldest_cohort, self._older_cohort, self._cohort = self._older_cohort, self._cohort, Cohort()

    def sample(self, load: RouteLoad, latency_s: float, load_when_sent: int, now: float) -> None:
        auto = self.auto
        log_inflation = load.sample(latency_s, load_when_sent, auto.state == OPEN and not load.hog_limit, now)
        load.clear_if_usual(latency_s)
        if load.hog_limit:  # its latency is its own, and says nothing of a queue
            if latency_s < load.budget_s and load.at_work >= load.hog_limit and not auto.is_slowed(now):
                load.hog_limit += 1
            return
        auto.sample(load.baseline_s, load.budget_s, log_inflation)
        if auto.state == LIMITING:
            slower = auto.adjust(load_when_sent, now - latency_s, log_inflation, now)
            for each in self.loads.values() if slower else ():
                each.rebase(slower)
