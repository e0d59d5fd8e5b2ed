"""The spans of one request, named as OpenTelemetry's conventions for HTTP name them.

    the caller's CLIENT ─► SERVER ─► a CLIENT for each try ─► the service's SERVER
    the service's CLIENT ─► INTERNAL ─► a CLIENT for each try ─► the dependency's SERVER

A try's span stays open for the late reply. A span holds what a log line may: no query, and no header but ids.
"""

from functools import lru_cache
from math import inf
from random import random
from typing import Final
from urllib.parse import urlsplit

from sidecar.core.durations import whole_ms
from sidecar.core.failure.reply import as_text
from sidecar.core.lifecycle.cluster_info import INBOUND
from sidecar.core.lifecycle.exchange import Exchange
from sidecar.core.message.dialects import GRPC_STATUS_NAMES, is_server_error
from sidecar.core.message.paths import path_of
from sidecar.core.message.request import Fields, Request
from sidecar.core.message.request_ids import new_request_id
from sidecar.core.message.trace_context import (
    LONGEST_STATE_BYTES,
    TRACEPARENT,
    TRACESTATE,
    TraceContext,
    is_plainly_unsampled,
    read_traceparent,
)
from sidecar.core.stats.spans import CLIENT, INTERNAL, SERVER, Attributes, Span

_METHODS: Final = frozenset(
    ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"]
)


def begin_span(exchange: Exchange) -> None:
    """If it is sampled. Otherwise its headers pass untouched."""
    request, call, registries = exchange.request, exchange.as_call, exchange.cluster.registries
    if request.trace_at is None:
        return
    parents_at, states_at = request.trace_at
    if len(parents_at) == 1 and is_plainly_unsampled(request.value_at(parents_at[0])):
        return
    parent = read_traceparent([request.value_at(at) for at in parents_at]) if parents_at else None
    is_given = parent is not None
    if parent is not None:
        state = b",".join([request.value_at(at) for at in states_at])
        parent.state = state if len(state) <= LONGEST_STATE_BYTES else b""
    elif call is not None:
        parent = call.parents_span
    elif registries.sample_share and random() < registries.sample_share:
        parent = TraceContext(new_request_id(), b"")
    if parent is None or not parent.is_sampled:
        return
    if is_given or exchange.cluster.listed:
        for at in parents_at if is_given else parents_at + states_at:
            request.remove_at(at)
        exchange.forwards_trace = True
        if parent.state and not is_given:
            request.append(TRACESTATE, parent.state, False)
    exchange.span = _request_span(exchange, parent)
    if exchange.as_parent is not None:
        exchange.as_parent.span = exchange.span.context


def _request_span(exchange: Exchange, parent: TraceContext) -> Span:
    request, cluster, template = exchange.request, exchange.cluster, _template_of(exchange.route.key)
    attributes, kind, started_at = _common(exchange), INTERNAL, exchange.deadline.started_at
    name = _name(request, template)
    if cluster.direction == INBOUND:
        kind = SERVER
        attributes["url.scheme"] = "https" if request.over_tls else "http"
        attributes["url.path"] = as_text(path_of(request.target))
        if template:
            attributes["http.route"] = template
    else:
        name = f"call {cluster.upstream_name}"
    attributes["sidecar.request_id"] = as_text(request.request_id)
    return Span(cluster.registries.spans, parent, kind, name, attributes, started_at)


def _common(exchange: Exchange) -> Attributes:
    method = as_text(exchange.request.method)
    attributes: Attributes = {
        "http.request.method": method if method in _METHODS else "_OTHER",
        "network.protocol.version": exchange.request.http_version(),
        "sidecar.upstream": exchange.cluster.upstream_name,
        "sidecar.route": exchange.route.label,
    }
    if method not in _METHODS:
        attributes["http.request.method_original"] = method
    return attributes


def _name(request: Request, template: str) -> str:
    method = as_text(request.method)
    return f"{method if method in _METHODS else 'HTTP'} {template}".rstrip()


@lru_cache(maxsize=1024)
def _template_of(key: str) -> str:
    """The path in a route's key."""
    return next((word.partition("?")[0] for word in key.split() if word.startswith("/")), "")


@lru_cache(maxsize=1024)
def _server_at(address: str) -> tuple[str, Attributes]:
    """And how its URLs begin."""
    if address.startswith("unix:"):
        return "http://localhost", {
            "server.address": address.removeprefix("unix:"),
            "network.transport": "unix",
        }
    url = urlsplit(address)
    return address, {"server.address": url.hostname or "", "server.port": url.port or 0}


def note_limit(span: Span, limit_ms: int, source: str) -> None:
    span.attributes["sidecar.limit_ms"] = limit_ms
    span.attributes["sidecar.limit_source"] = source


def note_cause(span: Span, cause: str, culprit: str, is_error: bool) -> None:
    span.attributes["sidecar.cause"] = cause
    if culprit:
        span.attributes["sidecar.culprit"] = culprit
    if is_error:
        span.attributes["error.type"] = cause


def _note_status(span: Span, status: int, grpc_status: int) -> None:
    attributes = span.attributes
    if status:
        attributes["http.response.status_code"] = status
    if grpc_status >= 0:
        attributes["rpc.system.name"] = "grpc"
        attributes["rpc.status_code"] = GRPC_STATUS_NAMES[grpc_status]
    # A server has not failed when it refuses a request. Its client has.
    if is_server_error(status, grpc_status) or (span.kind != SERVER and (status >= 400 or grpc_status > 0)):
        attributes.setdefault(
            "error.type", GRPC_STATUS_NAMES[grpc_status] if grpc_status > 0 else str(status)
        )


def _note_budget(span: Span, name: str, exchange: Exchange, now: float) -> None:
    left_s = 0.0 if exchange.overran else exchange.deadline.ends_at - now
    if left_s != inf:
        span.attributes[name] = whole_ms(max(left_s, 0.0))


def _note_stated_limit(span: Span, exchange: Exchange) -> None:
    limit_s, source = exchange.deadline.stated(False)
    note_limit(span, whole_ms(limit_s), source)


def end_span(span: Span, exchange: Exchange, now: float) -> None:
    if "sidecar.limit_ms" not in span.attributes:
        _note_stated_limit(span, exchange)
    _note_budget(span, "sidecar.budget_left_ms", exchange, now)
    _note_status(span, exchange.status, exchange.grpc_status)
    span.attributes["sidecar.queued_ms"] = whole_ms(exchange.queued_s)
    span.attributes["sidecar.tries"] = exchange.tries
    span.attributes["sidecar.mode"] = exchange.policy.mode
    span.end(now)


# Tries


def begin_try(parent: Span, exchange: Exchange, is_hedge: bool, now: float) -> Span:
    request, template = exchange.request, _template_of(exchange.route.key)
    origin, server = _server_at(exchange.cluster.address)
    attributes = _common(exchange) | server
    attributes["url.full"] = origin + as_text(path_of(request.target))
    if template:
        attributes["url.template"] = template
    if exchange.tries > 1:
        attributes["http.request.resend_count"] = exchange.tries - 1
    if is_hedge:
        attributes["sidecar.hedge"] = True
    attributes["sidecar.queued_ms"] = whole_ms(exchange.queued_s)
    span = Span(
        exchange.cluster.registries.spans, parent.context, CLIENT, _name(request, template), attributes, now
    )
    _note_stated_limit(span, exchange)
    _note_budget(span, "sidecar.budget_ms", exchange, now)
    return span


def trace_fields(span: Span, exchange: Exchange) -> Fields:
    return [(TRACEPARENT, span.context.traceparent())] if exchange.forwards_trace else []


def end_try(span: Span, status: int, grpc_status: int, now: float) -> None:
    _note_status(span, status, grpc_status)
    if not status and "sidecar.cause" not in span.attributes:
        span.attributes["sidecar.cancelled"] = True  # another try has won
    span.end(now)
