"""Small GETs: the headline, and what more routes or `outbound` take from it."""

import socket
from contextlib import ExitStack
from statistics import median

from bench import plot
from bench.load import Load, Wrk, contestants, take_turns
from bench.processes import Server, free_port, print_table, running
from bench.proxies import PLAIN, Job, prefix, sidecar
from bench.upstreams import start_service, web_server

LEAST_RATIOS_TO_ENVOY = {"sidecar": 3.7, "optimised": 4.0}
LEAST_RATIO_WHEN_SHEDDING = 2
MOST_RESIDENT_BYTES = 50_000_000
FEW_ROUTES, MANY_ROUTES = 10, 5000
MOST_LOST_TO_ROUTES, MOST_LOST_TO_LINKS = 0.10, 0.15
MOST_LOST_TO_AUTO = MOST_LOST_TO_DISCOVERY = 0.03


def headline(names: list[str]) -> dict[str, bool]:
    with running(web_server()) as web, contestants(names, web.port) as proxies:
        costs = take_turns(dict.fromkeys(proxies, Wrk()), 7, 2)
        for proxy in proxies:
            if proxy.admin_port:
                proxy.scrape()
        resident = {proxy.name: proxy.resident_bytes("VmHWM") for proxy in proxies}
    cost = {name: median(rounds) for name, rounds in costs.items()}
    ours = cost[names[0]]
    print_table(
        [
            "Proxy",
            "µs per request (range)",
            "Requests per CPU-second",
            f"{names[0]} ÷ this",
            "Peak resident MB",
        ],
        [
            [
                name,
                f"{cost[name]:.1f} ({min(costs[name]):.1f} to {max(costs[name]):.1f})",
                f"{1e6 / cost[name]:,.0f}",
                f"{cost[name] / ours:.2f}",
                f"{resident[name] / 1e6:.0f}",
            ]
            for name in names
        ],
    )
    verdicts = {}
    for title, build in (("Small GET", "sidecar"), ("Small GET, optimised Python", "optimised")):
        least = LEAST_RATIOS_TO_ENVOY[build]
        if ratio := plot.note(title, cost, least, ours=build):
            verdicts[f"rate: {build} has {ratio:.2f} times Envoy's, of at least {least}"] = ratio >= least
    plot.note("Small GET, uncompiled", cost, None, ours="uncompiled")
    if peak := resident.get("sidecar"):
        verdicts[f"rate: a peak of {peak / 1e6:.1f} MB resident, of at most 50"] = peak <= MOST_RESIDENT_BYTES
    return verdicts


def _loss(names: list[str], titles: list[str], sides: dict[Job, Wrk], rounds: int = 5) -> dict[str, float]:
    """The share of its requests per CPU-second that each proxy loses from the first job to the second."""
    with running(web_server()) as web, ExitStack() as stack:
        loads: dict[Server, Load] = {}
        for name in names:
            for job, wrk in sides.items():
                loads[stack.enter_context(contestants([name], web.port, job))[0]] = wrk
        costs = take_turns(loads, rounds, 1)
    pairs = {name: [median(costs[name + job.tag]) for job in sides] for name in names}
    losses = {name: 1 - first / second for name, (first, second) in pairs.items()}
    rows = [[name, *(f"{us:.1f}" for us in pairs[name]), f"{losses[name]:.0%}"] for name in names]
    print_table(["µs per request", *titles, "Rate lost"], rows)
    return losses


def routes(names: list[str]) -> dict[str, bool]:
    counts = (FEW_ROUTES, MANY_ROUTES)
    sides = {Job(f"-{count}", routes=count): Wrk(routes=count) for count in counts}
    loss = _loss(names, [f"{count:,} routes" for count in counts], sides).get("sidecar")
    if loss is None:
        return {}
    target = (
        f"routes: {MANY_ROUTES:,} lose {loss:.1%} against {FEW_ROUTES}, of at most {MOST_LOST_TO_ROUTES:.0%}"
    )
    return {target: loss <= MOST_LOST_TO_ROUTES}


def linking(names: list[str]) -> dict[str, bool]:
    """On the second side, the upstream refuses any request that has no link."""
    ours = [name for name in names if name in ("sidecar", "uncompiled")]
    sides = {PLAIN: Wrk(), Job("-linking", links=True): Wrk("linked")}
    loss = _loss(ours, ["Inbound alone", "With `outbound`"], sides).get("sidecar")
    if loss is None:
        return {}
    target = f"linking: inbound loses {loss:.1%} with `outbound`, of at most {MOST_LOST_TO_LINKS:.0%}"
    return {target: loss <= MOST_LOST_TO_LINKS}


def discovery(names: list[str]) -> dict[str, bool]:
    """It cannot be turned off, but it skips a request that has a route."""
    if "sidecar" not in names:
        return {}
    sides = {Job("-routed", routes=0, catch_all=True): Wrk(), Job("-unrouted", routes=0): Wrk()}
    loss = _loss(["sidecar"], ["One route, `/*`", "No route"], sides, 15)["sidecar"]
    target = f"discovery: it loses {loss:.1%}, of at most {MOST_LOST_TO_DISCOVERY:.0%}"
    return {target: loss <= MOST_LOST_TO_DISCOVERY}


def admission(names: list[str]) -> dict[str, bool]:
    """What `auto` costs when it has nothing to do."""
    if "sidecar" not in names:
        return {}
    sides = {Job("-none", keys="concurrency: none"): Wrk(), PLAIN: Wrk()}
    loss = _loss(["sidecar"], ["`concurrency: none`", "`auto`"], sides, 11)["sidecar"]
    return {
        f"admission: `auto` loses {loss:.1%}, of at most {MOST_LOST_TO_AUTO:.0%}": loss <= MOST_LOST_TO_AUTO
    }


def shed(names: list[str]) -> dict[str, bool]:
    """The upstream's one place is taken. The sidecar queues a request first, and Envoy refuses at once."""
    with running(start_service("wedged", free_port())) as wedged, ExitStack() as stack:
        proxies = []
        for name in (name for name in names if name not in ("nginx", "haproxy")):
            limit_ms, path = (600_000, prefix(0)) if name == "envoy" else (4, "/no-route")
            job = Job(keys="timeout: 10m", one_place=True)
            proxies += stack.enter_context(contestants([name], wedged.port, job, limit_ms))
            for _ in range(2):  # the second fills Envoy's queue
                holder = stack.enter_context(socket.create_connection(("127.0.0.1", proxies[-1].port)))
                holder.sendall(f"GET {path} HTTP/1.1\r\nHost: bench\r\n\r\n".encode())
        costs = take_turns(dict.fromkeys(proxies, Wrk(refused=True)), 5, 1)
        for totals in (proxy.totals() for proxy in proxies if proxy.admin_port):
            if totals["failures_total:shed"] < 0.95 * totals["requests_total"]:
                raise SystemExit(
                    f"only {totals['failures_total:shed']} of {totals['requests_total']} were shed"
                )
    cost = {name: median(rounds) for name, rounds in costs.items()}
    ratio = plot.note("Every request is shed", cost, LEAST_RATIO_WHEN_SHEDDING)
    row = ["Every request is shed", *(f"{us:.1f}" for us in cost.values()), f"{ratio:.2f}" if ratio else ""]
    print_table(["µs of CPU each", *cost, "Times Envoy"], [row])
    if not ratio:
        return {}
    return {
        f"shed: {ratio:.2f} times Envoy, of at least {LEAST_RATIO_WHEN_SHEDDING}": ratio
        >= LEAST_RATIO_WHEN_SHEDDING
    }


def repeats(names: list[str]) -> dict[str, bool]:
    """What `retry` and `hedge` cost while every reply is good."""
    if "sidecar" not in names:
        return {}
    jobs = [PLAIN, Job("-retry", keys="retry: true"), Job("-hedge", keys="retry: true\nhedge: 1s")]
    rows = []
    with running(web_server()) as web, ExitStack() as stack:
        proxies = [stack.enter_context(running(sidecar(web.port, 5000, job))) for job in jobs]
        for title, wrk in {
            "Small GET": Wrk(),
            "POST of 256 KiB": Wrk(body_bytes=256 * 1024, connections=16),
        }.items():
            costs = take_turns(dict.fromkeys(proxies, wrk), 5, 1)
            rows.append([title, *(f"{median(rounds):.1f}" for rounds in costs.values())])
    print_table(["µs per request", "Neither", "`retry`", "`retry` and `hedge`"], rows)
    return {}
