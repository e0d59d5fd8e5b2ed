"""One attempt's place at its upstream. It is told what becomes of the attempt, and ends with `release`."""

from math import inf

from sidecar.core.overload.admission import Admission
from sidecar.core.overload.queue import Ticket
from sidecar.core.overload.route_load import RouteLoad


class Place(Ticket):
    _is_held = False
    _has_missed = False
    _is_scout = False
    _sent_at = 0.0  # moved on by the time that was the caller's
    _caller_slow_since_at = inf
    _load_when_sent = 0

    def __init__(self, admission: Admission, load: RouteLoad, budget_s: float) -> None:
        super().__init__(load, budget_s)
        self.admission = admission

    def take(self, now: float) -> None:
        admission, load = self.admission, self.load
        admission.at_work += 1
        load.at_work += 1
        admission.start_counting(self)
        self._is_scout = admission.is_scout(load, now)
        if load.slow_since_at == inf:
            load.slow_since_at = now
        if not load.misses:
            admission.auto.sent(now)
        self._is_held, self._sent_at, self._load_when_sent = True, now, admission.counted

    def wait_on_caller(self, waiting: bool, now: float) -> None:
        """While the caller is still sending, or is not reading, the time says nothing of the upstream."""
        if waiting == (self._caller_slow_since_at != inf) or self._has_missed or not self._is_held:
            return
        admission = self.admission
        if waiting:
            self._caller_slow_since_at, self.slow_caller_at = now, now + self.load.patience_s
            admission.slow_callers[self] = None
        else:
            self._sent_at += now - self._caller_slow_since_at
            self._caller_slow_since_at = inf
            admission.slow_callers.pop(self, None)
            admission.start_counting(self)

    def missed(self, now: float) -> None:
        """Its deadline has passed, here or further in."""
        if self._has_missed or not self._is_held:
            return
        admission, load, self._has_missed = self.admission, self.load, True
        had_a_chance = 2 * self.budget_s >= load.budget_s and self.budget_s > load.baseline_s
        upstream_s = min(now, self._caller_slow_since_at) - self._sent_at
        if had_a_chance and 2 * upstream_s >= load.needs_s(self.budget_s):
            load.misses += admission.in_time_at < self._sent_at or load.slow_since_at <= self._sent_at
        if admission.overtaken_at > self._sent_at:
            admission.stop_counting(self)
        self.let_go()

    def let_go(self) -> None:
        """Its caller no longer waits for it."""
        self.admission.stop_awaiting(self)
        self.admission.made_room()

    def replied(self, succeeded: bool, now: float) -> None:
        """A server's error may come at any speed, so it is not timed."""
        if not self._is_held:
            return
        admission, load = self.admission, self.load
        admission.auto.answered(now)
        load.answered_until_at = max(load.answered_until_at, self._sent_at)
        if not self._has_missed:
            is_telling = self._is_scout or admission.in_time_at < now - load.budget_s
            if is_telling and now - self._sent_at < 2 * load.baseline_s:
                admission.found_no_queue()
            load.misses, admission.in_time_at = 0, now
            admission.overtaken_at = max(admission.overtaken_at, self._sent_at)
        if self.cohort is not None:
            admission.note_reply(self.cohort)
        latency_s = min(now, self._caller_slow_since_at) - self._sent_at
        if succeeded:
            admission.sample(load, latency_s, self._load_when_sent, now)
        else:
            load.clear_if_usual(latency_s)
        self.release()

    def abandoned(self, now: float) -> None:
        """The sidecar has stopped waiting, but the upstream may well be at work on it."""
        if self._is_held and self.load.hog_limit:
            self.load.rest(now)
        self.release()

    def release(self) -> None:
        """Only the first call counts."""
        if self._is_held:
            admission, self._is_held = self.admission, False
            admission.at_work -= 1
            self.load.at_work -= 1
            if self._caller_slow_since_at != inf:
                admission.slow_callers.pop(self, None)
            admission.stop_counting(self)
            self.let_go()
