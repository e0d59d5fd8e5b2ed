"""How much later a 504 comes, on another connection, beside a neighbour that is greedy for CPU time."""

import asyncio
from statistics import median
from time import monotonic

from bench.hogs import Hog, hogging, proxy_for
from bench.processes import OTHER_CORE, on_core, print_table
from bench.two_sided import TWO_SIDED, VICTIM_LIMIT_MS

CALLERS, SECONDS = 8, 3
MOST_ADDED_MS = 20

HOGS = {
    "A reply of 1-byte chunks": Hog("tiny-download", 1),
    "An upload of 1-byte chunks": Hog("tiny-upload", 1),
    "An upload of 10-byte DATA frames": Hog("tiny-frames", 1, http2=True),
    "A flood of HTTP/2 requests": Hog("heads", 1, http2=True),
    "A pipeline of requests with no time left": Hog("pipeline", 1),
    "100 calls at once, each with a TLS handshake": Hog("calls", 100, tls=True),
    "100 callers at once, each beginning a TLS handshake with RSA": Hog("hellos", 100, calls_with_tls=True),
}


async def _lateness_ms(port: int, seconds: float) -> list[float]:
    async def call(after_s: float) -> list[float]:
        await asyncio.sleep(after_s)
        late, ends_at, writer = [], monotonic() + seconds, None
        while monotonic() < ends_at:
            if writer is None:
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
            sent_at = monotonic()
            writer.write(b"GET / HTTP/1.1\r\nHost: h\r\n\r\n")
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            late.append((monotonic() - sent_at) * 1000 - VICTIM_LIMIT_MS)
            if head[9:12] != b"504":
                late.pop()  # it was refused, which takes no time
                await asyncio.sleep(VICTIM_LIMIT_MS / 1000)
            await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            if b"connection: close" in head or monotonic() >= ends_at:
                writer = writer.close()
        return late

    calls = [call(number * VICTIM_LIMIT_MS / 1000 / CALLERS) for number in range(CALLERS)]
    return [each for late in await asyncio.gather(*calls) for each in late]


def _added_ms(name: str, hog: Hog, times: int) -> tuple[float, float]:
    """At the median, and at the worst."""
    with proxy_for(name, hog) as (proxy, _), on_core(OTHER_CORE):
        usual_ms = median(asyncio.run(_lateness_ms(proxy.port, 0.3)))
        with hogging(proxy, hog, times):
            late = asyncio.run(_lateness_ms(proxy.port, SECONDS))
    return median(late) - usual_ms, max(late) - usual_ms


def run(proxies: list[str]) -> dict[str, bool]:
    names, rows, verdicts = [name for name in TWO_SIDED if name in proxies], [], {}
    for title, hog in HOGS.items():
        for times in (1, 10):
            results = {name: _added_ms(name, hog, times) for name in names}
            rows.append(
                [
                    title if times == 1 else "Ten times that",
                    *(f"{a:.0f}, {b:.0f}" for a, b in results.values()),
                ]
            )
            if ours := results.get("sidecar"):
                verdicts[f"fairness: {title}, times {times}: {ours[1]:.0f} ms"] = ours[1] <= MOST_ADDED_MS
    print_table(["Added ms: median, worst", *names], rows)
    return verdicts
