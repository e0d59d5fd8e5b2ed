"""Finds how many requests an upstream should have at once.

    OPEN ─► CHECKING ─► LIMITING
      ▲────────┴───────────┘

- OPEN has no limit. It lasts until, by Little's law, the work in progress needs longer than its deadlines
  allow, and replies have slowed. A service that is only slower, or only busier, does not meet both.
- CHECKING holds the work in progress at that level for part of a deadline. If throughput catches up with
  the arrivals meanwhile, there was no queue. Nor was there if a scout, which is sent past that level,
  is answered quickly.
- LIMITING seeks the least concurrency that keeps the upstream busy. Beyond that point latency grows in step
  with concurrency, so each reply says where it is. A limit that does not shorten replies is lifted.

Every time is a multiple of the requests' own budgets or latencies.
"""

from math import exp, inf, log, sqrt
from typing import Final

OPEN: Final = 0
CHECKING: Final = 1
LIMITING: Final = 2

LEAST_LIMIT: Final = 2.0
LEAST_WINDOW: Final = 12  # replies
CROWDED_SHARE: Final = 0.9  # of its budget, which the work in progress may need
PATIENT_SHARE: Final = 1.1  # the same at the usual throughput, when the service may only have become slower
QUEUE_INFLATION: Final = 1.6  # of latency, which is a sign of a queue
SILENT_LATENCIES: Final = 3.0  # with no reply, which are another
HARMLESS_SHARE: Final = 0.08  # of a budget. A shorter latency or silence is no sign at all.
SILENT_SENDS: Final = 8
CHECKING_BUDGETS: Final = 0.6
CATCHING_UP: Final = 1.25  # a rise in throughput during a check, which earns another
SMALL_QUEUE: Final = 0.05  # as a share of the limit, which earns another too
IDLE_LOG_INFLATION: Final = 0.15  # twice running, this little says that the upstream has room to spare
# The inflation that is aimed at. It keeps a little work ready, so that the upstream is never idle.
MOST_INFLATION: Final = 1.7
LEAST_INFLATION: Final = 1.3
TARGET_SHARE: Final = 0.5  # of a budget
TRUSTED_BUDGETS: Final = 40.0  # for which a baseline that has been put to the test is believed
LEAST_RELIEF: Final = 0.35  # of the logarithm of latency, when concurrency has been halved
CALM_BUDGETS: Final = 4.0  # with nothing shed, after which the overload is over

_LOG_QUEUE_INFLATION: Final = log(QUEUE_INFLATION)


class Throughput:
    """Replies a second."""

    def __init__(self) -> None:
        # The latest rate or, since a lull says nothing of capacity, that of the last few budgets.
        self.per_s = 0.0
        self.usual_per_s = 0.0
        self._recent_per_s = 0.0
        self._count = 0
        self._since_at = inf

    def count(self, latency_s: float, budget_s: float, now: float) -> None:
        if self._since_at == inf or not budget_s:
            self._since_at = now
            return
        self._count += 1
        budgets = (now - self._since_at) / budget_s
        if budgets >= 1 or (self._count >= LEAST_WINDOW and 2 * (now - self._since_at) > latency_s):
            rate, budgets = self._count / (now - self._since_at), min(budgets, 1.0)
            self._recent_per_s += (rate - self._recent_per_s) * (budgets / 3 if self.per_s else 1.0)
            self.usual_per_s += (rate - self.usual_per_s) * (budgets / 12 if self.per_s else 1.0)
            self.per_s, self._count, self._since_at = max(rate, self._recent_per_s), 0, now


class _Window:
    """Some replies: the mean logarithms of their inflation, and of the load when they were sent."""

    def __init__(self, now: float) -> None:
        self.began_at = now
        self.replies = 0
        self.log_load = self.log_inflation = 0.0

    def add(self, load: int, log_inflation: float, span: float = inf) -> None:
        self.replies += 1
        weight = 1 / min(float(self.replies), span)
        self.log_load += (log(load) - self.log_load) * weight
        self.log_inflation += (log_inflation - self.log_inflation) * weight


class AutoLimit:
    def __init__(self) -> None:
        self.state: int = OPEN
        self.limit = inf
        self.throughput = Throughput()
        self.baseline_s = 0.0  # of the routes that have lately been answered
        self.budget_s = 0.0  # the same
        self.log_inflation = 0.0  # of the last few replies
        self.silent_since_at = inf  # from when several had been sent with no reply
        self._sends_since_reply = 0
        self._changed_at = -inf
        self._trusted_until_at = -inf
        self._checked_budget_s = 0.0
        self._check_s = self._checks_until_at = self._checked_per_s = 0.0
        self._was_idle = False
        self._window = _Window(0.0)
        self._busiest = _Window(0.0)  # the last at which the upstream had more to do than now
        self._futile_log_inflation = inf  # of the last window, if the limit seemed to be of no use
        self._has_shortened = False

    @property
    def latency_s(self) -> float:
        return self.baseline_s * exp(self.log_inflation)

    # While there is no limit

    def sent(self, now: float) -> None:
        self._sends_since_reply += 1
        if self._sends_since_reply == SILENT_SENDS:
            self.silent_since_at = now

    def tolerated(self, budget_s: float) -> float:
        """The most work in progress that would still be done in time, with an allowance for chance."""
        throughput = self.throughput
        expected = max(CROWDED_SHARE * throughput.per_s, PATIENT_SHARE * throughput.usual_per_s) * budget_s
        return expected + sqrt(expected) + LEAST_LIMIT

    def is_slowed(self, now: float) -> bool:
        latency_s, silent_s = self.latency_s, now - self.silent_since_at
        if not self.baseline_s or max(latency_s, silent_s) < HARMLESS_SHARE * self.budget_s:
            return False
        if self.log_inflation > _LOG_QUEUE_INFLATION or silent_s > SILENT_LATENCIES * self.baseline_s:
            return True
        return latency_s > TARGET_SHARE * self.budget_s and now > self._trusted_until_at

    def begin(self, load: int, budget_s: float, tightest_s: float, now: float) -> None:
        """`budget_s` is that of the work in progress, and `tightest_s` that of the request which noticed."""
        self._check_s, self._checked_per_s = (
            CHECKING_BUDGETS * min(budget_s, tightest_s),
            self.throughput.per_s,
        )
        self.state, self._checks_until_at = CHECKING, now + self._check_s
        self._checked_budget_s = (
            min(budget_s, max(load, 1) / self.throughput.per_s) if self.throughput.per_s else budget_s
        )
        self.limit = self.tolerated(self._checked_budget_s)

    # While there is one

    def review(self, load: int, queued: int, shed_at: float, silent: bool, now: float) -> None:
        """`silent`: nothing is answered in time."""
        if self.state == CHECKING:
            self.limit = self.tolerated(self._checked_budget_s)
            if now >= self._checks_until_at:
                self._end_check(load, queued, silent, now)
        elif not queued and now > max(shed_at, self._changed_at) + CALM_BUDGETS * self.budget_s:
            self.lift()

    def _end_check(self, load: int, queued: int, silent: bool, now: float) -> None:
        per_s = self.throughput.per_s
        if not (silent or (load + queued >= self.limit - 1 and self.is_slowed(now))):
            self.lift()
        elif not silent and self._may_catch_up(load + queued, queued):
            self._checks_until_at, self._checked_per_s = now + self._check_s, per_s
        else:
            self._start_limiting(load, now)

    def _may_catch_up(self, demand: int, queued: int) -> bool:
        is_speeding_up = self.throughput.per_s > CATCHING_UP * self._checked_per_s
        return (is_speeding_up and CATCHING_UP * self.limit > demand) or queued + 1 < SMALL_QUEUE * self.limit

    def _start_limiting(self, load: int, now: float) -> None:
        self.state, self._changed_at, self._has_shortened = LIMITING, now, False
        self._window, self._busiest, self._futile_log_inflation = _Window(now), _Window(now), inf
        latency_s = self.baseline_s * self._target(now)
        self.limit = max(
            self.throughput.per_s * min(latency_s, TARGET_SHARE * self.budget_s) + 1, LEAST_LIMIT
        )
        # Until replies say more, the work in progress is taken to have needed its whole budget.
        self._busiest.log_load = log(max(float(load), self.tolerated(self._checked_budget_s)))
        self._busiest.log_inflation = log(self._checked_budget_s / self.baseline_s)

    def lift(self) -> None:
        self.state, self.limit = OPEN, inf

    def _target(self, now: float) -> float:
        least = LEAST_INFLATION if now < self._trusted_until_at else 0.5
        return min(max(TARGET_SHARE * self.budget_s / self.baseline_s, least), MOST_INFLATION)

    # Replies

    def answered(self, now: float) -> None:
        """With any status."""
        self._sends_since_reply, self.silent_since_at = 0, inf
        self.throughput.count(self.baseline_s, self.budget_s, now)

    def sample(self, baseline_s: float, budget_s: float, log_inflation: float) -> None:
        if self.baseline_s:
            self.baseline_s += (baseline_s - self.baseline_s) / 16
            self.budget_s += (budget_s - self.budget_s) / 16
        else:
            self.baseline_s, self.budget_s = baseline_s, budget_s
        self.log_inflation += (log_inflation - self.log_inflation) / 8

    def adjust(self, load_when_sent: int, sent_at: float, log_inflation: float, now: float) -> float:
        """Return how much slower every route has become, as a logarithm, if that is not for a queue."""
        window = self._window
        if sent_at < self._changed_at or load_when_sent > 2 * self.limit + 2:
            if not self._has_shortened and load_when_sent > 2 * self.limit:
                self._busiest.add(load_when_sent, log_inflation, LEAST_WINDOW)
            return 0.0
        window.add(load_when_sent, log_inflation)
        is_long = now > window.began_at + self.budget_s and 3 * window.replies >= LEAST_WINDOW
        if window.replies < max(LEAST_WINDOW, self.limit) and not (is_long and window.log_inflation > 1):
            return 0.0
        self._window, log_target = _Window(now), log(self._target(now))
        wanted = exp(window.log_load + log_target - window.log_inflation) + 0.5
        earlier, self._futile_log_inflation = self._futile_log_inflation, inf
        was_idle, self._was_idle = self._was_idle, window.log_inflation < IDLE_LOG_INFLATION
        if was_idle and self._was_idle:
            wanted = max(wanted, MOST_INFLATION * exp(window.log_load))
        if window.log_inflation <= log_target:
            self._busiest, self._has_shortened = window, True
            self.limit = max(self.limit, min(wanted, 2 * self.limit))
        elif not self._is_futile(window):
            self.limit = max(min(wanted, self.limit), self.limit / 2, LEAST_LIMIT)
        elif abs(earlier - window.log_inflation) < LEAST_RELIEF:
            return self._rebase(window, now)  # futile twice, so it is no backlog that is draining
        else:
            self._futile_log_inflation = window.log_inflation
        return 0.0

    def _is_futile(self, window: _Window) -> bool:
        """Whether the upstream has half as much to do, or next to nothing, and is no quicker for it."""
        busiest = self._busiest
        if window.log_load > busiest.log_load:
            self._busiest = window
        elif busiest.log_load - window.log_load > 0.6:
            relief = busiest.log_inflation - window.log_inflation
            if relief < LEAST_RELIEF:
                return True
            self._has_shortened |= 2 * relief > min(busiest.log_load - window.log_load, busiest.log_inflation)
            self._busiest = window
        return self.limit <= LEAST_LIMIT

    def _rebase(self, window: _Window, now: float) -> float:
        self._trusted_until_at = now + TRUSTED_BUDGETS * self.budget_s
        self.baseline_s *= exp(window.log_inflation)
        self.log_inflation = 0.0
        if self._has_shortened:
            self.limit = max(exp(self._busiest.log_load), LEAST_LIMIT + 1)
            self._busiest = _Window(now)
        else:
            self.lift()
        return window.log_inflation
