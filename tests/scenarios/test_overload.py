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


def statuses_of(scene, count, line="GET /"):
    return [call.result().status for call in [scene.caller.request(line) for _ in range(count)]]


def test_by_default_a_service_that_has_stopped_answering_is_spared_but_not_for_ever(scene):
    scene.upstream.handle = lambda _: None
    scene.begin("timeout: 500ms")
    assert statuses_of(scene, 8) == [504] * 8
    assert statuses_of(scene, 10).count(503) >= 7
    eventually(lambda: statuses_of(scene, 10) == [504] * 10)
    assert scene.sidecar.metric("concurrency_limit") == float("inf")
    assert scene.sidecar.event("overload_ended")


def test_a_route_that_meets_its_deadlines_passes_the_limit(scene):
    scene.upstream.handle = lambda received: received.line == "GET /well" and received.answer()
    scene.begin("timeout: 1s\nroutes: {/well: 10s}")
    assert statuses_of(scene, 8) == [504] * 8
    held = [scene.caller.request() for _ in range(10)]
    assert statuses_of(scene, 20, "GET /well") == [200] * 20
    assert 503 in [call.result().status for call in held]


def test_a_route_that_is_only_observed_brings_no_limit(scene):
    scene.upstream.handle = lambda _: None
    scene.begin("timeout: 100ms\nmode: observe")
    for _ in range(10):
        scene.caller.request()
    eventually(lambda: scene.sidecar.metric("timeouts_total") == 10)
    assert scene.sidecar.metric("concurrency_limit") == float("inf")


@pytest.mark.parametrize("flooder", [{"X-Tenant": "flood"}, {}], ids=["named", "nameless"])
def test_tenants_share_the_places_equally(scene, flooder):
    scene.begin("concurrency: 3\nfair_by: x-TENANT\nroutes: {/a: 1m, /b: 1m}")
    at_work = [scene.send("GET /a", flooder)[1] for _ in range(3)]
    for path in ("/a", "/b", "/a"):
        queue(scene, f"GET {path}", flooder)
    for tenant in ("one", "one", "two"):
        queue(scene, "GET /a", {"X-Tenant": tenant})
    order = []
    for received in at_work:
        received.answer()
        order.append(scene.upstream.take().fields.get("x-tenant"))
    assert order == ["one", "two", flooder.get("X-Tenant")]
    assert not any("one" in sample.labels.values() for sample in scene.sidecar.samples())


NUMBERS = pytest.mark.parametrize("number", ["concurrency: 1", "routes: {/: {concurrency: 1}}"])


@NUMBERS
def test_a_number_holds_when_callers_reset(scene, number):
    call, first = scene.begin(number).send()
    call.cancel()
    assert scene.sidecar.event("failure", cause="caller_gone")
    second = queue(scene)
    assert scene.upstream.is_left_alone()
    first.answer()
    scene.upstream.take().answer()
    assert second.result().status == 200


def test_the_place_of_a_caller_that_reset_is_not_held_for_ever(scene):
    scene.begin("concurrency: 1\nidle: 200ms\nroutes: {/short: 1s}").send("GET /short")[0].cancel()
    assert scene.send("GET /next")[1].line == "GET /next"


def test_a_request_that_its_caller_cut_short_gives_its_place_up(scene):
    scene.begin("concurrency: 1").send("POST /", body=b"begun", end=False)[0].cancel()
    assert scene.send("GET /next")[1].line == "GET /next"


@NUMBERS
def test_a_number_holds_for_longer_than_the_usual_grace(scene, number):
    call, first = scene.begin(number).send("GET /", {"X-Deadline-Ms": 300})
    assert call.result().status == 504
    queue(scene)
    time.sleep(5.2)
    assert scene.upstream.is_left_alone()
    first.answer()
    assert scene.upstream.take() and scene.sidecar.event("late_reply")


@pytest.mark.parametrize("key", ["idle", "grace"])
def test_after_a_504_a_place_is_held_for_idle_or_for_a_grace_that_is_written(scene, key):
    call, _ = scene.begin(f"concurrency: 1\n{key}: 300ms\nroutes: {{/short: 300ms}}").send("GET /short")
    assert call.result().status == 504
    assert scene.send("GET /next")[1].line == "GET /next"
    assert 600 <= scene.sidecar.event("abandoned", reason="grace")["elapsed_ms"] < 5000


def test_a_try_that_a_hedge_has_beaten_keeps_its_place(scene):
    call, beaten = scene.begin("concurrency: 2\nroutes: {/hedged: {hedge: 20ms}}").send("GET /hedged")
    scene.upstream.take().answer()
    assert call.result().status == 200
    scene.send()
    queue(scene, "GET /next")
    beaten.answer()
    assert scene.upstream.take().line == "GET /next"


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
