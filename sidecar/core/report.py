"""Puts what happened to a request into words: for its caller, and for the log."""

from typing import TYPE_CHECKING, Any

from sidecar.core.causes import Cause
from sidecar.core.cors import cors_fields
from sidecar.core.durations import whole_ms
from sidecar.core.failure import Failure, Problem, as_text, blame_call, reason_phrase
from sidecar.core.paths import path_of
from sidecar.core.recent import Record

if TYPE_CHECKING:
    from sidecar.core.exchange import Exchange


def report_failure(
    exchange: "Exchange", cause: Cause, status: int, now: float, *, mode: str, why: str = "", error: str = ""
) -> Failure:
    """Count it, log it, record it, and return what the caller is to be told."""
    lane, route = exchange.lane, exchange.route
    limit_s, source = exchange.passing_limit(cause)
    detail = cause.wording.format(
        upstream=lane.upstream_name,
        route=route.label if route.key else "the request",
        limit=f"{whole_ms(limit_s)} ms",
    )
    problem = Problem(
        title=reason_phrase(status),
        status=status,
        detail=f"{detail}: {why}" if why else detail,
        cause=cause.label,
        elapsed_ms=whole_ms(now - exchange.started_at),
        limit_ms=whole_ms(limit_s),
        limit_source=source,
        service=lane.service,
        upstream=lane.upstream_name,
        route=route.label,
        request_id=_identity(exchange)["request_id"],
        upstream_state=exchange.upstream_state(cause),
        outcome="unknown" if exchange.sent else "not_sent",
        retry_safe=not exchange.sent or exchange.idempotent,
        calls=_calls_of(exchange, now) if exchange.policy.reveal_calls else None,
    )
    if cause.is_timeout:
        exchange.counts.timeouts[cause.label, source, mode] += 1
    else:
        exchange.counts.failures[cause.label] += 1
    failure = Failure.told_to(exchange.request, cause, problem, bool(exchange.status) and mode == "enforce")
    if lane.cors_origins:
        failure.cors = cors_fields(lane.cors_origins, exchange.request)
    fields = {
        "cause": cause.label,
        **statuses(exchange.status or failure.status, failure.grpc_status),
        "cut": failure.cut,
        "detail": problem.detail,
        "limit_ms": problem.limit_ms,
        "limit_source": source,
        "mode": mode,
        "upstream_state": problem.upstream_state,
        "outcome": problem.outcome,
        "address": lane.address,
    }
    if error:
        fields["error"] = error
    log_event(exchange, "timeout" if cause.is_timeout else "failure", now, fields)
    _note_failure(exchange, failure, now)
    return failure


def statuses(status: int, grpc_status: int) -> dict[str, object]:
    return {"status": status} if grpc_status < 0 else {"status": status, "grpc_status": grpc_status}


def _calls_of(exchange: "Exchange", now: float) -> list[dict[str, object]] | None:
    parent = exchange.as_parent
    return None if parent is None else [call.describe(now) for call in parent.calls]


def revealed_call(exchange: "Exchange", status: int) -> bytes | None:
    """With `reveal_calls`, the Proxy-Status member that the service's reply of this status gains."""
    parent = exchange.as_parent
    if parent is not None and status >= 500 and exchange.policy.reveal_calls and not exchange.policy.observe:
        for call in reversed(parent.calls):
            if call.timed_out:
                return blame_call(exchange.lane.service, status, call)
    return None


def _identity(exchange: "Exchange") -> dict[str, Any]:
    """A timeout needs it four times over."""
    lane, request = exchange.lane, exchange.request
    exchange.identity = exchange.identity or {
        "request_id": as_text(request.request_id),
        "direction": lane.direction,
        "upstream": lane.upstream_name,
        "route": exchange.route.label,
        "method": as_text(request.method),
        "path": as_text(path_of(request.target)),
    }
    return exchange.identity


def new_record(exchange: "Exchange") -> Record:
    record = Record(**_identity(exchange), detached=exchange.detached, started_at=exchange.started_at)
    return exchange.lane.books.recent.add(record)


def _note_failure(exchange: "Exchange", failure: Failure, now: float) -> None:
    """In its record, which a timeout starts."""
    if exchange.record is None and failure.cause.is_timeout:
        exchange.record = new_record(exchange)
    if (record := exchange.record) is not None:
        record.cause, record.limit_ms = failure.cause.label, failure.problem.limit_ms
        record.calls = _calls_of(exchange, now)


def end_record(exchange: "Exchange", state: str, status: int, grpc_status: int, now: float) -> None:
    if (record := exchange.record) is not None:
        record.state, record.ended_at, record.calls = state, now, _calls_of(exchange, now)
        record.status, record.grpc_status = status or None, None if grpc_status < 0 else grpc_status
        exchange.lane.books.recent.ended(record)


def log_event(exchange: "Exchange", event: str, now: float, fields: dict[str, object]) -> None:
    line = _identity(exchange).copy()
    line["elapsed_ms"] = whole_ms(now - exchange.started_at)
    line |= fields
    if exchange.as_call is not None:
        line["parent_id"] = as_text(exchange.as_call.parent_id)
    if calls := _calls_of(exchange, now):
        line["calls"] = calls
    exchange.lane.books.emit(event, line)
