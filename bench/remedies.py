"""Plays a world on real processes, behind each proxy's remedy for overload."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench import surges
from bench.processes import OTHER_CORE, PROXY_CORE, Server, free_port, running
from bench.proxies import (
    ENVOY_HTTP2,
    ENVOY_TYPES,
    envoy_cluster,
    envoy_listener,
    envoy_route,
    envoy_server,
    sidecar_server,
)
from bench.setup import WORK, program
from sim.clock import Clock
from sim.services import SERVICES, Job
from sim.world import Result, World

CALM_S = 4  # every world begins with this long at its usual load
QUEUE_SHARE = 0.6  # of the limit, for which HAProxy lets a request wait


def start_service(world: World, protocol: str = "http") -> Server:
    port = free_port()
    command = [surges.PYTHON, "-m", "bench.busy_services", world.service, world.size, port, protocol]
    return Server(f"busy-{port}", command, port, OTHER_CORE)


def _sidecar(upstream: int, world: World, _: str, keys: str = "") -> Server:
    port, routes = free_port(), {}
    for name, route in world.routes.items():
        routes[f"/{name}/Work"] = {"timeout": f"{route.timeout_s}s", "priority": route.priority}
    keys += "fair_by: X-Tenant\n" * any(request.tenant for request in world.requests)
    config = f"listen: {port}\nupstream: http://127.0.0.1:{upstream}\nroutes: {json.dumps(routes)}\n{keys}"
    return sidecar_server(f"remedy-{port}", config, port)


def _envoy(upstream: int, world: World, protocol: str, adaptive: bool = False) -> Server:
    port, filters = free_port(), []
    if adaptive:
        controller = {
            "concurrency_limit_params": {"concurrency_update_interval": "0.1s"},
            "min_rtt_calc_params": {"interval": "60s"},
        }
        kind = f"{ENVOY_TYPES}.filters.http.adaptive_concurrency.v3.AdaptiveConcurrency"
        filters = [
            {"name": "limit", "typed_config": {"@type": kind, "gradient_controller_config": controller}}
        ]
    routes = [
        envoy_route(f"/{name}/", "service", round(1000 * each.timeout_s))
        for name, each in world.routes.items()
    ]
    cluster = envoy_cluster("service", upstream, **(ENVOY_HTTP2 if protocol == "grpc" else {}))
    return envoy_server(f"remedy-{port}", port, [envoy_listener(port, routes, filters=filters)], [cluster])


def _maxconn(world: World) -> int:
    """The true number of workers or, where there are none, twice the most requests at once when calm."""
    if world.service not in ("unbounded", "group commit"):
        return world.size
    clock, at_work, most = Clock(), [], 0
    service = SERVICES[world.service](clock, world)
    for request in sorted((each for each in world.requests if each.at < CALM_S), key=lambda each: each.at):
        clock.run_until(request.at)
        at_work.append(request)
        service.take(Job(request, 0, lambda _: at_work.pop()))
        most = max(most, len(at_work))
    return 2 * most


def _haproxy(upstream: int, world: World, protocol: str) -> Server:
    port, h2 = free_port(), "proto h2" * (protocol == "grpc")
    rules = [
        f"http-request {action} if {{ path_beg /{name}/ }}"
        for name, route in world.routes.items()
        for action in (
            f"set-timeout server {round(1000 * route.timeout_s)}ms",
            f"set-priority-class int({['high', 'normal', 'low'].index(route.priority)})",
        )
    ]
    path = WORK / f"remedy-{port}.cfg"
    path.write_text(f"""
        global
            nbthread 1
            maxconn 4000
        listen inbound
            bind 127.0.0.1:{port} {h2}
            mode http
            timeout client 60s
            timeout connect 5s
            timeout server 60s
            timeout queue {round(1000 * QUEUE_SHARE * world.budget_s)}ms
            {chr(10).join(rules)}
            server service 127.0.0.1:{upstream} maxconn {_maxconn(world)} {h2}\n""")
    return Server(f"remedy-{port}", [program("haproxy"), "-db", "-f", path], port, PROXY_CORE)


CONTESTANTS: dict[str, Callable[[int, World, str], Server]] = {
    "sidecar": _sidecar,
    "sidecar, concurrency: none": partial(_sidecar, keys="concurrency: none\n"),
    "envoy": _envoy,
    "envoy, adaptive": partial(_envoy, adaptive=True),
    "haproxy, tuned": _haproxy,
}


def play(world: World, protocol: str, name: str) -> list[Result]:
    with (
        running(start_service(world, protocol)) as service,
        running(CONTESTANTS[name](service.port, world, protocol)) as proxy,
    ):
        time.sleep(3 if world.service == "gunicorn" else 0)  # its workers start after its port opens
        return surges.play(world, proxy, protocol)


def contest(world: World, protocol: str, names: list[str], at_once: int) -> dict[str, list[Result]]:
    with ThreadPoolExecutor(at_once) as pool:
        return dict(zip(names, pool.map(partial(play, world, protocol), names), strict=True))
