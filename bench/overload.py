"""How much is answered in time when a service is overloaded, and how little is lost when it is not."""

import json
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from bench import overload_plot
from bench.processes import OTHER_CORE, PROXY_CORE, Server, free_port, pinned, print_table, running
from bench.proxies import (
    ENVOY_HTTP2,
    ENVOY_TYPES,
    envoy_cluster,
    envoy_listener,
    envoy_route,
    envoy_server,
    sidecar_server,
)
from bench.setup import ROOT, VENV, WORK, install_services, program

LIMIT_MS = 500
BEGINS_S, ENDS_S, RECOVERED_S, OVER_S = 5, 15, 17, 19
ORDINARY = 0.6  # of capacity
LEAST_SERVED_AFTERWARDS = 97
SWEEP = (0.5, 1, 1.5, 2, 4, 10)
PYTHON = VENV / "bin" / "python"

Results = list[tuple[float, str, bool]]


@dataclass(frozen=True)
class Scenario:
    title: str = field(compare=False)
    target: float = field(compare=False)
    load: float = 2  # during the trouble, over the capacity
    service: str = "backlog"
    workers: int = 8
    work_s: float = 0.05
    tries: int = 1
    slower_s: float = 0.0  # added to the work during the trouble
    slow_route: bool = False

    @property
    def capacity(self) -> float:
        return self.workers / self.work_s

    @property
    def flows(self) -> list[tuple[object, ...]]:
        """Each is a route, its start and end, its rate, its mean work, and what is added to that."""
        usual, work_s = ORDINARY * self.capacity, self.work_s
        if self.slow_route:
            slow = [("b", 0, BEGINS_S, 16, work_s), ("b", BEGINS_S, ENDS_S, 16, work_s, 3.0)]
            return [("a", 0, OVER_S, self.load * self.capacity, work_s), *slow]
        trouble = ("a", BEGINS_S, ENDS_S, self.load * self.capacity, work_s, self.slower_s)
        return [("a", 0, BEGINS_S, usual, work_s), trouble, ("a", ENDS_S, OVER_S, usual, work_s)]

    def goodput(self, results: Results, begins_s: float = BEGINS_S, ends_s: float = ENDS_S) -> float:
        good = sum(ok for at_s, _, ok in results if begins_s <= at_s < ends_s)
        return 100 * good / (self.capacity * (ends_s - begins_s))

    def score(self, results: Results) -> float:
        if self.load > 1:
            return self.goodput(results)
        return served(results, BEGINS_S + 6 * self.slow_route, ENDS_S)


def served(results: Results, begins_s: float, ends_s: float) -> float:
    chosen = [ok for at_s, route, ok in results if begins_s <= at_s < ends_s and route == "a"]
    return 100 * sum(chosen) / len(chosen)


SCENARIOS = [
    Scenario("Goodput: 8 workers behind a backlog, at 2x", 90),
    Scenario("Goodput: the same at 10x", 80, 10),
    Scenario("Goodput: 8 cores shared by all requests, at 2x", 85, service="cores"),
    Scenario("Goodput: 1.5x, and clients try three times", 85, 1.5, tries=3),
    Scenario("Goodput: gunicorn, 4 sync workers, at 2x", 90, service="gunicorn", workers=4),
    Scenario("Goodput: uvicorn, 20 ms of CPU each, at 2x", 90, service="uvicorn", workers=1, work_s=0.02),
    Scenario("Goodput: grpcio, 8 threads, at 2x", 90, service="grpcio"),
    Scenario("Served: a 30 ms route, beside one that turns slow", 95, 0.3, work_s=0.03, slow_route=True),
    Scenario("Served: no surge, 78% of capacity", 99.5, 0.78),
    Scenario("Served: no queue, and latency steps to 300 ms", 97, ORDINARY, "unbounded", slower_s=0.25),
]


def _sidecar(name: str, upstream: int, _: Scenario, keys: str = "") -> Server:
    port, routes = free_port(), f"routes: {{/a/*: {LIMIT_MS}ms, /b/*: {LIMIT_MS}ms}}\n"
    return sidecar_server(
        name, f"listen: {port}\nupstream: http://127.0.0.1:{upstream}\n{routes}{keys}", port
    )


def _envoy(name: str, upstream: int, scenario: Scenario, adaptive: bool = False) -> Server:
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
    listener = envoy_listener(port, [envoy_route("/", "service", LIMIT_MS)], filters=filters)
    cluster = envoy_cluster("service", upstream, **(ENVOY_HTTP2 if scenario.service == "grpcio" else {}))
    return envoy_server(name, port, [listener], [cluster])


def _haproxy(name: str, upstream: int, scenario: Scenario) -> Server:
    port, path, protocol = free_port(), WORK / f"{name}.cfg", "proto h2" * (scenario.service == "grpcio")
    path.write_text(f"""
        global
            nbthread 1
            maxconn 4000
        listen inbound
            bind 127.0.0.1:{port} {protocol}
            mode http
            timeout client 60s
            timeout connect 5s
            timeout queue 300ms
            timeout server {LIMIT_MS}ms
            server service 127.0.0.1:{upstream} maxconn {scenario.workers} {protocol}\n""")
    return Server(name, [program("haproxy"), "-db", "-f", path], port, PROXY_CORE)


CONTESTANTS: dict[str, Callable[[str, int, Scenario], Server]] = {
    "sidecar": _sidecar,
    "sidecar, concurrency: none": partial(_sidecar, keys="concurrency: none\n"),
    "envoy": _envoy,
    "envoy, adaptive": partial(_envoy, adaptive=True),
    "haproxy, tuned": _haproxy,
}


def _play(scenario: Scenario, name: str) -> Results:
    port, tag = free_port(), f"overload-{list(CONTESTANTS).index(name)}"
    command = [PYTHON, "-m", "bench.busy_services", scenario.service, scenario.workers, port]
    plan = {"flows": scenario.flows, "tries": scenario.tries, "grpc": scenario.service == "grpcio"}
    with (
        running(Server(f"{tag}-service", command, port, OTHER_CORE)),
        running(CONTESTANTS[name](tag, port, scenario)) as proxy,
    ):
        time.sleep(3 if scenario.service == "gunicorn" else 0)  # its workers start after its port opens
        callers = [PYTHON, "-m", "bench.surges", proxy.port, json.dumps(plan | {"limit_s": LIMIT_MS / 1000})]
        return json.loads(subprocess.check_output(pinned(PROXY_CORE, callers), cwd=ROOT))


def _contest(scenario: Scenario, names: list[str]) -> dict[str, Results]:
    """They run side by side, unless one could then take CPU time from another."""
    at_once = 1 if scenario.service == "uvicorn" or scenario.load > 4 else len(names)
    with ThreadPoolExecutor(at_once) as pool:
        return dict(zip(names, pool.map(partial(_play, scenario), names), strict=True))


def run(proxies: list[str]) -> dict[str, bool]:
    names = [name for name in CONTESTANTS if name.split(",")[0] in proxies]
    install_services()
    sweep = [Scenario("", 0, load) for load in SWEEP]
    results = {scenario: _contest(scenario, names) for scenario in dict.fromkeys([*SCENARIOS, *sweep])}

    def cell(scenario: Scenario, name: str) -> str:
        got = results[scenario][name]
        return f"{scenario.score(got):.0f} ({served(got, RECOVERED_S, OVER_S):.0f})"

    rows = [[each.title, *(cell(each, name) for name in names), each.target] for each in SCENARIOS]
    print_table(["% (and % served afterwards)", *names, "Target"], rows)
    for name in names:
        overload_plot.by_load[name] = [(each.load, each.goodput(results[each][name])) for each in sweep]
        surge = results[SCENARIOS[0]][name]
        overload_plot.by_time[name] = [
            (s + 0.5, SCENARIOS[0].goodput(surge, s, s + 1)) for s in range(OVER_S)
        ]
    verdicts = {}
    for scenario in SCENARIOS if "sidecar" in names else ():
        ours = results[scenario]["sidecar"]
        score, afterwards = scenario.score(ours), served(ours, RECOVERED_S, OVER_S)
        said = f"{score:.1f}% of at least {scenario.target}, and {afterwards:.1f}% afterwards"
        verdicts[f"overload: {scenario.title}: {said}"] = (
            score >= scenario.target and afterwards >= LEAST_SERVED_AFTERWARDS
        )
    return verdicts
