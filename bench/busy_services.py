"""Services that can be overloaded: `python -m bench.busy_services KIND WORKERS PORT http|grpc`.

A kind is a real server, or one of the simulator's models. A request says what work it is. None of them stops
work when its caller has gone.
"""

import asyncio
import json
import os
import re
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import uvicorn
import uvloop

from sim.clock import Clock
from sim.services import SERVICES, Job
from sim.world import Request, World

Work = Callable[[bytes], Awaitable[int]]  # from a job to its status


def modelled(kind: str, workers: int) -> Work:
    """Its clock follows the real one, but each event keeps its own time. So lateness costs no capacity."""
    clock, timers = Clock(), []
    service = SERVICES[kind](clock, World({}, kind, workers))

    def catch_up() -> None:
        clock.run_until(time.monotonic())
        while timers:
            timers.pop().cancel()
        timers.append(asyncio.get_running_loop().call_later(clock.next_at - clock.now, catch_up))

    async def work(job: bytes) -> int:
        (work_s, wait_s, status, meeting), done = json.loads(job), asyncio.Event()
        request = Request(0, "", work_s, wait_s, meeting=meeting and tuple(meeting))
        clock.at(time.monotonic(), service.take, Job(request, 0, lambda _: done.set()))
        catch_up()
        await done.wait()
        return status

    return work


async def serve_http(work: Work, port: int) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, RuntimeError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                status = await work(re.findall(rb"(?i)x-job: (.*)", head)[0])
                writer.write(b"HTTP/1.1 %d Done\r\nContent-Length: 2\r\n\r\nok" % status)

    await (await asyncio.start_server(answer, "127.0.0.1", port, backlog=4096)).serve_forever()


def _handlers(method: Callable) -> list[grpc.GenericRpcHandler]:
    handler = {"Work": grpc.unary_unary_rpc_method_handler(method)}
    return [grpc.method_handlers_generic_handler(route, handler) for route in ("a", "b", "health")]


async def serve_grpc(work: Work, port: int) -> None:
    async def answer(job: bytes, context: grpc.aio.ServicerContext) -> bytes:
        if await work(job) == 504:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "ok")
        return b"ok"

    server = grpc.aio.server(handlers=_handlers(answer))
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


def wsgi(environ: dict, start_response: Callable) -> list[bytes]:
    time.sleep(json.loads(environ["HTTP_X_JOB"])[0])
    start_response("200 OK", [("Content-Length", "2")])
    return [b"ok"]


async def asgi(scope: dict, _: Callable, send: Callable) -> None:
    ends_at = time.process_time() + json.loads(dict(scope["headers"])[b"x-job"])[0]
    while time.process_time() < ends_at:
        pass
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
    await send({"type": "http.response.body", "body": b"ok"})


def thread_pool(workers: int, port: int) -> None:
    handlers = _handlers(lambda job, _: time.sleep(json.loads(job)[0]) or b"ok")
    server = grpc.server(ThreadPoolExecutor(workers), handlers)
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


def main(kind: str, workers: int, port: int, protocol: str) -> None:
    if kind == "gunicorn":
        options = f"-m gunicorn -w {workers} -b 127.0.0.1:{port} bench.busy_services:wsgi"
        os.execv(sys.executable, [sys.executable, *options.split()])
    elif kind == "uvicorn":
        uvicorn.run(asgi, port=port, lifespan="off", log_level="error")
    elif kind == "grpcio":
        thread_pool(workers, port)
    else:
        uvloop.run({"http": serve_http, "grpc": serve_grpc}[protocol](modelled(kind, workers), port))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
