"""A caller with one interface for both versions of HTTP, so that a scenario is written once."""

import json
import queue
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from tests.support import frames
from tests.support.frames import Peer, words
from tests.support.wire import PATIENCE_S, in_background, request

LARGE_WINDOW = 1 << 30


@dataclass
class Reply:
    """As much of it as has come. `whole` is None until it ends, and False if it was cut."""

    status: int = 0
    fields: dict = field(default_factory=dict)
    body: bytes = b""
    whole: bool | None = None
    took_s: float = 0.0

    @property
    def problem(self):
        """Empty unless it is the sidecar's own."""
        ours = self.whole and self.fields.get("content-type") == "application/problem+json"
        return json.loads(self.body) if ours else {}


class Call:
    """One request. A thread fills in its `reply`."""

    def __init__(self):
        self.reply, self._began_at, self._ended = Reply(), time.monotonic(), threading.Event()

    def end(self, whole):
        if not self._ended.is_set():
            self.reply.whole, self.reply.took_s = whole, time.monotonic() - self._began_at
            self._ended.set()

    def result(self):
        assert self._ended.wait(PATIENCE_S), f"the reply never ended: {self.reply}"
        return self.reply


class _Http1Call(Call):
    def __init__(self, wire, line, fields, body, end):
        super().__init__()
        self._wire, lines = wire, [f"{name}: {value}" for name, value in fields.items()]
        if end:
            wire.send(request(line, *lines, body=body))
        else:
            wire.send(request(line, *lines, "Transfer-Encoding: chunked"))
            self.send(body)
        in_background(self._read)

    def send(self, data, end=False):
        self._wire.send(b"%x\r\n%s\r\n" % (len(data), data) * bool(data) + b"0\r\n\r\n" * end)

    def cancel(self):
        self._wire.abort()

    def _read(self):
        wire, reply = self._wire, self.reply
        try:
            while (head := wire.read_head()).status < 200:
                pass
            pairs = (line.partition(":") for line in head.lines[1:])
            reply.fields, reply.status = (
                {name.lower(): value.strip() for name, _, value in pairs},
                head.status,
            )
            if "transfer-encoding" in reply.fields:
                while size := int(wire.read_until(b"\r\n"), 16):
                    reply.body += wire.read(size + 2)[:-2]
                wire.read_until(b"\r\n")
            elif "content-length" in reply.fields:
                while left := int(reply.fields["content-length"]) - len(reply.body):
                    reply.body += wire.read_some(left)
            else:
                reply.body = wire.read_to_end()
        except (OSError, EOFError) as error:
            if not isinstance(error, TimeoutError):
                self.end(False)
        else:
            self.end(True)


class Http1Caller:
    """Each request has its own connection."""

    def __init__(self, connect, authority=None):
        """With an `authority`, requests are calls to that host by way of a proxy."""
        self._connect, self._origin = connect, f"http://{authority}" if authority else ""

    def request(self, line="GET /", fields=(), body=b"", end=True):
        line = line.replace(" ", f" {self._origin}")
        return _Http1Call(self._connect(), line, dict(fields), body, end)


class _Http2Call(Call):
    def __init__(self, outbox, stream):
        super().__init__()
        self._outbox, self._stream = outbox, stream

    def send(self, data, end=False):
        self._outbox.put(frames.data_frames(self._stream, data, end))

    def cancel(self):
        self._outbox.put(frames.frame(frames.RST, 0, self._stream, words(frames.CANCEL)))


class Http2Caller:
    """All requests share one connection. A body must fit in the sidecar's window."""

    def __init__(self, connect, authority=None):
        self.goaways, self._authority = [], authority or "test"
        self._peer = Peer.client(connect(), (frames.INITIAL_WINDOW, LARGE_WINDOW))
        self._peer.send(frames.WINDOW, 0, 0, words(LARGE_WINDOW))
        self._calls, self._outbox, self._lock = {}, queue.SimpleQueue(), threading.Lock()
        self._has_ended = False
        in_background(self._read)
        in_background(lambda: [self._peer.wire.send(data) for data in iter(self._outbox.get, None)])

    def request(self, line="GET /", fields=(), body=b"", end=True):
        method, path = line.split(" ")
        head = {":method": method, ":scheme": "http", ":authority": self._authority, ":path": path}
        head |= {name.lower(): str(value) for name, value in dict(fields).items()}
        with self._lock:
            stream = 2 * len(self._calls) + 1
            call = self._calls[stream] = _Http2Call(self._outbox, stream)
            sent = self._peer.encoded(stream, head, end and not body)
            self._outbox.put(sent + (frames.data_frames(stream, body, end) if body else b""))
            if self._has_ended:
                call.end(False)
        return call

    def _read(self):
        with suppress(OSError, EOFError):
            while True:
                self._take(self._peer.read())
        self._outbox.put(None)
        with self._lock:
            self._has_ended = True
        for call in list(self._calls.values()):
            call.end(False)

    def _take(self, got):
        if got.kind == frames.PING:
            self._outbox.put(frames.frame(frames.PING, 1, 0, got.payload))
        elif got.kind == frames.GOAWAY:
            self.goaways.append(got.code)
        else:
            call = self._calls[got.stream]
            if got.kind == frames.DATA:
                call.reply.body += got.payload
            elif got.kind == frames.HEADERS and not dict(got.fields).get(":status", "").startswith("1"):
                call.reply.fields |= got.fields
                call.reply.status = int(call.reply.fields[":status"])
            if got.ends or got.kind == frames.RST:
                call.end(got.ends)


CALLERS = {"http1": Http1Caller, "http2": Http2Caller}
