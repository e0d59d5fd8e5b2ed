"""How a request ends. It is counted once, by `finish` or by `fail`."""

from math import inf
from typing import Final

from sidecar.core.deadlines.deadline import TIMEOUT
from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import Failure
from sidecar.core.lifecycle.exchange import AWAITING, BODY, LEFT, PRESENT, STREAMING, TIMED_OUT, Exchange
from sidecar.core.lifecycle.late import LateOutcome
from sidecar.core.lifecycle.observer import (
    as_culprit,
    count_tail,
    end_record,
    report_failure,
    report_server_error,
    request_ended,
)
from sidecar.core.message.dialects import is_inner_timeout, is_server_error, name_of_status
from sidecar.core.stats.activity import HIDDEN, IN_TIME, LATE, UNTIMED

# After any other failure of a request that was sent, the upstream may still be at work on it.
_WORK_ENDS_WITH: Final = (Cause.CONNECTION_LOST, Cause.BAD_REQUEST, Cause.SHUTDOWN, Cause.INTERNAL_ERROR)


class Outcome:
    """Of a request that failed. It has a `late` outcome to come if the upstream may still answer."""

    def __init__(self, failure: Failure, late: LateOutcome | None) -> None:
        self.failure = failure
        self.late = late


def finish(exchange: Exchange, now: float) -> None:
    """The caller has been given the upstream's whole reply."""
    status, grpc_status = exchange.status, exchange.grpc_status
    culprit = report_server_error(exchange, now) if is_server_error(status, grpc_status) else ""
    if culprit and is_inner_timeout(status, grpc_status):
        duration_s = request_ended(exchange, HIDDEN, now)
        exchange.counts.count_unanswered(duration_s)
        exchange.counts.count_tail(duration_s, seen=False)
    else:
        request_ended(exchange, LATE if exchange.overran else IN_TIME, now)
    if exchange.as_call is not None:
        exchange.as_call.end(name_of_status(status, grpc_status), culprit, now)
    if exchange.record is not None:
        state = "finished" if exchange.detached else "late" if exchange.overran else "answered"
        end_record(exchange, state, status, grpc_status, now)


def expire(exchange: Exchange, now: float, send_stalled: bool = False) -> Outcome | None:
    """The running limit has passed. Return None if the route is only observed, and so goes on."""
    if exchange.caller == LEFT:
        return fail(exchange, Cause.CALLER_GONE, now)
    if exchange.policy.observe:
        _observe_timeout(exchange, now, send_stalled)
        return None
    return fail(exchange, exchange.blame(now, send_stalled), now, _advice(exchange, now))


def caller_hung_up(exchange: Exchange, now: float) -> None:
    """It may have only half-closed, so the request goes on."""
    if exchange.caller != PRESENT:
        return
    deadline = exchange.deadline
    timed_out = deadline.caller_left(now)
    exchange.caller = TIMED_OUT if timed_out and not exchange.policy.observe else LEFT
    if exchange.policy.observe:  # a wait lasts only while its caller stays
        if timed_out:
            _observe_timeout(exchange, max(now, deadline.due_at), send_stalled=False)
        deadline.lift((now if deadline.lifted else deadline.ends_at) + exchange.policy.grace_s)


def caller_lost(exchange: Exchange, now: float, send_stalled: bool) -> Outcome:
    """Nothing can reach it any more."""
    caller_hung_up(exchange, now)
    if exchange.caller == LEFT:
        return fail(exchange, Cause.CALLER_GONE, now)
    now = max(now, exchange.deadline.due_at)  # as it was by the caller's clock
    return fail(exchange, exchange.blame(now, send_stalled), now)


def fail(
    exchange: Exchange, cause: Cause, now: float, why: str = "", error: str = "", status: int = 0
) -> Outcome:
    """The caller is told `why`. Only the log gets `error`, which may hold addresses."""
    if exchange.sent and cause.status == 503 and cause not in (Cause.SHUTDOWN, Cause.OVERLOADED):
        cause = Cause.CONNECTION_LOST  # it was a later attempt that found nobody
    phase, upstream_status = exchange.phase, exchange.status
    at_work = phase in (AWAITING, BODY, STREAMING) and cause not in _WORK_ENDS_WITH
    if exchange.caller != PRESENT and cause is Cause.CONNECTION_LOST:
        cause = Cause.CALLER_GONE
    failure = report_failure(
        exchange, cause, status or _status_of(exchange, cause), now, why=why, error=error
    )
    _unlink(exchange, cause, at_work and phase == AWAITING, now)
    exchange.stop_waiting(now)
    exchange.status, exchange.grpc_status = upstream_status or failure.status, failure.grpc_status
    streamed = phase == STREAMING
    duration_s = request_ended(exchange, IN_TIME if streamed else UNTIMED, now)
    if not streamed:
        exchange.counts.count_unanswered(duration_s)
    if cause is Cause.RESPONSE_TIMEOUT or (exchange.detached and at_work):
        return Outcome(failure, LateOutcome(exchange, cause, streamed, now))
    if at_work and not streamed and cause is not Cause.SLOW_CALLER:
        count_tail(exchange, duration_s, False, now)
    end_record(exchange, "abandoned", upstream_status, -1, now)
    return Outcome(failure, None)


def _observe_timeout(exchange: Exchange, now: float, send_stalled: bool) -> None:
    cause = exchange.blame(now, send_stalled)
    report_failure(exchange, cause, _status_of(exchange, cause), now, "observe", _advice(exchange, now))
    exchange.overran = True
    exchange.deadline.lift(inf)


def _advice(exchange: Exchange, now: float) -> str:
    if exchange.deadline.running == TIMEOUT and exchange.reply_is_moving(now):
        return "it was still arriving, so if it is a stream or a download, give its route `stream`"
    return ""


def _status_of(exchange: Exchange, cause: Cause) -> int:
    """Clients and balancers repeat a request after a 503 or a 408, so it must be safe to repeat."""
    if cause.status == 503 and exchange.sent:
        return 502
    if cause is Cause.SLOW_CALLER and exchange.sent and not (exchange.waits_on_caller or exchange.idempotent):
        return 504
    return cause.status


def _unlink(exchange: Exchange, cause: Cause, awaited: bool, now: float) -> None:
    if exchange.as_call is not None:
        exchange.as_call.end(
            cause.label, as_culprit(exchange, cause.label, now) if cause.is_timeout else "", now
        )
    if exchange.as_parent is not None:
        # After an earlier hang-up, the service may answer in time and we would never see it.
        if awaited and not exchange.policy.observe and (cause.is_timeout or now >= exchange.deadline.ends_at):
            exchange.as_parent.unanswered(now)
        else:
            exchange.as_parent.let_go()
