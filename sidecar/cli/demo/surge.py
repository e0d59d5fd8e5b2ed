"""Overloads two copies of one service at once, and says how each fared."""

import asyncio
import random
from collections import Counter
from collections.abc import Mapping

from aiohttp import ClientSession

WORKERS, WORK_S = 4, 0.05
CAPACITY_PER_S = WORKERS / WORK_S
CALM_S, SURGE_S = 1, 5

INTRODUCTION = (
    f"A service that can answer {CAPACITY_PER_S:.0f} requests a second is sent twice as many, "
    f"for {SURGE_S} s. Each has 500 ms.\n"
)


async def _send(client: ClientSession, url: str, per_s: float, seconds: float) -> Counter[int]:
    async def call(after_s: float) -> int:
        await asyncio.sleep(after_s)
        async with client.get(url) as reply:
            await reply.read()
            return reply.status

    rng = random.Random(0)
    return Counter(
        await asyncio.gather(*(call(rng.uniform(0, seconds)) for _ in range(int(per_s * seconds))))
    )


async def compare(client: ClientSession, urls: Mapping[str, str]) -> str:
    """`urls` are by title."""

    async def surge(title: str) -> str:
        await _send(client, urls[title], CAPACITY_PER_S / 2, CALM_S)
        got = await _send(client, urls[title], 2 * CAPACITY_PER_S, SURGE_S)
        return f"{title:19} {got[200]:3} answered in time, {got[504]:3} timed out, {got[503]:3} shed\n"

    return "".join(await asyncio.gather(*map(surge, urls)))
