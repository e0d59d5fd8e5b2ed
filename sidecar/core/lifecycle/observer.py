"""Counts, logs and records what happens to a request."""

from functools import lru_cache
from typing import Any, Final

from sidecar.core.deadlines.calls import culprit_among, culprit_text, longest_timed_out
from sidecar.core.durations import whole_ms
from sidecar.core.failure.causes import Cause
from sidecar.core.failure.cors import cors_fields
from sidecar.core.failure.problem import Problem
from sidecar.core.failure.proxy_status import (
    CALL_TIMEOUT,
    GAVE_UP,
    INNER_TIMEOUT,
    call_timeout_parameters,
    not_sent_parameters,
)
from sidecar.core.failure.reply import Failure, as_text, reason_phrase
from sidecar.core.lifecycle.cluster_info import OUTBOUND
from sidecar.core.lifecycle.exchange import ENDED, STREAMING, Exchange
from sidecar.core.lifecycle.tracing import end_span, note_cause, note_limit
from sidecar.core.message.dialects import is_inner_timeout, name_of_status
from sidecar.core.message.paths import path_of
from sidecar.core.message.trace_context import TRACEPARENT, read_traceparent
from sidecar.core.stats.activity import HIDDEN, LATE
from sidecar.core.stats.recent import Record
from sidecar.core.stats.unrouted import is_sign_of_a_route, masked_path

_SHED: Final = Cause.SHED


def request_ended(exchange: Exchange, kind: int, now: float) -> float:
    """Every request passes here once. `kind` is what its duration stands for. Return that duration."""
    counts, status, duration_s = exchange.counts, exchange.status, exchange.duration_s(now)
    bucket = counts.count_request(status, duration_s, exchange.share_of_limit(now))
    exchange.route.activity.count_request(bucket, kind, duration_s, now)
    exchange.cluster.totals.requests += 1
    exchange.phase = ENDED
    if exchange.grpc_status >= 0:
        counts.grpc_statuses[status, exchange.grpc_status] += 1
    if not exchange.route.key and now >= exchange.cluster.registries.unrouted.next_at:
        _sample_unrouted(exchange, now)
    if exchange.span is not None:
        end_span(exchange.span, exchange, now)
    if exchange.cluster.access_log:
        log_event(exchange, "request", now, statuses(status, exchange.grpc_status))
    return duration_s


def _sample_unrouted(exchange: Exchange, now: float) -> None:
    """A host that is not listed is worth knowing of, whatever it answered."""
    cluster, request = exchange.cluster, exchange.request
    is_route = is_sign_of_a_route(exchange.status, exchange.grpc_status)
    path = masked_path(request.method, request.target, request.is_rpc) if is_route else ""
    if path or not cluster.listed:
        address = "" if cluster.listed else cluster.address
        method = request.method.decode() if path or request.method == b"CONNECT" else ""
        kind = cluster.direction, cluster.upstream_name, address, method, path, request.is_rpc
        cluster.registries.unrouted.add(kind, now)


def count_tail(exchange: Exchange, duration_s: float, seen: bool, now: float) -> None:
    """Its answer took this long or, if it was never seen, longer."""
    exchange.counts.count_tail(duration_s, seen)
    exchange.route.activity.count_tail(LATE if seen else HIDDEN, duration_s, now)


def report_server_error(exchange: Exchange, now: float) -> str:
    """The upstream's own. If a timeout lies behind it, log and record that, and return the culprit."""
    status, grpc_status, totals = exchange.status, exchange.grpc_status, exchange.cluster.totals
    cause, culprit = _timeout_behind(exchange, now)
    if not exchange.overran:  # otherwise it has been counted once
        trouble = cause or name_of_status(status, grpc_status), "", "enforce"
        exchange.route.activity.note(trouble, 0, culprit, now)
    if not cause:
        totals.failed += 1
        return ""
    totals.timed_out += 1
    if is_inner_timeout(status, grpc_status):
        exchange.counts.inner_timeouts += 1
    else:
        exchange.counts.call_timeouts += 1
    log_event(exchange, cause, now, statuses(status, grpc_status) | {"culprit": culprit})
    record = exchange.record = exchange.record or new_record(exchange)
    record.cause, record.culprit = record.cause or cause, culprit
    if exchange.span is not None:
        note_cause(exchange.span, cause, culprit, False)
    return culprit


def _timeout_behind(exchange: Exchange, now: float) -> tuple[str, str]:
    """Its cause and its culprit. Both are empty if there is no sign of one."""
    parent, report = exchange.as_parent, exchange.report
    late_call = None if parent is None else longest_timed_out(parent.calls)
    if late_call is not None:
        return CALL_TIMEOUT, late_call.culprit
    if report is not None and report.cause == CALL_TIMEOUT:
        return CALL_TIMEOUT, report.culprit or as_culprit(exchange, CALL_TIMEOUT, now)
    if not is_inner_timeout(exchange.status, exchange.grpc_status):
        return "", ""
    is_its_own = report is not None and exchange.cluster.direction == OUTBOUND  # a service only relays one
    result = report.cause if report and is_its_own else name_of_status(exchange.status, exchange.grpc_status)
    return INNER_TIMEOUT, as_culprit(exchange, result, now)


def as_culprit(exchange: Exchange, result: str, now: float) -> str:
    took_s = now - exchange.deadline.started_at
    return culprit_text(exchange.cluster.upstream_name, exchange.route.label, result, took_s)


def report_failure(
    exchange: Exchange,
    cause: Cause,
    status: int,
    now: float,
    mode: str = "enforce",
    why: str = "",
    error: str = "",
) -> Failure:
    """Count it, log it, record it, and return what the caller is to be told."""
    cluster, route, parent, is_shed = exchange.cluster, exchange.route, exchange.as_parent, cause is _SHED
    limit_s, source = exchange.deadline.stated(cause.is_timeout)
    limit_ms = whole_ms(limit_s)
    detail = _detail(cause.wording, cluster.upstream_name, route.label if route.key else "", limit_ms)
    problem = Problem(
        title=reason_phrase(status),
        status=status,
        detail=f"{detail}: {why}" if why else detail,
        cause=cause.label,
        elapsed_ms=whole_ms(now - exchange.deadline.started_at),
        limit_ms=limit_ms,
        limit_source=source,
        service=cluster.service,
        upstream=cluster.upstream_name,
        route=route.label,
        request_id=as_text(exchange.request.request_id),
        trace_id=_trace_id(exchange) if is_shed else _identity(exchange).get("trace_id"),
        upstream_state=exchange.upstream_state(cause),
        outcome="unknown" if exchange.sent else "not_sent",
        retry_safe=not exchange.sent or exchange.idempotent,
        tries=exchange.tries,
        calls=_calls_of(exchange, now) if exchange.policy.reveal_calls else None,
    )
    failure = Failure(exchange.request, cause, problem, bool(exchange.status) and mode == "enforce")
    if exchange.request.try_token and not exchange.sent:
        failure.status_parameters = not_sent_parameters(exchange.request)
    if exchange.gave_up:
        failure.status_parameters += GAVE_UP
    culprit = ""
    if parent is not None and parent.calls and cause.is_timeout:
        culprit = culprit_among(parent.calls, now - exchange.deadline.started_at, now)
        if (late_call := longest_timed_out(parent.calls)) is not None:
            failure.status_parameters += call_timeout_parameters(late_call, exchange.policy.reveal_calls)
    if cluster.cors_origins:
        failure.cors = cors_fields(cluster.cors_origins, exchange.request)
    if is_shed:  # there may be thousands a second, so the gate logs their sum
        problem.queued_ms = whole_ms(exchange.queued_s)
    else:
        _log_failure(exchange, failure, mode, culprit, error, now)
    _count_failure(exchange, cause, limit_ms, source, mode, culprit, now)
    _note_failure(exchange, failure, mode, culprit, now)
    return failure


def _count_failure(
    exchange: Exchange, cause: Cause, limit_ms: int, source: str, mode: str, culprit: str, now: float
) -> None:
    totals, label, is_timeout = exchange.cluster.totals, cause.label, cause.is_timeout
    if is_timeout:
        exchange.counts.timeouts[label, source, mode] += 1
    else:
        exchange.counts.failures[label] += 1
    if exchange.phase == STREAMING and cause is Cause.CALLER_GONE:  # that is how most streams end
        return
    if not exchange.overran:
        exchange.route.activity.note((label, source if is_timeout else "", mode), limit_ms, culprit, now)
    if mode == "observe":
        totals.observed += 1
    elif is_timeout:
        totals.timed_out += 1
    elif cause is _SHED:
        totals.shed += 1
    else:
        totals.failed += 1


@lru_cache(maxsize=1024)  # failures come in crowds
def _detail(wording: str, upstream: str, route: str, limit_ms: int) -> str:
    return wording.format(upstream=upstream, route=route or "the request", limit=f"{limit_ms} ms")


def _log_failure(
    exchange: Exchange, failure: Failure, mode: str, culprit: str, error: str, now: float
) -> None:
    cause, problem = failure.cause, failure.problem
    fields = {
        "cause": cause.label,
        **statuses(exchange.status or failure.status, failure.grpc_status),
        "cut": failure.cut,
        "detail": problem.detail,
        "limit_ms": problem.limit_ms,
        "limit_source": problem.limit_source,
        "mode": mode,
        "upstream_state": problem.upstream_state,
        "outcome": problem.outcome,
        "tries": problem.tries,
        "address": exchange.cluster.address,
    }
    if culprit:
        fields["culprit"] = culprit
    if error:
        fields["error"] = error
    log_event(exchange, "timeout" if cause.is_timeout else "failure", now, fields)


def statuses(status: int, grpc_status: int) -> dict[str, object]:
    return {"status": status} if grpc_status < 0 else {"status": status, "grpc_status": grpc_status}


def _calls_of(exchange: Exchange, now: float) -> list[dict[str, object]] | None:
    parent = exchange.as_parent
    return None if parent is None else [call.describe(now) for call in parent.calls]


def _trace_id(exchange: Exchange) -> str | None:
    span = exchange.span
    trace = read_traceparent(exchange.request.values(TRACEPARENT)) if span is None else span.context
    return None if trace is None else trace.trace_id.decode()


def _identity(exchange: Exchange) -> dict[str, Any]:
    """A timeout needs it four times over."""
    if exchange.identity is not None:
        return exchange.identity
    cluster, request = exchange.cluster, exchange.request
    identity: dict[str, Any] = {
        "request_id": as_text(request.request_id),
        "direction": cluster.direction,
        "upstream": cluster.upstream_name,
        "route": exchange.route.label,
        "method": as_text(request.method),
        "path": as_text(path_of(request.target)),
    }
    if exchange.as_call is not None:
        identity["parent_id"] = as_text(exchange.as_call.parent_id)
    if trace_id := _trace_id(exchange):
        identity["trace_id"] = trace_id
    exchange.identity = identity
    return identity


def new_record(exchange: Exchange) -> Record:
    record = Record(
        **_identity(exchange), detached=exchange.detached, started_at=exchange.deadline.started_at
    )
    return exchange.cluster.registries.recent.add(record)


def _note_failure(exchange: Exchange, failure: Failure, mode: str, culprit: str, now: float) -> None:
    """In its span, and in its record, which a timeout starts."""
    cause, problem = failure.cause, failure.problem
    if exchange.record is None and cause.is_timeout:
        exchange.record = new_record(exchange)
    if (record := exchange.record) is not None:
        record.cause, record.limit_ms, record.limit_source = (
            cause.label,
            problem.limit_ms,
            problem.limit_source,
        )
        record.mode, record.culprit, record.calls = mode, culprit or None, _calls_of(exchange, now)
    if (span := exchange.span) is not None:
        is_callers_fault = problem.status < 500 and exchange.cluster.direction != OUTBOUND
        note_cause(span, cause.label, culprit, mode == "enforce" and not is_callers_fault)
        note_limit(span, problem.limit_ms, problem.limit_source)
        span.attributes["sidecar.outcome"] = problem.outcome


def end_record(exchange: Exchange, state: str, status: int, grpc_status: int, now: float) -> None:
    if (record := exchange.record) is not None:
        record.state, record.ended_at, record.calls = state, now, _calls_of(exchange, now)
        record.status, record.grpc_status = status or None, None if grpc_status < 0 else grpc_status
        exchange.cluster.registries.recent.ended(record)


def log_event(exchange: Exchange, event: str, now: float, fields: dict[str, object]) -> None:
    line = _identity(exchange).copy()
    line["elapsed_ms"] = whole_ms(now - exchange.deadline.started_at)
    line |= fields
    if calls := _calls_of(exchange, now):
        line["calls"] = calls
    exchange.cluster.registries.emit(event, line)
