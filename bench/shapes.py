"""Each shape of traffic, as CPU time for each request, event or echo.

A shape starts its servers, and yields the load for each proxy. It fails if the work was not really done.
"""

import http.client
import re
import ssl
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

from bench import plot
from bench.ends import Ends, answer, both_ends
from bench.load import Load, Turn, Wrk, contestants, take_turns, timed
from bench.processes import Server, free_port, print_table, running
from bench.proxies import DEPENDENCY, PLAIN, ROUTES, Job, prefix
from bench.setup import WORK
from bench.upstreams import (
    CERTIFICATE,
    P256,
    RSA,
    UNBOUND_STATUS,
    make_certificate,
    start_service,
    web_server,
)

PARENTS = 2000
WAVE = 200  # requests that time out together
GRACE_S = 5.0
HANDSHAKES_AT_ONCE = 16

Loads = dict[Server, Load]


@contextmanager
def _by_wrk(load: Load, names: list[str], job: Job = PLAIN) -> Iterator[Loads]:
    tls_port = free_port() if job.authority else 0
    with running(web_server(tls_port)) as web, contestants(names, tls_port or web.port, job) as proxies:
        yield dict.fromkeys(proxies, load)


@contextmanager
def _by_ends(load: Callable[[Ends, Server, int], Turn], job: Job, names: list[str]) -> Iterator[Loads]:
    with both_ends() as ends, contestants(names, ends.port, job, 3_600_000) as proxies:
        yield dict.fromkeys(proxies, partial(load, ends))


def _over_tls(load: Load, kind: str, names: list[str]) -> AbstractContextManager[Loads]:
    return _by_wrk(load, names, Job(certificate=make_certificate(CERTIFICATE, kind)))


def _full_handshakes(proxy: Server, seconds: int) -> Turn:
    context, ends_at = ssl.create_default_context(cafile=CERTIFICATE), time.monotonic() + seconds
    context.check_hostname = False
    context.set_ecdh_curve("X25519")

    def call_for_a_while(_: int) -> int:
        count = 0
        while time.monotonic() < ends_at:
            with closing(
                http.client.HTTPSConnection("127.0.0.1", proxy.port, timeout=10, context=context)
            ) as caller:
                caller.request(
                    "GET", f"{prefix(count % ROUTES)}{count}?reply=small", headers={"Connection": "close"}
                )
                if len(caller.getresponse().read()) != 1024:
                    raise SystemExit(f"{proxy.name} failed a request")
            count += 1
        return count

    with ThreadPoolExecutor(HANDSHAKES_AT_ONCE) as callers:
        return timed(proxy, lambda: sum(callers.map(call_for_a_while, range(HANDSHAKES_AT_ONCE))))


@contextmanager
def _logged(names: list[str]) -> Iterator[Loads]:
    served: Counter[Server] = Counter()

    def load(proxy: Server, seconds: int) -> Turn:
        turn = Wrk()(proxy, seconds)
        served[proxy] += turn.units
        return turn

    with _by_wrk(Wrk(), names, Job(access_log=True)) as proxies:
        yield dict.fromkeys(proxies, load)
        time.sleep(0.3)
        for proxy, count in served.items():
            still_buffered = 1000 if proxy.name == "envoy" else 0
            if (lines := proxy.log_path.read_bytes().count(b"\n")) < count - still_buffered:
                raise SystemExit(f"{proxy.name} logged {lines} of {count} requests")


@contextmanager
def _linked_calls(names: list[str]) -> Iterator[Loads]:
    """A call's own limit is 60 s. The upstream refuses any that its parent has not cut to under 20."""
    baggage = WORK / "baggage"
    wrk = Wrk("bound", calls=True, baggage=baggage)

    def load(proxy: Server, seconds: int) -> Turn:
        if not proxy.outbound_port:  # a peer has no parents, and only carries the header
            baggage.write_text("".join(f"sidecar-link={number:032x}\n" for number in range(PARENTS)))
            return wrk(proxy, seconds)
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.outbound_port, timeout=10)) as orphan:
            orphan.request("GET", f"http://{DEPENDENCY}{prefix(0)}1?reply=bound")
            if orphan.getresponse().status != UNBOUND_STATUS:
                raise SystemExit("the upstream cannot tell a linked call from another")
        with service.requests(proxy, PARENTS) as parents:
            values = [re.findall(rb"(?i)\nbaggage: (\S+)", head)[0] for head in parents.values()]
            baggage.write_bytes(b"\n".join(values))
            turn = wrk(proxy, seconds)
            for pair in parents:
                answer(pair)
        return turn

    with running(web_server()) as web, both_ends() as service:  # noqa: SIM117
        with contestants(names, web.port, Job(calls=True, service=service.port), 60_000) as proxies:
            yield dict.fromkeys(proxies, load)


@contextmanager
def _timeouts(names: list[str]) -> Iterator[Loads]:
    answered: Counter[Server] = Counter()

    def waves(proxy: Server, seconds: int) -> int:
        ends_at, count = time.monotonic() + seconds, 0
        with ExitStack() as stack:
            connect = partial(http.client.HTTPConnection, "127.0.0.1", proxy.port, timeout=10)
            callers = [stack.enter_context(closing(connect())) for _ in range(WAVE)]
            while time.monotonic() < ends_at:
                for number, caller in enumerate(callers, count):
                    caller.request("GET", f"{prefix(number % ROUTES)}{number}")
                for caller in callers:
                    with caller.getresponse() as reply:
                        if reply.status != 504 or not reply.read():
                            raise SystemExit(f"{proxy.name} answered {reply.status}")
                count += WAVE
        if proxy.admin_port:
            time.sleep(GRACE_S + 0.2)  # the watches for late replies are part of its cost
        answered[proxy] += count
        return count

    with running(start_service("silent", free_port())) as service:  # noqa: SIM117
        with contestants(names, service.port, Job(keys="concurrency: none"), 50) as proxies:
            yield dict.fromkeys(proxies, lambda proxy, seconds: timed(proxy, partial(waves, proxy, seconds)))
            for proxy in filter(lambda proxy: proxy.admin_port, proxies):
                totals = proxy.totals()
                if not totals["timeouts_total"] == totals["requests_total:504"] == answered[proxy]:
                    raise SystemExit(
                        f"{proxy.name} counted {totals['timeouts_total']} of {answered[proxy]} 504s"
                    )


class Shape(NamedTuple):
    title: str
    target: float | None  # times Envoy
    start: Callable[[list[str]], AbstractContextManager[Loads]]


def _wrk(job: Job = PLAIN, **options: object) -> Callable[[list[str]], AbstractContextManager[Loads]]:
    return partial(_by_wrk, Wrk(**options), job=job)


_MORE_HEADERS = tuple(f"X-Field-{number}: {'v' * 40}" for number in range(32))  # wrk sends 8 anyway
_FROM_A_PROXY = (
    "Connection: keep-alive",
    "X-Request-Id: 0af7651916cd43dd8448eb211c80319c",
    "X-Forwarded-For: 192.0.2.1",
    "X-Deadline-Ms: 4000",
)
_TLS_CALLS = Job(calls=True, authority=CERTIFICATE)
_LARGE_OVER_TLS = Wrk(tls=True, reply="large", connections=8)
_RESUMING = Wrk(tls=True, headers=("Connection: close",))
SHAPES = {
    "post": Shape("POST of 4 KB", 2, _wrk(body_bytes=4096)),
    "headers": Shape("40 request headers", 2, _wrk(headers=_MORE_HEADERS)),
    "few-heads": Shape("Headers in 4 arrangements", 2, _wrk(arrangements=4)),
    "mixed-heads": Shape("Headers in hundreds of arrangements", 2, _wrk(arrangements=1000)),
    "chunked": Shape("Chunked reply of 1 KB", 2, _wrk(reply="chunked")),
    "outbound": Shape("Outbound call, linked", 2, _linked_calls),
    "access-log": Shape("Access log on", 2, _logged),
    "proxied": Shape("Behind another proxy", 3.4, _wrk(headers=_FROM_A_PROXY)),
    "connections": Shape("New connection for each request", 1, _wrk(headers=("Connection: close",))),
    "closing": Shape("Upstream closes every time", None, _wrk(reply="closing")),
    "up-1mb": Shape("POST of 1 MB", 1, _wrk(body_bytes=1 << 20, connections=8)),
    "down-1mb": Shape("Reply of 1 MB", 1, _wrk(reply="large", connections=8)),
    "up-100mb": Shape("POST of 100 MB", 1, partial(_by_ends, Ends.uploads, PLAIN)),
    "down-100mb": Shape("Reply of 100 MB", 1, partial(_by_ends, Ends.downloads, PLAIN)),
    "sse": Shape("Server-sent event", 1, partial(_by_ends, Ends.events, Job(streams=True))),
    "websocket": Shape("WebSocket echo", 1, partial(_by_ends, Ends.echoes, Job(streams=True))),
    "tls": Shape("TLS to a dependency", 2, _wrk(_TLS_CALLS, calls=True)),
    "tls-closing": Shape(
        "TLS to a dependency, resumed each time", 1, _wrk(_TLS_CALLS, calls=True, reply="closing")
    ),
    "tls-in": Shape("TLS from callers", 2, partial(_over_tls, Wrk(tls=True), P256)),
    "tls-in-1mb": Shape("TLS from callers, reply of 1 MB", 1, partial(_over_tls, _LARGE_OVER_TLS, P256)),
    "tls-in-resumed": Shape("TLS from callers, resumed each time", 1, partial(_over_tls, _RESUMING, P256)),
    "tls-in-p256": Shape(
        "TLS from callers, new each time, P-256", 1, partial(_over_tls, _full_handshakes, P256)
    ),
    "tls-in-rsa": Shape("TLS from callers, new each time, RSA", 1, partial(_over_tls, _full_handshakes, RSA)),
    "timeouts": Shape("Every request times out", 1.5, _timeouts),
}


def run(names: list[str], chosen: list[str]) -> dict[str, bool]:
    verdicts: dict[str, bool] = {}

    def row(key: str) -> list[str]:
        title, target, start = SHAPES[key]
        try:
            with start(names) as loads:
                cost = {name: median(rounds) for name, rounds in take_turns(loads, 3, 1).items()}
        except (SystemExit, OSError) as failure:  # the other rows still count
            verdicts[f"{key}: {failure}"] = False
            return [title, *["failed"] * len(names), ""]
        ratio = plot.note(title, cost, target)
        if ratio and target:
            verdicts[f"{key}: {ratio:.2f} times Envoy, of at least {target}"] = ratio >= target
        figures = [f"{us:,.{1 if us < 100 else 0}f}" for us in cost.values()]
        return [title, *figures, f"{ratio:.2f}" if ratio else ""]

    print_table(["µs of CPU each", *names, "Times Envoy"], map(row, chosen))
    return verdicts
