"""Peers that go silent without closing anything."""

import ctypes
import socket
import struct

import pytest

from tests.support import frames
from tests.support.frames import Peer
from tests.support.process import patched
from tests.support.wire import PATIENCE_S, eventually

SO_ATTACH_FILTER = 26
IMPATIENT = patched("""
    from sidecar.net import sockets
    sockets.QUIET_S = sockets.PROBE_EVERY_S = 1
    sockets.VANISHED_AFTER_S = 3
""")


def vanish(sock):
    """Its kernel drops all that comes, and so acknowledges nothing."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    sock.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop_all)))


@pytest.mark.parametrize("has_events", [False, True])
def test_a_caller_that_vanishes_from_a_stream_is_found(scene, has_events):
    scene.begin(command=IMPATIENT)
    wire = scene.sidecar.connect()
    call = type(scene.caller)(lambda: wire).request()
    stream = scene.upstream.take().head(200, {"content-type": "text/event-stream"})
    eventually(lambda: call.reply.status)
    vanish(wire.sock)
    stream.data(b"data: 1\n\n" * has_events)
    assert scene.sidecar.event("failure", cause="caller_gone")["elapsed_ms"] > 2000
    assert stream.cancelled.wait(PATIENCE_S) or stream.wire.cancelled.is_set()


def test_a_caller_that_only_stops_reading_has_not_vanished(start, service):
    sidecar = start("timeout: 1m", command=IMPATIENT)
    caller, upstream = sidecar.send(b"GET / HTTP/1.0\r\n\r\n"), service.take()
    upstream.sock.settimeout(7)
    with pytest.raises(TimeoutError):
        upstream.send(b"HTTP/1.1 200 OK\r\n\r\n" + b"x" * 100_000_000)
    assert (sidecar.metric("in_flight"), caller.read_head().status) == (1, 200)


# Only HTTP/2 uses a connection again after a timeout on it.


@pytest.fixture
def timed_out(start, service):
    sidecar = start("routes: {/short: 300ms}\nconcurrency: none")
    caller = Peer.client(sidecar.connect())
    caller.request("GET /short")
    upstream = Peer.server(service.accept())
    upstream.read_message()
    assert caller.read_message()[":status"] == "504"
    return sidecar, caller, upstream


def test_a_connection_that_answers_no_ping_gets_no_more_requests(timed_out, service):
    sidecar, caller, dead = timed_out
    dead.read(frames.PING)
    sidecar.event("dead_connection")
    caller.request()
    upstream = Peer.server(service.accept())
    upstream.reply(upstream.read_message().stream)
    assert caller.read_message().body == b"ok"


def test_one_that_answers_is_kept_and_gets_no_second_ping_before_a_reply(timed_out, service):
    sidecar, caller, upstream = timed_out
    upstream.send(frames.PING, 1, 0, upstream.read(frames.PING).payload)
    assert upstream.wire.is_silent(2)
    caller.request("GET /short")
    upstream.read_message()
    probe = upstream.read_any()
    assert (probe.kind, probe.flags) == (frames.SETTINGS, 0)
    upstream.send(frames.SETTINGS, 1)
    assert (upstream.wire.is_silent(2), sidecar.events("dead_connection")) == (True, [])
