"""Flow control, endings, limits, and frames that break the rules."""

import json
import signal
import struct
import time
from contextlib import suppress
from itertools import count

import pytest

from tests.support.frames import (
    CALM,
    CANCEL,
    CLOSED,
    COMPRESSION_ERROR,
    CONTINUATION,
    DATA,
    FLOW_ERROR,
    GOAWAY,
    HEADERS,
    INITIAL_WINDOW,
    MAX_STREAMS,
    NO_ERROR,
    PING,
    PREFACE,
    PRIORITY,
    PROTOCOL_ERROR,
    PUSH,
    REFUSED,
    RST,
    SETTINGS,
    SIZE_ERROR,
    WINDOW,
    Peer,
    frame,
    settings,
    words,
)
from tests.support.wire import eventually, in_background

GET = [(":method", "GET"), (":scheme", "http"), (":path", "/")]
STREAM_WINDOW = 256 * 1024 - 1


def cause_of(answer):
    return int(answer[":status"]), json.loads(answer.body)["cause"]


def fill_window(peer, stream):
    for sent in range(0, STREAM_WINDOW, 16384):
        peer.data(stream, b"x" * min(STREAM_WINDOW - sent, 16384))


def test_padding_priority_continuations_and_trailers_one_byte_at_a_time(start, service):
    caller = Peer(start().connect())
    block = caller.encoded(1, [(":method", "POST"), *GET[1:], ("cookie", "a=1"), ("cookie", "b=2")])[9:]
    caller.wire.drip(
        PREFACE
        + settings()
        + frame(PRIORITY, 0, 9, words(0) + b"\1")
        + frame(0x42, 0, 0, b"unknown")
        + frame(HEADERS, 8 | 32, 1, b"\2" + words(0) + b"\1" + block[:4] + b"\0\0")
        + frame(CONTINUATION, 4, 1, block[4:])
        + frame(DATA, 8, 1, b"\3body\0\0\0")
        + caller.encoded(1, {"x-sum": "1"}, end=True)
    )
    upstream = Peer.server(service.accept())
    seen = upstream.read_message()
    assert (seen.all("cookie"), seen.body, seen.trailers["x-sum"]) == (["a=1", "b=2"], b"body", "1")
    upstream.fields(1, {":status": "103", "link": "</a>"}).fields(
        1, {":status": "200", "big": "x" * 40_000}, True
    )
    assert (caller.read(HEADERS)[":status"], len(caller.read_message()["big"])) == ("103", 40_000)


def test_a_stalled_stream_holds_one_window_and_holds_up_no_other(h2):
    _, caller, upstream = h2(client=[(INITIAL_WINDOW, 10)])
    stalled = caller.request()
    far = upstream.read_message().stream
    upstream.fields(far, {":status": "200"})
    fill_window(upstream, far)
    assert upstream.until_quiet() == []
    assert far not in upstream.credit
    assert [len(got.payload) for got in caller.until_quiet() if got.kind == DATA] == [10]
    caller.request()
    upstream.reply(upstream.read_message().stream)
    assert caller.read_message().body == b"ok"

    caller.send(WINDOW, 0, 0, words(1 << 20)).send(WINDOW, 0, stalled, words(100_000))
    assert sum(len(got.payload) for got in caller.until_quiet()) == 100_000
    upstream.until_quiet()
    assert upstream.credit[far] == 100_010
    upstream.fields(far, {"x-sum": "1"}, True)
    caller.wire.send(settings((INITIAL_WINDOW, 1 << 20)))
    received = 0
    while (got := caller.read()).kind == DATA:
        received += len(got.payload)
    assert (received, got["x-sum"]) == (STREAM_WINDOW - 100_010, "1")


def test_an_early_refusal_arrives_whole_and_stops_the_upload(h2):
    _, caller, upstream = h2()
    stream = caller.request("POST /", body=b"some", end=False)
    far = upstream.read(HEADERS).stream
    upstream.reply(far, b"too large", 413).send(RST, 0, far, words(NO_ERROR))
    assert caller.read_message().body == b"too large"
    assert caller.read_stop().code == NO_ERROR
    assert caller.data(stream, b"on its way").until_quiet() == []


def test_after_an_early_200_the_upload_goes_on(h2):
    sidecar, caller, upstream = h2()
    stream = caller.request("POST /", end=False)
    upstream.reply(upstream.read(HEADERS).stream)
    caller.read_message()
    caller.data(stream, b"rest", True)
    assert upstream.read(DATA).payload == b"rest"
    assert (sidecar.metric("in_flight"), sidecar.metric("failures_total")) == (0, 0)


def test_the_upstream_s_reset_passes_unchanged(h2):
    _, caller, upstream = h2()
    caller.call()
    upstream.send(RST, 0, upstream.read_message().stream, words(CALM))
    assert caller.read(RST).code == CALM


def test_a_reset_with_no_error_passes_after_the_data_before_it(h2):
    sidecar, caller, upstream = h2(client=[(INITIAL_WINDOW, 2)])
    stream = caller.request()
    far = upstream.read_message().stream
    upstream.fields(far, {":status": "200"}).data(far, b"whole").send(RST, 0, far, words(NO_ERROR))
    upstream.until_quiet()
    assert [got.kind for got in caller.until_quiet()] == [HEADERS, DATA]
    assert caller.send(WINDOW, 0, stream, words(9)).read(DATA).payload == b"ole"
    assert (caller.read(RST).code, sidecar.metric("in_flight")) == (NO_ERROR, 0)


def test_the_window_of_a_stream_is_not_round(pair):
    announced = dict(struct.iter_unpack(">HI", Peer.client(pair[0].connect()).read_any().payload))
    assert announced[INITIAL_WINDOW] == STREAM_WINDOW


def test_after_a_goaway_what_was_not_taken_goes_to_a_new_connection(h2, service):
    _, caller, upstream = h2()
    taken, untaken = caller.call(), caller.call()
    first, second = upstream.read_message(), upstream.read_message()
    upstream.send(GOAWAY, 0, 0, words(first.stream, NO_ERROR))
    fresh = Peer.server(service.accept())
    again = fresh.read_message()
    assert (again.body, again["x-request-id"]) == (second.body, second["x-request-id"])
    fresh.reply(again.stream)
    assert caller.read_message().stream == untaken
    upstream.reply(first.stream)
    assert caller.read_message().stream == taken
    assert upstream.read(GOAWAY) and upstream.wire.is_closed()


@pytest.mark.parametrize(("times", "status"), [(10, "200"), (11, "503")])
def test_a_stream_may_be_left_out_of_several_goaways(h2, service, times, status):
    _, caller, upstream = h2()
    caller.request("POST /", body=b"whole")
    for n in range(11):
        upstream = Peer.server(service.accept()) if n else upstream
        seen = upstream.read_message()
        assert seen.body == b"whole"
        if n < times:
            upstream.send(GOAWAY, 0, 0, words(2**31 - 1, NO_ERROR))
            upstream.send(GOAWAY, 0, 0, words(seen.stream - 1, NO_ERROR))
        else:
            upstream.reply(seen.stream)
    assert caller.read_message()[":status"] == status


def test_a_stream_that_is_refused_twice_was_not_sent(h2):
    _, caller, upstream = h2()
    caller.request("POST /")
    for _ in range(2):
        upstream.send(RST, 0, upstream.read_message().stream, words(REFUSED))
    assert cause_of(caller.read_message()) == (503, "connection_refused")


def test_a_stream_that_is_refused_once_then_has_its_whole_limit(h2):
    _, caller, upstream = h2("connect: 500ms")
    caller.request("POST /")
    upstream.send(RST, 0, upstream.read_message().stream, words(REFUSED))
    again = upstream.read_message()
    time.sleep(0.7)
    upstream.reply(again.stream)
    assert caller.read_message().body == b"ok"


def test_a_refusal_after_the_head_does_not_tell_the_caller_that_nothing_was_done(h2):
    _, caller, upstream = h2()
    caller.request("POST /")
    far = upstream.read_message().stream
    upstream.fields(far, {":status": "200", "content-length": "2"}).send(RST, 0, far, words(REFUSED))
    assert cause_of(caller.read_message()) == (502, "connection_lost")


def test_a_lost_connection_resends_only_what_may_be_repeated(h2, service):
    _, caller, upstream = h2()
    caller.request("GET /get"), caller.request("POST /post")
    upstream.read_message(), upstream.read_message()
    upstream.wire.close()
    assert cause_of(caller.read_message()) == (502, "connection_lost")
    fresh = Peer.server(service.accept())
    assert fresh.read_message()[":path"] == "/get"
    assert fresh.until_quiet() == []


def test_a_full_upstream_connection_gets_another_beside_it(h2, service):
    _, caller, upstream = h2(server=[(MAX_STREAMS, 1)])
    caller.request("GET /1"), caller.request("GET /2")
    assert upstream.read_message()[":path"] == "/1"
    assert Peer.server(service.accept()).read_message()[":path"] == "/2"


def test_connections_to_the_upstream_retire_and_end_with_their_caller(h2, service):
    sidecar, caller, upstream = h2("limits: {connection_age: 1s}")
    assert upstream.read(GOAWAY) and upstream.wire.is_closed()
    caller.request()
    fresh = Peer.server(service.accept())
    fresh.read_message()
    caller.wire.close()
    assert (fresh.read(RST).code, fresh.read(GOAWAY).code, fresh.wire.is_closed()) == (CANCEL, NO_ERROR, True)
    assert sidecar.event("failure")["cause"] == "caller_gone"


def test_drain_sends_goaway_and_lets_streams_finish(h2):
    sidecar, caller, upstream = h2("drain: {timeout: 3s}")
    unary, _ = caller.call(), caller.call()
    first, _ = upstream.read_message(), upstream.read_message()
    sidecar.process.send_signal(signal.SIGTERM)
    assert caller.read(GOAWAY).payload == words(2**31 - 1, NO_ERROR)
    on_its_way = caller.request()
    caller.send(PING, 1, 0, caller.read(PING).payload)
    assert caller.read(GOAWAY).payload == words(on_its_way, NO_ERROR)
    upstream.reply(upstream.read_message().stream)
    assert caller.read_message().stream == on_its_way
    caller.request()
    assert caller.read(RST).code == REFUSED
    upstream.reply(first.stream)
    assert caller.read_message().stream == unary
    assert caller.read_message()["grpc-message"].startswith("shutdown")
    assert sidecar.wait() == 0


def test_an_idle_connection_does_not_hold_up_the_exit(h2):
    sidecar, caller, _ = h2("drain: {timeout: 1h}")
    sidecar.process.send_signal(signal.SIGTERM)
    assert (caller.read(GOAWAY).code, sidecar.wait()) == (NO_ERROR, 0)


@pytest.mark.parametrize(
    ("limit", "sent", "code"),
    [("caller_idle", b"", NO_ERROR), ("head_timeout", frame(HEADERS, 0, 3, b"\x82"), CALM)],
)
def test_a_silent_caller_is_not_kept_for_ever(h2, limit, sent, code):
    _, caller, _ = h2(f"limits: {{{limit}: 1s}}")
    caller.wire.send(sent)
    if code == NO_ERROR:
        assert (caller.read(GOAWAY).payload, caller.read().kind) == (words(2**31 - 1, NO_ERROR), PING)
    assert (caller.read(GOAWAY).payload[:8], caller.wire.is_closed()) == (words(1, code), True)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ([*GET, ("X-Deadline-Ms", "1")], 400),
        ([*GET, ("a", "1\r\nb: 2")], 400),
        ([*GET, ("connection", "close")], 400),
        ([*GET, ("content-length", "1")], 400),
        ([*GET, ("content-length", "-1")], 400),
        ([*GET, ("x-deadline-ms", "soon")], 400),
        ([*GET, (":path", "/b")], 400),
        ([*GET, (":status", "200")], 400),
        ([("a", "1"), *GET], 400),
        ([*GET[:2], (":path", "/a b")], 400),
        (GET[1:], 400),
        ([], 400),
        ([*GET, ("cookie", "x" * 70_000)], 431),
    ],
)
def test_a_malformed_request_fails_alone(pair, fields, status):
    caller = Peer.client(pair[0].connect()).fields(1, fields, True)
    assert cause_of(caller.read_message()) == (status, "bad_request")
    is_malformed = status == 400 and ("x-deadline-ms", "soon") not in fields
    assert [(got.kind, got.code) for got in caller.until_quiet()] == [(RST, PROTOCOL_ERROR)] * is_malformed


@pytest.mark.parametrize("ending", ["reset", "reply", "never opened"])
def test_a_stream_that_its_caller_has_closed_takes_no_more(h2, ending):
    _, caller, upstream = h2()
    caller.next_id = 7
    stream, far = caller.request(end=ending != "reset"), upstream.read().stream
    if ending == "reset":
        caller.send(RST, 0, stream, words(CANCEL))
    else:
        upstream.reply(far)
        caller.read_message()
    stream = 5 if ending == "never opened" else stream
    assert caller.data(stream, b"more").read(RST).code == CLOSED
    assert caller.fields(3, GET, True).read(GOAWAY).code == CLOSED


def test_frames_that_crossed_our_own_reset_are_dropped(h2):
    _, caller, upstream = h2()
    stream = caller.request("POST /", end=False)
    upstream.send(RST, 0, upstream.read(HEADERS).stream, words(CANCEL))
    caller.read(RST)
    assert caller.data(stream, b"on its way").fields(stream, {"x-sum": "1"}, True).until_quiet() == []


def test_a_window_that_overflows_ends_its_stream_alone(h2):
    _, caller, _ = h2()
    stream = caller.request()
    assert caller.send(WINDOW, 0, stream, words(2**31 - 1)).read(RST).code == FLOW_ERROR
    assert caller.until_quiet() == []


@pytest.mark.parametrize("flaw", ["short body", "bad trailers", "no time"])
def test_no_flaw_lets_a_caller_flood_the_service_with_resets(h2, flaw):
    sidecar, caller, upstream = h2("concurrency: none\ngrace: 0s")
    fields = {"short body": {"content-length": "9"}, "no time": {"x-deadline-ms": "3"}}.get(flaw, {})
    caller.send(WINDOW, 0, 0, words(1 << 30))
    in_background(lambda: [upstream.read() for _ in count()])
    with suppress(OSError, EOFError):
        for _ in range(40):
            streams = [caller.request("POST /", fields, end=flaw == "no time") for _ in range(200)]
            caller.until_quiet()
            for stream in streams if flaw != "no time" else ():
                caller.data(stream, b"x", True) if flaw == "short body" else caller.fields(stream, GET, True)
            eventually(lambda: not sidecar.metric("in_flight"))
            if sidecar.events("goaway"):
                break
    sidecar.event("goaway")


@pytest.mark.parametrize(
    "send",
    [
        lambda peer, stream: peer.fields(stream, {":status": "2000"}, True),
        lambda peer, stream: peer.data(stream, b"no head"),
        lambda peer, stream: peer.fields(stream, {":status": "200", "content-length": "3"}).data(
            stream, b"1", True
        ),
        lambda peer, stream: peer.send(PUSH, 4, stream, words(2)),
    ],
)
def test_a_malformed_reply_is_a_502(h2, send):
    _, caller, upstream = h2()
    caller.request()
    send(upstream, upstream.read_message().stream)
    assert cause_of(caller.read_message()) == (502, "bad_response")


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (frame(DATA, 0, 0, b"x"), PROTOCOL_ERROR),
        (frame(DATA, 0, 1, b"x"), PROTOCOL_ERROR),
        (frame(HEADERS, 5, 2, b"\x82"), PROTOCOL_ERROR),
        (frame(HEADERS, 5, 0, b"\x82"), PROTOCOL_ERROR),
        (frame(HEADERS, 13, 1, b"\x09\x82"), PROTOCOL_ERROR),
        (frame(HEADERS, 1, 1, b"\x82") + frame(PING, 0, 0, b"8 bytes."), PROTOCOL_ERROR),
        (frame(CONTINUATION, 4, 1), PROTOCOL_ERROR),
        (frame(HEADERS, 37, 1, words(1) + b"\x0f\x82"), PROTOCOL_ERROR),
        (frame(PRIORITY, 0, 1, words(1) + b"\x0f"), PROTOCOL_ERROR),
        (frame(HEADERS, 5, 1, b"\x82\x86\x84\x21"), COMPRESSION_ERROR),
        (frame(HEADERS, 5, 1, b"\x80"), COMPRESSION_ERROR),
        (frame(HEADERS, 5, 1, b"\x00\x01a"), COMPRESSION_ERROR),
        (frame(HEADERS, 0, 1) + frame(CONTINUATION, 0, 1, b"\0" * 16384) * 17, CALM),
        (frame(HEADERS, 5, 1, b"\x40\x01a\x7f\xa1\x1e" + b"x" * 4000 + b"\xbe" * 9000), CALM),
        (frame(0x42, 0, 0, b"x" * 16385), SIZE_ERROR),
        (frame(PING, 0, 0, b"short"), SIZE_ERROR),
        (frame(PING, 0, 1, b"8 bytes."), PROTOCOL_ERROR),
        (frame(SETTINGS, 0, 0, b"odd"), SIZE_ERROR),
        (frame(RST, 0, 1, words(0)), PROTOCOL_ERROR),
        (frame(WINDOW, 0, 0, words(0)), PROTOCOL_ERROR),
        (frame(WINDOW, 0, 0, words(2**31 - 1)), FLOW_ERROR),
        (settings((INITIAL_WINDOW, 2**31)), FLOW_ERROR),
        (settings((5, 1)), PROTOCOL_ERROR),
    ],
    ids=lambda value: value[:14].hex() if isinstance(value, bytes) else None,
)
def test_a_malformed_frame_ends_its_own_connection_only(pair, sent, code):
    bystander, caller = Peer.client(pair[0].connect()), Peer.client(pair[0].connect())
    caller.wire.send(sent)
    assert (caller.read(GOAWAY).code, caller.wire.is_closed()) == (code, True)
    assert bystander.until_quiet() == []


@pytest.mark.parametrize(("end", "frames", "code"), [(True, 1, CLOSED), (False, 17, FLOW_ERROR)])
def test_data_past_the_end_or_the_window_is_a_fault(h2, end, frames, code):
    _, caller, _ = h2(server=[(INITIAL_WINDOW, 0)])
    stream = caller.request("POST /", end=end)
    caller.wire.send(frame(DATA, 0, stream, b"x" * 16384) * frames)
    assert caller.read(GOAWAY).code == code


def test_streams_past_the_limit_are_refused(h2):
    sidecar, caller, _ = h2()
    streams = [caller.request() for _ in range(1001)]
    assert [(got.stream, got.code) for got in caller.until_quiet()] == [(streams[-1], REFUSED)]
    assert sidecar.metric("in_flight") == 1000


def test_a_flood_of_resets_is_told_to_go_and_its_other_streams_finish(h2):
    sidecar, caller, upstream = h2()
    honest, far = caller.request(), upstream.read_message().stream
    flood = [caller.encoded(n, GET, True) + frame(RST, 0, n, words(CANCEL)) for n in range(5, 10_005, 2)]
    caller.wire.send(b"".join(flood))
    (goaway,) = [got for got in caller.until_quiet() if got.kind == GOAWAY]
    assert goaway.code == CALM
    upstream.reply(far)
    assert caller.read_message().stream == honest
    eventually(lambda: not sidecar.metric("in_flight"))
    assert sidecar.metric("failures_total", cause="caller_gone") < 4000
    assert sidecar.metric("requests_total", code="400") == 0
    assert "reset" in sidecar.event("goaway")["detail"]


def test_a_caller_that_provokes_replies_and_reads_none_is_not_read(pair):
    caller = Peer.client(pair[0].connect())
    caller.wire.sock.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(1000):  # 170 MB
            caller.wire.send(frame(PING, 0, 0, b"8 bytes.") * 10_000)
    caller.wire.reset()


def test_data_for_a_caller_that_is_not_reading_does_not_stop_it_being_read(h2):
    """Two sidecars that each stopped reading the other would never start again."""
    _, caller, upstream = h2(client=[(INITIAL_WINDOW, 0)])
    caller.send(WINDOW, 0, 0, words(1 << 30))
    streams = [caller.request() for _ in range(60)]
    for far in [upstream.read_message().stream for _ in streams]:
        fill_window(upstream.fields(far, {":status": "200"}), far)
    upstream.until_quiet()
    caller.wire.send(b"".join(frame(WINDOW, 0, stream, words(STREAM_WINDOW)) for stream in streams))
    eventually(lambda: upstream.until_quiet() == [] and len(upstream.credit) > 1)
    caller.request("GET /heard")
    assert upstream.read_message()[":path"] == "/heard"
    received = 0
    while received < len(streams) * STREAM_WINDOW:
        got = caller.read()
        received += len(got.payload) if got.kind == DATA else 0


def test_streams_in_flight_on_a_side_are_bounded_by_the_limit_on_connections(h2, service):
    sidecar, caller, upstream = h2("limits: {connections: 3}")
    other = Peer.client(sidecar.connect())
    cancelled, _, _ = caller.call(), caller.call(), caller.call()
    _, answered, _ = (upstream.read_message().stream for _ in range(3))
    other.call()
    refusal = other.read_message()
    assert (refusal["grpc-status"], refusal["grpc-message"].split()[0]) == ("14", "overloaded")
    other.until_quiet(), other.request()
    assert cause_of(other.read_message()) == (503, "overloaded")
    assert (service.is_left_alone(), sidecar.metric("in_flight")) == (True, 3)

    upstream.reply(answered)
    caller.read_message()
    caller.send(RST, 0, cancelled, words(CANCEL)).wire.close()
    eventually(lambda: not sidecar.metric("in_flight"))
    streams = [other.call() for _ in range(4)]
    assert {got.stream for got in other.until_quiet() if got.fields} == {streams[3]}
