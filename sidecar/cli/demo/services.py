"""The demo's services. None keeps a deadline: each only copies `baggage` to the call that it makes."""

import asyncio
from contextlib import suppress

from aiohttp import ClientError, ClientSession, web

from sidecar.cli.demo import surge

SLOW_S = 1.5
THINKS_S = 0.2


def _budget(request: web.Request) -> str:
    return f"given {request.headers.get('X-Deadline-Ms')} ms"


async def _fast(request: web.Request) -> web.Response:
    return web.Response(text=f"I was {_budget(request)}.\n")


async def _slow(_: web.Request) -> web.Response:
    await asyncio.sleep(SLOW_S)
    return web.Response(text="Done, but too late.\n")


async def _events(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    try:
        await response.prepare(request)
        for number in range(1, 5):
            await response.write(f"data: event {number} of 4\n\n".encode())
            await asyncio.sleep(0.4)
    except ConnectionError:
        pass  # the caller has seen enough
    return response


class Service:
    def __init__(self, name: str, dependency: str | None, client: ClientSession) -> None:
        self.name = name
        self.proxy = ""  # its sidecar's outbound port, once that is open
        self.surged: dict[str, str] = {}  # the URLs that /overload sends to, by title
        self._workers = asyncio.Semaphore(surge.WORKERS)
        self._last_flaky, self._tries = "", 0  # a request's id, and how often it has come
        self._dependency = dependency
        self._client = client

    async def start(self) -> str:
        """Return its URL."""
        app = web.Application()
        handlers = {"/fast": _fast, "/slow": _slow, "/events": _events, "/chain": self._chain}
        handlers |= {"/work": self._work, "/overload": self._overload}
        handlers["/chain/stuck"] = self._chain if self._dependency else _slow
        app.add_routes(web.get(path, handler) for path, handler in handlers.items())
        app.router.add_route("*", "/flaky", self._flaky)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    async def _work(self, _: web.Request) -> web.Response:
        async with self._workers:
            await asyncio.sleep(surge.WORK_S)
        return web.Response(text="Done.\n")

    async def _flaky(self, request: web.Request) -> web.Response:
        request_id = request.headers["X-Request-Id"]
        tries = self._tries = self._tries + 1 if request_id == self._last_flaky else 1
        self._last_flaky = request_id
        await asyncio.sleep(SLOW_S if tries == 2 else 0)
        return web.Response(status=503 if tries == 1 else 200, text=f"Try {tries} was {_budget(request)}.\n")

    async def _overload(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/plain"})
        with suppress(ConnectionError, ClientError):  # the caller has seen enough, or the demo is stopping
            await response.prepare(request)
            await response.write(surge.INTRODUCTION.encode())
            await response.write((await surge.compare(self._client, self.surged)).encode())
        return response

    async def _chain(self, request: web.Request) -> web.Response:
        said = f"{self.name:9} was {_budget(request)}"
        if self._dependency is None:
            return web.Response(text=f"{said}.\n")
        await asyncio.sleep(THINKS_S)
        said += f", thought for {THINKS_S * 1000:.0f} ms and called {self._dependency}.\n"
        url = f"http://{self._dependency}{request.path}"
        copied = {"baggage": request.headers.get("baggage", "")}
        async with self._client.get(url, headers=copied, proxy=self.proxy) as reply:
            if reply.ok:
                return web.Response(text=said + await reply.text())
            kept = [
                (name, value)
                for name in ("Content-Type", "Proxy-Status")
                for value in reply.headers.getall(name, ())
            ]
            return web.Response(status=reply.status, body=await reply.read(), headers=kept)
