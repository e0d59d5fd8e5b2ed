"""Raw sockets, so that a test plays both the caller and the service, byte for byte."""

import json
import os
import random
import re
import socket
import struct
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice

PATIENCE_S = 15


def eventually(probe, what="the condition"):
    """Return the probe's first true result."""
    gives_up_at = time.monotonic() + PATIENCE_S
    while not (result := probe()):
        assert time.monotonic() < gives_up_at, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def in_background(work, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _own_ports():
    """Below those that the kernel hands out, and shared with no other worker."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(20_000 + worker, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
    random.Random().shuffle(ports)  # for two runs at once
    return cycle(ports)


_PORTS = _own_ports()


def free_port():
    """It stays free until the test uses it."""
    for port in islice(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def request(line="GET /", *fields, body=b""):
    length = [f"Content-Length: {len(body)}"] if body else []
    return "\r\n".join([f"{line} HTTP/1.1", "Host: test", *fields, *length, "", ""]).encode("latin-1") + body


def reply(body=b"ok", *fields, status="200 OK"):
    lines = [f"HTTP/1.1 {status}", *fields, f"Content-Length: {len(body)}", "", ""]
    return "\r\n".join(lines).encode("latin-1") + body


@dataclass
class Message:
    head: bytes
    body: bytes = b""

    @property
    def lines(self):
        return self.head.decode("latin-1").split("\r\n")[:-2]

    @property
    def status(self):
        return int(self.head[9:12])

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def failure(self):
        return self.status, self.json["cause"]

    def all(self, name):
        fields = (line.partition(":") for line in self.lines[1:])
        return [value.strip(" \t") for sent, _, value in fields if sent.lower() == name.lower()]

    def __getitem__(self, name):
        (value,) = self.all(name)
        return value


class Wire:
    def __init__(self, sock):
        sock.settimeout(PATIENCE_S)
        self.sock, self._buffer, self._reading = sock, bytearray(), threading.Lock()

    def send(self, data):
        self.sock.sendall(data)
        return self

    def drip(self, data, pause_s=0.001):
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in data:
            self.sock.sendall(bytes([byte]))
            time.sleep(pause_s)

    def _fill(self):
        with self._reading:
            data = self.sock.recv(1 << 20)
        self._buffer += data
        return bool(data)

    def read(self, size):
        while len(self._buffer) < size:
            if not self._fill():
                raise EOFError(bytes(self._buffer[:200]))
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def read_until(self, ending):
        while ending not in self._buffer:
            if not self._fill():
                raise EOFError(bytes(self._buffer[:200]))
        return self.read(self._buffer.index(ending) + len(ending))

    def read_to_end(self):
        while self._fill():
            pass
        return self.read(len(self._buffer))

    def read_head(self):
        return Message(self.read_until(b"\r\n\r\n"))

    def read_some(self, most):
        return self.read(min(most, len(self._buffer)) or 1)

    def read_message(self):
        return self.read_body(self.read_head())

    def read_body(self, message):
        if message.all("Transfer-Encoding"):
            chunks = []
            while size := int(re.match(rb"\w+", self.read_until(b"\r\n"))[0], 16):
                chunks.append(self.read(size + 2)[:-2])
            while self.read_until(b"\r\n") != b"\r\n":
                pass
            message.body = b"".join(chunks)
        elif message.all("Content-Length"):
            message.body = self.read(int(message["Content-Length"]))
        return message

    def is_silent(self, seconds=0.2):
        """Nothing comes, not even the end."""
        self.sock.settimeout(seconds)
        try:
            return not self._buffer and self._fill() is None
        except TimeoutError:
            return True
        finally:
            self.sock.settimeout(PATIENCE_S)

    def is_closed(self):
        """Wait for the end, orderly or not, with nothing before it."""
        try:
            return self.read_to_end() == b""
        except ConnectionError:
            return not self._buffer

    def half_close(self):
        self.sock.shutdown(socket.SHUT_WR)

    def close(self):
        self.sock.close()

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()

    def abort(self):
        """A reset, even while another thread is reading."""
        with suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.sock.shutdown(socket.SHUT_RD)
        with self._reading:  # or the reader would keep the socket open
            self.sock.close()


def connect(port, host="127.0.0.1", source=None):
    return Wire(socket.create_connection((host, port), PATIENCE_S, source and (source, 0)))


class Service:
    """A listening socket. The test accepts each connection, and plays it."""

    def __init__(self, address=("127.0.0.1", 0), family=socket.AF_INET, tls=None, backlog=1024):
        self.sock = socket.create_server(address, family=family, backlog=backlog)
        self.port = None if family == socket.AF_UNIX else self.sock.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}" if self.port else f"unix:{address}"
        self._tls, self._accepted = tls, []

    def accept(self, patience_s=PATIENCE_S):
        self.sock.settimeout(patience_s)
        sock = self.sock.accept()[0]
        sock.settimeout(PATIENCE_S)
        if self.port:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wire = Wire(self._tls.wrap_socket(sock, server_side=True) if self._tls else sock)
        self._accepted.append(wire)
        return wire

    def take(self):
        """A new connection, whose first request has been read and is its `request`."""
        wire = self.accept()
        wire.request = wire.read_message()
        return wire

    def is_left_alone(self):
        try:
            return not self.accept(0.2)
        except TimeoutError:
            return True

    def answer_always(self, answer):
        """In the background, each request on each connection gets `answer(request)`."""

        def serve(wire):
            while True:
                wire.send(answer(wire.read_message()))

        def accept():
            while True:
                in_background(serve, self.accept(60))

        in_background(accept)

    def hang_up(self):
        while self._accepted:
            self._accepted.pop().close()

    def close(self):
        self.hang_up()
        self.sock.close()
