"""CPU time per request. Load generator, proxy and upstream share one core, and the proxies take turns."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.processes import PROXY_CORE, Server, free_port, pinned, print_table, running
from bench.proxies import PROXIES, ROUTES, nginx_server
from bench.setup import WORK, program

LEAST_RATIO_TO_ENVOY = 2.5
MOST_RESIDENT_BYTES = 50_000_000


@dataclass
class Shape:
    query: str = "reply=small"
    body_bytes: int = 0
    headers: tuple[str, ...] = ()
    connections: int = 64


SHAPES = {
    "Behind another proxy (id, forwarded-for, deadline)": Shape(
        headers=(
            "Connection: keep-alive",
            "X-Request-Id: 0af7651916cd43dd8448eb211c80319c",
            "X-Forwarded-For: 192.0.2.1",
            "X-Deadline-Ms: 4000",
        )
    ),
    "One connection": Shape(connections=1),
    "60 more headers": Shape(headers=tuple(f"X-Field-{n}: {'v' * 60}" for n in range(60))),
    "POST of 4 KB": Shape(body_bytes=4096),
    "POST of 1 MB": Shape(body_bytes=1 << 20, connections=8),
    "Chunked reply of 1 KB": Shape(query="reply=chunked"),
    "Reply of 1 MB": Shape(query="reply=large", connections=8),
    "Caller closes every time": Shape(headers=("Connection: close",)),
    "Upstream closes every time": Shape(query="reply=closing"),
}


def _upstream() -> Server:
    (WORK / "large").write_bytes(b"x" * (1 << 20))
    small = f'return 200 "{"x" * 1024}";'
    port = free_port()
    server = f"""
        default_type application/json;
        location / {{
            if ($arg_reply != small) {{ rewrite ^ /$arg_reply last; }}
            {small}
        }}
        location = /chunked {{ ssi on; ssi_types *; {small} }}
        location = /closing {{ keepalive_timeout 0; {small} }}
        location = /large {{ root {WORK}; }}
        location = /read {{
            client_body_buffer_size 2m; set $small "/?reply=small"; proxy_pass http://itself$small;
        }}"""
    # nginx's `return` answers before it has read a body. Its proxy reads first.
    http = f"""
        upstream itself {{ server 127.0.0.1:{port}; keepalive 64; }}
        proxy_http_version 1.1; proxy_pass_request_body off;
        proxy_set_header Content-Length ""; proxy_set_header Connection "";"""
    return nginx_server("upstream", port, http, server)


@contextmanager
def _contest(names: list[str]) -> Iterator[list[Server]]:
    with ExitStack() as stack:
        upstream = stack.enter_context(running(_upstream()))
        yield [stack.enter_context(running(PROXIES[name](upstream.port, 5000))) for name in names]


def _cost_us(proxy: Server, shape: Shape, seconds: int) -> float:
    script = Path(__file__).with_name("requests.lua")
    query = "reply=read" if shape.body_bytes else shape.query
    wrk = [program("wrk"), "-t1", f"-c{shape.connections}", f"-d{seconds}", "-s", script]
    command = [*wrk, f"http://127.0.0.1:{proxy.port}", "--", ROUTES, query, shape.body_bytes, *shape.headers]
    before_s = proxy.cpu_s()
    report = subprocess.run(pinned(PROXY_CORE, command), capture_output=True, text=True, check=True).stdout
    spent_s = proxy.cpu_s() - before_s
    if re.search("Non-2xx|Socket errors| 0 requests in", report):
        raise SystemExit(f"{proxy.name} failed some requests:\n{report}")
    return spent_s / int(re.findall(r"(\d+) requests in", report)[0]) * 1e6


def _rounds(proxies: list[Server], shape: Shape, rounds: int, seconds: int) -> dict[str, list[float]]:
    costs: dict[str, list[float]] = {proxy.name: [] for proxy in proxies}
    for _ in range(rounds):
        for proxy in proxies:
            costs[proxy.name].append(_cost_us(proxy, shape, seconds))
    return costs


def headline(names: list[str]) -> dict[str, bool]:
    with _contest(names) as proxies:
        _rounds(proxies, Shape(), 1, 1)  # to warm up
        costs = _rounds(proxies, Shape(), 7, 3)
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
    for name in cost.keys() & {"sidecar", "uncompiled"} if "envoy" in cost else ():
        ratio = cost["envoy"] / cost[name]
        target = (
            f"{name}: {ratio:.2f} times Envoy's requests per CPU-second, of at least {LEAST_RATIO_TO_ENVOY}"
        )
        verdicts[target] = ratio >= LEAST_RATIO_TO_ENVOY
        verdicts[f"{name}: at most 50 MB resident"] = resident[name] <= MOST_RESIDENT_BYTES
    return verdicts


def shapes(names: list[str]) -> dict[str, bool]:
    rows = []
    with _contest(names) as proxies:
        for title, shape in SHAPES.items():
            rows.append(
                [title, *(f"{median(costs):.0f}" for costs in _rounds(proxies, shape, 3, 1).values())]
            )
    print_table(["µs of CPU per request", *names], rows)
    return {}
