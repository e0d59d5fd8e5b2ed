"""The callers of the overload benchmark: `python -m bench.surges PORT PLAN`. It prints what became of each.

They are open-loop: a request is sent at its time, whatever has become of the others.
"""

import asyncio
import json
import random
import sys
from collections.abc import Awaitable, Callable
from math import exp
from time import monotonic

import grpc
import uvloop

SIGMA = 0.4  # of the logarithm of a request's work
PATIENCE_S = 3.0

Call = Callable[[str, float], Awaitable[bool]]


def http_caller(port: int) -> Call:
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def call(route: str, work_s: float) -> bool:
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"GET /{route}/{work_s:.6f} HTTP/1.1\r\nHost: bench\r\n\r\n".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        if b"connection: close" in head:
            writer.close()
        else:
            idle.append((reader, writer))
        return head[9:12] == b"200"

    return call


def grpc_caller(port: int) -> Call:
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])

    async def call(route: str, work_s: float) -> bool:
        return await channel.unary_unary(f"/{route}/Work")(b"%f" % work_s) == b"ok"

    return call


async def play(port: int, plan: dict) -> list[tuple[float, str, bool]]:
    """Return when each was first sent, its route, and whether a try was answered within the limit."""
    call, rng = (grpc_caller if plan["grpc"] else http_caller)(port), random.Random(0)
    arrivals = []
    for route, begins_s, ends_s, per_s, work_s, *added_s in plan["flows"]:
        while (begins_s := begins_s + rng.expovariate(per_s)) < ends_s:
            arrivals.append((begins_s, route, sum(added_s) + work_s * exp(rng.gauss(-(SIGMA**2) / 2, SIGMA))))

    async def request(at_s: float, route: str, work_s: float) -> tuple[float, str, bool]:
        for _ in range(plan["tries"]):
            sent_at = monotonic()
            try:
                if await asyncio.wait_for(call(route, work_s), PATIENCE_S):
                    return at_s, route, monotonic() - sent_at <= plan["limit_s"]
            except (OSError, EOFError, grpc.RpcError):
                pass
        return at_s, route, False

    began_at, tasks = monotonic(), []
    for arrival in sorted(arrivals):
        await asyncio.sleep(began_at + arrival[0] - monotonic())
        tasks.append(asyncio.create_task(request(*arrival)))
    return await asyncio.gather(*tasks)


if __name__ == "__main__":
    json.dump(uvloop.run(play(int(sys.argv[1]), json.loads(sys.argv[2]))), sys.stdout)
