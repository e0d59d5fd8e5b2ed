"""Puts what happened to a request into words: for its caller, and for the log."""

from typing import TYPE_CHECKING

from sidecar.core.causes import Cause
from sidecar.core.durations import whole_ms
from sidecar.core.failure import Problem, as_text, reason_phrase
from sidecar.core.paths import path_of

if TYPE_CHECKING:
    from sidecar.core.exchange import Exchange


def report_failure(
    exchange: "Exchange", cause: Cause, status: int, now: float, *, mode: str, why: str = "", error: str = ""
) -> Problem:
    """Count it, log it, and return what the caller is to be told."""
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
        request_id=as_text(exchange.request.request_id),
        upstream_state=exchange.upstream_state(cause),
        outcome="unknown" if exchange.sent else "not_sent",
        retry_safe=not exchange.sent or exchange.idempotent,
    )
    if cause.is_timeout:
        exchange.counts.timeouts[cause.label, source, mode] += 1
    else:
        exchange.counts.failures[cause.label] += 1
    fields = {
        "cause": cause.label,
        "status": exchange.status or status,
        "cut": bool(exchange.status) and mode == "enforce",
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
    return problem


def log_event(exchange: "Exchange", event: str, now: float, fields: dict[str, object]) -> None:
    lane, request = exchange.lane, exchange.request
    lane.emit(
        event,
        {
            "request_id": as_text(request.request_id),
            "direction": lane.direction,
            "upstream": lane.upstream_name,
            "route": exchange.route.label,
            "method": as_text(request.method),
            "path": as_text(path_of(request.target)),
            "elapsed_ms": whole_ms(now - exchange.started_at),
            **fields,
        },
    )
