"""A reply that is logged as delivered must arrive, so the drain waits for bytes in the kernel too."""

import signal
import socket
import time

import pytest

from tests.support import frames
from tests.support.frames import Peer, words
from tests.support.tls import secured
from tests.support.wire import Wire, eventually, in_background, request

BODY = b"x" * 250_000


class SlowReader:
    """Its socket holds a small part of the reply. In HTTP/2 it answers as it reads, as clients do."""

    def __init__(self, scene, *fields):
        sock = socket.socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        sock.connect(("127.0.0.1", scene.sidecar.port))
        self.wire, self._peer = Wire(sock), None
        if scene.tls:
            secured(self.wire, scene.tls)
        if scene.protocol == "http1":
            self.wire.send(request("GET /", *fields))
        else:
            self._peer = Peer.client(self.wire, (frames.INITIAL_WINDOW, 4 << 20))
            self._peer.send(frames.WINDOW, 0, 0, words(4 << 20)).request()
        in_background(scene.upstream.take().answer, BODY)
        scene.sidecar.event("request", status=200)

    def read_body(self):
        if self._peer is None:
            return self.wire.read_message().body
        body = b""
        while not (got := self._peer.read()).ends:
            body += got.payload if got.kind == frames.DATA else b""
            self._peer.send(frames.WINDOW, 0, 0, words(1))
            time.sleep(0.01)
        return body + got.payload


@pytest.mark.parametrize("fields", [(), ("Connection: close",)])
def test_the_exit_waits_for_a_slow_reader(either_scene, fields):
    scene = either_scene
    sidecar = scene.begin("access_log: true\ndrain: {timeout: 1h}").sidecar
    reader = SlowReader(scene, *fields)
    sidecar.process.terminate()
    time.sleep(1.5)
    assert sidecar.process.poll() is None
    assert reader.read_body() == BODY
    reader.wire.close()
    assert (sidecar.wait(), sidecar.events("cut")) == (0, [])


def test_a_reply_that_is_unread_at_the_end_of_the_drain_is_logged_as_cut(either_scene):
    scene = either_scene
    sidecar = scene.begin("access_log: true\ndrain: {timeout: 100ms}").sidecar
    reader = SlowReader(scene)
    sidecar.process.terminate()
    assert (sidecar.wait(), len(sidecar.events("cut"))) == (0, 1)
    reader.wire.close()


def test_a_slow_reader_that_is_asked_to_leave_keeps_its_reply(scene):
    sidecar = scene.begin("access_log: true").sidecar
    reader = SlowReader(scene)
    sidecar.process.send_signal(signal.SIGUSR1)
    time.sleep(9)  # past the notice and the lingering
    if scene.protocol == "http1":
        reader.wire.send(request())
    assert reader.read_body() == BODY
    reader.wire.close()
    eventually(lambda: sidecar.metric("connections") <= 1)
