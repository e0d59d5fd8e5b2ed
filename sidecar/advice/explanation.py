"""What would happen to one request. The code that serves traffic decides it, with the clock stopped."""

from contextlib import suppress
from urllib.parse import urlsplit

from msgspec import Struct

from sidecar.advice.repeats import Repeats, repeats_of
from sidecar.config.origins import Traced
from sidecar.config.settings import OTHER, Settings
from sidecar.config.written import policy_keys, written_concurrency
from sidecar.core.durations import format_duration, whole_ms
from sidecar.core.failure.reply import Failure
from sidecar.core.lifecycle.admit import admit, open_exchange
from sidecar.core.lifecycle.cluster_info import INBOUND, ClusterInfo, ClusterSettings, Registries
from sidecar.core.lifecycle.edits import AttemptEdits
from sidecar.core.lifecycle.exchange import Exchange
from sidecar.core.lifecycle.outcome import expire
from sidecar.core.lifecycle.tracing import trace_fields
from sidecar.core.message.syntax import BadMessage
from sidecar.core.routing.keys import parse_key
from sidecar.core.routing.table import Route, RouteTable
from sidecar.core.stats.status import Written
from sidecar.downstream.port import Peer, Port
from sidecar.http1.proxy_form import is_our_tunnel, resolve
from sidecar.http1.requests import Http1Request, RequestParser, request_reader
from sidecar.listeners.manager import INBOUND_PORT, SHARED_PORT, ListenerManager
from sidecar.net.source_address import ANY_OWN, LOCAL
from sidecar.upstream.cluster import Cluster

_NOW = 0.0
_PEER = b"<the caller's address>"
_IDENTITY = b"<the caller's certificate>"
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class Unexplainable(Exception):
    """It is not a request that this sidecar could be sent."""


class Setting(Struct):
    value: Written | None
    source: str  # `file:line`, a variable, a flag, "default", or what it follows: "method" or "idempotent"


class Forwarded(Struct):
    method: str
    target: str
    headers: list[tuple[str, str]]


class Refusal(Struct):
    status: int
    grpc_status: int | None
    cause: str
    detail: str


class Explanation(Struct, kw_only=True):
    route: str
    limit_ms: int
    limit_source: str
    key: str | None
    place: str | None
    outranks: list[str]  # the keys of the other routes that fit
    direction: str
    upstream: str
    address: str
    mode: str
    tunnel: bool
    settings: dict[str, Setting]
    forwarded: Forwarded | None
    refused: Refusal | None
    repeats: Repeats
    notes: list[str]


def explain(config: Traced, method: str, target: str, headers: list[str]) -> Explanation:
    settings = config.settings
    try:
        resolved, request, tunnel = _receive(settings, method, target, headers)
    except BadMessage as fault:
        raise Unexplainable(f"the sidecar would refuse this request as malformed: {fault}") from None
    cluster = resolved.info
    exchange = open_exchange(cluster, request, tunnel, _NOW, _NOW)
    route = exchange.route
    cluster.registries.sample_share = 0.0  # what is said must not depend on chance
    outcome = admit(exchange, has_body=False, now=_NOW)
    limit_s, limit_source = exchange.deadline.stated(passed=True)
    if request.length:
        exchange.deadline.upload_began()
    if outcome is None and exchange.deadline.ends_at <= _NOW:
        outcome = expire(exchange, _NOW)
    failure = outcome.failure if outcome else None
    stated = next(each for each in settings.clusters if each.routes is cluster.routes)
    return Explanation(
        route=route.label,
        limit_ms=whole_ms(limit_s),
        limit_source=limit_source,
        key=route.key or None,
        place=config.place_of(stated, route).place if route.key else None,
        outranks=[] if tunnel else _outranked(cluster, route, request),
        direction=cluster.direction,
        upstream=cluster.upstream_name,
        address=cluster.address,
        mode=route.policy.mode,
        tunnel=tunnel,
        settings=_settings_of(config, stated, exchange),
        forwarded=None if failure or tunnel else _forward(exchange, request, headers),
        refused=_refusal(failure) if failure else None,
        repeats=repeats_of(exchange, request.length),
        notes=_notes(exchange, request, tunnel),
    )


def _receive(
    settings: Settings, method: str, target: str, headers: list[str]
) -> tuple[Cluster, Http1Request, bool]:
    """Return also whether it asks for a tunnel."""
    listeners = ListenerManager(settings, Registries(settings.limits, lambda *_: None), capacity=0)
    port, host, target = _port_for(listeners, settings.service, method, target)
    if not any(header.lower().startswith("host:") for header in headers):
        headers = [f"Host: {host}", *headers]
    sent = "\r\n".join([f"{method} {target} HTTP/1.1", *headers, "", ""]).encode(errors="surrogateescape")
    head, _ = request_reader().take(sent, settings.limits.head_bytes)
    assert head is not None
    peer = Peer(port, _PEER, ANY_OWN if port.cluster.info.direction == INBOUND else LOCAL)
    peer.uses_tls = port.tls is not None
    cluster, head = resolve(head, peer)
    identity = _IDENTITY if port.tls and port.tls.client_ca_pem else b""
    request = RequestParser(cluster.edits).parse(head, _PEER, identity)
    return cluster, request, is_our_tunnel(request, port)


def _port_for(listeners: ListenerManager, service: str, method: str, target: str) -> tuple[Port, str, str]:
    """The port on which it arrives, its Host and its target."""
    inbound, shared = listeners.ports.get(INBOUND_PORT), listeners.ports.get(SHARED_PORT)
    target, for_urls = target.partition("#")[0], shared or listeners.ports[INBOUND_PORT]
    if target.startswith("/") or target == "*":
        if inbound is None:
            raise Unexplainable(f"this config only has calls: give a URL, like http://HOST{target}")
        return inbound, "localhost", target
    if method == "CONNECT" and "/" not in target:
        return for_urls, target, target
    with suppress(ValueError):
        url = urlsplit(target)
        if url.scheme in ("http", "https") and url.hostname:
            host = url.netloc.rpartition("@")[2]
            path = "/" + target[len(f"{url.scheme}://{url.netloc}") :].removeprefix("/")
            for key, address in listeners.bound.items() if url.hostname in _THIS_MACHINE else ():
                if address.port == url.port:
                    return listeners.ports[key], host, path
            cluster_map, is_own = for_urls.cluster_map, url.hostname == service.lower()
            if inbound and (cluster_map is None or (is_own and not cluster_map.by_host(host.encode()))):
                return inbound, host, path
            return for_urls, host, target
    raise Unexplainable(
        f"{target!r} is neither a path nor a URL: write /orders/7, or http://inventory/stock/7"
    )


def _forward(exchange: Exchange, request: Http1Request, headers: list[str]) -> Forwarded:
    edits, span_id = AttemptEdits(exchange, _NOW), b""
    if exchange.span is not None:
        edits.fields, span_id = (
            edits.fields + trace_fields(exchange.span, exchange),
            exchange.span.context.span_id,
        )
    head = request.head(edits)
    given = "".join(headers).encode(errors="surrogateescape")
    for made in filter(None, [request.request_id, request.parent_token, exchange.try_token, span_id]):
        head = head if made in given else head.replace(made, b"<random>")
    line, *fields = head.decode(errors="backslashreplace").strip("\r\n").split("\r\n")
    method, target, _ = line.split(" ")
    pairs = (field.partition(":") for field in fields)
    return Forwarded(method, target, [(name, value.strip(" \t")) for name, _, value in pairs])


def _refusal(failure: Failure) -> Refusal:
    grpc_status = None if failure.grpc_status < 0 else failure.grpc_status
    return Refusal(failure.status, grpc_status, failure.problem.cause, failure.problem.detail)


def _outranked(cluster: ClusterInfo, winner: Route, request: Http1Request) -> list[str]:
    others = (route for route in cluster.routes.routes if route.key and route is not winner)
    return [
        route.key
        for route in others
        if RouteTable([(parse_key(route.key), route)], route.policy).match(request) is route
    ]


def _settings_of(config: Traced, cluster: ClusterSettings, exchange: Exchange) -> dict[str, Setting]:
    route, settings = exchange.route, {}
    for key, value in policy_keys(route.policy).items():
        origin = config.origin_of(cluster, route, key)
        settings[key] = Setting(value, origin.place if origin else "default")
    if route.policy.idempotent is None:
        settings["idempotent"] = Setting(exchange.idempotent, "method")
    if route.policy.propagate is None:
        settings["propagate"] = Setting(exchange.idempotent, "idempotent")
    if route.policy.keeps_place(cluster.concurrency) and not route.policy.sets_grace:
        settings["grace"] = Setting(settings["idle"].value, "idle")
    own: dict[str, Written] = {"priority": route.policy.priority}
    if route.policy.route_concurrency:
        own["concurrency"] = route.policy.route_concurrency
    of_cluster: dict[str, Written] = {
        "connect": format_duration(cluster.upstream.connect_s),
        "concurrency": written_concurrency(cluster.concurrency),
        "fair_by": cluster.fair_by or "none",
        "retry_budget": f"{cluster.retry_share * 100:g}%",
    }
    if cluster.direction == INBOUND:
        of_cluster["connect_from"] = cluster.upstream.connect_from
        of_cluster["cors_origins"] = b" ".join(cluster.cors_origins).decode() or "none"
    else:
        of_cluster["proxy"] = str(cluster.upstream.proxy or "none")
        of_cluster["keep_host"] = cluster.upstream.keep_host or cluster.name == OTHER
    for key, text in (of_cluster | own).items():
        origin = config.origin_of(cluster, route if key in own else cluster.routes.default, key)
        settings[key] = Setting(text, origin.place if origin else "default")
    if (tracing := config.settings.tracing) is not None:
        text = f"{tracing}, sample {tracing.sample_share * 100:g}%"
        settings["tracing"] = Setting(text, config.at(("tracing",)).place)
    return settings


def _notes(exchange: Exchange, request: Http1Request, tunnel: bool) -> list[str]:
    policy, cluster = exchange.policy, exchange.cluster
    ignored = ", ".join(exchange.counts.ignored_headers)
    notes = {
        "It is only observed: nothing is cut, and its deadline headers go on as they came.": policy.observe,
        "A tunnel is opaque, so only `connect` and silence limit it.": tunnel,
        "With no route, an RPC is taken for a stream: the limit runs to the reply's head.": (
            not (tunnel or exchange.route.key) and exchange.route is not cluster.routes.default
        ),
        f"Malformed, and so ignored: {ignored}.": ignored,
        "With a body (-H 'Content-Length: 1'), `upload` runs first, and is part of the forwarded budget.": (
            policy.upload_s and not request.length
        ),
        "The request that causes this call may leave it less.": (
            cluster.linked and cluster.direction != INBOUND and policy.inherit and not policy.observe
        ),
    }
    return [note for note, applies in notes.items() if applies]
