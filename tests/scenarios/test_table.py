"""One table of what can happen to a request. Both versions of HTTP must give the same result for each row."""

import time
from typing import NamedTuple

import pytest

from tests.support.wire import eventually

CUT, GONE = "cut", "gone"
TIMEOUTS = ("_timeout", "deadline_expired", "slow_caller")
ENVOY = "x-envoy-expected-rq-timeout-ms"


class Expected(NamedTuple):
    status: int | str  # or CUT, or GONE if the caller has left
    cause: str | None = None
    outcome: str | None = None
    limit: tuple[int, str] | None = None  # of a timeout: its milliseconds and its source
    late: int = 0
    abandoned: int = 0


TABLE = []


def row(config, *expected, **counts):
    """Adds a function that plays both ends, and returns its call."""

    def add(play):
        TABLE.append(pytest.param(config, play, Expected(*expected, **counts), id=play.__name__))
        return play

    return add


def trickle(send, seconds, piece=b"x"):
    for _ in range(round(seconds * 10)):
        time.sleep(0.1)
        send(piece)


# Replies


@row("", 200)
def an_answer(scene):
    call, received = scene.send("POST /", body=b"question")
    received.answer(received.read_body())
    assert call.result().body == b"question"
    return call


@row("", 504)
def the_upstreams_own_504(scene):
    call, received = scene.send()
    received.answer(status=504)
    return call


# Limits


@row("timeout: 300ms", 504, "response_timeout", "unknown", (300, "default"), late=1)
def a_late_answer(scene):
    call, received = scene.send()
    call.result()
    received.answer()
    return call


@row("timeout: 300ms\ngrace: 50ms", 504, "response_timeout", "unknown", (300, "default"), abandoned=1)
def no_answer(scene):
    return scene.caller.request()


@row("grace: 0s", 504, "response_timeout", "unknown", (300, "caller"), abandoned=1)
def no_answer_within_the_callers_budget(scene):
    return scene.caller.request(fields={"x-deadline-ms": 300})


@row("", 504, "deadline_expired", "not_sent", (0, "caller"))
def a_spent_budget(scene):
    call = scene.caller.request("POST /", {"x-deadline-ms": 0}, b"x")
    assert scene.upstream.is_left_alone()
    return call


@row("", 400, "bad_request", "not_sent")
def a_malformed_budget(scene):
    return scene.caller.request(fields={"x-deadline-ms": "soon"})


@row("timeout: 400ms", 408, "slow_caller", "unknown", (400, "default"))
def a_body_that_is_withheld(scene):
    return scene.caller.request("POST /", body=b"x", end=False)


@row("timeout: 400ms\ngrace: 0s", 504, "response_timeout", "unknown", (400, "default"), abandoned=1)
def silence_while_the_caller_waits_for_100_continue(scene):
    return scene.caller.request("POST /", {"expect": "100-continue"}, end=False)


@row("timeout: 500ms", 408, "slow_caller", "unknown", (500, "default"))
def a_body_that_is_withheld_after_100_continue(scene):
    call, received = scene.send("POST /", {"expect": "100-continue"}, end=False)
    received.head(100)
    return call


@row("timeout: 1500ms", 504, "body_timeout", "unknown", (1500, "default"))
def a_small_reply_that_stalls(scene):
    call, received = scene.send()
    received.head(fields={"content-length": 9}).data(b"some")
    return call


@row("timeout: 400ms", CUT, "body_timeout", "unknown", (400, "default"))
def a_reply_of_unknown_length_that_stalls(scene):
    call, received = scene.send()
    received.head().data(b"some")
    assert call.result().body == b"some"
    assert "`stream`" not in scene.sidecar.event("timeout")["detail"]
    return call


@row("", 200)
def a_small_reply_that_keeps_arriving_is_not_held_for_long(scene):
    call, received = scene.send()
    received.head(fields={"content-length": 200})
    sent = 0
    while not call.reply.body:
        sent += 1
        assert sent < 100
        trickle(received.data, 0.1)
    received.data(b"x" * (200 - sent), end=True)
    assert call.result().body == b"x" * 200
    return call


# Streams


def _outlives_the_limit(content_type):
    def play(scene):
        call, received = scene.send(fields={"x-deadline-ms": 450})
        trickle(received.head(fields={"content-type": content_type}).data, 0.7)
        received.data(b"", end=True)
        return call

    play.__name__ = content_type
    return play


for endless in (
    "text/event-stream",
    "application/json;stream=watch",
    'application/vnd.kubernetes.protobuf; charset=utf-8; Stream="watch"',
    "multipart/x-mixed-replace; boundary=frame",
):
    row("timeout: 500ms", 200)(_outlives_the_limit(endless))


@row("timeout: 800ms", CUT, "body_timeout", "unknown", (800, "default"))
def ndjson_is_cut_and_the_log_names_the_fix(scene):
    call, received = scene.send()
    trickle(received.head(fields={"content-type": "application/x-ndjson"}).data, 0.8, b"{}\n")
    assert "`stream`" in scene.sidecar.event("timeout")["detail"]
    return call


@row("idle: 300ms", CUT, "idle_timeout", "unknown", (300, "default"))
def a_stream_that_falls_silent(scene):
    call, received = scene.send()
    received.head(fields={"content-type": "text/event-stream"})
    return call


# Envoy's header runs from the request's end to the reply's head


@row("grace: 0s", 504, "response_timeout", "unknown", (300, "caller"), abandoned=1)
def no_answer_within_envoys_limit(scene):
    call, received = scene.send(fields={ENVOY: 300})
    assert int(received.fields[ENVOY]) <= 290
    return call


@row("upload: 10m", 200)
def an_upload_that_outlasts_envoys_limit(scene):
    call, received = scene.send("POST /", {ENVOY: 500}, end=False)
    assert (received.fields[ENVOY], int(received.fields["x-deadline-ms"]) > 600_000) == ("490", True)
    trickle(call.send, 0.7)
    call.send(b"", end=True)
    received.answer(received.read_body())
    return call


@row("grace: 0s", 504, "response_timeout", "unknown", (300, "caller"), abandoned=1)
def no_answer_within_envoys_limit_after_a_long_upload(scene):
    call, _ = scene.send("POST /", {ENVOY: 300}, end=False)
    trickle(call.send, 0.7)
    call.send(b"", end=True)
    assert call.result().took_s >= 1.0
    return call


@row("", 200)
def a_download_that_outlasts_envoys_limit(scene):
    call, received = scene.send(fields={ENVOY: 500})
    assert int(received.fields["x-deadline-ms"]) > 20_000
    trickle(received.head().data, 0.7)
    received.data(b"", end=True)
    return call


# Upstreams that fail


@row("", 503, "connection_refused", "not_sent")
def nobody_listens(scene):
    scene.upstream.stop_listening()
    return scene.caller.request("POST /", body=b"x")


@row("", 502, "connection_lost", "unknown")
def a_new_connection_closes(scene):
    call, received = scene.send()
    received.close()
    assert scene.upstream.is_left_alone()
    return call


@row("", 502, "connection_lost", "unknown")
def a_used_connection_closes_on_a_post(scene):
    scene.warm_up()
    call, received = scene.send("POST /")
    received.close()
    assert scene.upstream.is_left_alone()
    return call


@row("connect: 300ms", 200)
def a_used_connection_closes_on_a_put_which_then_takes_longer_than_connect(scene):
    scene.warm_up()
    call, received = scene.send("PUT /", body=b"whole")
    received.read_body()
    received.close()
    again = scene.upstream.take()
    time.sleep(0.5)
    again.answer(again.read_body())
    assert call.result().body == b"whole"
    return call


@row("", 502, "connection_lost", "unknown")
def a_used_connection_closes_on_a_delete_and_the_resend_is_refused(scene):
    scene.warm_up()
    call, received = scene.send("DELETE /")
    if scene.protocol == "http1":
        scene.upstream.stop_listening()
    scene.upstream.handle = lambda again: again.refuse()
    received.close()
    return call


@row("", 502, "connection_lost", "unknown")
def new_connections_close_on_three_puts(scene):
    calls = [scene.caller.request(path) for path in ("PUT /warm", "PUT /warm", "PUT /")]
    for received in [scene.upstream.take() for _ in calls]:
        received.close()
    assert scene.upstream.is_left_alone()
    return calls[-1]


@row("", 502, "connection_lost", "unknown")
def an_interim_reply_and_then_a_refusal(scene):
    scene.warm_up()
    call, received = scene.send("PUT /")
    received.head(103)
    received.close() if scene.protocol == "http1" else received.refuse()
    assert scene.upstream.is_left_alone()
    return call


@row("", 502, "connection_lost", "unknown")
def a_small_reply_breaks_off(scene):
    call, received = scene.send()
    received.head(fields={"content-length": 9}).data(b"some").close()
    return call


@row("", CUT, "connection_lost", "unknown")
def a_reply_of_unknown_length_breaks_off(scene):
    call, received = scene.send()
    received.head().data(b"some")
    eventually(lambda: call.reply.body)
    received.close()
    return call


@row("", 502, "bad_response", "unknown")
def a_reply_with_no_valid_status(scene):
    call, received = scene.send()
    received.head(2000)
    return call


# Callers that leave


@row("", GONE, "caller_gone", "unknown")
def a_caller_leaves_long_before_its_deadline(scene):
    call, _ = scene.send(fields={"x-deadline-ms": 20_000})
    call.cancel()
    return call


def _leaves_at_its_deadline(header, value):
    def play(scene):
        began_at = time.monotonic()
        call, received = scene.send(fields={header: value})
        time.sleep(max(began_at + 0.98 - time.monotonic(), 0))
        call.cancel()
        scene.sidecar.event("timeout")
        received.answer()
        return call

    play.__name__ = f"a_caller_leaves_at_its_{header}"
    return play


for stated in (("x-deadline-ms", 1000), ("grpc-timeout", "1S"), (ENVOY, 1000)):
    row("", GONE, "response_timeout", "unknown", (1000, "caller"), late=1)(_leaves_at_its_deadline(*stated))


@pytest.mark.parametrize(("config", "play", "expected"), TABLE)
def test_row(either_scene, config, play, expected):
    scene = either_scene
    sidecar = scene.begin(config + "\nkeepalive: 1m\nroutes: {/warm: 1m}").sidecar
    call = play(scene)
    if expected.status != GONE:
        reply = call.result()
        assert (reply.status if reply.whole else CUT) == expected.status
        if reply.whole:
            told = reply.problem
            assert (told.get("cause"), told.get("outcome")) == (expected.cause, expected.outcome)
        assert reply.took_s * 1000 >= (expected.limit or [0])[0]

    def counted(name, **labels):
        return sidecar.metric(name, route="default", **labels)

    eventually(lambda: not (counted("in_flight") or counted("watching")))
    timed_out = bool(expected.cause) and expected.cause.endswith(TIMEOUTS)
    if expected.cause:
        line = sidecar.event("timeout" if timed_out else "failure", route="default")
        assert (line["cause"], line["outcome"]) == (expected.cause, expected.outcome)
        assert line["cut"] == (expected.status == CUT)
        assert not timed_out or (line["limit_ms"], line["limit_source"]) == expected.limit
        assert not timed_out or line["elapsed_ms"] >= line["limit_ms"]
    code = {CUT: 200, GONE: 504 if timed_out else 499}.get(expected.status, expected.status)
    assert counted("requests_total") == counted("requests_total", code=str(code)) == 1
    assert [counted(f"{name}_total") for name in ("timeouts", "failures", "late_replies", "abandoned")] == [
        timed_out,
        bool(expected.cause) and not timed_out,
        expected.late,
        expected.abandoned,
    ]


@pytest.mark.parametrize("key", ["timeout", "upload", "stream", "idle"])
@pytest.mark.parametrize("source", ["route", "default"])
def test_a_limits_source_is_where_its_own_key_was_written(scene, key, source):
    """The other place has a `timeout`, which is as long wherever that lets the limit pass first."""
    limit, other = f"{key}: 500ms", "timeout: 500ms" if key != "timeout" else "grace: 1s"
    in_route, at_top = (limit, other) if source == "route" else (other, limit)
    scene.begin(f"{at_top}\nroutes: {{/: {{{in_route}}}}}")
    _, received = scene.send("POST /", end=key != "upload")
    if key in ("stream", "idle"):
        received.head(fields={"content-type": "text/event-stream"})
    line = scene.sidecar.event("timeout")
    assert (line["route"], line["limit_ms"], line["limit_source"]) == ("/", 500, source)
