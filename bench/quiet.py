"""With little to do: the latency that one request at a time gains, and the cost of none."""

import re
import time
from statistics import median

from bench import plot
from bench.load import Wrk, contestants, overrides
from bench.processes import Server, print_table, running
from bench.proxies import Job
from bench.upstreams import web_server

MOST_SHARE_OF_ENVOYS_LATENCY = 0.55
MOST_IDLE_BYTES = 45_000_000
MOST_IDLE_SHARE_OF_A_CORE = 0.005
SETTLE_S, IDLE_S = 2, 10


def _median_latency_us(server: Server) -> float:
    report = Wrk(connections=1).report(server, overrides.get("seconds", 1))
    number, unit = re.findall(r"50%\s+([\d.]+)(us|ms)", report)[0]
    return float(number) * (1000 if unit == "ms" else 1)


def latency(names: list[str]) -> dict[str, bool]:
    with running(web_server()) as web, contestants(names, web.port) as proxies:
        rounds = [
            {server.name: _median_latency_us(server) for server in (web, *proxies)}
            for _ in range(overrides.get("rounds", 9))
        ]
    total = {name: median(one[name] for one in rounds) for name in rounds[0]}
    direct = total.pop(web.name)
    added = {name: us - direct for name, us in total.items()}
    rows = [[name, f"{total[name]:.0f}", f"{added[name]:.0f}"] for name in names]
    print_table(["Proxy", "Median latency µs", "Added µs"], [["none", f"{direct:.0f}", ""], *rows])
    ratio = plot.note("Added latency, one connection", added, 1 / MOST_SHARE_OF_ENVOYS_LATENCY)
    if not ratio:
        return {}
    target = f"latency: {1 / ratio:.2f} of what Envoy adds, of at most {MOST_SHARE_OF_ENVOYS_LATENCY}"
    return {target: 1 / ratio <= MOST_SHARE_OF_ENVOYS_LATENCY}


def idle(names: list[str]) -> dict[str, bool]:
    with running(web_server()) as web, contestants(names, web.port, Job(links=True)) as proxies:
        for proxy in proxies:
            Wrk()(proxy, 1)
            if proxy.admin_port:
                proxy.scrape()
        time.sleep(SETTLE_S)
        before_s = [proxy.cpu_s() for proxy in proxies]
        time.sleep(IDLE_S)
        costs = {
            proxy.name: (proxy.resident_bytes(), (proxy.cpu_s() - cpu_s) / IDLE_S)
            for proxy, cpu_s in zip(proxies, before_s, strict=True)
        }
    rows = [[name, f"{size / 1e6:.1f}", f"{share:.2%}"] for name, (size, share) in costs.items()]
    print_table(["Proxy", "Resident MB", "Share of a core"], rows)
    if "sidecar" not in costs:
        return {}
    size, share = costs["sidecar"]
    return {
        f"idle: {size / 1e6:.1f} MB resident, of at most 45": size <= MOST_IDLE_BYTES,
        f"idle: {share:.2%} of a core, of at most 0.5%": share <= MOST_IDLE_SHARE_OF_A_CORE,
    }
