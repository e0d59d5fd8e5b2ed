"""Limits on real sockets. No test here says how soon something happens, only that it is never too soon."""

import time

import pytest

from tests.support.wire import Service, eventually, free_port, in_background, reply, request

ROUTES = "routes:\n  /orders/{id}: 300ms\n"


def test_a_504_says_everything_and_leaks_nothing(start, service):
    sidecar = start(ROUTES)
    began_at = time.monotonic()
    caller = sidecar.send(request("GET /orders/7?token=secret", "X-Request-Id: id-1", "Cookie: secret"))
    upstream = service.take()
    message = caller.read_message()
    elapsed_ms = message.json["elapsed_ms"]
    assert (time.monotonic() - began_at) * 1000 >= elapsed_ms >= 300
    assert message.lines == [
        "HTTP/1.1 504 Gateway Timeout",
        "Content-Type: application/problem+json",
        f"Content-Length: {len(message.body)}",
        "Proxy-Status: orders; error=http_response_timeout; "
        f'details="response_timeout after {elapsed_ms} ms"',
        "X-Request-Id: id-1",
        "Cache-Control: no-store",
    ]
    assert message.json == {
        "title": "Gateway Timeout",
        "status": 504,
        "detail": "orders did not answer /orders/{id} within 300 ms",
        "cause": "response_timeout",
        "elapsed_ms": elapsed_ms,
        "limit_ms": 300,
        "limit_source": "route",
        "service": "orders",
        "upstream": "orders",
        "route": "/orders/{id}",
        "request_id": "id-1",
        "upstream_state": "unknown",
        "outcome": "unknown",
        "retry_safe": True,
        "tries": 1,
    }
    assert int(upstream.request["X-Deadline-Ms"]) <= 290
    assert sidecar.event("timeout", request_id="id-1", cause="response_timeout")["address"] == service.url
    assert "secret" not in str(sidecar.log)
    labels = {"direction": "inbound", "upstream": "orders", "route": "/orders/{id}"}
    assert (
        sidecar.metric("timeouts_total", cause="response_timeout", source="route", mode="enforce", **labels)
        == 1
    )
    assert sidecar.metric("requests_total", code="504", **labels) == 1


def test_odd_text_stays_text(start):
    sidecar = start("routes: {'/a': {name: 'say \"caf\u00e9\" \\ {limit}', timeout: 1s}}")
    message = sidecar.ask("GET /a", "X-Deadline-Ms: 0", 'X-Request-Id: "\xff\x1b[2J' + "x" * 500)
    assert message.json["route"] == 'say "caf\u00e9" \\ {limit}'
    assert message.json["request_id"] == sidecar.event("timeout")["request_id"] == '"\\xff\x1b[2J' + "x" * 194
    assert sidecar.metric("timeouts_total", route=message.json["route"]) == 1


def test_a_late_reply_is_counted_and_reaches_nobody(start, service):
    sidecar = start(ROUTES + "grace: 1m")
    caller = sidecar.send(request("HEAD /orders/1"))
    slow = service.take()
    request_id = caller.read_head()["X-Request-Id"]
    caller.send(request("GET /other"))
    fast = service.take()
    slow.send(b"HTTP/1.1 103 Not Yet\r\n\r\n")
    time.sleep(0.1)
    assert sidecar.metric("watching") == 1
    slow.send(reply(b"", status="201 Late"))
    assert sidecar.event("late_reply", request_id=request_id, status=201)["late_ms"] >= 100
    assert slow.is_closed()
    fast.send(reply(b"yours"))
    assert caller.read_message().body == b"yours"
    assert sidecar.metric("late_replies_total", code="201") == sidecar.metric("late_reply_seconds_count") == 1
    assert sidecar.metric("watching") == sidecar.metric("abandoned_total") == 0


@pytest.mark.parametrize(
    ("config", "act", "reason"),
    [
        ("grace: 200ms", lambda upstream: None, "grace"),
        ("grace: 0s", lambda upstream: None, "grace"),
        ("grace: 1m", lambda upstream: upstream.half_close(), "connection_lost"),
        ("grace: 1m", lambda upstream: upstream.send(b"nonsense\r\n"), "bad_response"),
    ],
)
def test_with_no_late_reply_the_request_is_abandoned(start, service, config, act, reason):
    sidecar = start(ROUTES + config)
    assert sidecar.ask("GET /orders/1").status == 504
    upstream = service.take()
    act(upstream)
    assert upstream.is_closed()
    sidecar.event("abandoned", reason=reason)
    assert (sidecar.metric("abandoned_total"), sidecar.metric("late_replies_total")) == (1, 0)


def test_replies_that_race_the_limit_and_the_grace_are_each_counted_once(start, service):
    def answer(asked):
        time.sleep(int(asked.body) / 1000)
        return reply(asked.body)

    def call(delay_ms):
        message = sidecar.ask("POST /", body=b"%d" % delay_ms)
        assert message.body == b"%d" % delay_ms or message.status == 504
        return message.status == 504 and message.json["cause"] == "response_timeout"

    service.answer_always(answer)
    sidecar = start("timeout: 100ms\ngrace: 30ms\nconcurrency: none")
    timeouts = sum(future.result() for future in [in_background(call, ms) for ms in range(80, 180)])
    eventually(lambda: not sidecar.metric("watching"))
    assert sidecar.metric("late_replies_total") + sidecar.metric("abandoned_total") == timeouts > 0
    assert sidecar.metric("timeouts_total", cause="response_timeout") == timeouts


def test_each_deadline_header_goes_on_shrunk_in_its_own_format(pair):
    fields = [
        "X-Deadline-Ms: 20000.5",
        "x-deadline-ms: 25000",
        "grpc-timeout: 9S",
        "Connect-Timeout-Ms: soon",
    ]
    pair[0].send(request("GET /", *fields, "x-envoy-expected-rq-timeout-ms: 0"))
    got = pair[1].take().request
    budget = got["X-Deadline-Ms"]
    assert 0 < int(budget) <= 8990
    assert (got["grpc-timeout"], got["Connect-Timeout-Ms"]) == (f"{budget}m", budget)
    assert got["x-envoy-expected-rq-timeout-ms"] == budget
    assert pair[0].metric("ignored_headers_total", header="Connect-Timeout-Ms") == 1


def test_headers_of_the_users_own(start, service):
    sidecar = start("deadline_headers: {read: [{name: X-Wait, unit: s}], write: [grpc-timeout]}")
    sidecar.send(request("GET /", "x-wait: 9.5", "X-Deadline-Ms: untouched"))
    got = service.take().request
    assert round(float(got["X-Wait"]) * 1000) == int(got["grpc-timeout"][:-1]) <= 9490
    assert got["X-Deadline-Ms"] == "untouched"


def test_a_spent_or_malformed_budget_is_never_sent_on(pair):
    spent, malformed = (
        pair[0].ask("POST /", f"X-Deadline-Ms: {value}", body=b"x") for value in ("-1", "soon")
    )
    assert (*spent.failure, spent.json["outcome"], spent.json["retry_safe"]) == (
        504,
        "deadline_expired",
        "not_sent",
        True,
    )
    assert malformed.failure == (400, "bad_request")
    assert "X-Deadline-Ms" in malformed.json["detail"]


def test_of_two_sidecars_with_equal_limits_the_inner_fails_first(start, service):
    config = "timeout: 2s\nmargin: 200ms"  # a margin that even a loaded machine keeps
    inner = start(config)
    outer = start(config, inner.url)
    message = outer.ask()
    assert (*message.failure, message.json["limit_source"]) == (504, "response_timeout", "caller")
    assert int(service.take().request["X-Deadline-Ms"]) < message.json["limit_ms"] <= 1800
    assert (inner.metric("timeouts_total"), outer.metric("timeouts_total")) == (1, 0)


def test_an_absent_service_is_a_503_and_the_connection_stays(start):
    port = free_port()
    sidecar = start("timeout: 1h\nconnect: 1h", f"http://127.0.0.1:{port}")
    caller = sidecar.send(request("POST /", body=b"x"))
    message = caller.read_message()
    assert message.failure == (503, "connection_refused")
    assert [message.json[key] for key in ("upstream_state", "outcome", "retry_safe")] == [
        "absent",
        "not_sent",
        True,
    ]
    assert str(port).encode() not in message.body.replace(message.json["request_id"].encode(), b"")
    service = Service(("127.0.0.1", port))
    caller.send(request())
    service.take().send(reply())
    assert caller.read_message().status == 200
    service.close()


@pytest.mark.parametrize("scheme", ["http", "unix"])
def test_a_service_that_accepts_nobody_is_a_connect_timeout(start, make_service, scheme):
    service, _ = make_service(scheme, backlog=0)
    sidecar = start("connect: 200ms", service.url)
    sidecar.ask("GET /", "X-Deadline-Ms: 300")  # fills the backlog
    message = sidecar.ask()
    assert (*message.failure, message.json["limit_ms"], message.json["outcome"]) == (
        504,
        "connect_timeout",
        200,
        "not_sent",
    )


def test_our_504_reaches_a_caller_that_reads_only_after_writing(start):
    message = start("timeout: 1s").ask("POST /", body=b"x" * 30_000_000)
    assert (*message.failure, message["Connection"]) == (504, "send_timeout", "close")


@pytest.mark.parametrize("sent", [request("POST /", "Content-Length: 9") + b"abc", b"GET / HTTP/1.1\r\nHo"])
def test_a_slow_sender_gets_a_408(start, sent):
    sidecar = start("timeout: 400ms\nlimits: {head_timeout: 400ms}")
    caller = sidecar.send(sent)
    message = caller.read_message()
    assert (*message.failure, message.json["limit_ms"]) == (408, "slow_caller", 400)
    assert caller.is_closed()
    assert sidecar.metric("timeouts_total") == sidecar.metric("timeouts_total", cause="slow_caller") == 1


def test_the_clock_starts_at_the_first_byte(start, service):
    caller = start("timeout: 100ms").send(b"GET / HT")
    assert caller.is_silent(0.6)
    message = caller.send(b"TP/1.1\r\nHost: t\r\n\r\n").read_message()
    assert (*message.failure, message.json["outcome"]) == (408, "slow_caller", "not_sent")
    assert service.is_left_alone()


@pytest.mark.parametrize(
    ("interim", "cause"), [(b"", "response_timeout"), (b"HTTP/1.1 100 Go\r\n\r\n", "slow_caller")]
)
def test_a_caller_that_waits_for_100_continue_is_not_slow(start, service, interim, cause):
    caller = start("timeout: 1s").send(request("POST /", "Expect: 100-continue", "Content-Length: 2"))
    service.accept().send(interim)
    assert caller.read(len(interim)) == interim
    assert caller.read_message().json["cause"] == cause


def test_with_upload_the_timeout_starts_when_the_body_ends(start, service):
    caller = start("timeout: 200ms\nupload: 1m").send(request("POST /", "Content-Length: 2") + b"a")
    assert caller.is_silent(0.5)
    message = caller.send(b"b").read_message()
    assert (*message.failure, message.json["limit_ms"]) == (504, "response_timeout", 200)
    assert 50_000 < int(service.take().request["X-Deadline-Ms"]) <= 60_190


@pytest.mark.parametrize(
    ("beginning", "drop", "cause"),
    [
        (b"HTTP/1.1 200 OK\r\nX-Slow: ", b"a", "response_timeout"),
        (b"HTTP/1.1 200 OK\r\n", b"X-ClickHouse-Progress: {}\r\n", "response_timeout"),
        (b"", b"HTTP/1.1 102 Processing\r\n\r\n", "response_timeout"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 65536\r\n\r\n", b"a", "body_timeout"),
    ],
)
def test_a_dripping_upstream_still_times_out(start, service, beginning, drop, cause):
    def drip(upstream):
        for _ in range(2000):
            upstream.send(drop)
            time.sleep(0.02)

    caller = start("timeout: 500ms").send(request())
    in_background(drip, service.take().send(beginning))
    while (message := caller.read_message()).status == 102:
        pass
    assert message.failure == (504, cause)


def test_observe_counts_but_cuts_and_changes_nothing(start, service):
    sidecar = start("timeout: 100ms\nmode: observe")
    caller = sidecar.send(request("GET /", "grpc-timeout: 50m", "X-Deadline-Ms: soon"))
    upstream = service.take()
    assert upstream.request.lines[2:4] == ["grpc-timeout: 50m", "X-Deadline-Ms: soon"]
    sidecar.event("timeout", mode="observe", limit_source="caller")
    upstream.send(reply())
    assert caller.read_message().status == 200
    assert sidecar.metric("timeouts_total", mode="observe") == 1


@pytest.mark.parametrize("body", [b"ok", b"x" * 100_000], ids=["small", "several reads"])
def test_a_paused_sidecar_reads_the_replies_before_it_blames_the_service(start, service, body):
    sidecar = start("timeout: 2s")
    callers = [sidecar.send(request()) for _ in range(100)]
    upstreams = [service.take() for _ in callers]
    with sidecar.paused():
        for upstream in upstreams:
            upstream.send(reply(body))
        time.sleep(2.2)
    assert {caller.read_message().body for caller in callers} == {body}
    assert sidecar.metric("timeouts_total") == 0
