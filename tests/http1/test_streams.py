"""Streams, tunnels, cuts, and callers that go away."""

import re
import time
from pathlib import Path

import pytest

from tests.support.wire import eventually, in_background, reply, request

EVENTS = (
    b"HTTP/1.1 200 OK\r\nContent-Type: Text/Event-Stream; charset=utf-8\r\nTransfer-Encoding: chunked\r\n\r\n"
)
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
CHUNK = b"2\r\nhi\r\n"
OFFER = ("Connection: keep-alive, Upgrade", "Upgrade: websocket")
SWITCH = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"


def assert_cut(caller):
    with pytest.raises(ConnectionResetError):
        caller.read_to_end()


@pytest.mark.parametrize(("config", "head"), [("", EVENTS), ("stream: true", CHUNKED)])
def test_a_stream_outlives_the_limit_and_only_silence_ends_it(start, service, config, head):
    sidecar = start(f"timeout: 400ms\nidle: 1500ms\n{config}")
    caller = sidecar.send(request())
    upstream = service.take().send(head)
    assert bool(upstream.request.all("X-Deadline-Ms")) is not bool(config)
    assert caller.read_head().head == head
    for _ in range(3):
        assert caller.is_silent(0.6)
        upstream.send(CHUNK)
        assert caller.read(len(CHUNK)) == CHUNK
    assert_cut(caller)
    assert sidecar.event("timeout", cause="idle_timeout", cut=True, limit_ms=1500)["elapsed_ms"] >= 3300
    assert upstream.is_closed()


def test_events_pass_through_two_sidecars_past_their_limits(start, service):
    caller = start("timeout: 500ms", start("timeout: 500ms\nstream: true").url).send(request())
    upstream = service.take().send(EVENTS)
    caller.read_head()
    assert caller.is_silent(0.7)
    upstream.send(CHUNK + b"0\r\n\r\n")
    assert caller.read(12) == CHUNK + b"0\r\n\r\n"


def test_a_stream_with_a_duration_ends_though_it_moves(start, service):
    sidecar = start("stream: 300ms")
    caller = sidecar.send(request())
    in_background(service.take().send(CHUNKED).drip, CHUNK * 10_000)
    assert_cut(caller)
    sidecar.event("timeout", cause="body_timeout", limit_ms=300)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize(
    ("beginning", "mishaps"),
    [
        (CHUNKED + CHUNK, ["stall", "close", "reset", "nonsense"]),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 65537\r\n\r\nhi", ["stall", "close", "reset"]),
        (b"HTTP/1.1 200 OK\r\n\r\nhi", ["stall", "reset"]),
    ],
    ids=["chunked", "sized", "ended by close"],
)
def test_a_cut_reply_never_looks_whole(start, service, version, beginning, mishaps):
    sidecar = start("timeout: 600ms")
    for mishap in mishaps:
        caller = sidecar.send(f"GET / HTTP/{version}\r\nHost: t\r\n\r\n".encode())
        upstream = service.take().send(beginning)
        caller.read_until(b"hi")
        acts = {
            "close": upstream.close,
            "reset": upstream.reset,
            "nonsense": lambda up=upstream: up.send(b"zz\r\n"),
        }
        acts.get(mishap, lambda: None)()
        assert_cut(caller)
    assert sidecar.metric("timeouts_total", cause="body_timeout") == 1
    assert sidecar.metric("failures_total") == len(mishaps) - 1


def test_a_reset_close_behind_the_data_is_still_a_cut(pair):
    for _ in range(20):
        caller = pair[0].send(request())
        pair[1].take().send(b"HTTP/1.1 200 OK\r\n\r\nhi").reset()
        assert_cut(caller)


@pytest.mark.parametrize("beginning", [b"", b"HTTP/1.1 200", reply(b"hello")[:-1]])
def test_a_crash_before_a_small_reply_is_whole_is_a_502(pair, beginning):
    caller = pair[0].send(request())
    pair[1].take().send(beginning).close()
    assert caller.read_message().failure == (502, "connection_lost")


@pytest.mark.parametrize("scheme", ["http", "https", "unix"])
def test_a_tunnel_carries_anything_for_as_long_as_it_moves(start, make_service, scheme):
    service, config = make_service(scheme)
    sidecar = start(f"{config}timeout: 500ms\nidle: 2s", service.url)
    caller = sidecar.send(request("GET /", *OFFER) + b"\r\nearly")
    upstream = service.take()
    assert (upstream.request["Upgrade"], upstream.request["Connection"]) == ("websocket", "Upgrade")
    upstream.send(SWITCH + b"first")
    assert caller.read(len(SWITCH) + 5) == SWITCH + b"first"
    assert upstream.read(7) == b"\r\nearly"
    assert caller.is_silent(0.6)
    message = bytes(range(256)) * 20_000
    for sender, receiver in [(caller, upstream), (upstream, caller)]:
        in_background(sender.send, message)
        assert receiver.read(len(message)) == message
    assert_cut(caller)
    sidecar.event("timeout", cause="idle_timeout", status=101)


@pytest.mark.parametrize("caller_first", [True, False])
def test_each_direction_of_a_tunnel_ends_alone(start, service, caller_first):
    sidecar = start()
    caller = sidecar.send(request("POST /exec", *OFFER, body=b"{}"))
    upstream = service.take().send(SWITCH)
    caller.read_head()
    first, second = (caller, upstream) if caller_first else (upstream, caller)
    first.send(b"question").half_close()
    assert second.read_to_end() == b"question"
    second.send(b"answer").half_close()
    assert first.read_to_end() == b"answer"
    eventually(lambda: sidecar.metric("requests_total", code="101") == 1)
    assert sidecar.metric("failures_total") == sidecar.metric("connections") == 0


def test_connect_is_the_services_to_answer(pair):
    caller = pair[0].send(request("CONNECT elsewhere.test:443"))
    upstream = pair[1].take().send(b"HTTP/1.1 200 OK\r\n\r\n")
    assert caller.read_head().lines == ["HTTP/1.1 200 OK"]
    caller.send(b"ping")
    assert upstream.read(4) == b"ping"


def test_a_half_close_is_passed_on_and_the_answer_relayed(pair):
    caller = pair[0].send(request("POST /", body=b"x"))
    caller.half_close()
    upstream = pair[1].take()
    assert upstream.read_to_end() == b""
    upstream.send(reply())
    assert caller.read_message().body == b"ok"
    assert caller.is_closed()


def test_a_half_close_is_not_passed_on_under_a_fixed_concurrency(start, service):
    caller = start("concurrency: 1", service.url).send(request())
    caller.half_close()
    upstream = service.take()
    assert upstream.is_silent()
    upstream.send(reply())
    assert caller.read_message().body == b"ok"


def test_a_half_close_waits_for_the_pipeline(pair):
    caller = pair[0].send(request("GET /1") + request("GET /2"))
    caller.half_close()
    upstream = pair[1].take()
    assert upstream.is_silent()
    upstream.send(reply(b"1")).read_message()
    assert upstream.read_to_end() == b""
    upstream.send(reply(b"2"))
    assert [caller.read_message().body for _ in range(2)] == [b"1", b"2"]


@pytest.mark.parametrize("service_closes", [True, False])
@pytest.mark.parametrize("leave", ["close", "reset"])
def test_a_caller_that_hangs_up_is_never_a_timeout_a_502_or_resent(start, service, leave, service_closes):
    sidecar = start("timeout: 1s")
    caller = sidecar.send(request())
    upstream = service.take().send(reply())
    caller.read_message()
    caller.send(request())
    upstream.read_message()
    getattr(caller, leave)()
    assert upstream.is_closed()
    if service_closes:
        upstream.close()
    sidecar.event("failure", cause="caller_gone")
    assert (sidecar.metric("failures_total"), sidecar.metric("timeouts_total")) == (1, 0)
    assert service.is_left_alone()


def test_a_caller_that_leaves_a_stream_frees_the_service(start, service):
    sidecar = start()
    caller = sidecar.send(request())
    upstream = service.take().send(EVENTS)
    caller.read_head()
    caller.close()
    with pytest.raises(ConnectionError):
        upstream.drip(CHUNK * 1000)
    sidecar.event("failure", cause="caller_gone", status=200)


def test_over_tls_a_half_close_is_not_passed_on(start, make_service):
    service, config = make_service("https")
    caller = start(config, service.url).send(request())
    caller.half_close()
    upstream = service.take()
    assert upstream.is_silent()
    upstream.send(reply())
    assert caller.read_message().body == b"ok"


def peak_bytes(sidecar):
    return (
        int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{sidecar.process.pid}/status").read_text())[0]) * 1024
    )


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads /proc")
@pytest.mark.parametrize("direction", ["upload", "download", "pipeline"])
def test_a_peer_that_does_not_read_stops_its_sender(start, service, direction):
    def flood(sender):
        for _ in range(200):
            sender.send(block)
            progress.append(1)

    sidecar = start()
    block, progress, before_bytes = b"x" * 1_000_000, [], peak_bytes(sidecar)
    if direction == "upload":
        sender, receiver = sidecar.send(request("POST /", "Content-Length: 200000000")), service.accept()
    elif direction == "download":
        receiver = sidecar.send(request())
        sender = service.take().send(b"HTTP/1.1 200 OK\r\nContent-Length: 200000000\r\n\r\n")
    else:
        block, sender, receiver = request("GET /", "Pad: " + "p" * 1000) * 1000, sidecar.connect(), None
    flooding = in_background(flood, sender)
    time.sleep(1)
    assert len(progress) < 100
    if receiver:
        receiver.read_head()
        assert all(receiver.read(len(block)) == block for _ in range(200))
        flooding.result()
    assert peak_bytes(sidecar) - before_bytes < 20_000_000  # not a target: proof that it did not buffer


def test_a_caller_that_does_not_read_is_blamed_and_cut(start, service):
    sidecar = start("timeout: 1s")
    caller = sidecar.send(request())
    in_background(service.take().send, reply(b"x" * 50_000_000))
    sidecar.event("timeout", cause="slow_caller", cut=True)
    assert_cut(caller)
