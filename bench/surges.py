"""The callers of a world: `python -m bench.surges PORT http|grpc PID`. It reads one, and writes results.

They are open-loop: a request is sent at its time, whatever has become of the others.
"""

import asyncio
import json
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Awaitable, Callable
from functools import cache
from time import monotonic

from bench.processes import PROXY_CORE, Server, pinned
from bench.setup import ROOT, VENV
from sim.world import Request, Result, World

PYTHON = VENV / "bin" / "python"
OVERTIME_S = 2.5  # for which a caller waits past its limit

Call = Callable[[Request], Awaitable[bool]]  # whether the service itself answered


def _job(request: Request) -> str:
    return json.dumps([request.work_s, request.wait_s, request.status, request.meeting])


def http_caller(port: int) -> Call:
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def call(request: Request) -> bool:
        while idle and idle[-1][0].at_eof():
            idle.pop()[1].close()
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        fields = f"Host: bench\r\nX-Tenant: {request.tenant}\r\nX-Job: {_job(request)}"
        writer.write(f"GET /{request.route}/Work HTTP/1.1\r\n{fields}\r\n\r\n".encode())
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
        except asyncio.CancelledError:
            reset_on_close = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(*reset_on_close)
            writer.transport.abort()
            raise
        body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        if b"connection: close" in head:
            writer.close()
        else:
            idle.append((reader, writer))
        return body == b"ok"

    return call


def grpc_caller(port: int) -> Call:
    import grpc  # only the callers' own Python has it

    @cache
    def channel_of(route: str) -> grpc.aio.Channel:
        """Each route has callers of its own, so one's waiting calls cannot use up another's streams."""
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.aio.insecure_channel(f"127.0.0.1:{port}", options)

    async def call(request: Request) -> bool:
        method = channel_of(request.route).unary_unary(f"/{request.route}/Work")
        try:
            return await method(_job(request).encode(), metadata=[("x-tenant", request.tenant)]) == b"ok"
        except grpc.RpcError as error:
            return error.details() == "ok"

    return call


async def _play(call: Call, world: World, proxy_pid: int) -> list[Result]:
    began_at, (frozen_at, thawed_at) = monotonic(), world.frozen

    def now() -> float:
        return monotonic() - began_at

    async def send(request: Request) -> Result:
        for _ in range(request.tries):
            sent_at, limit_s = now(), world.routes[request.route].timeout_s
            due_at = sent_at + limit_s
            if frozen_at < due_at and sent_at < thawed_at:  # no proxy can help that
                due_at = thawed_at + limit_s
            try:
                if await asyncio.wait_for(
                    call(request), min(request.patience_s, due_at - sent_at + OVERTIME_S)
                ):
                    return Result(request, request.at, now(), "ok" if now() <= due_at else "timeout")
            except (OSError, EOFError):
                pass
        return Result(request, request.at, now(), "failed")

    for at, number in zip(world.frozen, (signal.SIGSTOP, signal.SIGCONT), strict=True):
        asyncio.get_running_loop().call_later(at, os.kill, proxy_pid, number)
    tasks = []
    for request in sorted(world.requests, key=lambda request: request.at):
        await asyncio.sleep(request.at - now())
        tasks.append(asyncio.create_task(send(request)))
    return await asyncio.gather(*tasks)


def play(world: World, proxy: Server, protocol: str = "http") -> list[Result]:
    command = pinned(PROXY_CORE, [PYTHON, "-m", "bench.surges", proxy.port, protocol, proxy.process.pid])
    return pickle.loads(subprocess.check_output(command, cwd=ROOT, input=pickle.dumps(world)))


async def _main(port: int, protocol: str, proxy_pid: int) -> None:
    call = {"http": http_caller, "grpc": grpc_caller}[protocol](port)
    pickle.dump(await _play(call, pickle.load(sys.stdin.buffer), proxy_pid), sys.stdout.buffer)


if __name__ == "__main__":
    import uvloop

    uvloop.run(_main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
