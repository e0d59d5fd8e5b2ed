"""The four proxies, set up for the same job.

Each has one worker, a limit for each route, pooled connections, a request id and X-Forwarded-For, and no
access log. The peers match routes by prefix, their cheapest way; the sidecar matches templates.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from textwrap import indent

from bench.processes import PROXY_CORE, Server, free_port
from bench.setup import WORK, program

ROUTES = 120
MOST_CONNECTIONS = 9000
DEPENDENCY = "inventory"  # in calls, and in its certificate
PARENT_LIMIT_S = 19

Json = dict[str, object]
ENVOY_TYPES = "type.googleapis.com/envoy.extensions"
ENVOY_HTTP2: Json = {
    "typed_extension_protocol_options": {
        "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
            "@type": f"{ENVOY_TYPES}.upstreams.http.v3.HttpProtocolOptions",
            "explicit_http_config": {"http2_protocol_options": {}},
        }
    }
}


@dataclass(frozen=True)
class Job:
    """How a proxy's work differs from the plain one."""

    tag: str = ""  # it keeps apart the files of two that run at once
    routes: int = ROUTES
    access_log: bool = False
    streams: bool = False  # server-sent events and WebSocket
    certificate: Path | None = None  # callers use TLS. It holds the key too.
    authority: Path | None = None  # the upstream speaks TLS, and its certificate is checked against this
    calls: bool = False  # the upstream is a dependency, so there is no X-Forwarded-For
    http2: bool = False  # with prior knowledge, on both sides
    one_place: bool = False  # at the upstream, and what cannot have it is refused
    # For the sidecar alone.
    keys: str = ""  # for the top of its config
    catch_all: bool = False  # a last route takes every request
    links: bool = False  # `outbound` is configured beside the inbound side
    service: int = 0  # with `calls`, the port of the service whose requests are their parents


PLAIN = Job()


def prefix(route: int) -> str:
    return f"/api/v{route % 3}/resource{route}/"


def _sidecar_lane(upstream: int, limit_ms: int, job: Job) -> str:
    lines = [f"upstream: {'https' if job.authority else 'http'}://127.0.0.1:{upstream}"]
    if job.authority:
        lines.append(f"tls: {{ca_file: {json.dumps(str(job.authority))}, server_name: {DEPENDENCY}}}")
        lines.append("keepalive: 1m")  # like the peers, or each turn would begin with handshakes
    lines += ["routes:", *(f"  {prefix(route)}{{id}}: {limit_ms}ms" for route in range(job.routes))]
    return "\n".join(lines + [f"  /*: {limit_ms}ms"] * job.catch_all) + "\n"


def sidecar_config(upstream: int, limit_ms: int, routes: int = ROUTES) -> str:
    return "service: bench\n" + _sidecar_lane(upstream, limit_ms, Job(routes=routes))


def sidecar_server(name: str, config: str, port: int, build: str = "sidecar") -> Server:
    """`port` is one that the config listens on."""
    admin_port, path = free_port(), WORK / f"{name}.yaml"
    path.write_text(f"service: bench\nadmin: {admin_port}\n{config}")
    server = Server(name, [program(build), "run", "--config", path], port, PROXY_CORE)
    server.admin_port, server.config_path = admin_port, path
    return server


def sidecar(upstream: int, limit_ms: int, job: Job = PLAIN, name: str = "sidecar") -> Server:
    port, outbound_port, lane = free_port(), free_port(), _sidecar_lane(upstream, limit_ms, job)
    config = f"{job.keys}\n" + "access_log: true\n" * job.access_log + "concurrency: 1\n" * job.one_place
    if job.certificate:
        config += "listen_tls: {{cert_file: {0}, key_file: {0}}}\n".format(json.dumps(str(job.certificate)))
    if job.calls or job.links:
        config += f"outbound:\n  listen: {outbound_port}\n"
    if job.calls:
        config += f"  dependencies:\n    {DEPENDENCY}:\n{indent(lane, ' ' * 6)}"
        lane = (
            f"upstream: http://127.0.0.1:{job.service}\ntimeout: {PARENT_LIMIT_S}s\n" if job.service else ""
        )
    if lane:
        config += f"listen: {port}\n{lane}"
    server = sidecar_server(name + job.tag, config, port if lane else outbound_port, name)
    server.outbound_port = outbound_port if job.calls else 0
    return server


def _envoy_address(port: int) -> Json:
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


def envoy_route(path_prefix: str, cluster: str, limit_ms: int) -> Json:
    return {"match": {"prefix": path_prefix}, "route": {"cluster": cluster, "timeout": f"{limit_ms / 1000}s"}}


def envoy_listener(
    port: int,
    routes: list[Json],
    router: Json | None = None,
    filters: Sequence[Json] = (),
    **settings: object,
) -> Json:
    router = {"@type": f"{ENVOY_TYPES}.filters.http.router.v3.Router", **(router or {})}
    manager = {
        "@type": f"{ENVOY_TYPES}.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "inbound",
        "use_remote_address": True,
        "route_config": {"virtual_hosts": [{"name": "service", "domains": ["*"], "routes": routes}]},
        "http_filters": [*filters, {"name": "router", "typed_config": router}],
        **settings,
    }
    chain = {"filters": [{"name": "http", "typed_config": manager}]}
    return {"address": _envoy_address(port), "filter_chains": [chain]}


def envoy_cluster(name: str, port: int, **settings: object) -> Json:
    most = dict.fromkeys(["max_connections", "max_pending_requests", "max_requests"], MOST_CONNECTIONS)
    endpoints = [{"lb_endpoints": [{"endpoint": {"address": _envoy_address(port)}}]}]
    return {
        "name": name,
        "connect_timeout": "5s",
        "circuit_breakers": {"thresholds": [most]},
        "load_assignment": {"cluster_name": name, "endpoints": endpoints},
        **settings,
    }


def envoy_server(name: str, port: int, listeners: list[Json], clusters: list[Json]) -> Server:
    path = WORK / f"{name}.json"
    path.write_text(json.dumps({"static_resources": {"listeners": listeners, "clusters": clusters}}))
    command = [program("envoy"), "-c", path, "--concurrency", 1, "--disable-hot-restart", "-l", "error"]
    return Server(name, command, port, PROXY_CORE)


def envoy_tls(authority: Path) -> Json:
    names = [{"san_type": "DNS", "matcher": {"exact": DEPENDENCY}}]
    context = {
        "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"},
        "validation_context": {
            "trusted_ca": {"filename": str(authority)},
            "match_typed_subject_alt_names": names,
        },
    }
    kind = f"{ENVOY_TYPES}.transport_sockets.tls.v3.UpstreamTlsContext"
    return {"name": "tls", "typed_config": {"@type": kind, "sni": DEPENDENCY, "common_tls_context": context}}


def envoy_listen_tls(certificate: Path) -> Json:
    pair = {part: {"filename": str(certificate)} for part in ("certificate_chain", "private_key")}
    kind = f"{ENVOY_TYPES}.transport_sockets.tls.v3.DownstreamTlsContext"
    return {
        "name": "tls",
        "typed_config": {"@type": kind, "common_tls_context": {"tls_certificates": [pair]}},
    }


def envoy(upstream: int, limit_ms: int, job: Job = PLAIN) -> Server:
    port, manager, cluster = free_port(), {"skip_xff_append": job.calls}, {}
    if job.access_log:  # in its default format
        log = {"@type": f"{ENVOY_TYPES}.access_loggers.stream.v3.StdoutAccessLog"}
        manager["access_log"] = [{"name": "log", "typed_config": log}]
    if job.streams:
        manager["upgrade_configs"] = [{"upgrade_type": "websocket"}]
    if job.authority:
        cluster["transport_socket"] = envoy_tls(job.authority)
    if job.http2:
        cluster |= ENVOY_HTTP2
    if job.one_place:
        cluster["circuit_breakers"] = {"thresholds": [{"max_connections": 1, "max_pending_requests": 1}]}
    routes = [envoy_route(prefix(route), "service", limit_ms) for route in range(job.routes)]
    listener = envoy_listener(port, routes, **manager)
    if job.certificate:
        listener["filter_chains"][0]["transport_socket"] = envoy_listen_tls(job.certificate)
    return envoy_server("envoy" + job.tag, port, [listener], [envoy_cluster("service", upstream, **cluster)])


def nginx_server(
    name: str, port: int, http: str, server: str, listen: str = "", core: int = PROXY_CORE
) -> Server:
    path = WORK / f"{name}.conf"
    temporary = "".join(
        f"{kind}_temp_path {WORK}/tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    path.write_text(f"""
        daemon off; master_process off; pid {WORK}/{name}.pid; error_log stderr crit;
        events {{ worker_connections {2 * MOST_CONNECTIONS}; }}
        http {{
            access_log off; keepalive_requests 100000000; client_max_body_size 0; {temporary}
            large_client_header_buffers 4 64k; {http}
            server {{ listen 127.0.0.1:{port} backlog=4096 {listen}; {server} }}
        }}""")
    return Server(name, [program("nginx"), "-e", "stderr", "-c", path], port, core)


def nginx(upstream: int, limit_ms: int, job: Job = PLAIN) -> Server:
    name, scheme = "nginx" + job.tag, "https" if job.authority else "http"
    http = f"""
        upstream service {{ server 127.0.0.1:{upstream}; keepalive 256; keepalive_requests 100000000; }}
        proxy_http_version 1.1; proxy_request_buffering off; proxy_max_temp_file_size 0;
        proxy_set_header Connection "{"$http_connection" * job.streams}"; proxy_set_header Host $http_host;
        proxy_set_header X-Request-Id $request_id;"""
    if not job.calls:
        http += "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;"
    if job.streams:
        http += "proxy_set_header Upgrade $http_upgrade; proxy_buffering off;"
    if job.authority:
        http += f"""
            proxy_ssl_verify on; proxy_ssl_trusted_certificate {job.authority};
            proxy_ssl_name {DEPENDENCY}; proxy_ssl_protocols TLSv1.3;"""
    log = f"access_log {WORK}/{name}.log combined buffer=64k flush=100ms;" if job.access_log else ""
    module, scheme = ("grpc", "grpc") if job.http2 else ("proxy", scheme)
    if job.http2:
        http += "grpc_set_header X-Request-Id $request_id; grpc_set_header X-Forwarded-For $remote_addr;"
    action = f"{module}_pass {scheme}://service; {module}_read_timeout {limit_ms}ms;"
    locations = [f"location {prefix(route)} {{ {action} }}\n" for route in range(job.routes)]
    if job.certificate:
        http += f"ssl_certificate {job.certificate}; ssl_certificate_key {job.certificate};"
        http += "ssl_protocols TLSv1.3;"
    listen = "http2" * job.http2 + " ssl" * bool(job.certificate)
    return nginx_server(name, free_port(), http, log + "".join(locations), listen)


def haproxy(upstream: int, limit_ms: int, job: Job = PLAIN) -> Server:
    name = "haproxy" + job.tag
    port, path, limits = free_port(), WORK / f"{name}.cfg", WORK / f"{name}.map"
    limits.write_text("".join(f"{prefix(route)} {limit_ms}\n" for route in range(job.routes)))
    options = ["option forwardfor"] * (not job.calls)
    options += ["log stdout format raw local0", "option httplog"] * job.access_log
    tls = f"ssl verify required verifyhost {DEPENDENCY} ca-file {job.authority}" if job.authority else ""
    path.write_text(
        f"""
        global
            nbthread 1
            maxconn {MOST_CONNECTIONS}
        listen inbound
            bind 127.0.0.1:{port} {f"ssl crt {job.certificate}" * bool(job.certificate)}
            mode http
            timeout client 60s
            timeout connect 5s
            timeout server 30s
            http-reuse always
            unique-id-format %[uuid]
            unique-id-header X-Request-Id
            http-request set-timeout server path,map_beg_int({limits},30000)
            server service 127.0.0.1:{upstream} {tls} {"proto h2" * job.http2}\n"""
        + "".join(f"            {option}\n" for option in options)
    )
    return Server(name, [program("haproxy"), "-db", "-f", path], port, PROXY_CORE)


PROXIES = {
    "sidecar": sidecar,
    "uncompiled": partial(sidecar, name="uncompiled"),
    "optimised": partial(sidecar, name="optimised"),
    "envoy": envoy,
    "nginx": nginx,
    "haproxy": haproxy,
}
