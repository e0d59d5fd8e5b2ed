"""Long answers are made and sent in small pieces, so that none of them delays a deadline."""

import asyncio
from collections.abc import Iterable, Iterator
from time import monotonic

import msgspec
from aiohttp import web

from sidecar.core.permits import Permit
from sidecar.net.reactor import reactor

PIECE_S = 0.0003
ANSWER_S = 60.0


def json_pieces(document: object, last_list: Iterable[object]) -> Iterator[bytes]:
    """The document's last member is an empty list, which these items fill, one to a line."""
    piece, joint = [msgspec.json.encode(document).removesuffix(b"]}")], b"\n"
    due_at = monotonic() + PIECE_S
    for item in last_list:
        piece += joint, msgspec.json.encode(item)
        joint = b",\n"
        if monotonic() >= due_at:
            yield b"".join(piece)
            piece, due_at = [], monotonic() + PIECE_S
    yield b"".join([*piece, b"\n]}\n"])


class Sender:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()  # one piece for each pass of the loop, however many are asking

    async def send(
        self, request: web.Request, pieces: Iterator[bytes], kind: str = "application/json", status: int = 200
    ) -> web.StreamResponse:
        response = web.StreamResponse(
            status=status, headers={"Content-Type": kind, "Cache-Control": "no-store"}
        )
        try:
            async with asyncio.timeout(ANSWER_S):
                await response.prepare(request)
                while request.method != "HEAD":
                    async with self._turn:
                        with Permit(reactor.tasks):
                            piece = next(pieces, None)
                            await asyncio.sleep(0)
                    if piece is None:
                        break
                    await response.write(piece)
        except (TimeoutError, ConnectionError):
            if request.transport is not None:
                request.transport.abort()
        return response
