"""Every change that the sidecar makes to a head, beyond what its framing and its connection need."""

from collections.abc import Callable, Hashable
from itertools import product
from math import inf
from typing import Final

from sidecar.core.deadlines.calls import longest_timed_out
from sidecar.core.failure.proxy_status import TRY_HEADER, passing_member, says_gave_up, says_timed_out
from sidecar.core.lifecycle.cluster_info import INBOUND, ClusterInfo
from sidecar.core.lifecycle.exchange import Exchange
from sidecar.core.message.baggage import CONTEXT_NAME, relink
from sidecar.core.message.dialects import is_server_error
from sidecar.core.message.request import Fields, Head, Request
from sidecar.core.message.request_ids import new_request_id
from sidecar.core.message.trace_context import TRACEPARENT, TRACESTATE
from sidecar.core.network import Upstream

# gunicorn trusts any peer of a Unix socket, and lets it choose the view with these.
_PATH_OVERRIDES: Final = (b"script_name", b"path_info")
_TRY_NAME: Final = TRY_HEADER.lower()
_NO_FIELDS: Final[Fields] = []


def _spellings(name: bytes) -> tuple[bytes, ...]:
    """CGI and WSGI servers may take an underscore for a dash."""
    first, *words = name.split(b"-")
    return tuple(
        [first + b"".join(rest) for rest in product(*[(b"-" + word, b"_" + word) for word in words])]
    )


_SAID_BY_TLS: Final = _spellings(b"x-forwarded-proto") + _spellings(b"x-forwarded-client-cert")


class HeaderEdits:
    """What is done to each request of one cluster when it arrives."""

    def __init__(self, cluster: ClusterInfo, upstream: Upstream, remote: bool, over_tls: bool) -> None:
        """The last two speak of the callers. A host that is not listed keeps the client's own Host."""
        endpoint, listed = upstream.endpoint, cluster.listed
        self.over_tls = over_tls
        self.inbound = inbound = cluster.direction == INBOUND
        self.linked = cluster.linked
        self.extends_ids = cluster.linked and listed and not inbound
        self.traced = cluster.traced
        # Otherwise a request that is not sampled differs from one with no trace, which may be given one.
        self.ignores_unsampled = cluster.traced and inbound and not cluster.registries.sample_share
        self.secure = endpoint.secure
        self.host = (endpoint.authority or "localhost").encode()
        self.replaces_host = listed and not (inbound or upstream.keep_host or endpoint.authority is None)
        self.deadline_names = cluster.deadline_headers.names
        self.removed_names: tuple[bytes, ...] = ()
        if not inbound:
            self.removed_names = (b"proxy-authorization",)  # it was meant for us
        elif remote and endpoint.authority is None:
            self.removed_names = _PATH_OVERRIDES
        self.removed_names += _SAID_BY_TLS * over_tls
        # All that `Positions` looks for.
        self.names = (b"host", b"x-request-id", _TRY_NAME, *self.deadline_names, *self.removed_names)
        self.names += (b"x-forwarded-for",) * inbound + (b"baggage", CONTEXT_NAME) * self.linked
        self.names += (TRACEPARENT, TRACESTATE) * self.traced
        # What a protocol has worked out for each arrangement of fields, under these edits.
        self.shapes: dict[Hashable, object] = {}
        self.templates: object = None  # of HTTP/1.1's usual heads


class Positions:
    """Where the edits apply in one arrangement of fields. -1 means nowhere."""

    def __init__(self, edits: HeaderEdits, positions_of: Callable[[bytes], list[int]]) -> None:
        self.removed = [at for name in edits.removed_names for at in positions_of(name)]
        self.removed += positions_of(_TRY_NAME)
        self.try_token = min(positions_of(_TRY_NAME), default=-1) if edits.inbound else -1
        self.hosts = positions_of(b":authority") + positions_of(b"host") if edits.replaces_host else []
        self.request_id = min(positions_of(b"x-request-id"), default=-1)
        self.forwarded_for = max(positions_of(b"x-forwarded-for"), default=-1)
        self.baggage = positions_of(b"baggage")
        self.context = positions_of(CONTEXT_NAME)
        self.trace = (positions_of(TRACEPARENT), positions_of(TRACESTATE)) if edits.traced else None
        self.deadlines = [(name, at) for name in edits.deadline_names for at in positions_of(name)]
        self.deadlines_at = tuple([at for _, at in self.deadlines])


def edit_on_arrival(
    request: Request, edits: HeaderEdits, positions: Positions, peer: bytes, identity: bytes
) -> None:
    """`peer` is the caller's address, and `identity` describes its verified certificate, if any."""
    if positions.try_token >= 0:
        request.try_token = request.value_at(positions.try_token)
    for at in positions.removed:
        request.remove_at(at)
    if not edits.inbound:
        for at in positions.hosts:
            request.set_at(at, edits.host)
    elif positions.forwarded_for < 0:
        request.append(b"X-Forwarded-For", peer, False)
    else:
        earlier = request.value_at(positions.forwarded_for)
        request.set_at(positions.forwarded_for, earlier + b", " + peer if earlier else peer)
    if edits.over_tls:
        request.append(b"X-Forwarded-Proto", b"https", False)
        if identity:
            request.append(b"X-Forwarded-Client-Cert", identity, False)

    if positions.request_id >= 0:
        request.request_id = request.value_at(positions.request_id)
    if not request.request_id:
        request.request_id = new_request_id()
        if positions.request_id >= 0:
            request.remove_at(positions.request_id)
        if edits.extends_ids:
            request.awaits_id = True
        else:
            request.append(b"X-Request-Id", request.request_id, True)
    if edits.traced:
        request.trace_at, request.over_tls = positions.trace, edits.over_tls

    if edits.linked:
        baggage, context, request.parent_token = relink(
            [request.value_at(at) for at in positions.baggage],
            [request.value_at(at) for at in positions.context],
            edits.inbound,
        )
        if baggage is not None:
            _replace(request, positions.baggage, b"baggage", baggage)
        if context is not None:
            _replace(request, positions.context, b"Correlation-Context", context)

    if positions.deadlines:
        request.deadline_fields = [(name, request.value_at(at)) for name, at in positions.deadlines]
        request.deadlines_at = positions.deadlines_at


def _replace(request: Request, old_positions: list[int], name: bytes, value: bytes) -> None:
    for at in old_positions:
        request.remove_at(at)
    if value:
        request.append(name, value, True)


class AttemptEdits:
    """What depends on the moment of sending, and so is worked out for each attempt."""

    query = b""  # for the end of the target
    budget_ms = 0  # that the upstream is told, if any

    def __init__(self, exchange: Exchange, now: float) -> None:
        self.fields = _NO_FIELDS
        request, policy, deadline = exchange.request, exchange.policy, exchange.deadline
        if policy.observe:
            return
        if not exchange.detached:
            budget_ms, head_budget_ms = deadline.to_forward(now)
            self.fields = exchange.cluster.deadline_headers.fields(
                exchange.formats, budget_ms, head_budget_ms
            )
            self.budget_ms = budget_ms if exchange.formats else 0
        if policy.server_cap is not None:
            cap_s = inf if exchange.detached else deadline.whole_end_at() - now + policy.grace_s
            self.query, cap_fields = policy.server_cap.apply(request, cap_s)
            self.fields = cap_fields + self.fields
        if exchange.try_token:
            self.fields = [*self.fields, (TRY_HEADER, exchange.try_token)]
        for at in request.deadlines_at:
            request.remove_at(at)


def read_failing_reply(exchange: Exchange, reply: Head, status: int, grpc_status: int, now: float) -> bytes:
    """Note what the sidecars further in say of it. Return the Proxy-Status member that it gains, if any."""
    policy, parent, late_call = exchange.policy, exchange.as_parent, None
    if is_server_error(status, grpc_status):
        exchange.report = says_timed_out(reply)
        late_call = None if parent is None else longest_timed_out(parent.calls)
    if policy.observe:
        return b""
    is_marked = (exchange.gave_up or exchange.cluster.linked) and says_gave_up(reply)
    if is_marked or ((status >= 500 or grpc_status > 0) and exchange.call_gave_up):
        exchange.give_up(now)
    needs_mark = exchange.gave_up and not is_marked
    if late_call is None and not needs_mark:
        return b""
    return passing_member(exchange.cluster.service, status, late_call, policy.reveal_calls, needs_mark)
