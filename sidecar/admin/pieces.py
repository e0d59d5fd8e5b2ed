"""Long answers are made and sent in small pieces, so that none of them delays a deadline."""

import asyncio
from collections.abc import Iterable, Iterator

import msgspec
from aiohttp.web_request import BaseRequest
from aiohttp.web_response import StreamResponse

from sidecar.net.turns import in_slices, let_traffic_run

ANSWER_S = 60.0


def json_pieces(document: object, last_list: Iterable[object]) -> Iterator[bytes]:
    """The document's last member is an empty list, which these items fill, one to a line."""
    lines = ((b",\n" if at else b"\n") + msgspec.json.encode(item) for at, item in enumerate(last_list))
    yield msgspec.json.encode(document).removesuffix(b"]}")
    yield from filter(None, map(b"".join, in_slices(lines)))
    yield b"\n]}\n"


class Sender:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()  # one piece for each pass of the loop, however many are asking

    async def send(
        self, request: BaseRequest, pieces: Iterator[bytes], kind: str = "application/json", status: int = 200
    ) -> StreamResponse:
        response = StreamResponse(status=status, headers={"Content-Type": kind, "Cache-Control": "no-store"})
        try:
            async with asyncio.timeout(ANSWER_S):
                await response.prepare(request)
                while request.method != "HEAD":
                    async with self._turn:
                        piece = next(pieces, None)
                        await let_traffic_run()
                    if piece is None:
                        break
                    await response.write(piece)
        except (TimeoutError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()
        return response
