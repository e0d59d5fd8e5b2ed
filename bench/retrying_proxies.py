"""The contestants of the retries benchmark. Each peer repeats a POST only if no connection was made."""

from collections.abc import Callable
from enum import Flag, auto

from bench.processes import PROXY_CORE, Server, free_port
from bench.proxies import Json, envoy_cluster, envoy_listener, envoy_route, envoy_server, sidecar_server
from bench.setup import WORK, program

HEDGE_AFTER_MS = {5000: 30, 500: 150}  # by the limit: three times the usual latency in that row


class Remedy(Flag):
    NONE = 0
    RETRY = auto()
    HEDGE = auto()
    RESTART = auto()  # enough retries to last 2 s
    BOTH = RETRY | HEDGE


def _sidecar(upstream: int, limit_ms: int, remedy: Remedy, service: int = 0) -> Server:
    """With a `service`, it also stands before that. Its `port` is then the inbound one."""
    port, inbound_port = free_port(), free_port()
    keys = f"upstream: 'http://127.0.0.1:{upstream}', listen: {port}, timeout: {limit_ms}ms"
    keys += ", retry: true" * bool(remedy & ~Remedy.HEDGE) + ", hedge: auto" * (Remedy.HEDGE in remedy)
    config = f"outbound: {{listen: 0, dependencies: {{far: {{{keys}}}}}}}\n"
    config += f"listen: {inbound_port}\nupstream: http://127.0.0.1:{service}\n" * bool(service)
    return _pod(sidecar_server(f"calling-{port}", config, inbound_port if service else port), port)


def _pod(server: Server, outbound_port: int) -> Server:
    server.outbound_port = outbound_port
    return server


def _envoy(upstream: int, limit_ms: int, remedy: Remedy, service: int = 0) -> Server:
    port, inbound_port = free_port(), free_port()
    gets, others = (envoy_route("/", "far", limit_ms) for _ in range(2))
    gets["match"]["headers"] = [{"name": ":method", "string_match": {"exact": "GET"}}]
    policy: Json = {"retry_on": "connect-failure", "num_retries": 2 if Remedy.RETRY in remedy else 1}
    if Remedy.RESTART in remedy:
        policy |= {"num_retries": 30, "retry_back_off": {"base_interval": "0.05s", "max_interval": "0.5s"}}
    if remedy:
        others["route"]["retry_policy"] = policy
        gets["route"]["retry_policy"] = policy | {"retry_on": "connect-failure,gateway-error"}
    if Remedy.HEDGE in remedy:
        gets["route"]["retry_policy"]["per_try_timeout"] = f"{HEDGE_AFTER_MS[limit_ms] / 1000}s"
        gets["route"]["hedge_policy"] = {"hedge_on_per_try_timeout": True}
    listeners, clusters = [envoy_listener(port, [gets, others])], [envoy_cluster("far", upstream)]
    budget = {"budget_percent": {"value": 10}}  # of the requests in progress, and at least three
    limits = {"max_retries": 10_000} if remedy in (Remedy.RESTART, Remedy.HEDGE) else {"retry_budget": budget}
    clusters[0]["circuit_breakers"]["thresholds"][0] |= limits
    if service:
        listeners.append(envoy_listener(inbound_port, [envoy_route("/", "service", 30_000)]))
        clusters.append(envoy_cluster("service", service))
    return _pod(envoy_server(f"calling-{port}", inbound_port if service else port, listeners, clusters), port)


def _haproxy(upstream: int, limit_ms: int, remedy: Remedy, service: int = 0) -> Server:
    """It has no hedges, so in their place it gives up on a slow try and makes another."""
    port, inbound_port = free_port(), free_port()
    retries = {Remedy.NONE: 0, Remedy.RESTART: 100}.get(remedy, 2)
    is_hedged, path = Remedy.HEDGE in remedy, WORK / f"calling-{port}.cfg"
    inbound = f"listen inbound\n bind 127.0.0.1:{inbound_port}\n server service 127.0.0.1:{service}\n"
    path.write_text(
        f"""
        global
            nbthread 1
            maxconn 4000
        defaults
            mode http
            retries 0
            timeout client 60s
            timeout connect 5s
            timeout server 30s
        listen outbound
            bind 127.0.0.1:{port}
            retries {retries}
            retry-on conn-failure 502 503 {"response-timeout" * is_hedged}
            http-request disable-l7-retry if METH_POST
            timeout server {HEDGE_AFTER_MS[limit_ms] if is_hedged else limit_ms}ms
            server far 127.0.0.1:{upstream}\n"""
        + inbound * bool(service)
    )
    command = [program("haproxy"), "-db", "-f", path]
    return _pod(Server(f"calling-{port}", command, inbound_port if service else port, PROXY_CORE), port)


def _serving_sidecar(service: int) -> Server:
    port = free_port()
    return sidecar_server(f"serving-{port}", f"listen: {port}\nupstream: http://127.0.0.1:{service}\n", port)


CALLING: dict[str, Callable[..., Server]] = {"sidecar": _sidecar, "envoy": _envoy, "haproxy": _haproxy}
# Before a service, with no retries of its own.
SERVING: dict[str, Callable[[int], Server]] = {
    "sidecar": _serving_sidecar,
    "envoy": lambda service: _envoy(service, 5000, Remedy.NONE),
    "haproxy": lambda service: _haproxy(service, 5000, Remedy.NONE),
}
