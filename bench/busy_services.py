"""Services that can be overloaded: `python -m bench.busy_services KIND WORKERS PORT`.

A request says how much work it is. None of them stops work when its caller has gone.
"""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import uvicorn
import uvloop

Work = Callable[[float], Awaitable[None]]
TICK_S = 0.002


def backlog(workers: int) -> Work:
    """In arrival order. A worker's clock runs on from its last job, so a late timer costs no capacity."""
    free_at = [0.0] * workers

    async def work(work_s: float) -> None:
        now = time.monotonic()
        worker = free_at.index(min(free_at))
        free_at[worker] = max(free_at[worker], now) + work_s
        await asyncio.sleep(free_at[worker] - now)

    return work


def shared_cores(cores: int) -> Work:
    jobs: dict[asyncio.Future[None], float] = {}

    def tick(last_at: float) -> None:
        now = time.monotonic()
        done_s = (now - last_at) * min(cores / len(jobs), 1)
        for job in list(jobs):
            jobs[job] -= done_s
            if jobs[job] <= 0:
                del jobs[job]
                job.set_result(None)
        if jobs:
            asyncio.get_running_loop().call_later(TICK_S, tick, now)

    async def work(work_s: float) -> None:
        if not jobs:
            asyncio.get_running_loop().call_later(TICK_S, tick, time.monotonic())
        jobs[job := asyncio.Future()] = work_s
        await job

    return work


async def serve(work: Work, port: int) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, RuntimeError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                await work(_work_in(head.split()[1].decode()))
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    await (await asyncio.start_server(answer, "127.0.0.1", port, backlog=4096)).serve_forever()


def _work_in(path: str) -> float:
    return float(path.rpartition("/")[2])


def wsgi(environ: dict, start_response: Callable) -> list[bytes]:
    time.sleep(_work_in(environ["PATH_INFO"]))
    start_response("200 OK", [("Content-Length", "2")])
    return [b"ok"]


async def asgi(scope: dict, _: Callable, send: Callable) -> None:
    ends_at = time.process_time() + _work_in(scope["path"])
    while time.process_time() < ends_at:
        pass
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
    await send({"type": "http.response.body", "body": b"ok"})


def thread_pool(workers: int, port: int) -> None:
    handler = grpc.unary_unary_rpc_method_handler(lambda request, _: time.sleep(float(request)) or b"ok")
    handlers = [grpc.method_handlers_generic_handler("a", {"Work": handler})]
    server = grpc.server(ThreadPoolExecutor(workers), handlers)
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


def main(kind: str, workers: int, port: int) -> None:
    if kind == "gunicorn":
        options = f"-m gunicorn -w {workers} -b 127.0.0.1:{port} bench.busy_services:wsgi"
        os.execv(sys.executable, [sys.executable, *options.split()])
    elif kind == "uvicorn":
        uvicorn.run(asgi, port=port, lifespan="off", log_level="error")
    elif kind == "grpcio":
        thread_pool(workers, port)
    else:
        works = {"backlog": backlog(workers), "cores": shared_cores(workers), "unbounded": asyncio.sleep}
        uvloop.run(serve(works[kind], port))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
