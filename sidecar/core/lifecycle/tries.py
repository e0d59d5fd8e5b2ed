"""Decides whether one request is tried again, and when. The retrier carries that out.

- Once the upstream may have seen it, a request is repeated only if it is idempotent.
- No try starts without a fair chance of finishing.
- A try that costs the upstream anything is paid for from its retry budget.
"""

from math import inf
from random import random
from typing import Final

from sidecar.core.failure.causes import UNREACHABLE, Cause
from sidecar.core.failure.proxy_status import says_gave_up, says_not_sent
from sidecar.core.lifecycle.exchange import PRESENT, Exchange
from sidecar.core.message.request import Head
from sidecar.core.retry.budget import WINDOW_S
from sidecar.core.retry.hedge_delay import HedgeDelay
from sidecar.core.retry.pushback import pushback_s
from sidecar.core.routing.policy import AUTO_HEDGE, NO_HEDGE, Policy

FIRST_BACKOFF_S: Final = 0.025
LONGEST_BACKOFF_S: Final = 1.0
LONGEST_BACKOFF_SHARE: Final = 0.1  # of the request's time
LAST_SHARE: Final = 0.05  # of the request's time, in which no try starts
# Replies that are this much slower than usual, and take this share of their time, are in a queue.
QUEUE_INFLATION: Final = 2.0
QUEUE_SHARE: Final = 0.05

# Why a try failed, as `retries_total` labels it.
NOT_SENT: Final = "not_sent"
SHED: Final = "shed"
CONNECTION_LOST: Final = "connection_lost"
STATUS: Final = "status"


class Setback:
    """How one try failed."""

    pushback_s = 0.0
    gave_up = False  # a sidecar further in has
    says_not_sent = False  # the reply does, whether or not that is proof

    def __init__(self, reason: str) -> None:
        """With no `reason`, it is not worth a retry. But a try that is racing it may yet do better."""
        self.reason = reason


def last_start_s(policy: Policy, budget_s: float, usual_s: float = 0.0) -> float:
    """How far into its time a request may still start a try."""
    return budget_s - max(usual_s, LAST_SHARE * budget_s) - min(policy.margin_s, budget_s / 10)


class Tries:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._load = exchange.cluster.load_of(exchange.route)
        self._backoff_s = FIRST_BACKOFF_S
        self._shed = 0
        self._doubted = 0  # those that were said to be not sent, without proof
        self._sent_at = inf  # of the latest try that is no hedge, once all of it has gone
        self._hedged_at = inf
        self._failure_s = 0.0  # how long the last failing reply took

    @property
    def was_seen(self) -> bool:
        """By an upstream that has not said otherwise. A reply that says `not_sent` is then untrue."""
        return self._exchange.attempts_seen > self._doubted

    @property
    def _counted(self) -> int:
        """Against `tries`."""
        return self._exchange.attempts_seen + self._shed

    @property
    def are_used_up(self) -> bool:
        """For a hedge or a resend, which need no `retry`, and so may always be the second."""
        retry = self._exchange.policy.retry
        return retry is not None and self._counted >= max(retry.tries, 2)

    def judge(self, reply: Head, status: int, sent_from: str, now: float, unix_time: float) -> Setback | None:
        """Of a reply with a failing status. None if it is an answer like any other."""
        exchange, retry = self._exchange, self._exchange.policy.retry
        setback = Setback(STATUS if retry is not None and status in retry.statuses else "")
        setback.pushback_s, setback.gave_up = pushback_s(reply, unix_time), says_gave_up(reply)
        if setback.pushback_s:
            exchange.cluster.retry_budget.pushed_back_until_at = now + min(setback.pushback_s, WINDOW_S)
        if exchange.try_token:
            self._take_word_of_sidecar(setback, reply, sent_from)
        if not (setback.reason or setback.says_not_sent or status >= 500):
            return None
        self._failure_s = 0.0 if setback.says_not_sent else max(now - self._sent_at, 0.0)
        return setback

    def _take_word_of_sidecar(self, setback: Setback, reply: Head, sent_from: str) -> None:
        exchange, upstream = self._exchange, self._exchange.cluster.upstream_name
        said = says_not_sent(reply, exchange.request, exchange.try_token, upstream, sent_from)
        if said is None:
            return
        setback.says_not_sent = True
        if not said.is_proof:
            self._doubted += 1
            return
        exchange.not_processed()
        if said.cause in (Cause.SHED, Cause.OVERLOADED):
            setback.reason = SHED
            self._shed += 1
        elif said.cause in UNREACHABLE or said.cause is Cause.SHUTDOWN:
            setback.reason = NOT_SENT

    # Retries

    def plan_retry(self, setback: Setback, obstacle: str, now: float) -> float:
        """Return when it is to start, or infinity. `obstacle` is why it cannot be replayed, if it cannot."""
        exchange = self._exchange
        if exchange.policy.retry is None or not setback.reason or exchange.caller != PRESENT:
            return inf
        denial = "not_idempotent" if exchange.sent and not exchange.idempotent else obstacle
        if not denial:
            denial = self._reason_to_give_up(setback, exchange.policy.retry.tries, now)
            if not denial:
                return min(now + setback.pushback_s + self._next_backoff_s(), self._last_start_at())
        exchange.counts.denied_retries[denial] += 1
        if denial not in ("not_idempotent", obstacle) or exchange.tries > 1:
            exchange.give_up(now)
        return inf

    def _reason_to_give_up(self, setback: Setback, most_tries: int, now: float) -> str:
        exchange, is_free = self._exchange, setback.reason == NOT_SENT
        if setback.gave_up or (setback.reason == STATUS and exchange.call_gave_up):
            return "retried_further_in"
        if not is_free and self._counted >= most_tries:
            return "tries"
        if now + setback.pushback_s >= self._last_start_at():
            return "pushback" if setback.pushback_s else "deadline"
        return "" if is_free or exchange.cluster.retry_budget.spend(now) else "budget"

    def _next_backoff_s(self) -> float:
        longest_s = min(LONGEST_BACKOFF_S, LONGEST_BACKOFF_SHARE * self._budget_s())
        backoff_s = min(self._backoff_s, longest_s)
        self._backoff_s = 2 * backoff_s
        return backoff_s * (1 + random()) / 2

    def _budget_s(self) -> float:
        deadline = self._exchange.deadline
        return deadline.ends_at - deadline.running_since_at

    def _last_start_at(self) -> float:
        exchange, usual_s = self._exchange, self._load.typical_s or self._failure_s
        return exchange.deadline.running_since_at + last_start_s(exchange.policy, self._budget_s(), usual_s)

    # Hedges

    def sent(self, now: float) -> float:
        """The whole request has gone, on a try that is alone. Return when to hedge it, or infinity."""
        exchange, self._sent_at = self._exchange, now
        policy = exchange.policy
        if (
            policy.hedge_s == NO_HEDGE
            or self._hedged_at != inf
            or not exchange.idempotent
            or exchange.detached
        ):
            return inf
        if self._load.hedge_delay is None:
            self._load.hedge_delay = HedgeDelay()
        return now + (self._load.hedge_delay.delay_s if policy.hedge_s == AUTO_HEDGE else policy.hedge_s)

    def may_hedge(self, obstacle: str, has_room: bool, now: float) -> bool:
        exchange = self._exchange
        if exchange.caller != PRESENT or now >= self._last_start_at() or self.are_used_up:
            return False
        denial = obstacle or ("overloaded" if not has_room or self._upstream_is_busy(now) else "")
        if denial or not exchange.cluster.retry_budget.spend(now):
            exchange.counts.denied_retries[denial or "budget"] += 1
            return False
        self._hedged_at = now
        return True

    def _upstream_is_busy(self, now: float) -> bool:
        """A hedge would then wait in the same queue as the first try, and make it longer."""
        load, delay = self._load, self._load.hedge_delay
        if now < self._exchange.cluster.retry_budget.pushed_back_until_at:
            return True
        if delay is None or not load.typical_s:
            return False
        if self._exchange.policy.hedge_s == AUTO_HEDGE and delay.is_crowded(load.awaited):
            return True
        return delay.recent_s > max(QUEUE_INFLATION * load.typical_s, QUEUE_SHARE * self._budget_s())

    def timed(self, by_hedge: bool, now: float) -> None:
        """A good reply has begun, or else the time is up."""
        if self._load.hedge_delay is not None and self._sent_at != inf:
            began_at = self._hedged_at if by_hedge else self._sent_at
            self._load.hedge_delay.sample(now - began_at, now - self._sent_at, self._load.awaited)
