"""What is known of one route at its upstream: how long it takes when nothing is queued, and how it fares now.

Latencies are averaged as logarithms, so that a long tail does not swamp them, and no scale is special.
"""

from math import exp, inf, log
from typing import Final

from sidecar.core.retry.hedge_delay import HedgeDelay

LEAST_SAMPLES: Final = 32
# The baseline follows a route that has really slowed, but far more slowly than a queue grows.
BASELINE_DOUBLES_IN_BUDGETS: Final = 40.0
FAILING_AFTER_MISSES: Final = 3
LONGEST_REST_BUDGETS: Final = 8.0
USUAL_INFLATION: Final = 3.0  # a reply within this many baselines is no sign of trouble

_LOG_2: Final = log(2.0)


class RouteLoad:
    def __init__(self, admission: object = None) -> None:
        self.admission = admission  # that it belongs to
        self.limit = 0  # the route's own `concurrency`, or 0
        self.priority = 0  # the higher goes first
        self.at_work = 0  # those that the upstream has not finished, with or without a caller
        self.awaited = 0  # those of them whose callers still wait
        self.budget_s = 0.0  # the mean of what its requests have had
        self.baseline_s = 0.0  # 0 until there has been a reply
        self.misses = 0  # since its last reply in time
        self.slow_since_at = inf  # when the first request was sent that has had no usual reply after it
        self.answered_until_at = -inf  # when the latest request to be answered was sent
        self.hog_limit = 0  # while it is starving other routes: the most that it may have at the upstream
        self.hog_limited_at = -inf
        self.rests_until_at = -inf
        self.suspect_until_at = -inf
        self.hedge_delay: HedgeDelay | None = None  # if it has `hedge`
        self._log_mean = 0.0
        self._log_baseline = 0.0
        self._samples = 0
        self._settled = False
        self._sampled_at = 0.0

    def note_budget(self, budget_s: float) -> None:
        """One that is too short in any case says nothing of what the others need."""
        if budget_s > self.baseline_s:
            self.budget_s += (budget_s - self.budget_s) / 16 if self.budget_s else budget_s

    def sample(self, latency_s: float, concurrency: int, may_rise: bool, now: float) -> float:
        """Return the logarithm of its inflation: this latency over the baseline."""
        log_latency = log(max(latency_s, 1e-6))
        # Of many that were sent together, the quickest come first. So the mean must span them all.
        span = max(LEAST_SAMPLES, 2 * concurrency)
        self._samples += 1
        self._log_mean += (log_latency - self._log_mean) / min(self._samples, span)
        if self._settled:
            rise = _LOG_2 * (now - self._sampled_at) / (BASELINE_DOUBLES_IN_BUDGETS * self.budget_s)
            self._log_baseline = min(self._log_mean, self._log_baseline + (rise if may_rise else 0.0))
        else:
            self._log_baseline = (
                self._log_mean if may_rise or self._samples == 1 else min(self._log_mean, self._log_baseline)
            )
            self._settled = self._samples >= span
        self._sampled_at, self.baseline_s = now, exp(self._log_baseline)
        return log_latency - self._log_baseline

    def clear_if_usual(self, latency_s: float) -> None:
        """One reply at its usual speed, with any status, ends all suspicion of it."""
        if latency_s < (USUAL_INFLATION * self.baseline_s or self.budget_s):
            self.slow_since_at, self.suspect_until_at, self.hog_limit = inf, -inf, 0

    def rebase(self, log_inflation: float) -> None:
        """The route has become this much slower, and no queue is the reason."""
        if self._samples:
            self._log_mean = self._log_baseline = self._log_baseline + log_inflation
            self.baseline_s, self._settled = exp(self._log_baseline), True

    @property
    def is_full(self) -> bool:
        return 0 < self.limit <= self.at_work

    @property
    def patience_s(self) -> float:
        """How long a caller may hold a request up before it is left out of the count."""
        return min(self.baseline_s or inf, self.budget_s / 10)

    @property
    def is_failing(self) -> bool:
        return self.misses >= FAILING_AFTER_MISSES

    def is_held_up(self, now: float) -> bool:
        """Several of its requests have waited for far longer than they usually take."""
        if self.at_work < 2 or self.hog_limit:
            return False
        long_s = max(min(1.5 * USUAL_INFLATION * self.baseline_s, self.budget_s / 2), 2 * self.baseline_s)
        return now - self.slow_since_at > max(self.budget_s / 3, long_s)

    def rest(self, now: float) -> None:
        """Its request may hold a worker unseen. The longer it has been slow, the longer the next waits."""
        self.rests_until_at = now + min(now - self.slow_since_at, LONGEST_REST_BUDGETS * self.budget_s)

    def needs_s(self, budget_s: float) -> float:
        """A request with less than this left is not worth sending. Some time is always left for waiting."""
        if not self.baseline_s:
            return budget_s / 2
        return min(USUAL_INFLATION * self.baseline_s, max(0.8 * budget_s, self.baseline_s))
