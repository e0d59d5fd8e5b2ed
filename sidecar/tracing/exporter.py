"""Sends spans to the collector, one batch at a time. A slow or absent one costs only spans."""

import asyncio
import gzip
from contextlib import suppress
from math import inf
from random import random
from time import monotonic

from aiohttp import ClientError, ClientSession, ClientTimeout, DummyCookieJar

from sidecar import __version__
from sidecar.core.lifecycle.cluster_info import Registries
from sidecar.core.network import Tracing
from sidecar.core.stats.spans import BATCH_SPANS
from sidecar.net.turns import in_slices, let_traffic_run
from sidecar.pki.contexts import client_context
from sidecar.tracing.otlp import SCOPE, Batch, rejected_spans

SEND_EVERY_S = 1.0
FIRST_BACKOFF_S = 0.5
FLUSH_WITHIN_S = 1.0
COMPLAIN_EVERY_S = 60.0
MOST_ANSWER_BYTES = 64 * 1024
PASSING_STATUSES = (429, 502, 503, 504)  # the only ones that OTLP lets a client retry


class Exporter:
    def __init__(self, registries: Registries, tracing: Tracing, service: str) -> None:
        self.tracing = tracing
        self.service = service
        self._queue = registries.spans
        self._emit = registries.emit
        self._complained_at = -inf
        self._is_closing = False
        self._wake = asyncio.Event()
        self._queue.on_batch = self._wake.set
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._task, FLUSH_WITHIN_S)

    async def _run(self) -> None:
        async with ClientSession(cookie_jar=DummyCookieJar(), timeout=ClientTimeout()) as session:
            while self._queue.spans or not self._is_closing:
                if len(self._queue.spans) < BATCH_SPANS and not self._is_closing:
                    self._wake.clear()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._wake.wait(), SEND_EVERY_S)
                if self._queue.spans:
                    await self._export(session, self.tracing)

    async def _export(self, session: ClientSession, tracing: Tracing) -> None:
        batch, spans = Batch(self.service), self._queue.spans
        for _ in in_slices(map(batch.add, [spans.popleft() for _ in range(min(len(spans), BATCH_SPANS))])):
            await let_traffic_run()
        body = await asyncio.to_thread(gzip.compress, batch.encode(), 1) if tracing.gzip else batch.encode()
        dropped, detail = await self._deliver(session, tracing, body, len(batch))
        self._queue.exported += len(batch) - dropped
        self._queue.dropped += dropped
        if dropped and monotonic() - self._complained_at >= COMPLAIN_EVERY_S:
            self._complained_at = monotonic()
            self._emit("export_failed", {"endpoint": str(tracing), "detail": detail})

    async def _deliver(
        self, session: ClientSession, tracing: Tracing, body: bytes, size: int
    ) -> tuple[int, str]:
        """Return how many of its spans were lost, and why."""
        headers = {"User-Agent": f"{SCOPE}/{__version__}", **dict(tracing.headers)}
        headers |= {"Content-Type": "application/x-protobuf"} | (
            {"Content-Encoding": "gzip"} if tracing.gzip else {}
        )
        tls = client_context(True, tracing.ca_pem, tracing.pair) if tracing.is_secure else True
        backoff_s, detail = FIRST_BACKOFF_S, f"the collector did not answer within {tracing.timeout_s:g} s"
        with suppress(TimeoutError):
            async with asyncio.timeout(tracing.timeout_s):
                while True:
                    wait_s = backoff_s * (1 + random()) / 2
                    try:
                        async with session.post(
                            tracing.url, data=body, headers=headers, ssl=tls, allow_redirects=False
                        ) as reply:
                            answer = await reply.content.read(MOST_ANSWER_BYTES)
                    except (ClientError, OSError, ValueError) as error:
                        detail = _why_unreachable(error)
                    else:
                        if 200 <= reply.status < 300:
                            return min(max(rejected_spans(answer), 0), size), "the collector rejected some"
                        detail = f"the collector answered {reply.status}"
                        if reply.status not in PASSING_STATUSES:
                            break
                        if (asked := reply.headers.get("Retry-After", "")[:6]).isdecimal():
                            wait_s = max(wait_s, int(asked))
                    if self._is_closing:
                        break
                    await asyncio.sleep(wait_s)
                    backoff_s *= 2
        return size, detail


def _why_unreachable(error: Exception) -> str:
    """Other errors quote the URL, whose query may hold a key."""
    if isinstance(error, OSError):
        return f"the collector could not be reached: {error}"
    return f"the collector did not answer in HTTP/1.1 ({type(error).__name__}): is that its gRPC port?"
