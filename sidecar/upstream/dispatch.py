"""Takes one request to its upstream: admit, wait for a place, attempt, and find a winner.

- A request may have several attempts, one after another or at once. The first final head wins.
- It ends by one of two exits, `finish` and `end_with`. Then it has no attempts, and none refers to it.
- Its subclasses add retries and hedges, and then the caller's side of the request.
"""

from time import monotonic
from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import Failure
from sidecar.core.lifecycle.admit import admit
from sidecar.core.lifecycle.edits import AttemptEdits, read_failing_reply
from sidecar.core.lifecycle.exchange import ENDED, PRESENT, STREAMING, Exchange
from sidecar.core.lifecycle.late import LateOutcome
from sidecar.core.lifecycle.outcome import Outcome, expire, fail, finish
from sidecar.core.lifecycle.tracing import begin_try, trace_fields
from sidecar.core.overload.place import Place
from sidecar.core.overload.queue import tenant_of
from sidecar.net.alarm import Alarm
from sidecar.net.transport import Transport
from sidecar.upstream.attempt import CONNECTING, REPLIED, SENT, Attempt, Break
from sidecar.upstream.gate import QueueWaiter, gate_of
from sidecar.upstream.pool import Pool
from sidecar.upstream.replay import ReplayBuffer
from sidecar.upstream.watch import PlaceKeeper, Watch

# A server's timer may be this much ahead of the budget that it was sent.
TIMER_SLACK_S: Final = 0.002
# Under load, a server that ends each connection after so many requests leaves a stream out more than once.
MOST_RESENDS_AFTER_GOAWAY: Final = 10

# The request's body.
AWAITS_CONTINUE: Final = 0
UPLOADING: Final = 1
UNWANTED: Final = 2  # the upstream has answered that it wants no more of it
UPLOADED: Final = 3

_NOT_PROCESSED: Final = (Break.REFUSED, Break.LEFT_OUT, Break.UNSENT, Break.UNTRUSTED)
_CAUSE_OF_BREAK: Final = {
    **dict.fromkeys([Break.REFUSED, Break.LEFT_OUT], Cause.CONNECTION_REFUSED),
    **dict.fromkeys([Break.GARBLED, Break.OVERSIZED], Cause.BAD_RESPONSE),
    Break.UNTRUSTED: Cause.TLS_ERROR,
}


class Dispatcher(QueueWaiter):
    # Most requests never change these, so they do not pay for setting them.
    has_body = False
    upload: int = UPLOADED
    winner: Attempt | None = None
    _replay: ReplayBuffer | None = None
    _resends = 0
    queued_for: Place | None = None
    reuse = True  # for an attempt that starts later
    tried: list[Transport] | None = None  # the connections that a later attempt keeps away from
    proxy_status = b""  # the member that the winner's head gains

    def __init__(self, exchange: Exchange, pool: Pool, alarm: Alarm) -> None:
        """The owner of the alarm calls `expire_due` when it rings."""
        self.exchange = exchange
        self.attempts: list[Attempt] = []
        self.alarm = alarm
        self.pool = pool

    # What the caller's side does

    def new_attempt(self, place: Place) -> Attempt:
        raise NotImplementedError

    def attempts_changed(self, now: float) -> None:
        """One has been sent, or has to wait for a connection."""
        raise NotImplementedError

    def succeeded(self, now: float) -> None:
        raise NotImplementedError

    def failed(self, failure: Failure, now: float) -> None:
        raise NotImplementedError

    # The request

    def admit(self, has_body: bool, now: float) -> bool:
        """Return False if that has ended it."""
        exchange = self.exchange
        if has_body:
            self.has_body = True
            self.upload = AWAITS_CONTINUE if exchange.request.expects_continue else UPLOADING
            self._replay = ReplayBuffer(
                exchange.cluster.registries.large_replays if exchange.policy.repeats else None
            )
        refusal = admit(exchange, has_body, now)
        if refusal is not None:
            self.end_with(refusal, now)
        return refusal is None

    def start(self, reuse: bool, now: float) -> None:
        """`reuse`: it may go on a connection that is already open."""
        if self.exchange.phase == ENDED or self._is_out_of_time(now):
            return
        place = self.new_place(now)
        if place.admission.may_go_at_once(place.load, now) or self.exchange.policy.observe:
            self._attempt_at(place, reuse, now)
        else:
            self._join_queue(place, reuse, now)

    def add_attempt(self, reuse: bool, now: float) -> None:
        """A request that has had its turn does not wait for another."""
        self._attempt_at(self.new_place(now), reuse, now)

    def new_place(self, now: float) -> Place:
        exchange = self.exchange
        cluster = exchange.cluster
        place = Place(cluster.admission, cluster.load_of(exchange.route), exchange.deadline.budget_s(now))
        if cluster.fair_by:
            place.tenant = tenant_of(b",".join(exchange.request.values(cluster.fair_by)))
        return place

    def _attempt_at(self, place: Place, reuse: bool, now: float) -> None:
        self.find_connection(self.make_attempt(place, now), reuse, now)

    def make_attempt(self, place: Place, now: float) -> Attempt:
        place.take(now)
        attempt = self.new_attempt(place)
        attempt.tried = self.tried
        exchange = self.exchange
        exchange.tries += 1
        if exchange.span is not None:
            attempt.span = begin_try(exchange.span, exchange, len(self.attempts) > 0, now)
        self.attempts.append(attempt)
        return attempt

    def find_connection(self, attempt: Attempt, reuse: bool, now: float) -> None:
        self.pool.acquire(attempt, reuse, now)
        if attempt.state == CONNECTING:
            self.watch_deadline()
            self.attempts_changed(now)

    def send_body(self, data: bytes) -> None:
        for attempt in self.attempts:
            if attempt.state != CONNECTING and attempt.kept is None:
                attempt.write_body(data, self.upload == UPLOADED)
        if self._replay is not None:
            self._replay.add(data)
            self._trim_replay(self._replay)
        if self.queued_for is not None:
            self.queued_for.admission.queue.grow(self.queued_for, len(data))
            gate_of(self.exchange.cluster).trim(monotonic())

    def _trim_replay(self, replay: ReplayBuffer) -> None:
        for attempt in self.attempts:
            if attempt.state == CONNECTING:
                return
        if self.attempts:  # otherwise one is yet to start
            replay.trim()

    @property
    def can_replay(self) -> bool:
        return not self.has_body or (self._replay is not None and self._replay.is_whole)

    @property
    def replay_bytes(self) -> int:
        return 0 if self._replay is None else self._replay.size

    def _discard_replay(self) -> None:
        if self._replay is not None:
            self._replay.discard()
            self._replay = None

    # The queue

    def _join_queue(self, place: Place, reuse: bool, now: float) -> None:
        exchange, gate = self.exchange, gate_of(self.exchange.cluster)
        self.queued_for, self.reuse, place.waiter = place, reuse, self
        place.size = exchange.request.size() + self.replay_bytes
        place.admission.wait(place, exchange.deadline.ends_at)
        exchange.joined_queue(place.shed_at, now)
        self.watch_deadline()
        self.attempts_changed(now)
        place.admission.made_room()  # those before it may be waiting for their own routes alone
        gate.trim(now)

    def _leave_queue(self, now: float) -> Place:
        place, self.queued_for = self.queued_for, None
        assert place is not None
        place.waiter = None
        self.exchange.left_queue(now)
        return place

    def on_turn(self, now: float) -> None:
        if now >= self.exchange.deadline.ends_at:
            self.on_shed("", now)
        else:
            self._attempt_at(self._leave_queue(now), self.reuse, now)

    def on_shed(self, why: str, now: float) -> None:
        exchange = self.exchange
        gate_of(exchange.cluster).note_shed(self._leave_queue(now), exchange.route.label, now)
        self.fail(Cause.SHED, now, why)

    # What an attempt reports

    def on_dialing(self, attempt: Attempt, now: float) -> None:
        if len(self.attempts) == 1:  # otherwise the request is not held up by it
            self.exchange.dialing(now)

    def on_connected(self, attempt: Attempt, connection: Transport, now: float) -> None:
        exchange, replay = self.exchange, self._replay
        exchange.connected()
        if self._is_out_of_time(now):
            return
        exchange.sending(now)
        body = b"" if replay is None else replay.body()
        edits = AttemptEdits(exchange, now)
        if attempt.span is not None:
            edits.fields = edits.fields + trace_fields(attempt.span, exchange)
        attempt.send(connection, edits, body, self.upload == UPLOADED, now)
        if replay is not None:
            self._trim_replay(replay)
        self.watch_deadline()
        self.attempts_changed(now)

    def on_unreachable(self, attempt: Attempt, cause: Cause, why: str, error: str) -> None:
        now = monotonic()
        attempt.blame(cause)
        self._close(attempt, now)
        if not self.attempts:
            self.all_failed(cause, True, why, error, now)

    def on_head(self, attempt: Attempt, open_ended: bool, now: float) -> None:
        self.winner = attempt
        self._discard_replay()
        if len(self.attempts) > 1:
            self.close_others(attempt, now)
        if attempt.has_failed:
            self.proxy_status = read_failing_reply(
                self.exchange, attempt.reply_head(), attempt.status, attempt.grpc_status, now
            )
        self.exchange.reply_began(open_ended, now)
        if open_ended or self.exchange.phase == STREAMING:
            attempt.give_up_place(now)
        self.watch_deadline()
        if (
            self.upload == AWAITS_CONTINUE or (self.upload == UPLOADING and attempt.status >= 300)
        ) and not attempt.tunnel:
            self.upload = UNWANTED

    def on_break(self, attempt: Attempt, kind: Break, why: str, now: float) -> None:
        not_processed = kind in _NOT_PROCESSED and not attempt.heard
        if not_processed:
            self.exchange.not_processed()
        attempt.blame(_CAUSE_OF_BREAK.get(kind, Cause.CONNECTION_LOST))
        if kind is not Break.OVERSIZED or len(self.attempts) > 1:  # or a watch may yet read it
            self._close(attempt, now)
            if self.attempts:
                self.wait_for_others(now)
                return
        if kind in (Break.GARBLED, Break.OVERSIZED):
            self.fail(Cause.BAD_RESPONSE, now, why)
        elif kind is Break.UNTRUSTED:
            self.all_failed(Cause.TLS_ERROR, True, why, "", now)
        elif (
            kind is Break.BARRED
        ):  # the upstream itself could have said that, so it may have seen the request
            self.fail(Cause.CONNECTION_LOST, now, why)
        elif kind is Break.RESET:
            # A server that gives up at its budget is a timeout. Our limit is near, and names the cause.
            if not self._budget_is_spent(attempt, now):
                self.all_failed(Cause.CONNECTION_LOST, False, why, "", now)
        elif self.may_resend(attempt, kind, not_processed, now):
            self._resends += 1
            self.add_attempt(kind in (Break.REFUSED, Break.LEFT_OUT), now)
        elif not_processed and kind is not Break.UNSENT:
            self.all_failed(Cause.CONNECTION_REFUSED, True, "it refused the stream", "", now)
        else:
            self.all_failed(Cause.CONNECTION_LOST, not_processed, "", "", now)

    def all_failed(self, cause: Cause, not_sent: bool, why: str, error: str, now: float) -> None:
        """No attempt is left. `not_sent` speaks of the last."""
        self.fail(cause, now, why, error)

    def wait_for_others(self, now: float) -> None:
        if all(attempt.state == CONNECTING for attempt in self.attempts):
            self.exchange.dialing(now)
            self.watch_deadline()

    def may_resend(self, attempt: Attempt, kind: Break, not_processed: bool, now: float) -> bool:
        exchange = self.exchange
        if attempt.heard or not self.can_replay:
            return False
        if exchange.caller != PRESENT or now >= exchange.deadline.ends_at:
            return False
        if self._resends >= (MOST_RESENDS_AFTER_GOAWAY if kind is Break.LEFT_OUT else 1):
            return False
        # A server may close a kept connection just as we use it. One that closes a new one has failed.
        return not_processed or (attempt.reused and exchange.idempotent)

    def _budget_is_spent(self, attempt: Attempt, now: float) -> bool:
        """And still stands for our limit, which an endless reply or a parent's answer may have lifted."""
        last_at = self.exchange.deadline.ends_at - self.exchange.policy.margin_s
        return now + TIMER_SLACK_S >= max(attempt.budget_ends_at, last_at)

    def close_others(self, attempt: Attempt, now: float) -> None:
        for loser in [other for other in self.attempts if other is not attempt]:
            self._leave(loser, now)

    def _leave(self, attempt: Attempt, now: float) -> None:
        """Nobody wants its reply, but the upstream may be at work on it."""
        exchange = self.exchange
        if attempt.state == SENT and self.upload == UPLOADED and exchange.keeps_place:
            self.attempts.remove(attempt)
            PlaceKeeper(exchange, attempt).begin(now)
        else:
            self._close(attempt, now)

    def _close(self, attempt: Attempt, now: float) -> None:
        self.attempts.remove(attempt)
        attempt.close(False, self.upload != UPLOADED, now)

    # Time

    def watch_deadline(self) -> None:
        self.alarm.ring_by(self.exchange.deadline.due_at)

    def is_due(self, now: float) -> bool:
        return self.exchange.deadline.due_at <= now and self.exchange.phase != ENDED

    def _is_out_of_time(self, now: float) -> bool:
        return now >= self.exchange.deadline.ends_at and self.expire(now)

    def expire(self, now: float) -> bool:
        """Return whether that ended it."""
        place = self.queued_for
        if place is not None:
            place.admission.shed(place, now)
            self.on_shed("", now)
            return self.exchange.phase == ENDED
        outcome = expire(self.exchange, now, self.send_stalled())
        if outcome is None:
            for attempt in self.attempts:
                attempt.place.missed(now)
        else:
            self.end_with(outcome, now)
        return outcome is not None

    def send_stalled(self) -> bool:
        return any(attempt.state != CONNECTING and attempt.request_backlog() > 0 for attempt in self.attempts)

    # The exits

    def finish(self, winner: Attempt, now: float) -> None:
        self.exchange.grpc_status = winner.grpc_status
        finish(self.exchange, now)
        self.winner = None
        self.attempts.clear()
        winner.close(True, self.upload != UPLOADED, now)
        self.succeeded(now)

    def fail(self, cause: Cause, now: float, why: str = "", error: str = "", status: int = 0) -> None:
        if self.exchange.phase != ENDED:
            self.end_with(fail(self.exchange, cause, now, why, error, status), now)

    def end_with(self, outcome: Outcome, now: float) -> None:
        if self.queued_for is not None:
            self.queued_for.admission.queue.remove(self.queued_for)
            self._leave_queue(now)
        self._discard_replay()
        cause = outcome.failure.cause
        for attempt in self.attempts:
            attempt.blame(cause)
            if cause is not Cause.SLOW_CALLER and (cause.is_timeout or now >= self.exchange.deadline.ends_at):
                attempt.timed_out(now)
            else:
                attempt.place.let_go()
        if outcome.late is not None:
            self._hand_over(outcome.late, cause, now)
        if cause is Cause.CALLER_GONE or cause.is_timeout:
            while self.attempts:
                self._leave(self.attempts[-1], now)
        self.close_attempts(now)
        self.failed(outcome.failure, now)

    def close_attempts(self, now: float) -> None:
        self.winner = None
        while self.attempts:
            self._close(self.attempts[-1], now)

    def _hand_over(self, late: LateOutcome, cause: Cause, now: float) -> None:
        """The attempt that has been at the upstream longest is watched."""
        sent = [attempt for attempt in self.attempts if attempt.state != CONNECTING]
        late.status = 0 if self.winner is None else self.winner.status
        late.span = sent[0].span if sent else None
        if not sent:
            late.abandon(cause.label if cause is Cause.BAD_RESPONSE else "connection_lost", now)
        elif sent[0].state == REPLIED:
            late.replied(now)
        elif sent[0].tunnel or (late.to_the_end and self.upload != UPLOADED):
            late.abandon(cause.label, now)
        else:
            self.attempts.remove(sent[0])
            Watch(late, sent[0]).begin(now)


def expire_due(dispatchers: list[Dispatcher], caller: Transport, now: float) -> None:
    """The sockets are read first: after a pause (CPU throttling), what came in time is still in them."""
    due = [dispatcher for dispatcher in dispatchers if dispatcher.is_due(now)]
    if any(dispatcher.queued_for is None for dispatcher in due):  # one in the queue waits for no socket
        for transport in {attempt.awaited_transport() for each in due for attempt in each.attempts}:
            if transport is not None:
                transport.catch_up()
        caller.catch_up()
    for dispatcher in due:
        if dispatcher.is_due(now):
            dispatcher.expire(monotonic())
