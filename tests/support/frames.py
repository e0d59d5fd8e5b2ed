"""One end of an HTTP/2 connection, frame by frame. It does nothing that the test does not ask for."""

import struct
from dataclasses import dataclass

import hpack

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, PRIORITY, RST, SETTINGS, PUSH, PING, GOAWAY, WINDOW, CONTINUATION = range(10)
NO_ERROR, PROTOCOL_ERROR, INTERNAL_ERROR, FLOW_ERROR, _, CLOSED, SIZE_ERROR, REFUSED, CANCEL = range(9)
COMPRESSION_ERROR, CALM = 9, 11
MAX_STREAMS, INITIAL_WINDOW = 3, 4
GRPC = {"content-type": "application/grpc", "te": "trailers"}


def frame(kind, flags=0, stream=0, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


def data_frames(stream, data, end):
    starts = range(0, len(data) or 1, 16384)
    return b"".join(frame(DATA, end and at == starts[-1], stream, data[at : at + 16384]) for at in starts)


def words(*numbers):
    return struct.pack(f">{len(numbers)}I", *numbers)


def settings(*pairs):
    return frame(SETTINGS, payload=b"".join(struct.pack(">HI", *pair) for pair in pairs))


@dataclass
class Frame:
    kind: int
    flags: int
    stream: int
    payload: bytes
    fields: list | None = None

    @property
    def ends(self):
        return self.kind in (DATA, HEADERS) and bool(self.flags & 1)

    @property
    def code(self):
        return int.from_bytes(self.payload[4:8] if self.kind == GOAWAY else self.payload)

    def all(self, name):
        return [value for sent, value in self.fields if sent == name]

    def __getitem__(self, name):
        (value,) = self.all(name)
        return value


class Peer:
    def __init__(self, wire, is_server=False):
        self.is_server = is_server
        self.wire, self.next_id, self.credit = wire, 1, {}
        self.window = 65_535  # that the other end gives each stream at first
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder(1 << 20)

    @classmethod
    def client(cls, wire, *pairs):
        return cls(wire.send(PREFACE + settings(*pairs)))

    @classmethod
    def server(cls, wire, *pairs):
        assert wire.read(len(PREFACE)) == PREFACE
        return cls(wire.send(settings(*pairs)), is_server=True)

    def send(self, *arguments):
        self.wire.send(frame(*arguments))
        return self

    def encoded(self, stream, fields, end=False):
        block = self._encoder.encode(
            list(fields.items()) if isinstance(fields, dict) else fields, huffman=False
        )
        pieces = [block[at : at + 16384] for at in range(0, len(block) or 1, 16384)]
        return b"".join(
            frame(CONTINUATION if n else HEADERS, (end and not n) | 4 * (n == len(pieces) - 1), stream, piece)
            for n, piece in enumerate(pieces)
        )

    def fields(self, stream, fields, end=False):
        self.wire.send(self.encoded(stream, fields, end))
        return self

    def data(self, stream, data, end=False):
        return self.send(DATA, int(end), stream, data)

    def request(self, line="GET /", fields=(), body=None, end=True):
        """Return the id of its stream."""
        stream, self.next_id = self.next_id, self.next_id + 2
        method, path = line.split(" ")
        head = {":method": method, ":scheme": "http", ":authority": "test", ":path": path, **dict(fields)}
        sent = self.encoded(stream, head, end and body is None)
        self.wire.send(sent if body is None else sent + frame(DATA, int(end), stream, body))
        return stream

    def call(self, path="/pkg.Service/Method", fields=(), end=True):
        return self.request(f"POST {path}", GRPC | dict(fields), b"\0\0\0\0\1x", end)

    def reply(self, stream, body=b"ok", status=200):
        return self.fields(stream, {":status": str(status)}).data(stream, body, True)

    def read_any(self):
        length_and_kind, flags, stream = struct.unpack(">IBI", self.wire.read(9))
        got = Frame(length_and_kind & 255, flags, stream, self.wire.read(length_and_kind >> 8))
        if got.kind == HEADERS:
            last = got
            while not last.flags & 4:
                last = self.read_any()
                got.payload += last.payload
            got.fields = [tuple(field) for field in self._decoder.decode(got.payload)]
        elif got.kind == WINDOW:
            self.credit[stream] = self.credit.get(stream, 0) + got.code
        elif got.kind == SETTINGS:
            self.window = dict(struct.iter_unpack(">HI", got.payload)).get(INITIAL_WINDOW, self.window)
        return got

    def read(self, kind=None):
        """The next frame that is not about settings or windows. A server answers the pings on the way."""
        while (got := self.read_any()).kind in (SETTINGS, WINDOW, PING):
            if got.kind == PING and (got.flags or kind == PING or not self.is_server):
                break
            if got.kind == PING:
                self.send(PING, 1, 0, got.payload)
        assert kind in (None, got.kind), got
        return got

    def read_message(self):
        """Its head, with `body` and `trailers`."""
        head = last = self.read(HEADERS)
        head.body, head.trailers = b"", None
        while not last.ends:
            last = self.read()
            assert (last.stream, last.kind in (DATA, HEADERS)) == (head.stream, True), last
            head.body += last.payload if last.kind == DATA else b""
            head.trailers = last.fields and last
        return head

    def read_stop(self):
        """The reset that follows an early reply, once a ping has shown that the reply was read."""
        return self.send(PING, 1, 0, self.read(PING).payload).read(RST)

    def until_quiet(self):
        """All that the sidecar sent before it answered a ping."""
        self.send(PING, 0, 0, b"anything")
        frames = []
        while (got := self.read()).kind != PING or not got.flags:
            frames.append(got)
        return frames
