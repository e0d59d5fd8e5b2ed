"""What is known of one route at its upstream: how it usually fares, and how it fares now.

- A reply weighs as much as it lasts, so quick ones, such as cache hits, hide nothing.
- A miss is a *stall* if no later request has been answered in time. Any other hung, or was slow by itself.
"""

from math import inf
from typing import Final

from sidecar.core.retry.hedge_delay import HedgeDelay

SLOWED: Final = 2.0  # times the usual latency
HARMLESS_SHARE: Final = 0.15  # of a budget. A shorter latency is no sign of anything.
QUICK_SHARE: Final = 0.2  # of the usual latency. A shorter reply does not show that work gets done.
SLACK_SHARE: Final = 0.37  # of the time that a usual reply leaves over, which a backlog may take
FIRST_REPLIES: Final = 8.0  # whose mean is the first usual latency
RATE_BUDGETS: Final = 0.3  # over which replies are counted
PEAK_BUDGETS: Final = 4.0  # in which their highest rate is half forgotten
USUAL_BUDGETS: Final = 32.0  # in which a new latency becomes the usual one
YIELD_BUDGETS: Final = 3.0  # over which its replies in time are averaged
EXCUSED_BUDGETS: Final = 7.0  # for which a failed limit is remembered
QUICK_BUDGETS: Final = 2.0  # with nothing but quick replies, after which they are its work
UNLIKELY: Final = 0.001  # stalls with a lesser chance than this show that it has stopped answering


class RouteLoad:
    limit = 0  # the route's own `concurrency`, or 0
    rank = 0  # of its `priority`. The lowest goes first.
    is_observed = False
    hedge_delay: HedgeDelay | None = None  # if it has `hedge`
    sent = 0
    at_work = 0  # those that the upstream has not finished, with or without a caller
    awaited = 0  # those of them whose callers still wait
    budget_s = 0.0  # the mean of what its requests have had
    usual_s = 0.0  # until there has been a reply
    recent_s = 0.0
    stalls = 0  # since its last reply in time
    stalled_at = inf  # when the first of those was sent that its usual misses hardly explain
    prompt_at = -inf  # when the latest request to be answered promptly was sent
    has_stopped = False
    excused_until_at = -inf
    excused_crowd = 0.0
    is_held = False  # by `auto`
    gap_s = 0.0  # between its requests, if it is a hog
    gap_set_at = -inf
    next_at = -inf
    _mean_s = 0.0  # of its latest replies in time, whatever their weight
    _answered_at = -inf  # when the latest request to be answered in time was sent
    _misses = 0  # since then
    _usual_misses = 0.3  # for each reply in time
    _replies = 2.0
    _first_s = 0.0  # the sum of its first latencies, and infinite after those
    _replied_at = -inf
    _worked_at = -inf  # its latest miss, or reply that was not quick
    _rate = 0.0  # in a budget
    _peak = 0.0
    _lately = 0.0  # its replies in time, each of which fades
    _counted_at = -inf

    def __init__(self, admission: object = None) -> None:
        self.admission = admission  # that it belongs to

    @property
    def typical_s(self) -> float:
        """Neither a long tail nor a backlog raises it much."""
        return min(self._mean_s, self.usual_s)

    @property
    def slack_s(self) -> float:
        return SLACK_SHARE * max(self.budget_s - self.usual_s, self.budget_s / 2)

    @property
    def chance(self) -> float:
        """Of so many stalls in a row, for a route that misses as often as this one usually does."""
        return float((0.03 + 0.97 * self._usual_misses / (1 + self._usual_misses)) ** self.stalls)

    def is_slowed(self, now: float) -> bool:
        is_fresh = now < self._replied_at + PEAK_BUDGETS * self.budget_s
        return is_fresh and self.recent_s > max(SLOWED * self.usual_s, HARMLESS_SHARE * self.budget_s)

    def is_crowded(self, now: float) -> bool:
        excused = self.excused_crowd if now < self.excused_until_at else 0.0
        return self.awaited > max(self.clears(now) + 2, excused)

    def spare(self, latency_s: float, first: "RouteLoad") -> float:
        """From 1 at the usual latency, through 0 once the slack is spent, to -1. `first` may outrank it."""
        slack_s = self.slack_s
        if first.rank < self.rank:
            slack_s = min(slack_s, max(first.slack_s, self.usual_s))
        return max(min(1 - (latency_s - self.usual_s) / slack_s, 1.0), -1.0)

    def clears(self, now: float) -> float:
        """How many requests it has lately been seen to get through in one budget."""
        return self._peak / (1 + (now - self._counted_at) / (PEAK_BUDGETS * self.budget_s))

    def rate(self, now: float) -> float:
        """How many it gets through in one budget now."""
        return self._rate / (1 + (now - self._counted_at) / (RATE_BUDGETS * self.budget_s))

    def yields_per_s(self, now: float) -> float:
        """Its replies in time, over the last few budgets."""
        return self._lately / (YIELD_BUDGETS * self.budget_s + now - self._counted_at)

    def needs_s(self, budget_s: float) -> float:
        """A request with less than this left is not worth sending. Some time is always left for waiting."""
        typical_s = self.typical_s
        if not typical_s:
            return budget_s / 2
        return min(3 * typical_s, typical_s + 0.4 * max(budget_s - typical_s, 0.0))

    def excuse(self, crowd: int, now: float) -> None:
        """A limit was no use. For some time, neither a short stop nor about that crowd begins another."""
        self.excused_until_at, self.excused_crowd = now + EXCUSED_BUDGETS * self.budget_s, 1.3 * crowd

    def note_budget(self, budget_s: float) -> None:
        """One that is too short in any case says nothing of what the others need."""
        if budget_s > self.typical_s:
            self.budget_s += (budget_s - self.budget_s) / 16 if self.budget_s else budget_s

    def note_reply(self, latency_s: float, in_time: bool, now: float) -> float:
        """Return its weight, which is 1 unless it was quick."""
        if not self.usual_s:
            self.usual_s = self.recent_s = self._mean_s = latency_s
        weight = min(latency_s / (QUICK_SHARE * min(self.usual_s, self.budget_s)), 1.0)
        if weight == 1:
            self._worked_at = now
        elif now > self._worked_at + QUICK_BUDGETS * self.budget_s:
            weight = 1.0
        budgets, self._replied_at = weight * min((now - self._replied_at) / self.budget_s, 2.0), now
        self.recent_s += (latency_s - self.recent_s) * min(latency_s / self.recent_s / 8 + budgets / 2, 0.25)
        if self._first_s < max(FIRST_REPLIES * self.usual_s, HARMLESS_SHARE * self.budget_s):
            self._first_s += latency_s
            self.usual_s += (latency_s - self.usual_s) * latency_s / self._first_s
        else:  # under a limit, the latency is what the limit makes it
            self._first_s = inf
            drift = 0.0 if self.is_held and self.recent_s > self.usual_s else budgets / USUAL_BUDGETS
            self.usual_s = min(self.usual_s + (self.recent_s - self.usual_s) * drift, SLOWED * self.recent_s)
        if in_time:
            self._mean_s += (latency_s - self._mean_s) / 16
            self._count(weight, weight, now)
            if weight == 1:
                self._note_success(now - latency_s, latency_s < min(4 * self.usual_s, self.budget_s / 2))
        return weight

    def _note_success(self, sent_at: float, is_prompt: bool) -> None:
        self._replies = min(self._replies + 1, 32.0)
        misses = min(float(self._misses), 3 * self._usual_misses + 6)  # an outage is not usual
        are_many = self._misses - self.stalls > 3 * self._usual_misses + 3  # that is learnt at once
        self._usual_misses += (misses - self._usual_misses) / (3 if are_many else self._replies)
        self._misses, self.stalls, self.stalled_at, self.has_stopped = 0, 0, inf, False
        self._answered_at = max(self._answered_at, sent_at)
        if is_prompt:
            self.prompt_at = max(self.prompt_at, sent_at)

    def note_miss(self, sent_at: float, now: float) -> bool:
        """Return whether that shows it to have stopped answering, which is news only once."""
        self._misses, self._worked_at = self._misses + 1, now
        if sent_at < self._answered_at:
            self._count(1.0, 0.0, now)
            return False
        self.stalls += 1
        if self.stalled_at == inf and self.chance < 0.1:
            self.stalled_at = sent_at
        is_excused = now < min(self.excused_until_at, self.stalled_at + 2.2 * self.budget_s)
        is_news = not (self.has_stopped or is_excused) and self.stalls > 2 and self.chance < UNLIKELY
        self.has_stopped |= is_news
        return is_news

    def _count(self, weight: float, in_time: float, now: float) -> None:
        self._lately = self.yields_per_s(now) * YIELD_BUDGETS * self.budget_s + in_time
        rate = self.rate(now) + weight / RATE_BUDGETS
        self._rate, self._peak, self._counted_at = rate, max(rate, self.clears(now)), now
