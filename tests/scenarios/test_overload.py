"""The queue, as a caller and an upstream see it. `tests/core/test_auto_limit.py` has the controller."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.wire import eventually, in_background

SHED = {"cause": "shed", "outcome": "not_sent", "retry_safe": True}


def queue(scene, *arguments, **keywords):
    """Return the call once it is waiting."""
    before = scene.sidecar.metric("queued")
    call = scene.caller.request(*arguments, **keywords)
    eventually(lambda: scene.sidecar.metric("queued") == before + 1)
    return call


def test_a_request_waits_for_a_place_and_is_told_what_time_is_left(scene):
    _, first = scene.begin("concurrency: 1\ntimeout: 20s").send()
    call = queue(scene, "POST /second", body=b"kept")
    assert scene.upstream.is_left_alone()
    first.answer()
    second = scene.upstream.take()
    assert (second.line, second.read_body()) == ("POST /second", b"kept")
    assert int(second.fields["x-deadline-ms"]) < 19_800
    second.answer()
    assert call.result().status == 200
    metric = scene.sidecar.metric
    assert (metric("queued"), metric("queue_seconds_count"), metric("concurrency_limit")) == (0, 1, 1)
    assert metric("queue_seconds_sum") > 0.2


def test_a_request_that_can_no_longer_finish_is_shed_and_the_log_has_only_the_sum(scene):
    scene.begin("concurrency: 1\nroutes: {/short: 400ms}").send()
    replies = [call.result() for call in [scene.caller.request("POST /short") for _ in range(3)]]
    for reply in replies:
        assert (reply.status, reply.fields["retry-after"]) == (503, "1")
        assert reply.problem.items() >= SHED.items()
        assert 100 < reply.problem["queued_ms"] <= reply.problem["elapsed_ms"]
    assert scene.upstream.is_left_alone()
    assert scene.sidecar.metric("failures_total", cause="shed") == 3
    assert scene.sidecar.event("overload_began", limit=1, at_upstream=1)
    assert scene.sidecar.event("overload_ended", shed=3)
    assert sum(line["routes"]["/short"] for line in scene.sidecar.events("shed")) == 3
    assert not scene.sidecar.events("failure")


def test_a_shed_rpc_gets_status_14(scene):
    scene.begin("concurrency: 1\nroutes: {/pkg.Service/Call: 200ms}").send()
    reply = scene.caller.request("POST /pkg.Service/Call", {"Content-Type": "application/grpc"}).result()
    assert (reply.status, reply.fields["grpc-status"], reply.fields["grpc-message"][:4]) == (
        200,
        "14",
        "shed",
    )


def test_a_place_is_held_until_the_late_reply(scene):
    call, late = scene.begin("concurrency: 1\ngrace: 1m\nroutes: {/short: 300ms}").send("GET /short")
    assert call.result().status == 504
    queue(scene, "GET /next")
    assert scene.upstream.is_left_alone()
    late.answer()
    assert scene.upstream.take().line == "GET /next"


def test_a_stream_gives_its_place_up_at_its_head(scene):
    _, stream = scene.begin("concurrency: 1").send()
    queue(scene, "GET /next")
    stream.head(200, {"content-type": "text/event-stream"})
    assert scene.upstream.take().line == "GET /next"


@pytest.mark.parametrize("body", [b"", b"begun"])
def test_a_caller_that_hangs_up_leaves_the_queue(scene, body):
    _, first = scene.begin("concurrency: 1").send()
    queue(scene, "POST /", body=body, end=not body).cancel()
    eventually(lambda: not scene.sidecar.metric("queued"))
    assert scene.sidecar.event("failure", cause="caller_gone", outcome="not_sent")
    first.answer()
    assert scene.upstream.is_left_alone()


def test_a_body_that_came_during_the_wait_arrives_whole(scene):
    _, first = scene.begin("concurrency: 1").send()
    pieces = [random.Random(seed).randbytes(30_000) for seed in range(4)]
    call = queue(scene, "PUT /", end=False)
    for piece in pieces[:3]:
        call.send(piece)
    first.answer()
    second = scene.upstream.take()
    call.send(pieces[3], end=True)
    assert second.read_body() == b"".join(pieces)


def test_a_route_with_a_limit_of_its_own_holds_no_other_up(scene):
    _, first = scene.begin("concurrency: none\nroutes: {/report: {concurrency: 1}}").send("GET /report")
    queue(scene, "GET /report")
    assert scene.send("GET /other")[1].line == "GET /other"
    first.answer()
    assert scene.upstream.take().line == "GET /report"


def test_higher_priorities_go_first(scene):
    _, received = scene.begin(
        "concurrency: 1\nroutes: {/low: {priority: low}, /high: {priority: high}}"
    ).send()
    for path in ("/low", "/normal", "/high"):
        queue(scene, f"GET {path}")
    order = []
    for _ in range(3):
        received.answer()
        received = scene.upstream.take()
        order.append(received.line)
    assert order == ["GET /high", "GET /normal", "GET /low"]


def test_a_full_queue_sheds_the_lowest_priority_at_once(scene):
    scene.begin("concurrency: 1\nroutes: {/low: {priority: low}}").send()
    low, body = queue(scene, "POST /low", body=b"x" * 60_000), b"y" * 60_000
    calls = [scene.new_caller().request("POST /", body=body) for _ in range(570)]  # 34 MB
    assert low.result().problem.items() >= SHED.items()
    assert low.reply.problem["detail"].endswith("the queue is full")
    eventually(
        lambda: sum(call.reply.status == 503 for call in calls) + scene.sidecar.metric("queued") == 570
    )
    assert 540 < scene.sidecar.metric("queued") < 560


def test_an_observed_request_never_waits(scene):
    scene.begin("concurrency: 1\nmode: observe").send()
    assert scene.send("GET /second")[1].line == "GET /second"


def test_a_reload_that_raises_the_limit_lets_the_queue_go(scene):
    scene.begin("concurrency: 1").send()
    queue(scene, "GET /second")
    queue(scene, "GET /third")
    scene.sidecar.config.write_text(
        scene.sidecar.config.read_text().replace("concurrency: 1", "concurrency: 2")
    )
    assert scene.upstream.take().line == "GET /second"
    assert scene.upstream.is_left_alone()


def test_a_drain_that_runs_out_tells_the_queue_that_it_was_not_sent(scene):
    scene.begin("concurrency: 1\ndrain: {timeout: 100ms}").send()
    call = queue(scene)
    scene.sidecar.process.send_signal(signal.SIGTERM)
    assert (call.result().problem["cause"], call.reply.problem["outcome"]) == ("shutdown", "not_sent")
    assert scene.upstream.is_left_alone()


def test_a_dependency_may_have_a_limit(scene):
    scene.begin(
        f"outbound: {{listen: 0, dependencies: {{db: {{upstream: '{scene.upstream.url}', concurrency: 1}}}}}}"
    )
    scene.caller = scene.new_caller(scene.sidecar.outbound_port, authority="db")
    _, first = scene.send()
    queue(scene, "GET /second")
    first.answer()
    assert scene.upstream.take().line == "GET /second"


def test_one_caller_that_repeats_itself_always_sees_the_504(scene):
    scene.begin("timeout: 100ms\nroutes: {/warm: 5s}").warm_up()
    assert [scene.caller.request().result().status for _ in range(8)] == [504] * 8


def test_by_default_a_service_that_has_stopped_answering_is_spared_until_it_answers(scene):
    scene.begin("timeout: 500ms")
    assert [call.result().status for call in [scene.caller.request() for _ in range(5)]] == [504] * 5
    held = [scene.upstream.take() for _ in range(5)]
    replies = [call.result() for call in [scene.caller.request() for _ in range(10)]]
    assert sum(reply.problem["cause"] == "shed" for reply in replies) >= 7
    scene.upstream.handle = lambda received: received.answer()
    for received in held:
        received.answer()
    eventually(
        lambda: all(call.result().status == 200 for call in [scene.caller.request() for _ in range(10)])
    )


@pytest.mark.parametrize("seed", range(3))
def test_whatever_callers_do_the_limit_holds_and_nothing_shed_was_seen(scene, seed):
    rng, lock, at_work, most, seen = random.Random(seed), threading.Lock(), set(), [0], set()

    def serve(received):
        with lock:
            at_work.add(received.line)
            seen.add(received.line)
            most[0] = max(most[0], len(at_work))
        time.sleep(0.02)
        with lock:
            at_work.remove(received.line)
        received.answer()

    def call(number, budget_ms, pause_s):
        time.sleep(pause_s)
        line = f"POST /{number}"
        return line, scene.caller.request(line, {"X-Deadline-Ms": budget_ms}, b"x" * number).result()

    scene.upstream.handle = lambda received: in_background(serve, received)
    scene.begin("concurrency: 3\ngrace: 1m")
    plans = [(number, rng.choice([5, 30, 100, 5000]), rng.random() / 20) for number in range(120)]
    with ThreadPoolExecutor(40) as pool:
        replies = dict(pool.map(call, *zip(*plans, strict=True)))
    unsent = {line for line, reply in replies.items() if reply.problem.get("outcome") == "not_sent"}
    assert unsent and seen and not unsent & seen
    assert most == [3]
    for reply in replies.values():
        assert reply.status != 504 or reply.problem["elapsed_ms"] >= reply.problem["limit_ms"]
    assert (scene.sidecar.metric("queued"), scene.sidecar.metric("in_flight")) == (0, 0)
