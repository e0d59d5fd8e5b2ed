"""What happens near `limits.memory`. `bench/memory.py` measures how near the process comes to it."""

import time
from contextlib import suppress
from functools import partial

import pytest

from tests.support import frames
from tests.support.frames import Peer
from tests.support.process import COMMAND
from tests.support.wire import eventually, in_background, request

LIMIT = "limits: {memory: 64MiB}\nconcurrency: none\ntimeout: 1m\n"
COOKIE = {"cookie": "c" * 60_000}


@pytest.fixture
def start(start):
    """A fork would begin with less of the limit taken."""
    return partial(start, command=COMMAND)


def serve(received):
    """`/large` has no end, but waits for its reader as far as the protocol lets it tell."""
    if received.line == "GET /small":
        received.answer()
    elif received.line == "GET /large":
        in_background(received.pour)


def is_served(scene):
    return scene.caller.request("GET /small").result().status == 200


def comes_back(scene):
    scene.sidecar.hang_up(abort=True)
    scene.upstream.close()
    eventually(lambda: scene.sidecar.metric("buffered_bytes") < 100_000)


def test_the_limit_is_the_one_stated_and_follows_a_reload(start, service):
    sidecar = start("limits: {memory: 128Mi}")
    assert sidecar.metric("memory_limit_bytes") == 128 << 20
    sidecar.config.write_text(f"upstream: {service.url}\nlimits: {{memory: 1GB}}")
    eventually(lambda: sidecar.metric("memory_limit_bytes") == 10**9)


def test_large_heads_are_refused_first_and_small_requests_are_still_served(scene):
    scene.upstream.handle = serve
    scene.begin(LIMIT)
    calls = []
    while not any(call.reply.whole for call in calls):
        assert len(calls) < 500, "30 MB of heads were taken in"
        calls.append(scene.caller.request("GET /waits", COOKIE))
        time.sleep(0.002)
    problem = next(call.reply.problem for call in calls if call.reply.whole)
    assert (problem["status"], problem["cause"], problem["outcome"]) == (503, "overloaded", "not_sent")
    assert "memory" in problem["detail"]
    assert (is_served(scene), scene.sidecar.admin("/healthz").status) == (True, 200)
    assert scene.sidecar.metric("buffered_bytes") > 1_000_000
    comes_back(scene)


def stall(scene, count):
    """Downloads that nobody reads."""
    if scene.protocol == "http1":
        for _ in range(count):
            scene.sidecar.send(request("GET /large"))
        return
    peer = Peer.client(scene.sidecar.connect(), (frames.INITIAL_WINDOW, 0))
    for _ in range(count):
        peer.request("GET /large")


def test_stalled_downloads_make_way_for_requests_that_behave(scene):
    scene.upstream.handle = serve
    scene.begin(LIMIT)
    for _ in range(9):
        with suppress(OSError):  # its connection may be refused
            stall(scene, 70)
        time.sleep(0.1)
    eventually(lambda: scene.sidecar.metric("failures_total", cause="overloaded"))
    eventually(lambda: all(is_served(scene) for _ in range(5)))
    for line in scene.sidecar.events("failure"):
        assert line["cause"] == "overloaded"
        assert (line["outcome"] == "not_sent") == (line["status"] == 503)
    assert scene.sidecar.metric("buffered_bytes") < 25_000_000
    comes_back(scene)


def test_a_reply_that_makes_way_is_cut_and_never_looks_whole(start, service):
    def answer(wire):
        wire.read_message()
        wire.send(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(OSError):
            while True:
                wire.send(b"x" * 65536)

    sidecar, callers = start(LIMIT), {}
    while not (cut := sidecar.events("failure", cut=True)):
        assert len(callers) < 900
        name = str(len(callers))
        callers[name] = sidecar.send(f"GET / HTTP/1.0\r\nX-Request-Id: {name}\r\n\r\n".encode())
        with suppress(TimeoutError):  # it may have been refused
            in_background(answer, service.accept(0.1))
    with pytest.raises(ConnectionResetError):
        callers[cut[0]["request_id"]].read_to_end()


def test_heads_that_never_end_are_bounded_too(start, service):
    sidecar = start("limits: {memory: 64MiB, head_timeout: 1m}")
    for _ in range(500):
        with suppress(OSError):
            sidecar.send(b"GET / HTTP/1.1\r\nCookie: " + b"c" * 60_000)
    eventually(lambda: sidecar.metric("failures_total", cause="overloaded") > 100)
    service.answer_always(lambda _: b"HTTP/1.1 204 -\r\n\r\n")
    eventually(lambda: sidecar.ask().status == 204)


def test_windows_shrink_as_streams_grow_in_number_and_a_body_still_arrives_whole(start, service):
    sidecar = start(LIMIT)
    caller = Peer.client(sidecar.connect(), (frames.INITIAL_WINDOW, 1 << 30))
    caller.send(frames.WINDOW, 0, 0, frames.words(1 << 30)).request()
    upstream = Peer.server(service.accept())
    far = upstream.read_message().stream
    upstream.fields(far, {":status": "200"}).wire.send(frames.data_frames(far, b"x" * 50_000, False))
    upstream.until_quiet()
    assert (upstream.window, far in upstream.credit) == (256 * 1024 - 1, False)
    for _ in range(300):
        caller.request()
    eventually(lambda: upstream.until_quiet() is not None and upstream.window == 16 * 1024 - 1)
    assert upstream.credit[far] == 50_000  # or its window would stay below zero for ever
