"""An upstream with one interface for both versions of HTTP, so that a scenario is written once."""

import queue
import socket
import threading
import time
from contextlib import closing, suppress

from tests.support import frames
from tests.support.frames import Peer, words
from tests.support.tls_socket import TlsSocket
from tests.support.wire import PATIENCE_S, Wire, in_background


class Received:
    """A request, from when its head has come. The test decides what becomes of it."""

    def __init__(self, wire, line, fields):
        self.wire, self.line, self.fields = wire, line, fields
        self.body, self.ended = b"", threading.Event()
        self.cancelled = threading.Event()  # its stream was reset or, in HTTP/1.1, its connection has ended

    def read_body(self):
        assert self.ended.wait(PATIENCE_S), "the request never ended"
        return self.body

    def answer(self, body=b"ok", status=200, fields=()):
        return self.head(status, {"content-length": len(body), **dict(fields)}).data(body, end=True)

    def close(self):
        """Its whole connection."""
        with suppress(OSError):
            self.wire.sock.shutdown(socket.SHUT_RDWR)

    def reset(self):
        """Its whole connection."""
        self.wire.abort()


class _Http1Received(Received):
    def head(self, status=200, fields=()):
        fields = dict(fields)
        self._chunked = "content-length" not in fields and status >= 200
        lines = [f"HTTP/1.1 {status} -", *(f"{name}: {value}" for name, value in fields.items())]
        self._send("\r\n".join([*lines, *["Transfer-Encoding: chunked"] * self._chunked, "", ""]).encode())
        return self

    def data(self, data, end=False):
        if self._chunked:
            data = b"%x\r\n%s\r\n" % (len(data), data) * bool(data) + b"0\r\n\r\n" * end
        self._send(data)
        return self

    def pour(self):
        """A reply with no end."""
        self.head(200, {"content-length": 1 << 40})
        while True:
            self.wire.send(b"x" * 65536)

    def _send(self, data):
        with suppress(OSError):
            self.wire.send(data)


class _Http2Received(Received):
    def __init__(self, connection, head):
        fields = dict(head.fields)
        super().__init__(connection.peer.wire, f"{fields[':method']} {fields[':path']}", fields)
        self._connection, self._stream = connection, head.stream

    def head(self, status=200, fields=()):
        head = {":status": str(status)} | {name: str(value) for name, value in dict(fields).items()}
        with self._connection.lock:
            self._connection.send(self._connection.peer.encoded(self._stream, head))
        return self

    def data(self, data, end=False):
        self._connection.send(frames.data_frames(self._stream, data, end))
        return self

    def pour(self):
        """A reply with no end, as far as its first window goes."""
        self.head().data(b"x" * self._connection.peer.window)

    def grpc_error(self, code, fields=()):
        """A reply of trailers alone."""
        head = {
            ":status": "200",
            "content-type": "application/grpc",
            "grpc-status": str(code),
            **dict(fields),
        }
        with self._connection.lock:
            self._connection.send(self._connection.peer.encoded(self._stream, head, True))

    def reset_stream(self, code):
        self._connection.send(frames.frame(frames.RST, 0, self._stream, words(code)))

    def refuse(self):
        self.reset_stream(frames.REFUSED)

    def go_away(self, taken=False):
        """Later streams of its connection are ignored."""
        last = self._connection.last_taken = self._stream if taken else max(self._stream - 2, 0)
        self._connection.send(frames.frame(frames.GOAWAY, 0, 0, words(last, frames.NO_ERROR)))


class _Http2Connection:
    def __init__(self, wire):
        self.peer, self.lock, self.last_taken = Peer.server(wire), threading.RLock(), 2**31
        self.send(frames.settings((frames.INITIAL_WINDOW, 1 << 30)))
        self.send(frames.frame(frames.WINDOW, 0, 0, words(1 << 30)))

    def send(self, data):
        with self.lock, suppress(OSError):
            self.peer.wire.send(data)


def _serve_http1(wire, handle):
    while True:
        head = wire.read_head()
        pairs = (line.partition(":") for line in head.lines[1:])
        fields = {name.lower(): value.strip() for name, _, value in pairs}
        received = _Http1Received(wire, head.lines[0].removesuffix(" HTTP/1.1"), fields)
        wire.cancelled = received.cancelled
        handle(received)
        received.body = wire.read_body(head).body
        received.ended.set()


def _serve_http2(wire, handle):
    connection, streams = _Http2Connection(wire), {}
    while True:
        got = connection.peer.read_any()
        if got.kind == frames.PING:
            connection.send(frames.frame(frames.PING, 1, 0, got.payload))
        elif got.kind == frames.HEADERS and got.stream not in streams and got.stream <= connection.last_taken:
            streams[got.stream] = _Http2Received(connection, got)
            handle(streams[got.stream])
        if got.kind != frames.WINDOW and (received := streams.get(got.stream)):
            received.body += got.payload if got.kind == frames.DATA else b""
            if got.ends:
                received.ended.set()
            if got.kind == frames.RST:
                received.cancelled.set()


class Upstream:
    """Each request goes to `handle`, on its connection's thread. By default it waits there for `take`."""

    def __init__(self, protocol, host="127.0.0.1", port=0, tls=None):
        self.tls = tls  # a server's context
        self._inbox, self._wires, self._restarting = queue.SimpleQueue(), [], threading.Lock()
        self._serve = {"http1": _serve_http1, "http2": _serve_http2}[protocol]
        self.handle = self._inbox.put
        # It keeps the port while nothing listens, so that no other test can take it.
        self._placeholder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._placeholder.bind((host, port))
        self._address = self._placeholder.getsockname()[:2]
        self.port = self._address[1]
        self.url = f"http{'s' * bool(tls)}://{f'[{host}]' if ':' in host else host}:{self._address[1]}"
        self.listen()

    def listen(self):
        self._listener = socket.create_server(self._address, family=self._placeholder.family, backlog=1024)
        in_background(self._accept, self._listener)

    def stop_listening(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # which wakes the thread that is accepting
        self._listener.close()

    def restart(self, meanwhile, down_s):
        with self._restarting:
            self.stop_listening()
            meanwhile()
            time.sleep(down_s)
            if self._placeholder.fileno() >= 0:
                self.listen()

    def _accept(self, listener):
        while True:
            sock, peer = listener.accept()
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wire = Wire(sock)
            wire.peer_host = peer[0]
            self._wires.append(wire)
            in_background(self._serve_until_closed, wire)

    def _serve_until_closed(self, wire):
        wire.cancelled = threading.Event()
        try:
            if self.tls:
                wire.sock = TlsSocket(wire.sock, self.tls, server_side=True)
                wire.sock.shake().sendall(b"")
            with closing(wire.sock):
                self._serve(wire, lambda received: self.handle(received))
        finally:
            wire.cancelled.set()

    def take(self):
        return self._inbox.get(timeout=PATIENCE_S)

    def is_left_alone(self):
        try:
            return not self._inbox.get(timeout=0.2)
        except queue.Empty:
            return True

    def close(self):
        self.stop_listening()
        self._placeholder.close()
        for wire in self._wires:
            wire.abort()
