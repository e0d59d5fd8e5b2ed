"""`retry`, as a caller and an upstream see it. `tests/core/test_retry_rules.py` has its arithmetic."""

import time

import pytest

from tests.support.process import patched
from tests.support.upstreams import Upstream
from tests.support.wire import eventually

RETRY = "retry: true\ntimeout: 20s\n"


def fail_in_turn(scene, *statuses, fields=()):
    """Return each try."""
    tries = []
    for number, status in enumerate(statuses, 1):
        tries.append(scene.upstream.take())
        tries[-1].read_body()
        tries[-1].answer(b"try %d" % number, status, {"x-try": number, **dict(fields)})
    return tries


def wait_for_retries(scene, count):
    eventually(lambda: scene.sidecar.metric("retries_total") >= count)


# A request that was not sent


@pytest.mark.parametrize("size", [0, 10, 200_000])
def test_a_post_is_carried_through_a_restart_and_arrives_once(scene, size):
    scene.upstream.stop_listening()
    call = scene.begin(RETRY + "retry_budget: 0%").caller.request("POST /", body=b"x" * size)
    wait_for_retries(scene, 4)
    scene.upstream.listen()
    received = scene.upstream.take()
    assert received.read_body() == b"x" * size
    assert int(received.fields["x-deadline-ms"]) < 19_900
    received.answer()
    assert (call.result().status, scene.upstream.is_left_alone()) == (200, True)
    assert (list(scene.counts("retries")), scene.sidecar.metric("requests_total")) == (["not_sent"], 1)
    assert not scene.sidecar.events("failure")


def test_when_the_time_is_nearly_up_the_caller_learns_that_nothing_was_sent(scene):
    scene.upstream.stop_listening()
    reply = scene.begin("retry: true\ntimeout: 3s").caller.request("POST /").result()
    problem = reply.problem
    assert (reply.status, problem["cause"], problem["outcome"]) == (503, "connection_refused", "not_sent")
    assert problem["elapsed_ms"] > 2700
    assert 3 < problem["tries"] == scene.counts("retries")["not_sent"] + 1 < 30
    assert reply.fields["proxy-status"].endswith("; gave-up")
    assert scene.sidecar.event("failure")["tries"] == problem["tries"]


def test_a_caller_that_hangs_up_ends_the_retries(scene):
    scene.upstream.stop_listening()
    call = scene.begin(RETRY).caller.request("POST /")
    wait_for_retries(scene, 1)
    call.cancel()
    scene.sidecar.event("failure", outcome="not_sent")
    scene.upstream.listen()
    time.sleep(0.5)
    assert scene.upstream.is_left_alone()


@pytest.mark.parametrize("config", ["retry: false", "retry: true\nmode: observe", "hedge: 1ms"])
def test_otherwise_a_refusal_is_reported_at_once(scene, config):
    scene.upstream.stop_listening()
    reply = scene.begin(config).caller.request().result()
    assert (reply.status, reply.problem["tries"], "gave-up" in reply.fields["proxy-status"]) == (
        503,
        1,
        False,
    )


# A request that may have been seen


def test_each_try_has_its_own_connection_and_a_fresh_deadline_and_cap(scene):
    call = scene.begin(RETRY + "server_cap: {query: {cap: '{ms}'}}").caller.request("PUT /", body=b"same")
    tries = fail_in_turn(scene, 503, 502, 200)
    assert (call.result().status, call.reply.body, "proxy-status" in call.reply.fields) == (
        200,
        b"try 3",
        False,
    )
    assert ([each.body for each in tries], len({each.wire for each in tries})) == ([b"same"] * 3, 3)
    for told in ([each.fields["x-deadline-ms"] for each in tries], [each.line[10:] for each in tries]):
        assert int(told[0]) > int(told[1]) > int(told[2])
    assert (scene.counts("retries"), scene.sidecar.metric("requests_total")) == ({"status": 2}, 1)


def test_the_last_reply_passes_and_is_marked(scene):
    call = scene.begin(RETRY).caller.request()
    fail_in_turn(scene, 503, 503, 502)
    reply = call.result()
    assert (reply.status, reply.body, reply.fields["x-try"]) == (502, b"try 3", "3")
    assert reply.fields["proxy-status"] == "orders; received-status=502; gave-up"
    assert (scene.upstream.is_left_alone(), scene.counts("retries_denied")) == (True, {"tries": 1})


@pytest.mark.parametrize(
    ("config", "line", "size", "status", "fields", "denial"),
    [
        (RETRY, "POST /", 1, 503, {}, "not_idempotent"),
        (RETRY + "idempotent: false", "GET /", 0, 503, {}, "not_idempotent"),
        (RETRY, "GET /", 0, 500, {}, None),
        (RETRY, "GET /", 0, 504, {}, None),
        ("retry: {statuses: [429]}", "GET /", 0, 503, {}, None),
        ("retry: {tries: 1}", "GET /", 0, 503, {}, "tries"),
        (RETRY, "GET /", 0, 503, {"retry-after": 20}, "pushback"),
        (RETRY, "GET /", 0, 503, {"retry-after": "Fri, 31 Dec 2100 23:59:59 GMT"}, "pushback"),
        (RETRY, "GET /", 0, 503, {"proxy-status": "db; received-status=503; gave-up"}, "retried_further_in"),
    ],
)
def test_when_the_first_reply_is_the_last(scene, config, line, size, status, fields, denial):
    call = scene.begin(config).caller.request(line, body=b"x" * size)
    fail_in_turn(scene, status, fields=fields)
    assert (call.result().status, call.reply.body) == (status, b"try 1")
    assert scene.counts("retries_denied") == ({denial: 1} if denial else {})
    assert scene.upstream.is_left_alone()


@pytest.mark.parametrize(("pieces", "tries"), [(5, 2), (6, 1)])
def test_a_body_of_up_to_a_mebibyte_is_kept(scene, pieces, tries):
    call, first = scene.begin(RETRY).send("PUT /", end=False)
    for number in range(1, pieces + 1):
        call.send(b"x" * 200_000, end=number == pieces)
        eventually(lambda sent=number * 200_000: scene.protocol == "http1" or len(first.body) == sent)
    first.read_body()
    first.answer(status=503)
    assert [len(each.body) for each in fail_in_turn(scene, *[200] * (tries - 1))] == [1_000_000] * (tries - 1)
    assert call.result().status == (200 if tries == 2 else 503)


def test_a_body_that_is_still_coming_goes_whole_to_the_next_try(scene):
    call, first = scene.begin(RETRY).send("PUT /", body=b"one ", end=False)
    first.answer(status=503)
    wait_for_retries(scene, 1)
    call.send(b"body", end=True)
    assert fail_in_turn(scene, 200)[0].body == b"one body"
    assert (call.result().status, first.ended.is_set()) == (200, False)


def test_retry_after_is_waited_for(scene):
    call = scene.begin("retry: {statuses: [429]}").caller.request()
    fail_in_turn(scene, 429, 200, fields={"retry-after": 1})
    assert (call.result().status, call.reply.took_s >= 1) == (200, True)


@pytest.mark.parametrize(("method", "status"), [("GET", 200), ("POST", 502)])
def test_a_lost_connection(scene, method, status):
    call, first = scene.begin(RETRY).send(f"{method} /")
    first.reset()
    fail_in_turn(scene, *[200] * (status == 200))
    assert (call.result().status, scene.upstream.is_left_alone()) == (status, True)


@pytest.mark.parametrize("begun", [103, 200])
def test_nothing_is_repeated_once_something_has_gone_to_the_caller(scene, begun):
    call, first = scene.begin(RETRY).send()
    first.head(begun)
    assert scene.upstream.is_left_alone()
    first.close()
    assert not (call.result().whole and call.reply.status == 200)
    assert scene.upstream.is_left_alone()


def test_a_try_that_would_not_finish_is_not_started(scene):
    call, first = scene.begin("retry: true\ntimeout: 2s").send()
    time.sleep(1.1)
    first.answer(status=503)
    assert (call.result().status, scene.counts("retries_denied")) == (503, {"deadline": 1})


def test_the_budget_stops_a_storm(scene):
    seen = []
    scene.upstream.handle = lambda received: seen.append(received.answer(status=503))
    scene.begin(RETRY)
    calls = [scene.caller.request() for _ in range(60)]
    assert {call.result().status for call in calls} == {503}
    assert 70 <= len(seen) <= 76
    assert scene.counts("retries_denied")["budget"] > 40


def test_a_retry_waits_its_turn_at_the_upstream(scene):
    call, first = scene.begin(RETRY + "concurrency: 1").send("GET /first")
    scene.caller.request("GET /second")
    eventually(lambda: scene.sidecar.metric("queued"))
    first.answer(status=503)
    second = scene.upstream.take()
    assert (second.line, scene.upstream.is_left_alone()) == ("GET /second", True)
    second.answer()
    fail_in_turn(scene, 200)
    assert call.result().status == 200


# The most informative failure


@pytest.mark.parametrize("pieces", [[b"busy"], [b"bu", b"sy"], []])
def test_an_earlier_reply_is_passed_if_later_tries_get_none(scene, pieces):
    call, first = scene.begin(RETRY).send()
    first.head(503, {"x-why": "load"})
    for piece in pieces:
        first.data(piece)
    first.data(b"", end=True)
    for _ in range(2):
        scene.upstream.take().reset()
    reply = call.result()
    assert (reply.status, reply.fields["x-why"], reply.body, reply.whole) == (
        503,
        "load",
        b"".join(pieces),
        True,
    )
    assert (scene.sidecar.metric("requests_total", code="503"), scene.sidecar.events("failure")) == (1, [])


@pytest.mark.parametrize("flaw", ["cut", "too large"])
def test_an_earlier_reply_that_is_not_whole_is_never_passed(scene, flaw):
    call, first = scene.begin("retry: {tries: 2}").send()
    first.head(503).data(b"x" * (70_000 if flaw == "too large" else 10))
    second = scene.upstream.take()
    if flaw == "cut":
        first.close()
    assert scene.upstream.is_left_alone()
    second.reset()
    assert (call.result().problem["cause"], call.reply.problem["tries"]) == ("connection_lost", 2)


def test_a_request_that_was_seen_is_never_reported_as_not_sent(scene):
    call, first = scene.begin("retry: true\ntimeout: 1s").send()
    scene.upstream.stop_listening()
    first.reset()
    assert call.result().problem["outcome"] == "unknown"
    assert call.reply.status != 503


def test_a_later_try_that_times_out_is_watched(scene):
    call = scene.begin("retry: true\ntimeout: 1s").caller.request()
    fail_in_turn(scene, 503)
    late, problem = scene.upstream.take(), call.result().problem
    assert (problem["cause"], problem["tries"], call.reply.took_s >= 1) == ("response_timeout", 2, True)
    late.answer()
    scene.sidecar.event("late_reply")


# gRPC, which needs HTTP/2


@pytest.mark.parametrize("protocol", ["http2"])
@pytest.mark.parametrize(
    ("code", "pushback", "least_s"),
    [
        (14, None, 0),
        (14, "600", 0.6),
        (14, "-1", None),
        (14, "soon", None),
        (14, "60000", None),
        (5, None, None),
    ],
)
def test_status_14_and_pushback(scene, code, pushback, least_s):
    scene.begin(RETRY + "idempotent: true")
    call, first = scene.send("POST /t.S/Get", {"content-type": "application/grpc"}, b"message")
    first.grpc_error(code, {"grpc-retry-pushback-ms": pushback} if pushback else {})
    if least_s is not None:
        scene.upstream.take().grpc_error(0)
    assert call.result().fields["grpc-status"] == str(code if least_s is None else 0)
    assert call.reply.took_s >= (least_s or 0)


# A name with several addresses


@pytest.fixture
def twins(scene):
    """`app.test` is first `scene.upstream`, and then the upstream that this returns."""
    other = Upstream(scene.protocol, "127.0.0.2", scene.upstream.port)
    command = patched("""
        import socket
        real = socket.getaddrinfo
        def getaddrinfo(host, *arguments, flags=0, **options):
            hosts = ["127.0.0.1", "127.0.0.2"] if host == "app.test" and not flags else [host]
            return [found for each in hosts for found in real(each, *arguments, flags=flags, **options)]
        socket.getaddrinfo = getaddrinfo
    """)
    scene.begin_calling("retry: true, keepalive: 0s", f"http://app.test:{other.port}", command=command)
    yield other
    other.close()


def test_a_later_try_goes_to_another_address_and_one_that_keeps_failing_is_avoided(scene, twins):
    bad = []
    scene.upstream.handle = lambda received: bad.append(received.answer(status=503))
    twins.handle = lambda received: received.answer()
    assert [scene.caller.request().result().status for _ in range(8)] == [200] * 8
    assert (len(bad), scene.counts("retries")) == (5, {"status": 5})
