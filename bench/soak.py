"""A minute of everything going wrong at once. Then: did anyone get another's reply, and did anything leak?"""

import asyncio
import json
import random
import re
import subprocess
import time
from collections import Counter
from contextlib import suppress

from bench.processes import OTHER_CORE, Server, free_port, pinned, print_table, running
from bench.proxies import PROXIES, ROUTES, prefix, sidecar_server
from bench.services import body_for, reset
from bench.setup import ROOT, VENV, install_test_peers
from bench.upstreams import start_service

WARM_UP_S, SOAK_S = 20, 60
CALLERS = 100
LIMIT_MS = 100
RELOAD_EVERY_S, RESTART_EVERY_S = 2, 7
SETTLE_S = 7  # longer than `grace` and `keepalive`
MOST_GROWTH_BYTES = 2_000_000

_ACTS = {"whole": 70, "chunked": 12, "close": 5, "reset": 3, "cut": 3, "stall": 2, "ignore": 1}
_HABITS = {"wait": 92, "hang_up": 3, "reset": 2, "half_close": 2, "garbage": 1}


async def _read_reply(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    if lengths := re.findall(rb"\ncontent-length: (\d+)", head):
        return head, await reader.readexactly(int(lengths[0]))
    if b"chunked" not in head:
        return head, await reader.read()
    body = b""
    while size := int(await reader.readuntil(b"\r\n"), 16):
        body += (await reader.readexactly(size + 2))[:-2]
    await reader.readexactly(2)
    return head, body


async def _call(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, rng: random.Random, seen: Counter[str]
) -> bool:
    """Return whether the connection can be used again."""
    token = b"%016x" % rng.getrandbits(64)
    act, habit = (rng.choices(list(table), list(table.values()))[0] for table in (_ACTS, _HABITS))
    # Around the limit, the reply and the timer race.
    delay_ms = rng.choice([0] * 12 + [rng.randint(LIMIT_MS - 4, LIMIT_MS + 4), rng.randint(1, 3 * LIMIT_MS)])
    size, upload = rng.choice([16, 1000, 1000, 100_000]), rng.choice([0, 0, 0, 100, 100_000])
    target = f"{prefix(rng.randrange(ROUTES))}{token.decode()}?act={act}&delay={delay_ms}&size={size}"
    length = f"Content-Length: {upload}\r\n" if upload else ""
    request = f"{'POST' if upload else 'GET'} {target} HTTP/1.1\r\nHost: soak\r\n{length}\r\n".encode()
    writer.write(b"\x16\x03\x01 garbage\r\n\r\n" if habit == "garbage" else request + b"u" * upload)
    seen["sent"] += 1
    if habit in ("hang_up", "reset"):
        await asyncio.sleep(rng.random() * 0.02)
        if habit == "reset":
            reset(writer)
        return False
    if habit == "half_close":
        writer.write_eof()
    head, body = await _read_reply(reader)
    status = head[9:12].decode()
    seen[status] += 1
    if status == "200" and (token not in head or body != body_for(token, size)):
        seen["wrong"] += 1
    return habit == "wait" and b"connection: close" not in head


async def _caller(port: int, rng: random.Random, ends_at: float, seen: Counter[str]) -> None:
    while time.monotonic() < ends_at:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            while time.monotonic() < ends_at and await asyncio.wait_for(_call(reader, writer, rng, seen), 10):
                pass
        except TimeoutError:
            seen["hung"] += 1
        except (OSError, EOFError):
            seen["cut"] += 1
        writer.close()


class Soak:
    """HTTP/1.1 on the inbound port, which every proxy can play."""

    def __init__(self, name: str) -> None:
        self.service = start_service("moody", free_port())
        self.proxy = PROXIES[name](self.service.port, LIMIT_MS)
        self.seen: Counter[str] = Counter()

    async def _restart_service(self) -> None:
        while True:
            await asyncio.sleep(RESTART_EVERY_S)
            self.service.stop()
            self.service = start_service("moody", self.service.port)

    async def _reload(self) -> None:
        good = self.proxy.config_path.read_text()
        try:
            for turn in range(1000):
                await asyncio.sleep(RELOAD_EVERY_S)
                change = ["keepalive: 900ms", "timeout: 5", "grace: 1s", "keepalive: 1s"][turn % 4]
                self.proxy.config_path.write_text(f"{good}{change}\n")
        finally:
            self.proxy.config_path.write_text(good)

    async def batter(self, seconds: float) -> None:
        ends_at = time.monotonic() + seconds
        chores = asyncio.gather(self._restart_service(), *([self._reload()] if self.proxy.admin_port else []))
        rngs = [random.Random(f"{seconds} {number}") for number in range(CALLERS)]
        await asyncio.gather(*(_caller(self.proxy.port, rng, ends_at, self.seen) for rng in rngs))
        chores.cancel()
        with suppress(asyncio.CancelledError):
            await chores
        await asyncio.sleep(SETTLE_S)

    def run_for(self, seconds: float) -> None:
        asyncio.run(self.batter(seconds))

    def stop(self) -> None:
        self.service.stop()


class SoakOfFeatures:
    """HTTP/2, the outbound ports, queues, retries and hedges."""

    def __init__(self, _: str) -> None:
        install_test_peers()
        self._ports, self._upstreams = ([free_port() for _ in range(3)] for _ in range(2))
        keys = "timeout: 200ms, retry: true, hedge: 30ms, retry_budget: 20%, concurrency: 8, grace: 200ms"
        sides = [
            f"listen: {port}, upstream: 'http://127.0.0.1:{upstream}', {keys}"
            for port, upstream in zip(self._ports, self._upstreams, strict=True)
        ]
        config = sides[0].replace(", ", "\n")
        config += f"\noutbound: {{listen: 0, dependencies: {{two: {{{sides[1]}}}, one: {{{sides[2]}}}}}}}\n"
        self.proxy = sidecar_server("soak-of-features", config, self._ports[0])
        self.seen: Counter[str] = Counter()

    def run_for(self, seconds: float) -> None:
        command = [
            VENV / "bin" / "python",
            "-m",
            "bench.soak_of_features",
            self._ports,
            self._upstreams,
            seconds,
        ]
        self.seen.update(json.loads(subprocess.check_output(pinned(OTHER_CORE, command), cwd=ROOT)))
        time.sleep(SETTLE_S)

    def stop(self) -> None:
        totals = self.proxy.totals()
        used = {
            name: round(totals[name]) for name in ("queue_seconds_count", "retries_total", "hedges_total")
        }
        print(
            "In the second soak, {:,} requests were queued, with {:,} retries and {:,} hedges.".format(
                *used.values()
            )
        )
        if not all(used.values()):
            raise SystemExit(f"a feature was never used: {used}")


def _counter_verdicts(proxy: Server, seen: Counter[str]) -> dict[str, bool]:
    totals = proxy.totals()
    timeouts = totals["timeouts_total:response_timeout"]
    late, abandoned, counted = (
        totals["late_replies_total"],
        totals["abandoned_total"],
        totals["requests_total"],
    )
    answered = sum(count for status, count in seen.items() if status.isdigit())
    print(
        f"The sidecar counted {counted:,.0f} requests of {seen['sent']:,} sent and {answered:,} answered; "
        f"{timeouts:,.0f} response timeouts, of which {late:,.0f} late and {abandoned:,.0f} abandoned; "
        f"{totals['config_reloads_total:ok']:.0f} reloads, "
        f"and {totals['config_reloads_total:rejected']:.0f} rejected.\n"
    )
    return {
        "each response timeout is late or abandoned": timeouts == late + abandoned and late > 0 < abandoned,
        "requests counted match requests made": (
            answered <= counted <= seen["sent"] and counted == totals["request_duration_seconds_count"]
        ),
        "nothing is left in flight or watched": totals["in_flight"]
        == totals["watching"]
        == totals["connections"]
        == totals["buffered_bytes"]
        == 0,
        "no internal error": '"event":"error"' not in proxy.log_path.read_text(),
    }


def run(names: list[str]) -> dict[str, bool]:
    rows, verdicts = [], {}
    soaks = [(name, Soak) for name in names] + [("sidecar, second soak", SoakOfFeatures)] * (
        "sidecar" in names
    )
    for name, kind in soaks:
        soak = kind(name)
        with running(soak.proxy) as proxy:
            try:
                if proxy.admin_port:  # the loop opens one more descriptor at its first stream
                    proxy.scrape()
                time.sleep(1)
                descriptors, cold_bytes = proxy.descriptors(), proxy.resident_bytes()
                soak.run_for(WARM_UP_S)
                warm_bytes = proxy.resident_bytes()
                soak.run_for(SOAK_S)
            finally:
                soak.stop()
            time.sleep(1)
            seen, last_descriptors, last_bytes = soak.seen, proxy.descriptors(), proxy.resident_bytes()
            memory = " → ".join(f"{size / 1e6:.1f}" for size in (cold_bytes, warm_bytes, last_bytes))
            rows.append(
                [
                    name,
                    f"{seen['sent']:,}",
                    seen["wrong"],
                    seen["hung"],
                    f"{descriptors} → {last_descriptors}",
                    memory,
                ]
            )
            if proxy.admin_port:
                own = _counter_verdicts(proxy, seen) | {
                    "no reply goes to the wrong caller, and no caller hangs": not (
                        seen["wrong"] or seen["hung"]
                    ),
                    "descriptors come back": last_descriptors == descriptors,
                    "memory comes back, to within 2 MB of warm": last_bytes - warm_bytes < MOST_GROWTH_BYTES,
                }
                verdicts |= {f"soak: {name}: {target}": met for target, met in own.items()}
    print_table(
        ["Proxy", "Requests", "Wrong replies", "Hung 10 s", "Descriptors", "MB: cold → warm → end"], rows
    )
    return verdicts
