"""Proxies with two ports: a neighbour's, with a limit of 60 s, and a victim's, with one of 100 ms."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.processes import PROXY_CORE, Server, free_port
from bench.proxies import (
    DEPENDENCY,
    ENVOY_HTTP2,
    MOST_CONNECTIONS,
    envoy_cluster,
    envoy_listen_tls,
    envoy_listener,
    envoy_route,
    envoy_server,
    envoy_tls,
    sidecar_server,
)
from bench.setup import WORK, program
from bench.upstreams import CERTIFICATE

VICTIM_LIMIT_MS = 100
MEMORY_LIMIT_MIB = 128


@dataclass(frozen=True)
class Sides:
    """The upstreams' ports. The proxy's `port` is the victim's, and its `outbound_port` the neighbour's."""

    victim: int
    neighbour: int
    http2: bool = False
    tls: bool = False
    certificate: Path | None = None  # the neighbour connects with TLS


def _with_port(server: Server, neighbour_port: int) -> Server:
    server.outbound_port = neighbour_port
    return server


def _sidecar_with_tls(sides: Sides) -> Server:
    """Only the inbound port takes TLS, so the two change places."""
    port, neighbour_port = free_port(), free_port()
    victim = f"upstream: 'http://127.0.0.1:{sides.victim}', listen: {port}, timeout: {VICTIM_LIMIT_MS}ms"
    config = f"""listen: {neighbour_port}
listen_tls: {{cert_file: {sides.certificate}, key_file: {sides.certificate}}}
upstream: http://127.0.0.1:{sides.neighbour}
timeout: 1m
limits: {{memory: {MEMORY_LIMIT_MIB}MiB, head_timeout: 1m}}
outbound: {{listen: 0, dependencies: {{victim: {{{victim}}}}}}}
"""
    return _with_port(sidecar_server("two-sided-sidecar", config, port), neighbour_port)


def _sidecar(sides: Sides) -> Server:
    if sides.certificate:
        return _sidecar_with_tls(sides)
    port, neighbour_port = free_port(), free_port()
    tls = f", tls: {{ca_file: {CERTIFICATE}, server_name: {DEPENDENCY}}}" * sides.tls
    upstream = f"upstream: 'http{'s' * sides.tls}://127.0.0.1:{sides.neighbour}'"
    config = f"""listen: {port}
upstream: http://127.0.0.1:{sides.victim}
timeout: {VICTIM_LIMIT_MS}ms
concurrency: none
limits: {{memory: {MEMORY_LIMIT_MIB}MiB, head_timeout: 1m}}
outbound: {{listen: 0, dependencies: {{far: {{{upstream}, listen: {neighbour_port}, timeout: 1m{tls}}}}}}}
"""
    return _with_port(sidecar_server("two-sided-sidecar", config, port), neighbour_port)


def _envoy(sides: Sides) -> Server:
    port, neighbour_port = free_port(), free_port()
    settings = (ENVOY_HTTP2 if sides.http2 else {}) | (
        {"transport_socket": envoy_tls(CERTIFICATE)} if sides.tls else {}
    )
    listeners = [
        envoy_listener(port, [envoy_route("/", "victim", VICTIM_LIMIT_MS)]),
        envoy_listener(neighbour_port, [envoy_route("/", "far", 60_000)], max_request_headers_kb=64),
    ]
    if sides.certificate:
        listeners[1]["filter_chains"][0]["transport_socket"] = envoy_listen_tls(sides.certificate)
    clusters = [envoy_cluster("victim", sides.victim), envoy_cluster("far", sides.neighbour, **settings)]
    return _with_port(envoy_server("two-sided-envoy", port, listeners, clusters), neighbour_port)


def _haproxy(sides: Sides) -> Server:
    port, neighbour_port, path = free_port(), free_port(), WORK / "two-sided-haproxy.cfg"
    tls = f"ssl verify required verifyhost {DEPENDENCY} ca-file {CERTIFICATE}" * sides.tls
    path.write_text(f"""
        global
            nbthread 1
            maxconn {MOST_CONNECTIONS}
        defaults
            mode http
            timeout client 60s
            timeout connect 5s
            timeout server 60s
        listen victim
            bind 127.0.0.1:{port}
            timeout server {VICTIM_LIMIT_MS}ms
            server victim 127.0.0.1:{sides.victim}
        listen neighbour
            bind 127.0.0.1:{neighbour_port} {f"ssl crt {sides.certificate}" * bool(sides.certificate)}
            server far 127.0.0.1:{sides.neighbour} {tls} {"proto h2" * sides.http2}\n""")
    command = [program("haproxy"), "-db", "-f", path]
    return _with_port(Server("two-sided-haproxy", command, port, PROXY_CORE), neighbour_port)


TWO_SIDED: dict[str, Callable[[Sides], Server]] = {"sidecar": _sidecar, "envoy": _envoy, "haproxy": _haproxy}
