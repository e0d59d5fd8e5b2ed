"""The four proxies, set up for the same job.

Each has one worker, a limit for each route, pooled connections, a request id and X-Forwarded-For, and no
access log. The peers match routes by prefix, their cheapest way; the sidecar matches templates.
"""

import json
from functools import partial

from bench.processes import PROXY_CORE, Server, free_port
from bench.setup import WORK, program

ROUTES = 120
MOST_CONNECTIONS = 9000


def prefix(route: int) -> str:
    return f"/api/v{route % 3}/resource{route}/"


def sidecar_config(upstream: int, limit_ms: int, routes: int = ROUTES) -> str:
    lines = [f"  {prefix(route)}{{id}}: {limit_ms}ms\n" for route in range(routes)]
    return f"service: bench\nupstream: http://127.0.0.1:{upstream}\nroutes:\n{''.join(lines)}"


def sidecar(upstream: int, limit_ms: int, routes: int = ROUTES, name: str = "sidecar") -> Server:
    port, admin_port, path = free_port(), free_port(), WORK / f"{name}.yaml"
    path.write_text(sidecar_config(upstream, limit_ms, routes))
    command = [program(name), "run", "--config", path, "--listen", port, "--admin", admin_port]
    server = Server(name, command, port, PROXY_CORE)
    server.admin_port, server.config_path = admin_port, path
    return server


def envoy(upstream: int, limit_ms: int) -> Server:
    def address(port: int) -> dict[str, object]:
        return {"socket_address": {"address": "127.0.0.1", "port_value": port}}

    port, path = free_port(), WORK / "envoy.json"
    filters = "type.googleapis.com/envoy.extensions.filters"
    routes = [
        {
            "match": {"prefix": prefix(route)},
            "route": {"cluster": "service", "timeout": f"{limit_ms / 1000}s"},
        }
        for route in range(ROUTES)
    ]
    manager = {
        "@type": f"{filters}.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "inbound",
        "use_remote_address": True,
        "route_config": {"virtual_hosts": [{"name": "service", "domains": ["*"], "routes": routes}]},
        "http_filters": [{"name": "router", "typed_config": {"@type": f"{filters}.http.router.v3.Router"}}],
    }
    most = dict.fromkeys(["max_connections", "max_pending_requests", "max_requests"], MOST_CONNECTIONS)
    cluster = {
        "name": "service",
        "connect_timeout": "5s",
        "circuit_breakers": {"thresholds": [most]},
        "load_assignment": {
            "cluster_name": "service",
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address(upstream)}}]}],
        },
    }
    listener = {
        "address": address(port),
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    }
    path.write_text(json.dumps({"static_resources": {"listeners": [listener], "clusters": [cluster]}}))
    command = [program("envoy"), "-c", path, "--concurrency", 1, "--disable-hot-restart", "-l", "error"]
    return Server("envoy", command, port, PROXY_CORE)


def nginx_server(name: str, port: int, http: str, server: str) -> Server:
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
            server {{ listen 127.0.0.1:{port} backlog=4096; {server} }}
        }}""")
    return Server(name, [program("nginx"), "-e", "stderr", "-c", path], port, PROXY_CORE)


def nginx(upstream: int, limit_ms: int) -> Server:
    http = f"""
        upstream service {{ server 127.0.0.1:{upstream}; keepalive 256; keepalive_requests 100000000; }}
        proxy_http_version 1.1; proxy_request_buffering off; proxy_max_temp_file_size 0;
        proxy_set_header Connection ""; proxy_set_header Host $http_host;
        proxy_set_header X-Request-Id $request_id;
        proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;"""
    locations = [
        f"location {prefix(route)} {{ proxy_pass http://service; proxy_read_timeout {limit_ms}ms; }}\n"
        for route in range(ROUTES)
    ]
    return nginx_server("nginx", free_port(), http, "".join(locations))


def haproxy(upstream: int, limit_ms: int) -> Server:
    port, path, limits = free_port(), WORK / "haproxy.cfg", WORK / "haproxy.map"
    limits.write_text("".join(f"{prefix(route)} {limit_ms}\n" for route in range(ROUTES)))
    path.write_text(f"""
        global
            nbthread 1
            maxconn {MOST_CONNECTIONS}
        listen inbound
            bind 127.0.0.1:{port}
            mode http
            timeout client 60s
            timeout connect 5s
            timeout server 30s
            option forwardfor
            http-reuse always
            unique-id-format %[uuid]
            unique-id-header X-Request-Id
            http-request set-timeout server path,map_beg_int({limits},30000)
            server service 127.0.0.1:{upstream}\n""")
    return Server("haproxy", [program("haproxy"), "-db", "-f", path], port, PROXY_CORE)


PROXIES = {
    "sidecar": sidecar,
    "uncompiled": partial(sidecar, name="uncompiled"),
    "envoy": envoy,
    "nginx": nginx,
    "haproxy": haproxy,
}
