"""`sidecar demo`: a chain of three services, each behind a sidecar of its own.

All of it runs in one process, so it writes no file and can leave nothing behind.
"""

import asyncio
import os
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aiohttp import ClientSession, TCPConnector

from sidecar.app import App, EventLog
from sidecar.cli.demo.services import Service
from sidecar.cli.run import run_until_stopped
from sidecar.config.source import Source
from sidecar.telemetry.log import Log

# Each has a config of its name in this folder.
FRONT, MIDDLE, LAST, UNGUARDED = "demo", "orders", "inventory", "unguarded"

_TOUR = """
Three services are running, each behind its own sidecar: demo calls orders, which calls inventory.
In another terminal, try:

  # In time. The service says what budget it was given.
  curl -i {proxy}/fast

  # The caller's own deadline shortens that budget.
  curl -i -H 'X-Deadline-Ms: 200' {proxy}/fast

  # A 504 after 500 ms. A second later, the late reply is logged here.
  curl -i {proxy}/slow

  # One budget of 2 s shrinks hop by hop.
  curl {proxy}/chain

  # inventory is stuck. Its own limit of 300 ms fails first, and the reply names it.
  curl -i {proxy}/chain/stuck

  # Events go on past the limit, because the stream keeps moving.
  curl -N {proxy}/events

  # The first try fails and the second is slow, so a retry and a hedge follow. A POST is not repeated.
  curl {proxy}/flaky --next -X POST {proxy}/flaky

  # A service is sent twice what it can do, with and without the sidecar's protection. It takes 7 s.
  curl -N {proxy}/overload

  # What the first sidecar counted.
  curl -s {admin}/metrics | grep -E '^sidecar_(timeouts|late_replies)_total'

Then open its status page, which says what is failing and why: {admin}/

Ctrl-C stops it.
"""

Facts = Mapping[str, object]


class _InnerLog:
    """Puts what an inner sidecar says of requests in the front one's log, under its name."""

    def __init__(self, name: str, front: Log) -> None:
        self.dropped = 0
        self._name = name
        self._front = front

    def emit(self, event: str, fields: Facts) -> None:
        if "request_id" in fields and self._name != UNGUARDED:  # its timeouts would bury all else
            self._front.emit(event, {"service": self._name, **fields})


def _url(address: object) -> str:
    return "http://" + re.sub(r"^(0\.0\.0\.0|\[::\]):", "127.0.0.1:", str(address))


class _Chain:
    """It is built from the inside out."""

    def __init__(self, client: ClientSession) -> None:
        self.sidecars: list[asyncio.Task[None]] = []
        self._client = client
        self._head: str | None = None
        self.head_url = ""
        self.services: dict[str, Service] = {}

    async def prepend(
        self, name: str, log: EventLog, environ: Mapping[str, str], flags: Mapping[str, str]
    ) -> Facts:
        """Return the fields of its sidecar's `started` event."""
        service = self.services[name] = Service(name, self._head, self._client)
        source = Source(
            str(Path(__file__).with_name(f"{name}.yaml")),
            {**environ, "DEMO_DEPENDENCY": self.head_url},
            {**flags, "upstream": await service.start()},
        )
        started: asyncio.Future[Facts] = asyncio.Future()
        sidecar = asyncio.create_task(App(source, log).serve(started.set_result))
        self.sidecars.append(sidecar)
        either: list[asyncio.Future[Any]] = [started, sidecar]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not started.done():
            await sidecar  # it raises the reason
        facts = started.result()
        service.proxy = _url(facts.get("outbound"))
        self._head, self.head_url = name, _url(facts["listen"])
        return facts


def execute(arguments: Namespace) -> int:
    async def serve(log: Log) -> None:
        async with ClientSession(connector=TCPConnector(limit=0)) as client:
            chain, aside = _Chain(client), _Chain(client)
            for each, name in ((aside, UNGUARDED), (chain, LAST), (chain, MIDDLE)):
                await each.prepend(name, _InnerLog(name, log), {}, {"listen": "0", "admin": "0"})
            # Signals go to the sidecar that started last, so the others serve on while it drains.
            front = await chain.prepend(FRONT, log, os.environ, vars(arguments))
            chain.services[FRONT].surged = {
                "concurrency: none": f"{aside.head_url}/work",
                "the default": f"{chain.head_url}/work",
            }
            print(_TOUR.format(proxy=_url(front["listen"]), admin=_url(front["admin"])), flush=True)
            ended, _ = await asyncio.wait(chain.sidecars, return_when=asyncio.FIRST_COMPLETED)
            await ended.pop()

    return run_until_stopped(serve)
