"""The life of one request: which limit is running, whom to blame when it passes, and what to record.

A protocol's driver reports events, each with its instant, and calls `expire` once `deadline.due_at`
has passed.

- A request is counted once, by `finish` or by `fail`.
- If the upstream may still answer, `fail` leaves an `aftermath`, which the driver sees through.
- Once the upstream may have seen the request, `sent` stays true.

    ARRIVED ─► DIALING ◄─► AWAITING ─► BODY or STREAM ─► ENDED      (any of these may fail: ─► ENDED)
       └──────────────────────┘
"""

from collections.abc import Iterable
from math import inf
from typing import Any, Final

from sidecar.core.aftermath import Aftermath
from sidecar.core.caller_time import CallerTime
from sidecar.core.calls import Call
from sidecar.core.causes import UNREACHABLE, Cause
from sidecar.core.counts import BEGUN
from sidecar.core.deadline import CONNECT, IDLE, TIMEOUT, Deadline
from sidecar.core.deadline_headers import X_DEADLINE_MS, Formats
from sidecar.core.dialects import is_inner_timeout
from sidecar.core.failure import Failure
from sidecar.core.lane import OUTBOUND, Lane
from sidecar.core.links import Parent
from sidecar.core.policy import Stream
from sidecar.core.recent import Record
from sidecar.core.report import end_record, log_event, new_record, report_failure, statuses
from sidecar.core.routes import Request, Route
from sidecar.core.server_cap import Fields

IDEMPOTENT_METHODS: Final = frozenset([b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE", b"QUERY"])


# The phases. Numbers, because every event looks at one, and an enum's members cost several times more.
ARRIVED: Final = 0
DIALING: Final = 1
AWAITING: Final = 2  # the request has begun to go, and no final head has come
BODY: Final = 3
STREAM: Final = 4
ENDED: Final = 5

_ALWAYS: Final = Stream.ALWAYS
_NEVER: Final = Stream.NEVER

_CAUSE_OF_EXPIRY: Final = {
    ARRIVED: Cause.DEADLINE_EXPIRED,
    DIALING: Cause.CONNECT_TIMEOUT,
    AWAITING: Cause.RESPONSE_TIMEOUT,
    BODY: Cause.BODY_TIMEOUT,
    STREAM: Cause.BODY_TIMEOUT,
}
# After any other failure of a request that was sent, the upstream may still be at work on it.
_WORK_ENDS_WITH: Final = (Cause.CONNECTION_LOST, Cause.BAD_REQUEST, Cause.SHUTDOWN, Cause.INTERNAL_ERROR)


class Exchange:
    # Most requests never change these, so they do not pay for setting them.
    caller_left = False
    detached = False
    grpc_status = -1  # the driver sets it, if the reply has one
    as_parent: Parent | None = None
    as_call: Call | None = None
    record: Record | None = None
    aftermath: Aftermath | None = None
    identity: dict[str, Any] | None = None  # as text, once it has been reported
    caller_gave_up = False  # it left at its own deadline, which is a timeout
    _caller_time: CallerTime | None = None
    _seen_earlier = False  # in a try before the present one
    _moved_at = -inf

    def __init__(self, lane: Lane, route: Route, request: Request, started_at: float) -> None:
        """`started_at` is when the request's first byte came."""
        self.lane = lane
        self.request = request
        self.route = route
        self.policy = policy = route.policy
        self.counts = counts = route.counts
        counts.tally[BEGUN] += 1.0
        self.phase: int = ARRIVED
        self.status = 0  # of the final head, once it has gone to the caller
        self.sent = False  # whether the upstream may have seen any of the request
        self._formats = lane.deadline_headers.always_written
        self._head_at: float | None = None
        self.started_at = started_at
        self.deadline = Deadline(policy, started_at)

    # The request

    def admit(self, deadline_fields: Iterable[tuple[bytes, bytes]] | None, now: float) -> Failure | None:
        """Take in what the request's head says. Return its failure, if it is refused."""
        if deadline_fields and not self.inherit(deadline_fields, now):
            return self.fail(
                Cause.BAD_REQUEST, now, "X-Deadline-Ms must be a number of milliseconds, like 250"
            )
        lane = self.lane
        if lane.linked:
            if lane.direction == OUTBOUND:
                self._join()
            else:
                self.as_parent = lane.books.links.enter(self, self.request.link or b"")
        if self.policy.detached_s is not None:
            if not lane.books.recent.is_full:
                self.detached = True
                self.record = new_record(self)
            elif not self.policy.observe:
                return self.fail(Cause.OVERLOADED, now, "too many detached requests are running")
        return None

    def inherit(self, fields: Iterable[tuple[bytes, bytes]], now: float) -> bool:
        """Take the caller's deadline headers. Return False if they make this a bad request."""
        budget_s, head_budget_s, self._formats, malformed = self.lane.deadline_headers.inherit(fields)
        if not self.policy.inherit:
            return True
        for header in malformed:
            if header is X_DEADLINE_MS and not self.policy.observe:
                return False
            self.counts.ignored_headers[header.name.decode()] += 1
        self.deadline.inherit(budget_s, head_budget_s, now)
        return True

    def _join(self) -> None:
        deadline = self.deadline
        self.as_call, budget_s, whole_s = self.lane.books.links.join(self, deadline.has_callers_budget)
        if budget_s != inf and self.policy.inherit:
            deadline.bind(budget_s, whole_s)
            if self.as_call is not None:
                self.as_call.deadline = deadline

    def head_was_slow(self, now: float) -> None:
        self.wait_on_caller(True, self.started_at)
        self.wait_on_caller(False, now)

    def head_timed_out(self, limit_s: float, now: float) -> Failure:
        self.deadline.run(TIMEOUT, limit_s, self.started_at)
        return self.fail(Cause.SLOW_CALLER, now, "its head never finished")

    def upload_began(self) -> None:
        """The request has a body."""
        self.deadline.upload_began()

    def upload_ended(self, now: float) -> None:
        self.wait_on_caller(False, now)
        self.deadline.upload_ended(now)

    @property
    def streams(self) -> bool:
        return self.policy.stream is _ALWAYS

    def message_came(self, now: float) -> None:
        """In gRPC. A client's stream has no reply until it ends, so the wait for one starts again."""
        if self.streams and self.phase == AWAITING and self.policy.stream_s == inf:
            self.deadline.restart_timeout(now)

    def wait_on_caller(self, waiting: bool, now: float) -> None:
        """Say whether progress now depends on the caller's sending or reading."""
        if self._caller_time is None:
            if not waiting:
                return
            self._caller_time = CallerTime()
        self._caller_time.note(waiting, now, self._head_at)

    def caller_hung_up(self, now: float) -> None:
        """Or half-closed, which looks the same."""
        if self.caller_left:
            return
        deadline, self.caller_left = self.deadline, True
        gave_up = deadline.caller_left(now)
        if not self.policy.observe:
            self.caller_gave_up = gave_up
            return
        if gave_up:
            self._observe_timeout(max(now, deadline.due_at), send_stalled=False)
        deadline.lift((now if deadline.lifted else deadline.ends_at) + self.policy.grace_s)

    def caller_lost(self, now: float, send_stalled: bool) -> Failure:
        """Nothing can reach it any more."""
        self.caller_hung_up(now)
        if not self.caller_gave_up:
            return self.fail(Cause.CALLER_GONE, now)
        now = max(now, self.deadline.due_at)  # as it was by the caller's clock
        return self.fail(self._blame(now, send_stalled), now)

    # The upstream

    def dialing(self, now: float) -> None:
        self._stop_waiting(now)
        self.phase = DIALING
        self.deadline.connecting(self.lane.connect_s, now)

    def connected(self) -> None:
        self.phase = DIALING if self.sent else ARRIVED  # if the time is now up, the upstream is not at fault
        self.deadline.connected()

    def sending(self, now: float) -> tuple[Formats | None, int, int]:
        """Return the deadline headers to write (None to leave the caller's alone), and their budgets."""
        self.phase = AWAITING
        self._seen_earlier, self.sent = self.sent, True
        self._sent_at = now
        self.deadline.connected()
        pulse = self.lane.pulse
        pulse.sent += 1
        self._answered_before = pulse.answered
        if self.policy.observe:
            return None, 0, 0
        if self.detached:
            return (), 0, 0
        budget_ms, head_budget_ms = self.deadline.to_forward(now)
        return self._formats, budget_ms, head_budget_ms

    def server_cap(self, now: float) -> tuple[bytes, Fields]:
        """Return the text to put at the end of the target, and the headers to add."""
        policy = self.policy
        if policy.server_cap is None or policy.observe:
            return b"", []
        ends_at = inf if self.detached else self.deadline.whole_end_at()
        return policy.server_cap.apply(self.request, ends_at - now + policy.grace_s)

    @property
    def idempotent(self) -> bool:
        stated = self.policy.idempotent
        return self.request.method in IDEMPOTENT_METHODS if stated is None else stated

    def may_resend(self, written: bool, now: float) -> bool:
        """A reused connection closed before any byte of a reply. `written`: some of the request went."""
        self.sent = written or self._seen_earlier
        return (self.idempotent or not written) and not self.caller_left and now < self.deadline.ends_at

    def reply_began(self, open_ended: bool, now: float) -> None:
        """A final head came, of a tunnel or an endless type if `open_ended`."""
        deadline = self.deadline
        self.lane.pulse.answered += 1
        self._head_at = now
        self.phase = BODY
        deadline.head_came()
        if self.as_parent is not None:
            self.as_parent.answered()
        stream = self.policy.stream
        if stream is _ALWAYS or (open_ended and stream is not _NEVER):
            self._to_head = now - self.started_at, (now - deadline.route_from_at) / deadline.route_s
            self.phase = STREAM
            deadline.stream_began(open_ended, now)

    def moved(self, now: float) -> None:
        """Bytes passed, either way."""
        self._moved_at = now
        if self.phase == STREAM:
            self.deadline.stream_moved(now)

    # The end

    def finish(self, now: float) -> None:
        """The caller has been given the upstream's whole reply."""
        duration_s = self._count(now)
        timed_out = is_inner_timeout(self.status, self.grpc_status)
        if timed_out:
            self.counts.inner_timeouts += 1
            self.counts.count_unanswered(duration_s)
            self.counts.count_tail(duration_s, seen=False)
        if self.as_call is not None:
            self.as_call.end(
                f"grpc {self.grpc_status}" if self.grpc_status > 0 else self.status, timed_out, now
            )
        if self.record is not None:
            end_record(self, "finished" if self.detached else "late", self.status, self.grpc_status, now)

    def expire(self, now: float, send_stalled: bool = False) -> Failure | None:
        """The deadline is due. `send_stalled`: the upstream has not taken all that there is to send.

        Return None if the route is only observed, and so goes on.
        """
        if self.caller_left and not self.caller_gave_up:
            return self.fail(Cause.CALLER_GONE, now)
        if self.policy.observe:
            self._observe_timeout(now, send_stalled)
            return None
        return self.fail(self._blame(now, send_stalled), now, self._advice(now))

    def _observe_timeout(self, now: float, send_stalled: bool) -> None:
        cause = self._blame(now, send_stalled)
        report_failure(self, cause, self._status_of(cause), now, mode="observe", why=self._advice(now))
        self.deadline.lift(inf)

    def _advice(self, now: float) -> str:
        head_at = self._head_at
        if head_at is None or self.deadline.running != TIMEOUT or self._moved_at < (head_at + now) / 2:
            return ""
        return "it was still arriving, so if it is a stream or a download, give its route `stream`"

    def fail(self, cause: Cause, now: float, why: str = "", error: str = "", status: int = 0) -> Failure:
        """End the request. The caller is told `why`; only the log gets `error`, which may hold addresses."""
        if self.sent and cause.status == 503 and cause is not Cause.SHUTDOWN:
            cause = Cause.CONNECTION_LOST  # it was the resend that found nobody
        at_work = self.phase in (AWAITING, BODY, STREAM) and cause not in _WORK_ENDS_WITH
        if self.caller_left and cause is Cause.CONNECTION_LOST:
            cause = Cause.CALLER_GONE
        status, upstream_status = status or self._status_of(cause), self.status
        failure = report_failure(self, cause, status, now, mode="enforce", why=why, error=error)
        self._untie(cause, at_work and self.phase == AWAITING, now)
        self._stop_waiting(now)
        self.status, self.grpc_status = upstream_status or failure.status, failure.grpc_status
        streamed, duration_s = self.phase == STREAM, self._count(now)
        if not streamed:
            self.counts.count_unanswered(duration_s)
        if cause is Cause.RESPONSE_TIMEOUT or (self.detached and at_work):
            self.aftermath = Aftermath(self, cause, upstream_status, streamed, now)
        else:
            if at_work and not streamed and cause is not Cause.SLOW_CALLER:
                self.counts.count_tail(duration_s, seen=False)
            end_record(self, "abandoned", upstream_status, -1, now)
        return failure

    def _count(self, now: float) -> float:
        """Return the duration that was counted. A stream is timed to its head, as `timeout` is."""
        if self.phase == STREAM:
            duration_s, share_of_limit = self._to_head
        else:
            deadline = self.deadline
            duration_s, share_of_limit = (
                now - self.started_at,
                (now - deadline.route_from_at) / deadline.route_s,
            )
        self.counts.count_request(self.status, duration_s, share_of_limit)
        self.phase = ENDED
        if self.grpc_status >= 0:
            self.counts.grpc_statuses[self.status, self.grpc_status] += 1
        if self.lane.access_log:
            log_event(self, "request", now, statuses(self.status, self.grpc_status))
        return duration_s

    def _untie(self, cause: Cause, awaited: bool, now: float) -> None:
        if self.as_call is not None:
            self.as_call.end(cause.label, cause.is_timeout, now)
        if self.as_parent is not None:
            # After an earlier hang-up, the service may answer in time and we would never see it.
            if awaited and not self.policy.observe and (cause.is_timeout or now >= self.deadline.ends_at):
                self.as_parent.unanswered(now)
            else:
                self.as_parent.let_go()

    # Judgement

    def passing_limit(self, cause: Cause) -> tuple[float, str]:
        """The limit that a failure names, and its source."""
        return self.deadline.stated("route" if self.route.key else "default", cause.is_timeout)

    def upstream_state(self, cause: Cause) -> str:
        pulse = self.lane.pulse
        if cause in UNREACHABLE:
            return "absent"
        if not self.sent:
            return "unknown"
        if pulse.answered - (self._head_at is not None) > self._answered_before:
            return "reporting"
        if pulse.last_late_at + self.policy.grace_s > self._sent_at:
            return "reporting"
        if pulse.is_past_grace:
            return "unknown"
        others_waited = pulse.waiting > (self.phase == AWAITING) or pulse.gave_up_at > self._sent_at
        return "not_reporting" if others_waited else "unknown"

    @property
    def _on_caller(self) -> bool:
        return self._caller_time is not None and self._caller_time.waiting

    def _blame(self, now: float, send_stalled: bool) -> Cause:
        deadline, caller_time = self.deadline, self._caller_time
        if deadline.running == IDLE:
            return Cause.SLOW_CALLER if self._on_caller else Cause.IDLE_TIMEOUT
        if deadline.running == CONNECT:
            return Cause.CONNECT_TIMEOUT
        if deadline.ends_at == self.started_at:
            return Cause.DEADLINE_EXPIRED
        from_at = deadline.running_since_at
        if caller_time is not None and caller_time.took_most(
            from_at, from_at == self.started_at, self._head_at, now
        ):
            return Cause.SLOW_CALLER
        if self.phase == AWAITING and (send_stalled or self._on_caller):
            return Cause.SEND_TIMEOUT
        return _CAUSE_OF_EXPIRY[self.phase]

    def _status_of(self, cause: Cause) -> int:
        """Clients and balancers repeat a request after a 503 or a 408, so it must be safe to repeat."""
        if cause.status == 503 and self.sent:
            return 502
        if cause is Cause.SLOW_CALLER and self.sent and not self._on_caller and not self.idempotent:
            return 504
        return cause.status

    def _stop_waiting(self, now: float) -> None:
        if self.phase == AWAITING:
            self.lane.pulse.give_up(now)
