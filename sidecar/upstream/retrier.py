"""The dispatcher's layer of retries and hedges. `core/lifecycle/tries.py` decides, and this carries it out.

- On a route that has neither, every method goes straight to the dispatcher's.
- A failing reply is kept while there is hope of a better one. The caller gets it if nothing better comes.
- Once any of a reply has gone to the caller, its attempt is the only one.
"""

from math import inf
from time import monotonic, time
from typing import Final

from sidecar.core.deadlines.deadline import CONNECT
from sidecar.core.failure.causes import UNREACHABLE, Cause
from sidecar.core.lifecycle.exchange import AWAITING, ENDED, PRESENT
from sidecar.core.lifecycle.outcome import Outcome
from sidecar.core.lifecycle.tries import CONNECTION_LOST, NOT_SENT, Setback, Tries
from sidecar.core.message.dialects import GRPC_UNAVAILABLE, is_inner_timeout
from sidecar.net.alarm import Alarm
from sidecar.net.transport import Transport
from sidecar.upstream.attempt import REPLIED, SENT, Attempt, Break
from sidecar.upstream.dispatch import UPLOADED, Dispatcher
from sidecar.upstream.kept_reply import KeptReply

MOST_AVOIDED_CONNECTIONS: Final = 3

# An upstream's own reply says more than any of these.
_NO_REPLY: Final = (*UNREACHABLE, Cause.CONNECTION_LOST, Cause.BAD_RESPONSE, Cause.SHED, Cause.OVERLOADED)


def _judge(tries: Tries, attempt: Attempt, now: float) -> Setback | None:
    status = 503 if attempt.grpc_status == GRPC_UNAVAILABLE else attempt.status
    sent_from = "" if attempt.transport is None else attempt.transport.client_end(True)
    return tries.judge(attempt.reply_head(), status, sent_from, now, time())


class Retrier(Dispatcher):
    _tries: Tries | None = None  # until there is a winner, or the request has ended
    _next_alarm: Alarm | None = None
    _next_at = inf  # of a hedge if an attempt is out, and otherwise of a retry
    _retry_reason = ""
    _last_failure: tuple[Cause, str, str] | None = None  # with its `why` and its `error`
    _kept: Attempt | None = None
    _hedge: Attempt | None = None
    _has_spoken = False  # an interim reply has gone to the caller

    def start(self, reuse: bool, now: float) -> None:
        exchange = self.exchange
        exchange.cluster.retry_budget.count_request(now)
        if exchange.policy.repeats and exchange.phase != ENDED:
            self._tries, self.reuse = Tries(exchange), reuse
        super().start(reuse, now)

    def _obstacle(self, is_seen: bool) -> str:
        """Why the request cannot be sent again, as `retries_denied_total` labels it."""
        if self._has_spoken:
            return "reply_begun"
        return "not_replayable" if not self.can_replay or (is_seen and self.pool.is_private) else ""

    # The next try

    def _plan_next(self, due_at: float) -> None:
        self._next_at = due_at
        if due_at != inf:
            if self._next_alarm is None:
                self._next_alarm = Alarm(self._ring)
            self._next_alarm.ring_by(due_at)

    def _ring(self) -> None:
        try:
            if len(self.attempts) == 1 and self.attempts[0].transport is not None:
                self.attempts[0].transport.catch_up()  # after a pause, its reply may be waiting to be read
            tries, now = self._tries, monotonic()
            if tries is None or now < self._next_at:
                self._plan_next(self._next_at)
                return
            self._next_at = inf
            if self.attempts:
                self._start_hedge(tries, now)
            else:
                self._start_retry(now)
        except Exception as error:
            self.crashed(error)

    def _start_hedge(self, tries: Tries, now: float) -> None:
        first, place = self.attempts[0], self.new_place(now)
        if first.state != SENT:
            return
        if tries.may_hedge(self._obstacle(True), place.admission.may_go_at_once(place.load, now), now):
            self._keep_away_from(first)
            first.seems_stuck(now)
            self._hedge = self.make_attempt(place, now)
            self.find_connection(self._hedge, self.reuse, now)

    def _start_retry(self, now: float) -> None:
        exchange = self.exchange
        if exchange.caller == PRESENT and now < exchange.deadline.ends_at:
            exchange.counts.retries[self._retry_reason] += 1
            super().start(self.reuse, now)
        else:
            cause, why, error = self._last_failure or (Cause.CONNECTION_LOST, "", "")
            self.fail(cause, now, why, error)

    def _retry_after(self, tries: Tries, setback: Setback, now: float) -> bool:
        """Return whether there will be one."""
        self._retry_reason = setback.reason
        self._plan_next(tries.plan_retry(setback, self._obstacle(self.exchange.sent), now))
        return self._next_at != inf

    def _wait_for_retry(self, answered: bool, now: float) -> None:
        self.exchange.between_tries(answered, now)
        self.watch_deadline()
        self.attempts_changed(now)

    def _keep_away_from(self, attempt: Attempt) -> None:
        if attempt.transport is not None and not self.pool.is_private:
            self.tried = [*(self.tried or []), attempt.transport][-MOST_AVOIDED_CONNECTIONS:]

    def _blame_address(self, attempt: Attempt, now: float) -> None:
        if attempt.transport is not None:
            self.pool.health.failed(attempt.transport.address, now)

    # What the attempts report

    def on_connected(self, attempt: Attempt, connection: Transport, now: float) -> None:
        super().on_connected(attempt, connection, now)
        if self._tries is not None:
            self._plan_hedge(self._tries, now)

    def send_body(self, data: bytes) -> None:
        super().send_body(data)
        if self._tries is not None:
            self._plan_hedge(self._tries, monotonic())

    def _plan_hedge(self, tries: Tries, now: float) -> None:
        if self.upload == UPLOADED and len(self.attempts) == 1 and self.attempts[0].state == SENT:
            self._plan_next(tries.sent(now))

    def on_interim(self, attempt: Attempt, status: int, now: float) -> None:
        if self._tries is not None:
            self._has_spoken = True
            self._close_kept(now)
            self.close_others(attempt, now)

    def on_head(self, attempt: Attempt, open_ended: bool, now: float) -> None:
        tries = self._tries
        if tries is not None:
            setback = _judge(tries, attempt, now) if attempt.has_failed else None
            if setback is None:
                self._note_winner(tries, attempt, now)
            elif not self._must_pass(tries, attempt, setback, open_ended, now):
                return
            self._stop_trying(now)
        super().on_head(attempt, open_ended, now)

    def _note_winner(self, tries: Tries, attempt: Attempt, now: float) -> None:
        if not attempt.has_failed:
            tries.timed(attempt is self._hedge, now)
        if attempt.transport is not None:
            self.pool.health.answered(attempt.transport.address)
        if attempt is self._hedge:
            self._hedge = None
            self.exchange.counts.hedges["won"] += 1
            if self.attempts[0] is not attempt:
                self._blame_address(self.attempts[0], now)

    def _must_pass(
        self, tries: Tries, attempt: Attempt, setback: Setback, open_ended: bool, now: float
    ) -> bool:
        """Of a failing reply. Otherwise it is set aside."""
        if setback.reason:
            self._blame_address(attempt, now)
        is_last = len(self.attempts) == 1 and not self._retry_after(tries, setback, now)
        is_untrue = setback.says_not_sent and tries.was_seen
        if is_last and not is_untrue:
            return True
        self._keep_away_from(attempt)
        self.attempts.remove(attempt)
        if is_untrue:
            attempt.close(False, self.upload != UPLOADED, now)
        else:
            self._close_kept(now)
            self._kept = attempt
            attempt.kept = KeptReply(open_ended, setback.says_not_sent, self.upload != UPLOADED, now)
        if self.attempts:
            self.wait_for_others(now)
        elif is_last:
            self.fail(Cause.CONNECTION_LOST, now)
        else:
            self._wait_for_retry(True, now)
        return False

    def on_break(self, attempt: Attempt, kind: Break, why: str, now: float) -> None:
        if attempt is self._kept:
            self._close_kept(now)
            return
        if self._tries is not None:
            self._next_at = inf
            self._keep_away_from(attempt)
            self._blame_address(attempt, now)
        super().on_break(attempt, kind, why, now)

    def may_resend(self, attempt: Attempt, kind: Break, not_processed: bool, now: float) -> bool:
        if self._tries is not None and self._tries.are_used_up:
            return False
        return super().may_resend(attempt, kind, not_processed, now)

    def all_failed(self, cause: Cause, not_sent: bool, why: str, error: str, now: float) -> None:
        tries = self._tries
        if tries is not None and (cause in UNREACHABLE or cause is Cause.CONNECTION_LOST):
            self._last_failure = cause, why, error
            if self._retry_after(tries, Setback(NOT_SENT if not_sent else CONNECTION_LOST), now):
                self._wait_for_retry(False, now)
                return
        self.fail(cause, now, why, error)

    # The reply that was kept

    def _pass_kept(self, now: float) -> bool:
        """Return False if there is none that is still true."""
        tries, attempt = self._tries, self._kept
        kept = None if attempt is None else attempt.kept
        if tries is None or attempt is None or kept is None or (kept.says_not_sent and tries.was_seen):
            return False
        self._kept = None
        self._stop_trying(now)
        self.attempts.append(attempt)
        self.exchange.await_reply(now)
        super().on_head(attempt, kept.open_ended, now)
        kept.pass_on(now)
        return True

    def _close_kept(self, now: float) -> None:
        attempt, self._kept = self._kept, None
        if attempt is not None:
            attempt.close(attempt.state == REPLIED, False, now)

    # The end

    def expire(self, now: float) -> bool:
        tries, exchange, kept = self._tries, self.exchange, self._kept
        if tries is None or self.queued_for is not None:
            return super().expire(now)
        is_connecting = exchange.deadline.running == CONNECT and now < exchange.deadline.ends_at
        if is_connecting and self._retry_after(tries, Setback(NOT_SENT), now):
            self._last_failure = Cause.CONNECTION_REFUSED, "it did not answer in time", ""
            for attempt in self.attempts:
                attempt.blame(Cause.CONNECT_TIMEOUT)
            self.close_attempts(now)
            self._wait_for_retry(False, now)
            return False
        if exchange.phase == AWAITING:
            tries.timed(False, now)
        if exchange.tries > 1 and exchange.policy.retry is not None:
            exchange.give_up(now)
        if kept is not None and kept.state == REPLIED:
            names_cause = exchange.phase != AWAITING or is_inner_timeout(kept.status, kept.grpc_status)
            if names_cause and self._pass_kept(now):
                return True
        return super().expire(now)

    def fail(self, cause: Cause, now: float, why: str = "", error: str = "", status: int = 0) -> None:
        if not (cause in _NO_REPLY and self._pass_kept(now)):
            super().fail(cause, now, why, error, status)

    def end_with(self, outcome: Outcome, now: float) -> None:
        self._stop_trying(now)
        super().end_with(outcome, now)

    def _stop_trying(self, now: float) -> None:
        self._close_kept(now)
        if self._next_alarm is not None:
            self._next_alarm.discard()
        if self._hedge is not None:
            self.exchange.counts.hedges["lost"] += 1
        self._tries = self._hedge = self.tried = None
