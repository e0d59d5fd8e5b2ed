"""Turns the keys that were given into settings, and finds the mistakes that lie between keys."""

import ipaddress
import ssl
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from sidecar.config.errors import KeyPath, Mistakes
from sidecar.config.files import read_bounded
from sidecar.config.schema import File, HeaderKeys, Headers, OwnHeader, PolicyKeys, RouteKeys, TlsKeys, given
from sidecar.core.deadline_headers import KNOWN_FORMATS, DeadlineHeaders, HeaderFormat, own_format
from sidecar.core.policy import (
    EVERY_ADDRESS,
    LEAST_MARGIN_S,
    Address,
    Endpoint,
    Limits,
    Policy,
    Stream,
    Upstream,
)
from sidecar.core.route_keys import Pattern, parse_key
from sidecar.core.routes import DEFAULT_LABEL, Route, RouteTable

DEFAULT_SERVICE = "service"
DEFAULT_PORTS = {"listen": 8800, "admin": 8802}


class Drain(Struct, frozen=True, kw_only=True):
    delay_s: float = 0.0
    timeout_s: float = 25.0  # inside Kubernetes' 30 s between SIGTERM and SIGKILL


class Settings(Struct, frozen=True, kw_only=True):
    service: str
    upstream: Upstream
    listen: Address
    admin: Address
    routes: RouteTable
    deadline_headers: DeadlineHeaders
    limits: Limits
    drain: Drain
    access_log: bool
    ca_path: Path | None
    digest: str


def build_settings(file: File, mistakes: Mistakes, *, bind: str, folder: Path, digest: str) -> Settings:
    """`bind` is the host of a bare port. Relative paths start from `folder`."""
    listeners = {}
    for key, port in DEFAULT_PORTS.items():
        address = getattr(file, key) or Address("", port)
        listeners[key] = Address(address.host or bind, address.port)
    _check_addresses(file.upstream, listeners, mistakes)
    tls = file.tls or TlsKeys()
    ca_path = folder / tls.ca_file if tls.ca_file else None
    ca_pem = _read_authorities(ca_path, mistakes) if ca_path else None
    if given(tls) and file.upstream and not file.upstream.secure:
        mistakes.add(("tls",), "the upstream does not use TLS: write https:// there, or remove this")
    if file.upstream is None and not mistakes.already_has(("upstream",)):
        mistakes.add(
            ("upstream",),
            "none is given: write `upstream: http://127.0.0.1:8000`, or use --upstream or SIDECAR_UPSTREAM",
        )
    routes = _build_routes(file, mistakes)
    deadline_headers = _build_headers(file.deadline_headers or HeaderKeys(), mistakes)
    mistakes.raise_if_any()
    assert file.upstream is not None

    reach = _only(given(file) | given(tls), Upstream)
    return Settings(
        service=file.service or DEFAULT_SERVICE,
        upstream=Upstream(endpoint=file.upstream, ca_pem=ca_pem, **reach),
        listen=listeners["listen"],
        admin=listeners["admin"],
        routes=routes,
        deadline_headers=deadline_headers,
        limits=Limits(**given(file.limits)),
        drain=Drain(**given(file.drain)),
        access_log=bool(file.access_log),
        ca_path=ca_path,
        digest=digest,
    )


def _only(keys: dict[str, Any], kind: type[Struct]) -> dict[str, Any]:
    return {name: value for name, value in keys.items() if name in kind.__struct_fields__}


def _refine(policy: Policy, keys: PolicyKeys) -> Policy:
    changes = _only(given(keys), Policy)
    if isinstance(keys.stream, float):
        changes |= {"stream": Stream.ALWAYS, "stream_s": keys.stream}
    elif keys.stream is not None:
        changes |= {"stream": Stream(keys.stream), "stream_s": inf}
    if keys.margin_s is not None:
        changes["margin_s"] = max(keys.margin_s, LEAST_MARGIN_S)
    if keys.mode is not None:
        changes["observe"] = keys.mode == "observe"
    if isinstance(keys, RouteKeys) and keys.timeout_s is not None:
        changes["timeout_source"] = "route"
    return structs.replace(policy, **changes)


def _build_routes(file: File, mistakes: Mistakes) -> RouteTable:
    default = _refine(Policy(), file)
    routes: dict[Pattern, Route] = {}
    policies: dict[Policy, Policy] = {}  # one object for equal policies: it stays in the CPU's cache
    for key, value in (file.routes or {}).items():
        path = ("routes", key)
        keys = value if isinstance(value, RouteKeys) else RouteKeys(timeout_s=value)
        if keys.name == DEFAULT_LABEL:
            mistakes.add((*path, "name"), "that is the label of requests with no route: write another")
        try:
            pattern = parse_key(key)
        except ValueError as error:
            misplaced = key in RouteKeys.__struct_encode_fields__
            mistakes.add(
                path, "this is a route's key: indent it under its route" if misplaced else str(error)
            )
            continue
        if pattern in routes:
            mistakes.add(path, f"this means the same as {routes[pattern].key}: keep one")
        tidy_key = " ".join(key.split())
        policy = _refine(default, keys)
        routes[pattern] = Route(keys.name or tidy_key, policies.setdefault(policy, policy), tidy_key)
    return RouteTable(routes.items(), default)


def _build_headers(keys: HeaderKeys, mistakes: Mistakes) -> DeadlineHeaders:
    formats = {header.name.decode().lower(): header for header in KNOWN_FORMATS}
    lists: dict[str, Headers] = given(keys)
    entries = [
        (("deadline_headers", use, str(position)), entry)
        for use, headers in lists.items()
        for position, entry in enumerate(headers, 1)
    ]
    for path, entry in entries:
        if isinstance(entry, OwnHeader):
            _define_header(entry, formats, path, mistakes)
    chosen: dict[str, list[HeaderFormat]] = {use: [] for use in lists}
    for path, entry in entries:
        name = (entry.name if isinstance(entry, OwnHeader) else entry) or ""
        if name.lower() in formats:
            chosen[path[1]].append(formats[name.lower()])
        elif isinstance(entry, str):
            mistakes.add(path, f"the unit of {name} is not known: write {{name: {name}, unit: ms}}")
    return DeadlineHeaders(**chosen)


def _define_header(
    entry: OwnHeader, formats: dict[str, HeaderFormat], path: KeyPath, mistakes: Mistakes
) -> None:
    if entry.name and entry.unit:
        header = own_format(entry.name, entry.unit)
        if formats.setdefault(entry.name.lower(), header).read is not header.read:
            mistakes.add(path, f"{entry.name} already has another format: write only its name")
    elif not any(mistakes.already_has((*path, key)) for key in ("name", "unit")):
        mistakes.add(path, "write both keys, like {name: X-Timeout, unit: ms}")


def _read_authorities(path: Path, mistakes: Mistakes) -> str | None:
    try:
        pem = read_bounded(path).decode("ascii", errors="ignore")  # bundles have comments in any language
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
        return pem
    except (ssl.SSLError, ValueError):
        mistakes.add(("tls", "ca_file"), f"{path} holds no certificate: give a PEM file")
    except OSError as error:
        mistakes.add(("tls", "ca_file"), f"cannot read {path}: {error.strerror}")
    return None


def _reaches(host: str, listener: str) -> bool:
    """Whether a connection to `host` would arrive at a socket that is bound to `listener`."""
    if listener in (EVERY_ADDRESS, "0.0.0.0", "::"):
        with suppress(ValueError):
            address = ipaddress.ip_address(host)
            return address.is_loopback or address.is_unspecified
        return host in ("localhost", EVERY_ADDRESS)
    same = {"localhost": "127.0.0.1", "0.0.0.0": "127.0.0.1"}
    return same.get(host, host) == same.get(listener, listener) or (host, listener) == ("localhost", "::1")


def _check_addresses(upstream: Endpoint | None, listeners: dict[str, Address], mistakes: Mistakes) -> None:
    target = upstream and upstream.address
    for key, listener in listeners.items():
        if (
            isinstance(target, Address)
            and target.port == listener.port
            and _reaches(target.host, listener.host)
        ):
            mistakes.add(
                ("upstream",), f"that is the sidecar's own `{key}` address: give the two different ports"
            )
    listen, admin = listeners.values()
    if (
        listen.port
        and listen.port == admin.port
        and (_reaches(listen.host, admin.host) or _reaches(admin.host, listen.host))
    ):
        key = "admin" if ("admin",) in mistakes.places else "listen"
        mistakes.add((key,), "`listen` and `admin` are the same address: give them different ports")
