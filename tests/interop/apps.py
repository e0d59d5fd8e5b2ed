"""One small service, for gunicorn (`wsgi`) and for uvicorn (`asgi`). server.js is its twin."""

import asyncio
import gzip
import hashlib
import time

BIG = bytes(range(256)) * 12_000
TEXT = [("Content-Type", "text/plain")]
PAGES = {
    "/big": (200, [("Content-Length", str(len(BIG)))], [BIG]),
    "/chunked": (200, TEXT, [b"one ", b"two ", b"three"]),
    "/gzip": (200, [("Content-Encoding", "gzip")], [gzip.compress(b"squeezed" * 100, mtime=0)]),
    "/cookies": (200, [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("X-Long", "l" * 9000)], [b"ok"]),
    "/empty": (204, [], []),
    "/redirect": (307, [("Location", "/elsewhere"), ("Content-Length", "0")], []),
    "/refuse": (413, [("Content-Length", "2"), ("Connection", "close")], [b"no"]),
    "/cut": (200, TEXT, [b"one ", None]),
    "/events": (200, [("Content-Type", "text/event-stream")], [b"data: 1\n\n", 0.7, b"data: 2\n\n"]),
    "/slow": (200, TEXT, [0.7, b"late"]),
}


def echo(method, target, header, body):
    return 200, TEXT, [f"{method} {target} {header} {hashlib.sha256(body).hexdigest()}".encode()]


def wsgi(environ, start_response):
    method, header = environ["REQUEST_METHOD"], environ.get("HTTP_X_MY_HEADER")
    page = PAGES.get(environ["PATH_INFO"]) or echo(
        method, environ["RAW_URI"], header, environ["wsgi.input"].read()
    )
    start_response(f"{page[0]} Fine", page[1])
    for piece in page[2] if method != "HEAD" else []:
        if piece is None:
            raise RuntimeError("crashing on purpose")
        if isinstance(piece, float):
            time.sleep(piece)
        else:
            yield piece


async def asgi(scope, receive, send):
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            await send(message | {"type": "websocket.send"})
        return
    page, body = PAGES.get(scope["path"]), b""
    while page is None:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            target = scope["raw_path"] + b"?" + scope["query_string"]
            page = echo(scope["method"], target, dict(scope["headers"]).get(b"x-my-header"), body)
    start = {
        "type": "http.response.start",
        "status": page[0],
        "headers": [(n.encode(), v.encode()) for n, v in page[1]],
    }
    for piece in [*page[2], b""]:
        if piece is None:
            raise RuntimeError("crashing on purpose")
        if isinstance(piece, float):
            await asyncio.sleep(piece)
            continue
        start = start and await send(start)
        await send({"type": "http.response.body", "body": piece, "more_body": bool(piece)})
