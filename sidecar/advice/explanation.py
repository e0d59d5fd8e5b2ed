"""What would happen to one request. The code that serves traffic decides it, with the clock stopped."""

from contextlib import suppress
from urllib.parse import urlsplit

from msgspec import Struct

from sidecar.config.origins import Traced
from sidecar.config.settings import Settings
from sidecar.config.written import policy_keys
from sidecar.core.causes import Cause
from sidecar.core.durations import format_duration, whole_ms
from sidecar.core.exchange import Exchange
from sidecar.core.failure import Failure
from sidecar.core.lane import INBOUND, Books, Lane, LaneSettings
from sidecar.core.messages import BadMessage
from sidecar.core.route_keys import parse_key
from sidecar.core.routes import Route, RouteTable
from sidecar.gateway.destination import Destination
from sidecar.gateway.gateway import Port
from sidecar.gateway.switchboard import INBOUND_PORT, SHARED_PORT, Switchboard
from sidecar.http1.proxy_form import resolve
from sidecar.http1.request_shape import RequestHead
from sidecar.http1.requests import head_to_send, request_reader
from sidecar.net.source_address import ANY_OWN

_NOW = 0.0
_PEER = b"<the caller's address>"
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class Unexplainable(Exception):
    """It is not a request that this sidecar could be sent."""


class Setting(Struct):
    value: str | bool | None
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
    notes: list[str]


def explain(config: Traced, method: str, target: str, headers: list[str]) -> Explanation:
    settings = config.settings
    try:
        destination, request, tunnel = _receive(settings, method, target, headers)
    except BadMessage as fault:
        raise Unexplainable(f"the sidecar would refuse this request as malformed: {fault}") from None
    lane = destination.lane
    route = lane.tunnel_route() if tunnel else lane.routes.match(request)
    exchange = Exchange(lane, route, request, _NOW)
    failure = exchange.admit(request.deadline_fields, _NOW)
    limit_s, limit_source = exchange.passing_limit(Cause.RESPONSE_TIMEOUT)
    if request.length:
        exchange.upload_began()
    if failure is None and exchange.deadline.ends_at <= _NOW:
        failure = exchange.expire(_NOW)
    stated = next(each for each in settings.lanes if each.routes is lane.routes)
    return Explanation(
        route=route.label,
        limit_ms=whole_ms(limit_s),
        limit_source=limit_source,
        key=route.key or None,
        place=config.place_of(stated, route).place if route.key else None,
        outranks=[] if tunnel else _outranked(lane, route, request),
        direction=lane.direction,
        upstream=lane.upstream_name,
        address=lane.address,
        mode=route.policy.mode,
        tunnel=tunnel,
        settings=_settings_of(config, stated, exchange),
        forwarded=None if failure or tunnel else _forward(exchange, request, headers),
        refused=_refusal(failure) if failure else None,
        notes=_notes(exchange, request, tunnel),
    )


def _receive(
    settings: Settings, method: str, target: str, headers: list[str]
) -> tuple[Destination, RequestHead, bool]:
    """Return also whether it asks for a tunnel."""
    board = Switchboard(settings, Books(settings.limits, lambda *_: None), capacity=0)
    port, host, target = _port_for(board, settings.service, method, target)
    if not any(header.lower().startswith("host:") for header in headers):
        headers = [f"Host: {host}", *headers]
    sent = "\r\n".join([f"{method} {target} HTTP/1.1", *headers, "", ""]).encode(errors="surrogateescape")
    head, _ = request_reader().take(sent, settings.limits.head_bytes)
    assert head is not None
    destination = port.destination
    if port.directory is not None:
        destination, head = resolve(head, port.directory)
    elif destination.lane.direction == INBOUND:
        destination = destination.called_from(ANY_OWN)
    request = destination.parser.parse(head, _PEER)
    return destination, request, port.tunnels(request)


def _port_for(board: Switchboard, service: str, method: str, target: str) -> tuple[Port, str, str]:
    """The port on which it arrives, its Host and its target."""
    inbound, shared = board.ports.get(INBOUND_PORT), board.ports.get(SHARED_PORT)
    target, for_urls = target.partition("#")[0], shared or board.ports[INBOUND_PORT]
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
            for key, address in board.bound.items() if url.hostname in _THIS_MACHINE else ():
                if address.port == url.port:
                    return board.ports[key], host, path
            directory, is_own = for_urls.directory, url.hostname == service.lower()
            if inbound and (directory is None or (is_own and not directory.by_host(host.encode()))):
                return inbound, host, path
            return for_urls, host, target
    raise Unexplainable(
        f"{target!r} is neither a path nor a URL: write /orders/7, or http://inventory/stock/7"
    )


def _forward(exchange: Exchange, request: RequestHead, headers: list[str]) -> Forwarded:
    head = head_to_send(request, exchange, _NOW)
    given = "".join(headers).encode(errors="surrogateescape")
    for made in filter(None, [request.request_id, request.link]):
        head = head if made in given else head.replace(made, b"<random>")
    line, *fields = head.decode(errors="backslashreplace").strip("\r\n").split("\r\n")
    method, target, _ = line.split(" ")
    pairs = (field.partition(":") for field in fields)
    return Forwarded(method, target, [(name, value.strip(" \t")) for name, _, value in pairs])


def _refusal(failure: Failure) -> Refusal:
    grpc_status = None if failure.grpc_status < 0 else failure.grpc_status
    return Refusal(failure.status, grpc_status, failure.problem.cause, failure.problem.detail)


def _outranked(lane: Lane, winner: Route, request: RequestHead) -> list[str]:
    others = (route for route in lane.routes.routes if route.key and route is not winner)
    return [
        route.key
        for route in others
        if RouteTable([(parse_key(route.key), route)], route.policy).match(request) is route
    ]


def _settings_of(config: Traced, lane: LaneSettings, exchange: Exchange) -> dict[str, Setting]:
    route, settings = exchange.route, {}
    for key, value in policy_keys(route.policy).items():
        origin = config.origin_of(lane, route, key)
        settings[key] = Setting(value, origin.place if origin else "default")
    if route.policy.idempotent is None:
        settings["idempotent"] = Setting(exchange.idempotent, "method")
    if route.policy.propagate is None:
        settings["propagate"] = Setting(exchange.idempotent, "idempotent")
    of_lane = {"connect": format_duration(lane.upstream.connect_s)}
    if lane.direction == INBOUND:
        of_lane["connect_from"] = lane.upstream.connect_from
        of_lane["cors_origins"] = b" ".join(lane.cors_origins).decode() or "none"
    for key, text in of_lane.items():
        origin = config.origin_of(lane, lane.routes.default, key)
        settings[key] = Setting(text, origin.place if origin else "default")
    return settings


def _notes(exchange: Exchange, request: RequestHead, tunnel: bool) -> list[str]:
    policy, lane = exchange.policy, exchange.lane
    ignored = ", ".join(exchange.counts.ignored_headers)
    notes = {
        "It is only observed: nothing is cut, and its deadline headers go on as they came.": policy.observe,
        "A tunnel is opaque, so only `connect` and silence limit it.": tunnel,
        "With no route, an RPC is taken for a stream: the limit runs to the reply's head.": (
            not (tunnel or exchange.route.key) and exchange.route is not lane.routes.default
        ),
        f"Malformed, and so ignored: {ignored}.": ignored,
        "With a body (-H 'Content-Length: 1'), `upload` runs first, and is part of the forwarded budget.": (
            policy.upload_s and not request.length
        ),
        "The request that causes this call may leave it less.": (
            lane.linked and lane.direction != INBOUND and policy.inherit and not policy.observe
        ),
    }
    return [note for note, applies in notes.items() if applies]
