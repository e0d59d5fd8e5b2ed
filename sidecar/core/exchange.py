"""The life of one request: which limit is running, whom to blame when it passes, and what to record.

A protocol's driver reports events, each with its instant, and calls `expire` once `due_at` has passed.

- A request is counted once, by `finish` or by `fail`.
- A `response_timeout` then ends once more: by `replied_late` or by `abandon`.
- `due_at` is never before the limit that the failure will name.

    ARRIVED ─► DIALING ◄─► AWAITING ─► BODY or STREAM ─► ENDED      (any of these may fail: ─► ENDED)
       └──────────────────►   └──────► WATCHED ────────► ENDED
"""

from collections.abc import Iterable
from enum import Enum, auto
from math import inf

from sidecar.core.causes import UNREACHABLE, Cause
from sidecar.core.deadline_headers import X_DEADLINE_MS, HeaderFormat
from sidecar.core.durations import whole_ms
from sidecar.core.failure import Failure, Problem, as_text, reason_phrase
from sidecar.core.lane import Lane
from sidecar.core.paths import path_of
from sidecar.core.policy import Stream
from sidecar.core.routes import Request, Route

IDEMPOTENT_METHODS = frozenset([b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE", b"QUERY"])


class Phase(Enum):
    ARRIVED = auto()
    DIALING = auto()
    AWAITING = auto()  # the request has begun to go, and no final head has come
    BODY = auto()
    STREAM = auto()
    WATCHED = auto()
    ENDED = auto()


# Globals, because finding a member on an enum class costs several times as much.
ARRIVED, DIALING, AWAITING, BODY, STREAM, WATCHED, ENDED = Phase
_ALWAYS, _NEVER = Stream.ALWAYS, Stream.NEVER

_CAUSE_OF_EXPIRY = {
    ARRIVED: Cause.DEADLINE_EXPIRED,
    DIALING: Cause.CONNECT_TIMEOUT,
    AWAITING: Cause.RESPONSE_TIMEOUT,
    BODY: Cause.BODY_TIMEOUT,
    STREAM: Cause.BODY_TIMEOUT,
}


class Exchange:
    __slots__ = (
        *("lane", "request", "route", "policy", "counts", "phase", "started_at", "status", "sent"),
        *("due_at", "deadline_at", "_limit_s", "_limit_from_at", "_inherited", "_caller_deadline_at"),
        *("_uploading", "_head_at", "_answered_before", "_unanswered_before", "_observed"),
        *("caller_left", "_on_caller_s", "_on_caller_since_at", "_on_caller_before_head_s"),
    )

    def __init__(self, lane: Lane, route: Route, request: Request, started_at: float) -> None:
        """`started_at` is when the request's first byte came."""
        self.lane = lane
        self.request = request
        self.route = route
        self.policy = policy = route.policy
        self.counts = counts = lane.counts[route.label]
        counts.in_flight += 1
        self.phase = ARRIVED
        self.started_at = started_at
        self.status = 0  # of the final head, once it has gone to the caller
        self.sent = False  # whether the upstream may have seen any of the request
        self.caller_left = False
        # The running limit of the route: `upload`, `timeout` or the duration of `stream`.
        self._limit_s = policy.timeout_s
        self._limit_from_at = started_at
        self._inherited = lane.deadline_headers.nothing_inherited
        self._caller_deadline_at = inf
        # `due_at` comes before `deadline_at` while `connect` or `idle` is the nearer limit.
        self.due_at = self.deadline_at = started_at + policy.timeout_s
        self._uploading = self._observed = False
        self._head_at: float | None = None
        self._on_caller_s = self._on_caller_before_head_s = 0.0
        self._on_caller_since_at: float | None = None

    # The request

    def inherit(self, fields: Iterable[tuple[bytes, bytes]]) -> bool:
        """Take the caller's deadline headers. Return False if they make this a bad request."""
        self._inherited = inherited = self.lane.deadline_headers.inherit(fields)
        if not self.policy.inherit:
            return True
        for header in inherited.malformed:
            if header is X_DEADLINE_MS and not self.policy.observe:
                return False
            self.counts.ignored_headers[header.name.decode()] += 1
        self._caller_deadline_at = self.started_at + inherited.budget_s
        self._run_limit(self._limit_s, self._limit_from_at)
        return True

    def head_was_slow(self, now: float) -> None:
        self._on_caller_s = now - self.started_at

    def head_timed_out(self, limit_s: float, now: float) -> Failure:
        self.wait_on_caller(True, now)
        self._run_limit(limit_s, self.started_at)
        return self.fail(Cause.SLOW_CALLER, now, "its head never finished")

    def upload_began(self) -> None:
        """The request has a body."""
        if self.policy.upload_s is not None:
            self._uploading = True
            self._run_limit(self.policy.upload_s, self.started_at)

    def upload_ended(self, now: float) -> None:
        self.wait_on_caller(False, now)
        if self._uploading and self.phase is not STREAM:
            self._uploading = False
            self._on_caller_s = 0.0  # that time came out of `upload`
            self._run_limit(self.policy.timeout_s, now)

    def wait_on_caller(self, waiting: bool, now: float) -> None:
        """Say whether progress now depends on the caller's sending or reading."""
        if self._on_caller_since_at is not None:
            self._on_caller_s += now - self._on_caller_since_at
        self._on_caller_since_at = now if waiting else None

    def caller_hung_up(self, now: float) -> None:
        """Or half-closed, which looks the same."""
        self.caller_left = True
        if self._observed:  # no limit is running, and a wait lasts only while its caller stays
            self.due_at = self.deadline_at = now + self.policy.grace_s

    # The upstream

    def dialing(self, now: float) -> None:
        self._stop_waiting()
        self.phase = DIALING
        if not self._observed:
            self.due_at = min(self.deadline_at, now + self.lane.connect_s)

    def connected(self) -> None:
        self.phase = ARRIVED
        self.due_at = self.deadline_at

    def sending(self, now: float) -> tuple[tuple[HeaderFormat, ...], int]:
        """Return the deadline headers to write, and the whole milliseconds to put in them."""
        self.phase = AWAITING
        self.sent = True
        pulse = self.lane.pulse
        pulse.waiting += 1
        self._answered_before = pulse.answered
        self._unanswered_before = pulse.unanswered

        policy = self.policy
        ends_at = self._limit_from_at + self._limit_s
        if self._uploading:
            ends_at += policy.timeout_s
        if policy.stream is _ALWAYS:
            ends_at += policy.stream_s
        if self._caller_deadline_at < ends_at:
            ends_at = self._caller_deadline_at
        elif ends_at == inf:
            return (), 0
        left_s = ends_at - now
        margin_s = policy.margin_s
        if margin_s > left_s / 10:
            margin_s = left_s / 10
        if margin_s < 0.001:
            margin_s = 0.001
        budget_ms = whole_ms(left_s - margin_s)
        return self._inherited.formats, budget_ms if budget_ms > 1 else 1

    @property
    def idempotent(self) -> bool:
        stated = self.policy.idempotent
        return self.request.method in IDEMPOTENT_METHODS if stated is None else stated

    def may_resend(self, written: bool, now: float) -> bool:
        """A reused connection closed before any byte of a reply. `written`: some of the request went."""
        self.sent = written
        return (self.idempotent or not written) and not self.caller_left and now < self.deadline_at

    def reply_began(self, open_ended: bool, now: float) -> bool:
        """A final head came, of an event stream or a tunnel if `open_ended`. Return whether it streams."""
        pulse = self.lane.pulse
        pulse.waiting -= 1
        pulse.answered += 1
        self._answered_before += 1  # its own answer says nothing about the others
        self._head_at = now
        if self._on_caller_since_at is not None:
            self.wait_on_caller(True, now)
        self._on_caller_before_head_s = self._on_caller_s
        stream = self.policy.stream
        if stream is _NEVER or not (open_ended or stream is _ALWAYS):
            self.phase = BODY
            return False
        self._time_it(now)
        self.phase = STREAM
        if open_ended:
            # A proxy before us wrote its header without knowing that the reply would have no end.
            self._caller_deadline_at = inf
        self._run_limit(self.policy.stream_s, now)
        self.moved(now)
        return True

    def moved(self, now: float) -> None:
        """Bytes passed, either way."""
        if self.phase is STREAM and not self._observed:
            self.due_at = min(self.deadline_at, now + self.policy.idle_s)

    # The end

    def finish(self, now: float) -> None:
        """The caller has been given the upstream's whole reply, or `fail` has given it another."""
        if self.phase is not STREAM:
            self._time_it(now)
        self.phase = ENDED
        counts = self.counts
        counts.in_flight -= 1
        counts.requests[self.status] += 1
        if self.lane.access_log:
            self._log("request", now, {"status": self.status})

    def expire(self, now: float, send_stalled: bool = False) -> Failure | None:
        """`due_at` has passed. `send_stalled`: the upstream has not taken all of the request.

        Return None if the route is only observed, and so goes on.
        """
        if self.caller_left:
            return self.fail(Cause.CALLER_GONE, now)
        cause = self._blame(now, send_stalled)
        if not self.policy.observe:
            return self.fail(cause, now)
        self._record(cause, self._describe(cause, now), now, "observe", {})
        self._observed = True
        self.due_at = self.deadline_at = inf
        return None

    def fail(self, cause: Cause, now: float, why: str = "", error: str = "", status: int = 0) -> Failure:
        """End the request. The caller is told `why`; only the log gets `error`, which may hold addresses."""
        if self.sent and cause.status == 503 and cause is not Cause.SHUTDOWN:
            cause = Cause.CONNECTION_LOST  # it was the resend that found nobody
        if self.caller_left and cause is Cause.CONNECTION_LOST:
            cause = Cause.CALLER_GONE
        problem = self._describe(cause, now, why, status)
        self._record(cause, problem, now, "enforce", {"error": error} if error else {})
        self._stop_waiting()
        failure = Failure(cause, problem, cut=bool(self.status))
        self.status = self.status or problem.status
        self.finish(now)
        if cause is Cause.RESPONSE_TIMEOUT:
            self.phase = WATCHED
            self.due_at = now + self.policy.grace_s
            self.counts.watching += 1
        return failure

    def replied_late(self, status: int, now: float) -> None:
        if self._stop_watching():
            late_s = now - self.deadline_at
            self.lane.pulse.answered += 1
            self.counts.late_replies[status] += 1
            self.counts.lateness.observe(late_s)
            self._log("late_reply", now, {"status": status, "late_ms": whole_ms(late_s)})

    def abandon(self, reason: str, now: float) -> None:
        if self._stop_watching():
            self.counts.abandoned += 1
            self._log("abandoned", now, {"reason": reason})

    def _run_limit(self, limit_s: float, from_at: float) -> None:
        self._limit_s = limit_s
        self._limit_from_at = from_at
        if not self._observed:
            self.due_at = self.deadline_at = min(from_at + limit_s, self._caller_deadline_at)

    def _passing_limit(self, cause: Cause) -> tuple[float, str]:
        """The limit that `due_at` stands for, and its source."""
        if cause.is_timeout and self.due_at < self.deadline_at:
            if self.phase is DIALING:
                return self.lane.connect_s, "default"
            return self.policy.idle_s, self._source_of_other_limits()
        if self._caller_deadline_at < self._limit_from_at + self._limit_s:
            return self._inherited.budget_s, "caller"
        if self._limit_s in (self.policy.timeout_s, inf):
            return self.policy.timeout_s, self.policy.timeout_source
        return self._limit_s, self._source_of_other_limits()

    def _source_of_other_limits(self) -> str:
        return "route" if self.route.key else "default"

    def _blame(self, now: float, send_stalled: bool) -> Cause:
        on_caller_now = self._on_caller_since_at is not None
        if self.phase is STREAM and self.due_at < self.deadline_at:
            return Cause.SLOW_CALLER if on_caller_now else Cause.IDLE_TIMEOUT
        if self._caller_deadline_at <= self.started_at:
            return Cause.DEADLINE_EXPIRED
        # Whoever held up most of the time is to blame, not whoever happened to have the last turn.
        self.wait_on_caller(on_caller_now, now)
        since_at = self._limit_from_at if self.phase is not STREAM else self.started_at
        if self._on_caller_s * 2 > now - since_at:
            return Cause.SLOW_CALLER
        if self._head_at is not None:
            if (self._on_caller_s - self._on_caller_before_head_s) * 2 > now - self._head_at:
                return Cause.SLOW_CALLER
        elif self.phase is AWAITING and (send_stalled or on_caller_now):
            return Cause.SEND_TIMEOUT
        return _CAUSE_OF_EXPIRY[self.phase]

    def _stop_waiting(self) -> None:
        if self.phase is AWAITING:
            self.lane.pulse.waiting -= 1
            self.lane.pulse.unanswered += 1

    def _stop_watching(self) -> bool:
        if self.phase is not WATCHED:
            return False
        self.phase = ENDED
        self.counts.watching -= 1
        return True

    def _time_it(self, now: float) -> None:
        counts = self.counts
        counts.duration.observe(now - self.started_at)
        counts.budget_used.observe((now - self._limit_from_at) / self._limit_s)

    def _upstream_state(self, cause: Cause) -> str:
        pulse = self.lane.pulse
        if cause in UNREACHABLE:
            return "absent"
        if not self.sent:
            return "unknown"
        if pulse.answered > self._answered_before:
            return "reporting"
        others_waiting = pulse.waiting - (self.phase is AWAITING)
        return "not_reporting" if others_waiting or pulse.unanswered > self._unanswered_before else "unknown"

    def _status_of(self, cause: Cause) -> int:
        """Clients and balancers repeat a request after a 503 or a 408, so these must be safe to repeat."""
        if cause.status == 503 and self.sent:
            return 502
        if (
            cause is Cause.SLOW_CALLER
            and self.sent
            and self._on_caller_since_at is None
            and not self.idempotent
        ):
            return 504
        return cause.status

    def _describe(self, cause: Cause, now: float, why: str = "", status: int = 0) -> Problem:
        lane = self.lane
        limit_s, source = self._passing_limit(cause)
        status = status or self._status_of(cause)
        detail = cause.wording.format(
            upstream=lane.upstream_name,
            route=self.route.label if self.route.key else "the request",
            limit=f"{whole_ms(limit_s)} ms",
        )
        return Problem(
            title=reason_phrase(status),
            status=status,
            detail=f"{detail}: {why}" if why else detail,
            cause=cause.label,
            elapsed_ms=whole_ms(now - self.started_at),
            limit_ms=whole_ms(limit_s),
            limit_source=source,
            service=lane.service,
            upstream=lane.upstream_name,
            route=self.route.label,
            request_id=as_text(self.request.request_id),
            upstream_state=self._upstream_state(cause),
            outcome="unknown" if self.sent else "not_sent",
            retry_safe=not self.sent or self.idempotent,
        )

    def _record(self, cause: Cause, problem: Problem, now: float, mode: str, more: dict[str, object]) -> None:
        if cause.is_timeout:
            self.counts.timeouts[cause.label, problem.limit_source, mode] += 1
        else:
            self.counts.failures[cause.label] += 1
        fields = {
            "cause": cause.label,
            "status": self.status or problem.status,
            "cut": bool(self.status) and mode == "enforce",
            "detail": problem.detail,
            "limit_ms": problem.limit_ms,
            "limit_source": problem.limit_source,
            "mode": mode,
            "upstream_state": problem.upstream_state,
            "outcome": problem.outcome,
            "address": self.lane.address,
        }
        self._log("timeout" if cause.is_timeout else "failure", now, fields | more)

    def _log(self, event: str, now: float, fields: dict[str, object]) -> None:
        lane, request = self.lane, self.request
        lane.emit(
            event,
            {
                "request_id": as_text(request.request_id),
                "direction": lane.direction,
                "upstream": lane.upstream_name,
                "route": self.route.label,
                "method": as_text(request.method),
                "path": as_text(path_of(request.target)),
                "elapsed_ms": whole_ms(now - self.started_at),
                **fields,
            },
        )
