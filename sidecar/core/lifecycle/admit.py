"""Takes in what a request's head says: its deadlines, its parent, and whether it may run at all."""

from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.lifecycle.cluster_info import OUTBOUND, ClusterInfo
from sidecar.core.lifecycle.exchange import Exchange
from sidecar.core.lifecycle.observer import new_record
from sidecar.core.lifecycle.outcome import Outcome, fail
from sidecar.core.lifecycle.tracing import begin_span
from sidecar.core.message.deadline_headers import X_DEADLINE_MS
from sidecar.core.message.request import Fields, Request, SampleRequest
from sidecar.core.message.request_ids import new_request_id

MANY_CALLS: Final = 100
_HOW_TO_LINK: Final = (
    f"none of {MANY_CALLS} calls was linked to the request that caused it, so none shared its deadline: "
    "have the service copy the `baggage` header from each request to its calls, as OpenTelemetry does, "
    "or set `outbound.link_by` if it already copies X-Request-Id or traceparent"
)


def open_exchange(
    cluster: ClusterInfo, request: Request, tunnel: bool, began_at: float, now: float
) -> Exchange:
    """`tunnel`: it is a CONNECT that is ours to answer. `began_at` is when its first byte came."""
    route = cluster.tunnel_route() if tunnel else cluster.routes.match(request)
    exchange = Exchange(cluster, route, request, began_at)
    if began_at < now:
        exchange.head_was_slow(now)
    return exchange


def unreadable_exchange(cluster: ClusterInfo, began_at: float, fields: Fields | None = None) -> Exchange:
    """For a request that must fail before its route is known."""
    request = SampleRequest(fields=fields)
    request.request_id = new_request_id()
    return Exchange(cluster, cluster.routes.default, request, began_at)


def admit(exchange: Exchange, has_body: bool, now: float) -> Outcome | None:
    """Return its outcome, if it is refused."""
    cluster, request, policy = exchange.cluster, exchange.request, exchange.policy
    is_valid = not request.deadline_fields or _inherit(exchange, request.deadline_fields, now)
    if cluster.linked:
        if cluster.direction == OUTBOUND:
            _join_parent(exchange)
        else:
            parents = cluster.registries.parents
            exchange.as_parent = parents.enter(request, policy, exchange.deadline, exchange.idempotent)
    if cluster.traced:
        begin_span(exchange)
    if not is_valid:
        return fail(
            exchange, Cause.BAD_REQUEST, now, "X-Deadline-Ms must be a number of milliseconds, like 250"
        )
    if policy.detached_s is not None:
        if not cluster.registries.recent.is_full:
            exchange.detached = True
            exchange.record = new_record(exchange)
        elif not policy.observe:
            return fail(exchange, Cause.OVERLOADED, now, "too many detached requests are running")
    if policy.repeats and cluster.direction == OUTBOUND:
        exchange.try_token = new_request_id()
    if has_body:
        exchange.deadline.upload_began()
    return None


def _join_parent(exchange: Exchange) -> None:
    cluster, request = exchange.cluster, exchange.request
    parents = cluster.registries.parents
    unlinked = parents.calls_before_a_link
    exchange.as_call = parents.join(request, cluster.upstream_name, exchange.route, exchange.deadline)
    if unlinked < MANY_CALLS <= parents.calls_before_a_link:
        cluster.registries.emit("calls_not_linked", {"detail": _HOW_TO_LINK})
    if request.awaits_id:
        request.append(b"X-Request-Id", request.request_id, True)


def _inherit(exchange: Exchange, fields: Fields, now: float) -> bool:
    """Return False if the caller's deadline headers make this a bad request."""
    budget_s, head_budget_s, exchange.formats, malformed = exchange.cluster.deadline_headers.inherit(fields)
    if not exchange.policy.inherit:
        return True
    for header in malformed:
        if header is X_DEADLINE_MS and not exchange.policy.observe:
            return False
        exchange.counts.ignored_headers[header.name.decode()] += 1
    exchange.deadline.inherit(budget_s, head_budget_s, now)
    return True
