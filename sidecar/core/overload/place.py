"""One attempt's place at its upstream. It is told what becomes of the attempt, and ends with `release`."""

from math import inf

from sidecar.core.overload.admission import Admission
from sidecar.core.overload.hogs import space_out
from sidecar.core.overload.queue import Ticket
from sidecar.core.overload.route_load import RouteLoad


class Place(Ticket):
    _is_taken = False
    _is_wanted = True  # by a caller
    _caller_slow_since_at = inf

    def __init__(self, admission: Admission, load: RouteLoad, budget_s: float) -> None:
        super().__init__(load, budget_s)
        self.admission = admission
        load.note_budget(budget_s)

    def take(self, now: float) -> None:
        admission, load = self.admission, self.load
        load.sent += 1
        self._is_taken, self.sent_at, self.number = True, now, load.sent
        self._count(1)
        admission.set_awaited(self, True)
        if load.gap_s:
            space_out(load, now)

    def wait_on_caller(self, waiting: bool, now: float) -> None:
        """While the caller is still sending, or is not reading, the time says nothing of the upstream."""
        if waiting == (self._caller_slow_since_at != inf) or not (self._is_taken and self._is_wanted):
            return
        if waiting:
            self._caller_slow_since_at = now
            self.admission.slow_callers[self] = now + self.load.budget_s / 10
        else:
            self.sent_at += now - self._caller_slow_since_at
            self._caller_slow_since_at = inf
            self.admission.slow_callers.pop(self, None)
            self.admission.set_awaited(self, True)

    def missed(self, now: float) -> None:
        """Its deadline has passed, here or further in. That says nothing unless it had a fair chance."""
        if not (self._is_taken and self._is_wanted):
            return
        admission, load = self.admission, self.load
        self.let_go()
        if self._spent_s(now) > max(load.budget_s / 3, min(load.usual_s, 0.8 * load.budget_s)):
            has_stopped = load.note_miss(self.sent_at, now)
            if admission.is_auto(load):
                admission.auto.note_miss(self, has_stopped, now)

    def let_go(self) -> None:
        """Its caller no longer waits for it."""
        self._is_wanted = False
        self.admission.set_awaited(self, False)
        self.admission.made_room()

    def replied(self, succeeded: bool, now: float) -> None:
        """A server's error may come at any speed, so it is not timed."""
        if not self._is_taken:
            return
        admission, load, in_time, spent_s = self.admission, self.load, self._is_wanted, self._spent_s(now)
        if in_time:
            load.gap_s = 0.0
        if succeeded and (spent_s < self.budget_s or not in_time):  # or else the sidecar had been paused
            weight = load.note_reply(spent_s, in_time, now)
            if admission.is_auto(load) and not load.gap_s:
                admission.auto.note_reply(self, spent_s, weight if in_time else 0.0, now)
        self.release()

    def release(self) -> None:
        """Only the first call counts."""
        if self._is_taken:
            self._is_taken = False
            self._count(-1)
            if self._caller_slow_since_at != inf:
                self.admission.slow_callers.pop(self, None)
            self.let_go()

    def _spent_s(self, now: float) -> float:
        return max(min(now, self._caller_slow_since_at) - self.sent_at, 1e-6)

    def _count(self, change: int) -> None:
        self.admission.at_work += change
        self.load.at_work += change
        if self.tenant:
            self.admission.queue.count_place(self.tenant, change)
