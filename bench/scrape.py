"""Deadlines of 50 ms on 500 routes, while the sidecar is scraped, watched or reloaded without a pause."""

import http.client
import multiprocessing
import os
import time
from collections.abc import Callable

from bench.observing import refresh_page
from bench.processes import OTHER_CORE, Server, free_port, print_table, running
from bench.proxies import Job, prefix, sidecar
from bench.upstreams import start_service
from bench.wedged import time_out

ROUTES = 500
LIMIT_S = 0.05
MOST_LATENESS_MS = 10


def _scrape(proxy: Server) -> None:
    proxy.scrape()


def _reload(proxy: Server) -> None:
    with proxy.config_path.open("a") as config:
        config.write("# changed\n")
    time.sleep(1)


def _repeat(chore: Callable[[Server], object], proxy: Server) -> None:
    os.sched_setaffinity(0, {OTHER_CORE})
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))  # it must not delay the client that keeps time
    while True:
        chore(proxy)


def _use_every_route(proxy: Server) -> None:
    """A route has histograms only once it has been used."""
    connection = http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=5)
    for route in range(ROUTES):
        connection.request("GET", f"{prefix(route)}1", headers={"X-Deadline-Ms": "0"})
        connection.getresponse().read()
    connection.close()


def run(names: list[str]) -> dict[str, bool]:
    if "sidecar" not in names:
        return {}
    rows, worst_ms = [], 0.0
    chores = {
        "Nothing": lambda _: time.sleep(1),
        "Scrapes": _scrape,
        "The page": refresh_page,
        "Reloads": _reload,
    }
    for title, chore in chores.items():
        with running(start_service("wedged", free_port())) as service:  # noqa: SIM117
            with running(
                sidecar(service.port, int(LIMIT_S * 1000), Job(routes=ROUTES, keys="concurrency: none"))
            ) as proxy:
                _use_every_route(proxy)
                began_at = time.monotonic()
                lines = proxy.scrape().count("\n")
                scrape_ms = (time.monotonic() - began_at) * 1000
                background = multiprocessing.get_context("fork").Process(target=_repeat, args=(chore, proxy))
                background.start()
                try:
                    outcome = time_out(proxy, 2000, LIMIT_S, per_s=400)
                finally:
                    background.kill()
                    background.join()
                if chore is _reload and not proxy.totals()["config_reloads_total:ok"]:
                    raise SystemExit("the config was never reloaded")
        if title != "Nothing":
            worst_ms = max(worst_ms, outcome.percentile(1))
        rows.append([title, *(f"{outcome.percentile(share):.1f}" for share in (0, 0.5, 0.99, 1))])
    print_table(["Meanwhile", "Late, least ms", "p50 ms", "p99 ms", "Most ms"], rows)
    print(f"\nOne scrape: {lines:,} lines in {scrape_ms:.0f} ms.")
    target = f"scrape: the latest 504 was {worst_ms:.1f} ms late, of at most {MOST_LATENESS_MS}"
    return {target: worst_ms <= MOST_LATENESS_MS}
