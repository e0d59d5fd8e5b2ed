"""The work that the last of three services does for requests that have already expired.

The services run in this process, and their work is a sleep. Each has a proxy for its requests and its calls.
"""

import asyncio
import random
import re
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic

from bench.processes import OTHER_CORE, Server, free_port, on_core, print_table, running
from bench.proxies import envoy_cluster, envoy_listener, envoy_route, envoy_server, sidecar_server

LIMIT_MS = 500  # of every route of every proxy
MOST_THINKING_S, WORK_S = 0.4, 0.2
REQUESTS, PER_S = 300, 100
PATIENCE_S = 60
STUCK_TRIALS = 500
LEAST_SHARE_SERVED, LEAST_SHARE_INNER_FIRST = 0.85, 0.99

HABITS = {
    "none": "Only copy headers",
    "header": "Also stop when their deadline header runs out",
    "hang-up": "Also stop when their caller hangs up",
}
_COPIED = re.compile(r"(?im)^(?:baggage|x-envoy-expected-rq-timeout-ms):.*\n")
_BUDGET = re.compile(r"(?im)^(?:x-deadline-ms|x-envoy-expected-rq-timeout-ms): (\d+)")


@dataclass
class Tally:
    served: int = 0
    begun_late: int = 0
    expired_s: float = 0.0
    last_budget_ms: int = 0
    inner_first: int = 0


def _sidecar(name: str, port: int, service: int, outbound: int, dependency: int, policy: str = "") -> Server:
    keys = f"timeout: {LIMIT_MS}ms\n{policy}"
    config = f"listen: {port}\nupstream: http://127.0.0.1:{service}\nconcurrency: none\n{keys}\n"
    if dependency:
        lane = ", ".join([f"upstream: 'http://127.0.0.1:{dependency}'", *keys.splitlines()])
        config += f"outbound: {{listen: {outbound}, dependencies: {{next: {{{lane}}}}}}}\n"
    return sidecar_server(name, config, port)


def _envoy(name: str, port: int, service: int, outbound: int, dependency: int) -> Server:
    # It believes a timeout header only from an internal address, and only with no X-Forwarded-For.
    trust = {"cidr_ranges": [{"address_prefix": "127.0.0.1", "prefix_len": 32}]}
    sides = {"service": (port, service)} | ({"next": (outbound, dependency)} if dependency else {})
    listeners = [
        envoy_listener(
            listen,
            [envoy_route("/", cluster, LIMIT_MS)],
            {"respect_expected_rq_timeout": True},
            internal_address_config=trust,
            skip_xff_append=True,
        )
        for cluster, (listen, _) in sides.items()
    ]
    return envoy_server(name, port, listeners, [envoy_cluster(key, to) for key, (_, to) in sides.items()])


_CONTESTANTS: dict[str, Callable[..., Server]] = {
    "sidecar": _sidecar,
    "sidecar, `grace: 0s`": partial(_sidecar, policy="grace: 0s"),
    "envoy": _envoy,
}


async def _get(port: int, target: str, fields: str = "") -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"GET {target} HTTP/1.1\r\nHost: next\r\n{fields}\r\n".encode())
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1])
    finally:
        writer.close()


class Chain:
    """A target is /HABIT/EXPIRES_AT/THINKING_S/THINKING_S. The instant is only for the tally."""

    def __init__(self) -> None:
        self.tally = Tally()
        self._working: set[asyncio.Task[int]] = set()

    async def serve(
        self, hop: int, outbound: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with closing(writer), suppress(EOFError, ConnectionError, asyncio.CancelledError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            habit, budget_ms = head.split("/")[1], min(map(int, _BUDGET.findall(head)))
            work = asyncio.create_task(self._think(hop, outbound, head) if outbound else self._work(head))
            self._working.add(work)
            work.add_done_callback(self._working.remove)
            ends = [work, *([asyncio.create_task(reader.read(1))] if habit == "hang-up" else [])]
            patience_s = budget_ms / 1000 if habit == "header" else None
            await asyncio.wait(ends, timeout=patience_s, return_when=asyncio.FIRST_COMPLETED)
            status = work.result() if work.done() else 504
            writer.write(b"HTTP/1.1 %d -\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)
            for task in ends:
                task.cancel()
            await asyncio.gather(*ends, return_exceptions=True)

    async def _think(self, hop: int, outbound: int, head: str) -> int:
        target = head.split()[1]
        await asyncio.sleep(float(target.split("/")[3 + hop]))
        return await _get(outbound, target, "".join(_COPIED.findall(head)))

    async def _work(self, head: str) -> int:
        began_at, expires_at, tally = monotonic(), float(head.split("/")[2]), self.tally
        tally.begun_late += began_at >= expires_at
        tally.last_budget_ms = min(map(int, _BUDGET.findall(head)))
        try:
            await asyncio.sleep(2 * LIMIT_MS / 1000 if "/stuck/" in head else WORK_S)
        finally:
            tally.expired_s += max(monotonic() - max(began_at, expires_at), 0)
        return 200

    async def settle(self) -> Tally:
        while self._working:
            await asyncio.sleep(0.05)
        tally, self.tally = self.tally, Tally()
        return tally

    async def measure(self, port: int, habit: str) -> Tally:
        async def call(number: int) -> int:
            rng = random.Random(number)
            thinking = "/".join(f"{rng.uniform(0, MOST_THINKING_S):.3f}" for _ in range(2))
            await asyncio.sleep(number / PER_S)
            return await _get(port, f"/{habit}/{monotonic() + LIMIT_MS / 1000}/{thinking}")

        statuses = await asyncio.gather(*map(call, range(REQUESTS)))
        if not set(statuses) <= {200, 504}:
            raise SystemExit(f"the chain answered {set(statuses)}")
        self.tally.served = statuses.count(200)
        return await self.settle()

    async def race_limits(self, port: int, outer: list[Server]) -> Tally:
        """The last service is stuck. A trial is lost if any limit passes in front of its own sidecar."""

        def outer_timeouts() -> int:
            return int(sum(proxy.totals()["timeouts_total"] for proxy in outer))

        async def call(number: int) -> int:
            await asyncio.sleep(number / PER_S)
            return await _get(port, "/stuck/0/0.1/0.1")

        before = outer_timeouts()
        if set(await asyncio.gather(*map(call, range(STUCK_TRIALS)))) != {504}:
            raise SystemExit("a stuck chain did not answer 504")
        self.tally.inner_first = STUCK_TRIALS - (outer_timeouts() - before)
        return await self.settle()


async def _contest(name: str) -> dict[str, Tally]:
    chain, port, proxies = Chain(), 0, []
    with ExitStack() as stack:
        for hop in (2, 1, 0):
            listener, outbound = socket.create_server(("127.0.0.1", 0)), free_port() if port else 0
            stack.callback(
                (await asyncio.start_server(partial(chain.serve, hop, outbound), sock=listener)).close
            )
            proxy = _CONTESTANTS[name](f"chain-{hop}", free_port(), listener.getsockname()[1], outbound, port)
            proxies.append(stack.enter_context(running(proxy)))
            port = proxy.port
        await _get(port, "/none/0/0/0", "x-envoy-expected-rq-timeout-ms: 432\r\n")
        if not 0 < (await chain.settle()).last_budget_ms <= 432:
            raise SystemExit(f"{name} did not carry a caller's deadline to the last service")
        tallies = {habit: await chain.measure(port, habit) for habit in HABITS}
        return tallies | ({"stuck": await chain.race_limits(port, proxies[1:])} if name == "sidecar" else {})


def run(names: list[str]) -> dict[str, bool]:
    with on_core(OTHER_CORE):
        tallies = {
            name: asyncio.run(asyncio.wait_for(_contest(name), PATIENCE_S))
            for name in _CONTESTANTS
            if name.split(",")[0] in names
        }
    print_table(
        [
            "The services",
            "Proxy",
            f"Served, of {REQUESTS}",
            "Begun after expiry",
            "Seconds of work after expiry",
        ],
        [
            [title, name, by[habit].served, by[habit].begun_late, f"{by[habit].expired_s:.1f}"]
            for habit, title in HABITS.items()
            for name, by in tallies.items()
        ],
    )
    if not {"sidecar", "envoy"} <= tallies.keys():
        return {}
    ours, envoys = (tallies[name]["none"] for name in ("sidecar", "envoy"))
    inner_first = tallies["sidecar"]["stuck"].inner_first
    return {
        f"chain: {ours.expired_s:.1f} s of work after expiry, of less than Envoy's {envoys.expired_s:.1f}": (
            ours.expired_s < envoys.expired_s
        ),
        f"chain: {ours.served} served, of at least {LEAST_SHARE_SERVED:.0%} of Envoy's {envoys.served}": (
            ours.served >= LEAST_SHARE_SERVED * envoys.served
        ),
        f"chain: the innermost limit was first in {inner_first} of {STUCK_TRIALS} trials, of at least 99%": (
            inner_first >= LEAST_SHARE_INNER_FIRST * STUCK_TRIALS
        ),
    }
