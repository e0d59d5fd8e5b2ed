"""Retries and hedges. The sidecar is told only `retry: true` or `hedge: auto`; peers are tuned by row."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from math import exp
from time import monotonic

from bench import surges
from bench.overload import LIMIT_MS, Scenario
from bench.processes import free_port, print_table, running
from bench.remedies import start_service as start_busy_service
from bench.retrying_proxies import CALLING, SERVING, Remedy
from bench.setup import install_services

USUAL_S, SLOW_S, SLOW_SHARE = 0.01, 1.0, 0.02
MOST_ADDED_BY_HEDGES, MOST_AT_THE_LAST, MOST_GOODPUT_LOST = 1.05, 1.15, 3

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
# What to print, and whether it meets the sidecar's target.
Result = tuple[str, bool]


class Service:
    """It counts each request by its path, and answers with the status that `work` gives."""

    def __init__(self, work: Callable[[str], Awaitable[int]]) -> None:
        self.port, self.seen = free_port(), Counter[str]()
        self._work, self._idle = work, set[asyncio.StreamWriter]()

    async def start(self) -> "Service":
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port, backlog=1024)
        return self

    async def restart(self, after_s: float, down_s: float) -> None:
        """It finishes the requests that it has."""
        await asyncio.sleep(after_s)
        self._server.close()
        for writer in self._idle:
            writer.close()
        await asyncio.sleep(down_s)
        await self.start()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            while self._server.is_serving():
                self._idle.add(writer)
                method, path = (await reader.readuntil(b"\r\n\r\n")).decode().split()[:2]
                self._idle.discard(writer)
                await reader.readexactly(4 * (method == "POST"))
                self.seen[path] += 1
                status, last = await self._work(path), not self._server.is_serving()
                writer.write(
                    b"HTTP/1.1 %d -\r\nContent-Length: 0\r\n%s\r\n"
                    % (status, b"Connection: close\r\n" * last)
                )


class Client:
    def __init__(self, port: int, stack: ExitStack) -> None:
        self.port, self._idle = port, list[Streams]()
        stack.callback(self.close)

    async def call(self, path: str, method: str = "GET") -> int:
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self.port)
        )
        body = "Content-Length: 4\r\n\r\nbody" if method == "POST" else "\r\n"
        writer.write(f"{method} {path} HTTP/1.1\r\nHost: bench\r\n{body}".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        if b"connection: close" in head:
            writer.close()
        else:
            self._idle.append((reader, writer))
        return int(head[9:12])

    async def load(
        self, per_s: int, seconds: int, methods: tuple[str, ...] = ("GET",)
    ) -> list[tuple[int, float]]:
        """Open-loop. Return each status and latency."""

        async def timed(number: int) -> tuple[int, float]:
            sent_at = monotonic()
            return await self.call(f"/{number}", methods[number % len(methods)]), monotonic() - sent_at

        rng, due_at, tasks = random.Random(0), monotonic(), []
        for number in range(per_s * seconds):
            due_at += rng.expovariate(per_s)
            await asyncio.sleep(due_at - monotonic())
            tasks.append(asyncio.create_task(timed(number)))
        return await asyncio.gather(*tasks)

    def close(self) -> None:
        for _, writer in self._idle:
            writer.close()


async def _restart(name: str, stack: ExitStack, has_own_proxy: bool = False) -> Result:
    service = await Service(lambda _: asyncio.sleep(USUAL_S, 200)).start()
    port = stack.enter_context(running(SERVING[name](service.port))).port if has_own_proxy else service.port
    proxy = stack.enter_context(running(CALLING[name](port, 5000, Remedy.RESTART)))
    results, _ = await asyncio.gather(
        Client(proxy.port, stack).load(200, 6, ("GET", "POST")), service.restart(2, 2)
    )
    served = sum(status == 200 for status, _ in results) / len(results)
    twice = sum(count > 1 for count in service.seen.values())
    return f"{served:.1%} served, {twice} twice", served == 1 and not twice


async def _tail(name: str, stack: ExitStack) -> Result:
    rng = random.Random(1)

    def work(_: str) -> Awaitable[int]:
        return asyncio.sleep(
            SLOW_S if rng.random() < SLOW_SHARE else USUAL_S * exp(rng.gauss(-0.08, 0.4)), 200
        )

    service = await Service(work).start()
    proxy = stack.enter_context(running(CALLING[name](service.port, 5000, Remedy.HEDGE)))
    results = await Client(proxy.port, stack).load(500, 24)
    latencies = sorted(took_s if status == 200 else 5.0 for status, took_s in results)
    tail_s, added = latencies[-len(latencies) // 1000 - 1], service.seen.total() / len(results)
    return (
        f"{tail_s * 1000:.0f} ms, {added - 1:.1%} more",
        tail_s < SLOW_S / 10 and added <= MOST_ADDED_BY_HEDGES,
    )


async def _chain(name: str, stack: ExitStack) -> Result:
    """No service copies a header, in either direction."""
    last = await Service(lambda _: asyncio.sleep(0, 503)).start()
    port = stack.enter_context(running(SERVING[name](last.port))).port
    for _ in range(2):
        client = Client(0, stack)
        service = await Service(client.call).start()
        pod = stack.enter_context(running(CALLING[name](port, 5000, Remedy.RETRY, service.port)))
        client.port, port = pod.outbound_port, pod.port
    edge = stack.enter_context(running(CALLING[name](port, 5000, Remedy.RETRY)))
    sent = len(await Client(edge.port, stack).load(100, 10))
    return f"{last.seen.total() / sent:.2f}", last.seen.total() <= MOST_AT_THE_LAST * sent


async def _overloaded(name: str, _: ExitStack, load: float, is_guarded: bool) -> Result:
    scenario = Scenario("", 0, load)

    def goodput(remedy: Remedy) -> float:
        with ExitStack() as stack:
            port = stack.enter_context(running(start_busy_service(scenario.world))).port
            port = stack.enter_context(running(SERVING["sidecar"](port))).port if is_guarded else port
            proxy = stack.enter_context(running(CALLING[name](port, LIMIT_MS, remedy)))
            return scenario.goodput(surges.play(scenario.world, proxy))

    before, after = await asyncio.gather(
        *(asyncio.to_thread(goodput, each) for each in (Remedy.NONE, Remedy.BOTH))
    )
    return f"{before:.0f} → {after:.0f}", after >= before - MOST_GOODPUT_LOST


ROWS: dict[str, tuple[Callable[..., Awaitable[Result]], tuple[object, ...], str]] = {
    "A dependency is down for 2 s": (_restart, (), "100%, none twice"),
    "The same, behind its own proxy": (_restart, (True,), "100%, none twice"),
    "p99.9, when 1 reply in 50 takes 1 s and not 10 ms": (_tail, (), "100 ms, 5% more"),
    "Requests at the last of three services that all fail, for each one sent": (_chain, (), "1.15"),
    "Goodput at 2x behind a sidecar, without → with retries and hedges": (_overloaded, (2, True), "3 points"),
    "The same with no sidecar before the service": (_overloaded, (2, False), "3 points"),
    "The same at 95% of capacity": (_overloaded, (0.95, False), "3 points"),
}


async def _played(play: Callable[..., Awaitable[Result]], name: str, arguments: tuple[object, ...]) -> Result:
    with ExitStack() as stack:
        return await play(name, stack, *arguments)


def run(proxies: list[str]) -> dict[str, bool]:
    names, rows, verdicts = [name for name in CALLING if name in proxies], [], {}
    install_services()
    for title, (play, arguments, target) in ROWS.items():
        results = {name: asyncio.run(_played(play, name, arguments)) for name in names}
        rows.append([title, *(said for said, _ in results.values()), target])
        if "sidecar" in results:
            verdicts[f"retries: {title}: {results['sidecar'][0]}"] = results["sidecar"][1]
    print_table(["Incident", *names, "Target"], rows)
    return verdicts
