"""Counts, logs and records what happens to a request."""

from functools import lru_cache
from typing import Any

from sidecar.core.durations import whole_ms
from sidecar.core.failure.causes import Cause
from sidecar.core.failure.cors import cors_fields
from sidecar.core.failure.problem import Problem
from sidecar.core.failure.proxy_status import GAVE_UP, not_sent_parameters
from sidecar.core.failure.reply import Failure, as_text, reason_phrase
from sidecar.core.lifecycle.exchange import ENDED, Exchange
from sidecar.core.message.paths import path_of
from sidecar.core.stats.recent import Record


def request_ended(exchange: Exchange, now: float) -> float:
    """Every request passes here once. Return the duration that was counted."""
    counts, status, duration_s = exchange.counts, exchange.status, exchange.duration_s(now)
    counts.count_request(status, duration_s, exchange.share_of_limit(now))
    exchange.phase = ENDED
    if exchange.grpc_status >= 0:
        counts.grpc_statuses[status, exchange.grpc_status] += 1
    if exchange.cluster.access_log:
        log_event(exchange, "request", now, statuses(status, exchange.grpc_status))
    return duration_s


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
    cluster, route = exchange.cluster, exchange.route
    limit_s, source = exchange.stated_limit(cause.is_timeout)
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
        upstream_state=exchange.upstream_state(cause),
        outcome="unknown" if exchange.sent else "not_sent",
        retry_safe=not exchange.sent or exchange.idempotent,
        tries=exchange.tries,
        calls=_calls_of(exchange, now) if exchange.policy.reveal_calls else None,
    )
    if cause.is_timeout:
        exchange.counts.timeouts[cause.label, source, mode] += 1
    else:
        exchange.counts.failures[cause.label] += 1
    failure = Failure(exchange.request, cause, problem, bool(exchange.status) and mode == "enforce")
    if exchange.request.try_token and not exchange.sent:
        failure.status_parameters = not_sent_parameters(exchange.request)
    if exchange.gave_up:
        failure.status_parameters += GAVE_UP
    if cluster.cors_origins:
        failure.cors = cors_fields(cluster.cors_origins, exchange.request)
    if cause is Cause.SHED:  # there may be thousands a second, so the gate logs their sum
        problem.queued_ms = whole_ms(exchange.queued_s)
    else:
        _log_failure(exchange, failure, mode, error, now)
    _note_failure(exchange, failure, now)
    return failure


@lru_cache(maxsize=1024)  # failures come in crowds
def _detail(wording: str, upstream: str, route: str, limit_ms: int) -> str:
    return wording.format(upstream=upstream, route=route or "the request", limit=f"{limit_ms} ms")


def _log_failure(exchange: Exchange, failure: Failure, mode: str, error: str, now: float) -> None:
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
    if error:
        fields["error"] = error
    log_event(exchange, "timeout" if cause.is_timeout else "failure", now, fields)


def statuses(status: int, grpc_status: int) -> dict[str, object]:
    return {"status": status} if grpc_status < 0 else {"status": status, "grpc_status": grpc_status}


def _calls_of(exchange: Exchange, now: float) -> list[dict[str, object]] | None:
    parent = exchange.as_parent
    return None if parent is None else [call.describe(now) for call in parent.calls]


def _identity(exchange: Exchange) -> dict[str, Any]:
    """A timeout needs it four times over."""
    cluster, request = exchange.cluster, exchange.request
    exchange.identity = exchange.identity or {
        "request_id": as_text(request.request_id),
        "direction": cluster.direction,
        "upstream": cluster.upstream_name,
        "route": exchange.route.label,
        "method": as_text(request.method),
        "path": as_text(path_of(request.target)),
    }
    return exchange.identity


def new_record(exchange: Exchange) -> Record:
    record = Record(
        **_identity(exchange), detached=exchange.detached, started_at=exchange.deadline.started_at
    )
    return exchange.cluster.registries.recent.add(record)


def _note_failure(exchange: Exchange, failure: Failure, now: float) -> None:
    """In its record, which a timeout starts."""
    if exchange.record is None and failure.cause.is_timeout:
        exchange.record = new_record(exchange)
    if (record := exchange.record) is not None:
        record.cause, record.limit_ms = failure.cause.label, failure.problem.limit_ms
        record.calls = _calls_of(exchange, now)


def end_record(exchange: Exchange, state: str, status: int, grpc_status: int, now: float) -> None:
    if (record := exchange.record) is not None:
        record.state, record.ended_at, record.calls = state, now, _calls_of(exchange, now)
        record.status, record.grpc_status = status or None, None if grpc_status < 0 else grpc_status
        exchange.cluster.registries.recent.ended(record)


def log_event(exchange: Exchange, event: str, now: float, fields: dict[str, object]) -> None:
    line = _identity(exchange).copy()
    line["elapsed_ms"] = whole_ms(now - exchange.deadline.started_at)
    line |= fields
    if exchange.as_call is not None:
        line["parent_id"] = as_text(exchange.as_call.parent_id)
    if calls := _calls_of(exchange, now):
        line["calls"] = calls
    exchange.cluster.registries.emit(event, line)
