"""Neighbours that hog memory or time, and what they call: `python -m bench.neighbours NAME PORT COUNT`.

Each runs until it is killed, and ignores whatever the proxy does to it.
"""

import asyncio
import socket
import ssl
import struct
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from itertools import count

DATA, HEADERS, SETTINGS, WINDOW_UPDATE, END_STREAM, END_HEADERS = 0, 1, 4, 8, 1, 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
TINY_CHUNKS = b"1\r\nx\r\n" * 20_000

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def http2_request(stream: int, path: bytes, is_post: bool = False) -> bytes:
    block = (b"\x83" if is_post else b"\x82") + b"\x86\x01\x01h\x04" + bytes([len(path)]) + path
    return frame(HEADERS, END_HEADERS | (0 if is_post else END_STREAM), stream, block)


def http2_greeting(window: int) -> bytes:
    settings = frame(SETTINGS, 0, 0, struct.pack(">HI", 4, window)) + frame(SETTINGS, 1, 0, b"")
    return PREFACE + settings + frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", 1 << 30))


async def _drain(reader: asyncio.StreamReader) -> None:
    with suppress(OSError):
        while await reader.read(1 << 20):
            pass


async def _connect(port: int) -> Streams:
    return await asyncio.open_connection("127.0.0.1", port)


# Those that hog memory


def _stall(sent: bytes) -> Callable[[int], Awaitable[None]]:
    async def stall(port: int) -> None:
        with socket.socket() as sock:
            sock.setblocking(False)
            for buffer in (
                socket.SO_RCVBUF,
                socket.SO_SNDBUF,
            ):  # so that the kernel's memory goes to the proxy
                sock.setsockopt(socket.SOL_SOCKET, buffer, 32 * 1024)
            await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", port))
            await asyncio.get_running_loop().sock_sendall(sock, sent)
            await asyncio.Future()

    return stall


async def _stalled_streams(port: int) -> None:
    reader, writer = await _connect(port)
    writer.write(http2_greeting(0) + b"".join(http2_request(id, b"/large") for id in range(1, 2000, 2)))
    await _drain(reader)


# Those that hog time


async def _tiny_download(port: int) -> None:
    reader, writer = await _connect(port)
    writer.write(b"GET /tiny HTTP/1.1\r\nHost: h\r\n\r\n")
    await _drain(reader)


def _flood(beginning: bytes, piece: Callable[[int], bytes]) -> Callable[[int], Awaitable[None]]:
    async def flood(port: int) -> None:
        while True:
            reader, writer = await _connect(port)
            reading = asyncio.create_task(_drain(reader))
            writer.write(beginning)
            with suppress(OSError):
                for number in count():
                    writer.write(piece(number))
                    await writer.drain()
                    await asyncio.sleep(0)
                    if reading.done():
                        break
            writer.close()

    return flood


def _many_heads(number: int) -> bytes:
    return b"".join(http2_request(id, b"/small") for id in range(number * 8000 + 1, (number + 1) * 8000, 2))


async def _one_call(port: int) -> None:
    reader, writer = await _connect(port)
    writer.write(b"GET /small HTTP/1.1\r\nHost: h\r\n\r\n")
    await _drain(reader)


async def _hello(port: int) -> None:
    """The first message of a handshake is the one that costs the server, and this sends no other."""
    reader, writer = await _connect(port)
    writer.write(_client_hello())
    if await reader.read(1) == b"H":
        sys.exit("the proxy does not speak TLS")
    await _drain(reader)


@cache
def _client_hello() -> bytes:
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="h").do_handshake()
    return outgoing.read()


NEIGHBOURS: dict[str, Callable[[int], Awaitable[None]]] = {
    "streams": _stalled_streams,
    "downloads": _stall(b"GET /large HTTP/1.1\r\nHost: h\r\n\r\n"),
    "cookies": _stall(b"GET /hang HTTP/1.1\r\nHost: h\r\nCookie: " + b"c" * 60_000 + b"\r\n\r\n"),
    "uploads": _stall(
        b"POST /hang HTTP/1.1\r\nHost: h\r\nContent-Length: 9000000\r\n\r\n" + b"u" * 8_000_000
    ),
    "tiny-download": _tiny_download,
    "tiny-upload": _flood(
        b"POST /sink HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n", lambda _: TINY_CHUNKS
    ),
    "tiny-frames": _flood(
        http2_greeting(65535) + http2_request(1, b"/small", True),
        lambda _: frame(DATA, 0, 1, b"x" * 10) * 6000,
    ),
    "heads": _flood(http2_greeting(65535), _many_heads),
    "pipeline": _flood(b"", lambda _: b"GET /small HTTP/1.1\r\nHost: h\r\nX-Deadline-Ms: 0\r\n\r\n" * 2000),
    "calls": _one_call,
    "hellos": _hello,
}


async def _call(names: str, port: int, each: int) -> None:
    neighbours = [NEIGHBOURS[name](port) for _ in range(each) for name in names.split(",")]
    await asyncio.gather(*neighbours, return_exceptions=True)
    await asyncio.Future()


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, EOFError):
        while (path := (await reader.readuntil(b"\r\n\r\n")).split()[1]) == b"/small":
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
        if path == b"/hang":
            writer.transport.pause_reading()
            await asyncio.Future()
        if path == b"/sink":
            await _drain(reader)
            return
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        while True:
            writer.write(TINY_CHUNKS if path == b"/tiny" else b"8000\r\n" + b"x" * 0x8000 + b"\r\n")
            await writer.drain()
            await asyncio.sleep(0)


async def _serve(port: int) -> None:
    listener = socket.create_server(("127.0.0.1", port), backlog=8192)
    for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        listener.setsockopt(socket.SOL_SOCKET, buffer, 64 * 1024)
    await (await asyncio.start_server(_answer, sock=listener, backlog=8192, limit=1 << 17)).serve_forever()


if __name__ == "__main__":
    name, port, each = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    asyncio.run(_serve(port) if name == "service" else _call(name, port, each))
