"""What spans and the status page cost."""

import subprocess
import urllib.request
from contextlib import ExitStack
from statistics import mean, median

from bench.load import LIMIT_MS, Load, Wrk, take_turns, timed
from bench.processes import Server, print_table, running
from bench.proxies import ROUTES, Job, sidecar
from bench.rate import MANY_ROUTES
from bench.setup import ROOT, VENV
from bench.upstreams import web_server

MOST_LOST_TO_SPANS = 0.05


def spans(names: list[str]) -> dict[str, bool]:
    """The upstream is the collector too. Processes differ by a percent or two, so each side has several."""
    if "sidecar" not in names:
        return {}
    with running(web_server()) as web, ExitStack() as stack:
        keys = f"tracing: {{endpoint: 'http://127.0.0.1:{web.port}/?reply=read'}}"
        sides = {"Off": ("", 100, 4), "1% sampled": (keys, 100, 4), "All sampled": (keys, 1, 1)}
        proxies: dict[str, list[Server]] = {title: [] for title in sides}
        loads: dict[Server, Load] = {}
        for title, (keys, every, copies) in sides.items():
            for _ in range(copies):
                proxy = stack.enter_context(
                    running(sidecar(web.port, LIMIT_MS, Job(f"-{len(loads)}", keys=keys)))
                )
                loads[proxy] = Wrk(sampled_every=every)
                proxies[title].append(proxy)
        rounds = take_turns(loads, 5, 2)
        cost = {title: mean(median(rounds[proxy.name]) for proxy in side) for title, side in proxies.items()}
        rows = []
        for title, (proxy, *_) in proxies.items():
            totals = proxy.totals()
            exported = totals["spans_exported_total"] / (2 * totals["requests_total"] / sides[title][1])
            loss, resident_mb = 1 - cost["Off"] / cost[title], proxy.resident_bytes() / 1e6
            rows.append([title, f"{cost[title]:.1f}", f"{loss:.1%}", f"{resident_mb:.0f}", f"{exported:.0%}"])
            if title == "1% sampled" and exported < 0.9:
                raise SystemExit(f"spans went missing: {totals}")
    print_table(["Tracing", "µs per request", "Rate lost", "Resident MB", "Spans exported"], rows)
    loss = 1 - cost["Off"] / cost["1% sampled"]
    target = f"spans: 1% sampled loses {loss:.1%}, of at most {MOST_LOST_TO_SPANS:.0%}"
    return {target: loss <= MOST_LOST_TO_SPANS}


def refresh_page(proxy: Server) -> int:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{proxy.admin_port}/overview", timeout=10) as reply:
        return len(reply.read())


def page(names: list[str]) -> dict[str, bool]:
    if "sidecar" not in names:
        return {}
    rows = []
    for routes in (ROUTES, MANY_ROUTES):
        with running(web_server()) as web, running(sidecar(web.port, LIMIT_MS, Job(routes=routes))) as proxy:
            Wrk(routes=routes)(proxy, 2)
            turn = timed(proxy, lambda proxy=proxy: len([refresh_page(proxy) for _ in range(100)]))
            size = refresh_page(proxy)
        command = [VENV / "bin" / "python", "-I", ROOT / "bench" / "history_size.py", str(routes)]
        history_mb = int(subprocess.check_output(command)) / 1e6
        rows.append(
            [
                f"{routes:,}",
                f"{turn.cpu_s / turn.units * 1000:.1f}",
                f"{size / 1000:.0f}",
                f"{history_mb:.1f}",
            ]
        )
    print_table(["Routes", "CPU ms for a refresh", "KB sent", "History MB"], rows)
    return {}
