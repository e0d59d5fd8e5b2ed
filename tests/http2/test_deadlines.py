"""The real process, with the test playing both ends frame by frame."""

import json
import time

import pytest

from tests.support.frames import (
    CANCEL,
    DATA,
    GRPC,
    HEADERS,
    INITIAL_WINDOW,
    NO_ERROR,
    PING,
    RST,
    WINDOW,
    Peer,
    words,
)
from tests.support.wire import PATIENCE_S, eventually, free_port, request

OK_HEAD = {":status": "200", "content-type": "application/grpc"}
ROUTED = "routes: {/pkg.Service/Method: 300ms}\n"


def test_a_call_passes_with_its_budget_shrunk(h2):
    sidecar, caller, upstream = h2("routes: {/pkg.Service/Method: 9s}\naccess_log: true")
    stream = caller.call(fields={"grpc-timeout": "5S", "key-bin": "AAEC", "x-forwarded-for": "192.0.2.1"})
    seen = upstream.read_message()
    assert [name for name, _ in seen.fields[4:]] == [
        *("content-type", "te", "key-bin", "x-forwarded-for", "x-request-id", "x-deadline-ms", "grpc-timeout")
    ]
    assert (seen[":authority"], seen["x-forwarded-for"]) == ("test", "192.0.2.1, 127.0.0.1")
    assert seen["grpc-timeout"] == seen["x-deadline-ms"] + "m"
    assert 1000 < int(seen["x-deadline-ms"]) <= 4990
    upstream.fields(seen.stream, OK_HEAD).data(seen.stream, b"reply").fields(
        seen.stream, {"grpc-status": "5"}, True
    )
    answer = caller.read_message()
    assert (answer.stream, answer.body, answer.trailers.fields) == (stream, b"reply", [("grpc-status", "5")])
    assert sidecar.metric("requests_total", code="200", grpc_status="5", route="/pkg.Service/Method") == 1
    assert sidecar.metric("requests_total") == 2
    assert sidecar.event("request", grpc_status=5)["status"] == 200


def test_one_timeout_leaves_the_others_alone_and_its_reply_is_late(h2):
    sidecar, caller, upstream = h2(ROUTED)
    slow, patient = caller.call(), caller.request("GET /other")
    first, second = upstream.read_message(), upstream.read_message()
    answer = caller.read_message()
    assert (answer.stream, answer.ends, answer[":status"], answer["grpc-status"]) == (slow, True, "200", "4")
    assert answer["grpc-message"].startswith("response_timeout after ")
    assert int(answer["grpc-message"].split()[2]) >= 300
    assert upstream.until_quiet() == []
    upstream.fields(first.stream, OK_HEAD).data(first.stream, b"late")
    upstream.fields(first.stream, {"grpc-status": "0"}, True).reply(second.stream)
    assert caller.read_message().stream == patient
    assert sidecar.event("late_reply")["grpc_status"] == 0
    assert sidecar.event("timeout")["grpc_status"] == 4
    assert sidecar.metric("late_replies_total", grpc_status="0") == 1


def test_plain_http2_gets_the_problem_and_grace_ends_in_a_reset(h2):
    sidecar, caller, upstream = h2("routes: {/slow: {timeout: 100ms, grace: 100ms}}")
    caller.request("GET /slow")
    seen, answer = upstream.read_message(), caller.read_message()
    assert (answer[":status"], json.loads(answer.body)["cause"]) == ("504", "response_timeout")
    reset = upstream.read(RST)
    assert (reset.stream, reset.code) == (seen.stream, CANCEL)
    assert sidecar.event("abandoned")["reason"] == "grace"


def test_after_its_head_a_call_still_gets_a_status(h2):
    _, caller, upstream = h2(ROUTED)
    caller.call()
    upstream.fields(upstream.read_message().stream, OK_HEAD)
    trailers = caller.read_message().trailers
    assert (trailers["grpc-status"], trailers["grpc-message"].split()[0]) == ("4", "body_timeout")
    assert upstream.read(RST).code == CANCEL


@pytest.mark.parametrize(("length", "held"), [({"content-length": "5"}, True), ({}, False)])
def test_a_stalled_reply_gets_a_status_or_a_reset(h2, length, held):
    _, caller, upstream = h2("routes: {/slow: 200ms}")
    caller.request("GET /slow")
    stream = upstream.read_message().stream
    upstream.fields(stream, {":status": "200", **length}).data(stream, b"ab")
    if held:
        assert json.loads(caller.read_message().body)["cause"] == "body_timeout"
    else:
        assert [caller.read().kind for _ in range(3)] == [HEADERS, DATA, RST]


def test_a_server_that_gives_up_at_its_budget_is_a_timeout_with_its_cause(h2):
    _, caller, upstream = h2("margin: 100ms\nroutes: {/pkg.Service/Method: 1s}")
    caller.call()
    seen = upstream.read_message()
    time.sleep(int(seen["x-deadline-ms"]) / 1000)
    upstream.send(RST, 0, seen.stream, words(CANCEL))
    assert caller.read_message()["grpc-status"] == "4"


def test_a_method_with_no_route_is_a_stream_that_only_silence_ends(h2):
    _, caller, upstream = h2("timeout: 600ms\nidle: 700ms")
    stream = caller.call(end=False)
    seen = upstream.read(HEADERS)
    assert seen.all("x-deadline-ms") == []
    for _ in range(8):  # a client's stream, with no reply yet
        time.sleep(0.1)
        caller.data(stream, b"more")
    upstream.fields(seen.stream, OK_HEAD)
    caller.read(HEADERS)
    for _ in range(8):
        time.sleep(0.1)
        upstream.data(seen.stream, b"event")
        assert caller.read(DATA).payload == b"event"
    assert caller.read(HEADERS)["grpc-message"].startswith("idle_timeout")
    assert caller.read_stop().code == NO_ERROR


def test_the_caller_s_deadline_bounds_a_whole_stream(h2):
    _, caller, upstream = h2()
    caller.call(fields={"grpc-timeout": "400m"})
    upstream.fields(upstream.read_message().stream, OK_HEAD)
    assert caller.read_message().trailers["grpc-status"] == "4"


def test_an_expired_call_is_not_sent(h2):
    _, caller, upstream = h2()
    caller.call(fields={"grpc-timeout": "0m"})
    assert caller.read_message()["grpc-message"].startswith("deadline_expired")
    assert [got for got in caller.until_quiet() if got.kind != PING] == upstream.until_quiet() == []


def test_a_caller_that_withholds_its_body_is_blamed(h2):
    _, caller, _ = h2("routes: {/up: 200ms}")
    caller.request("POST /up", end=False)
    assert json.loads(caller.read_message().body)["cause"] == "slow_caller"


def test_observe_changes_nothing(h2):
    sidecar, caller, upstream = h2(ROUTED + "mode: observe")
    caller.call(fields={"grpc-timeout": "5S"})
    seen = upstream.read_message()
    assert (seen["grpc-timeout"], seen.all("x-deadline-ms")) == ("5S", [])
    sidecar.event("timeout", mode="observe")
    upstream.fields(seen.stream, OK_HEAD | {"grpc-status": "0"}, True)
    assert caller.read_message()["grpc-status"] == "0"


def test_nobody_there_is_unavailable(start):
    caller = Peer.client(start(upstream=f"http://127.0.0.1:{free_port()}").connect())
    caller.call()
    answer = caller.read_message()
    assert (answer["grpc-status"], answer["grpc-message"].split()[0]) == ("14", "connection_refused")


def test_an_upstream_without_http2_is_named(start, service):
    caller = Peer.client(start().connect())
    caller.request()
    service.accept().send(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    problem = json.loads(caller.read_message().body)
    assert (problem["cause"], problem["outcome"]) == ("bad_response", "not_sent")
    assert "does not begin like HTTP/2" in problem["detail"]


def test_an_upstream_that_never_greets_is_a_connect_timeout_and_is_dropped(start, service):
    caller = Peer.client(start("connect: 200ms").connect())
    caller.request()
    silent = service.accept()
    assert json.loads(caller.read_message().body)["cause"] == "connect_timeout"
    assert silent.read_to_end().startswith(b"PRI")


def test_a_cancel_is_passed_on_but_not_to_detached_work(h2):
    sidecar, caller, upstream = h2("routes: {/job: {detached: 1h}}")
    plain, job = caller.call(), caller.call("/job", {"x-request-id": "job", "grpc-timeout": "9S"})
    seen, kept = upstream.read_message(), upstream.read_message()
    assert kept.all("grpc-timeout") == []
    caller.send(RST, 0, plain, words(CANCEL)).send(RST, 0, job, words(CANCEL))
    caller.wire.close()
    assert upstream.read(RST).stream == seen.stream
    eventually(lambda: not sidecar.metric("connections"))
    upstream.fields(kept.stream, OK_HEAD)
    for _ in range(64):  # more than a window
        while upstream.credit.get(kept.stream, 0) < 0:
            upstream.read_any()
        upstream.data(kept.stream, b"x" * 16384)
        upstream.credit[kept.stream] = upstream.credit.get(kept.stream, 200_000) - 16384
    upstream.fields(kept.stream, {"grpc-status": "0"}, True)
    assert sidecar.event("finished")["grpc_status"] == 0
    assert sidecar.admin("/requests/job").json["requests"][0]["state"] == "finished"
    assert sidecar.metric("failures_total", cause="caller_gone") == 2


@pytest.mark.parametrize("shared", [False, True])
def test_calls_to_a_dependency_are_linked_and_capped(start, service, make_service, shared):
    dependency, _ = make_service("http")
    keys = (
        f"upstream: '{dependency.url}', listen: 0, server_cap: {{preset: prometheus, headers: {{X-Cap: 1}}}}"
    )
    sidecar = start(f"timeout: 5s\noutbound: {{listen: 0, dependencies: {{db: {{{keys}}}}}}}")
    sidecar.send(request("GET /", "baggage: a=1"))
    baggage = service.take().request["baggage"]
    caller = Peer.client(sidecar.connect(sidecar.outbound_port if shared else sidecar.ports["db"]))
    caller.request("GET /q", {":authority": "db", "baggage": baggage, "grpc-timeout": "9S", "z": "last"})
    seen = Peer.server(dependency.accept()).read_message()
    assert (seen[":authority"], seen["baggage"], seen["z"]) == (f"127.0.0.1:{dependency.port}", "a=1", "last")
    assert int(seen["grpc-timeout"][:-1]) < 5000
    assert (seen[":path"].partition("=")[0], seen["x-cap"], seen.all("x-forwarded-for")) == (
        "/q?timeout",
        "1",
        [],
    )


def test_an_http2_request_is_a_parent(start, service, make_service):
    dependency, _ = make_service("http")
    sidecar = start("timeout: 5s\noutbound: {listen: 0}")
    Peer.client(sidecar.connect()).request("GET /", {"baggage": "a=1"})
    baggage = Peer.server(service.accept()).read_message()["baggage"]
    sidecar.call(f"GET {dependency.url}/", f"baggage: {baggage}")
    assert int(dependency.take().request["X-Deadline-Ms"]) < 5000


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("line", "fields", "status", "content_type"),
    [
        ("POST /a", GRPC, 200, "application/grpc"),
        (
            "POST /a",
            {"content-type": "application/grpc-web-text+proto"},
            200,
            "application/grpc-web-text+proto",
        ),
        (
            "POST /a",
            {"content-type": "application/proto", "connect-protocol-version": "1"},
            504,
            "application/json",
        ),
        ("GET /a?connect=v1&message=x", {}, 504, "application/json"),
        ("POST /a", {"content-type": "application/connect+json"}, 200, "application/connect+json"),
    ],
)
def test_each_protocol_is_told_in_its_own_form(pair, version, line, fields, status, content_type):
    sidecar, fields = pair[0], fields | {"x-deadline-ms": "0"}
    if version == 1:
        answer = sidecar.ask(line, *(f"{name}: {value}" for name, value in fields.items()))
    else:
        caller = Peer.client(sidecar.connect())
        caller.request(line, fields)
        answer = caller.read_message()
        answer.status = int(answer[":status"])
    assert (answer.status, answer["content-type"]) == (status, content_type)
    if "grpc" in content_type:
        assert (answer["grpc-status"], answer.body) == ("4", b"")
        error = {"code": "deadline_exceeded", "message": answer["grpc-message"]}
    elif status == 200:
        assert answer.body[:5] == b"\x02" + words(len(answer.body) - 5)
        error = json.loads(answer.body[5:])["error"]
    else:
        error = json.loads(answer.body)
    assert (error["code"], error["message"].split()[:2]) == (
        "deadline_exceeded",
        ["deadline_expired", "after"],
    )


def test_detached_work_gets_the_rest_of_its_body_after_its_caller_has_gone(h2):
    sidecar, caller, upstream = h2("routes: {/job: {detached: 1h}}", server=[(INITIAL_WINDOW, 2)])
    job = caller.request("POST /job", body=b"whole")
    far = upstream.read(HEADERS).stream
    assert upstream.read(DATA).payload == b"wh"
    caller.send(RST, 0, job, words(CANCEL)).until_quiet()
    rest = upstream.send(WINDOW, 0, far, words(100)).read(DATA)
    assert (rest.payload, rest.ends) == (b"ole", True)
    upstream.reply(far)
    assert sidecar.event("finished")["status"] == 200


def test_the_reset_of_an_event_stream_passes_after_the_budget_too(h2):
    _, caller, upstream = h2("timeout: 500ms\nidle: 1h")
    caller.request()
    far = upstream.read_message().stream
    upstream.fields(far, {":status": "200", "content-type": "text/event-stream"})
    caller.read(HEADERS)
    time.sleep(0.5)
    upstream.send(RST, 0, far, words(CANCEL))
    assert caller.read(RST).code == CANCEL


def test_settings_that_came_during_a_pause_are_no_connect_timeout(start, service):
    sidecar = start("connect: 500ms")
    caller = Peer.client(sidecar.connect())
    caller.request()
    wire = service.accept()
    assert not wire.is_silent(PATIENCE_S)
    with sidecar.paused():
        upstream = Peer.server(wire)
        time.sleep(1.2)
    upstream.reply(upstream.read_message().stream)
    assert caller.read_message().body == b"ok"
