"""`hedge`, as a caller and an upstream see it."""

import time

import pytest

from tests.support.wire import PATIENCE_S, eventually

HEDGE = "hedge: 100ms\ntimeout: 20s\n"


def race(scene, config=HEDGE):
    """Return the call and its two tries."""
    call, first = scene.begin(config).send("PUT /", body=b"same")
    return call, first, scene.upstream.take()


@pytest.mark.parametrize("result", ["lost", "won"])
def test_the_first_good_reply_wins_and_the_loser_is_cancelled(scene, result):
    call, *tries = race(scene)
    assert ([each.read_body() for each in tries], len({each.wire for each in tries})) == ([b"same"] * 2, 2)
    assert int(tries[1].fields["x-deadline-ms"]) <= 19_890
    winner, loser = tries if result == "lost" else reversed(tries)
    winner.head()
    assert loser.cancelled.wait(PATIENCE_S)
    loser.answer(b"loser")
    winner.data(b"winner", end=True)
    assert (call.result().body, scene.upstream.is_left_alone()) == (b"winner", True)
    counted = [scene.sidecar.metric(name) for name in ("requests_total", "late_replies_total", "in_flight")]
    assert (counted, scene.counts("hedges")) == ([1, 0, 0], {result: 1})


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("how", ["answer", "reset"])
def test_a_try_that_fails_does_not_end_the_race(scene, failing, how):
    call, *tries = race(scene)
    tries[failing].answer(status=500) if how == "answer" else tries[failing].reset()
    assert scene.upstream.is_left_alone()
    tries[not failing].answer(b"good")
    assert (call.result().status, call.reply.body) == (200, b"good")


def test_if_both_fail_a_reply_is_preferred_to_a_lost_connection(scene):
    call, first, hedge = race(scene)
    first.answer(b"why", 500)
    assert scene.upstream.is_left_alone()
    hedge.reset()
    assert (call.result().status, call.reply.body, scene.counts("hedges")) == (500, b"why", {"lost": 1})


def test_an_inner_timeout_is_preferred_to_our_own(scene):
    call, first, _ = race(scene, "hedge: 100ms\ntimeout: 2s")
    first.answer(b"the database", 504)
    assert (call.result().status, call.reply.body) == (504, b"the database")


def test_if_both_time_out_there_is_one_timeout_and_one_late_reply(scene):
    call, first, hedge = race(scene, "hedge: 100ms\ntimeout: 1s")
    assert (call.result().problem["tries"], call.reply.took_s >= 1) == (2, True)
    assert hedge.cancelled.wait(PATIENCE_S)
    first.answer()
    scene.sidecar.event("late_reply")
    names = ("timeouts_total", "late_replies_total", "abandoned_total", "watching")
    assert [scene.sidecar.metric(name) for name in names] == [1, 1, 0, 0]


def test_a_try_whose_interim_reply_has_passed_is_the_only_one(scene):
    call, first, hedge = race(scene)
    first.head(103)
    assert hedge.cancelled.wait(PATIENCE_S)
    first.answer(b"first")
    assert call.result().body == b"first"


def test_a_caller_that_hangs_up_cancels_both(scene):
    call, *tries = race(scene)
    call.cancel()
    assert all(each.cancelled.wait(PATIENCE_S) for each in tries)


def test_with_retry_the_two_count_as_tries(scene):
    call, *tries = race(scene, HEDGE + "retry: true")
    for each in tries:
        each.answer(status=503)
    last = scene.upstream.take()
    assert scene.upstream.is_left_alone()
    last.answer(b"third", 503)
    assert (call.result().body, scene.upstream.is_left_alone()) == (b"third", True)


@pytest.mark.parametrize(
    ("config", "line", "end"),
    [
        ("", "POST /", True),
        ("", "PUT /", False),
        ("mode: observe", "GET /", True),
        ("detached: 1m", "GET /", True),
        ("concurrency: 1", "GET /", True),
    ],
)
def test_what_is_never_hedged(scene, config, line, end):
    scene.begin(f"hedge: 1ms\n{config}").send(line, end=end)
    assert scene.upstream.is_left_alone()


def test_an_upload_is_hedged_once_it_has_ended(scene):
    call, _ = scene.begin(HEDGE).send("PUT /", body=b"one ", end=False)
    call.send(b"body", end=True)
    assert scene.upstream.take().read_body() == b"one body"


def test_an_upstream_that_has_pushed_back_is_not_hedged(scene):
    call, refusal = scene.begin("hedge: 500ms").send("POST /")
    refusal.answer(status=503, fields={"retry-after": 10})
    call.result()
    scene.send()
    eventually(lambda: scene.counts("retries_denied") == {"overloaded": 1})
    assert scene.upstream.is_left_alone()


def test_hedges_are_paid_for_from_the_budget(scene):
    scene.begin("hedge: 1ms\nretry_budget: 0%\nconcurrency: none")
    for _ in range(15):
        scene.caller.request()
    eventually(lambda: scene.counts("retries_denied") == {"budget": 5})
    assert (len([scene.upstream.take() for _ in range(25)]), scene.upstream.is_left_alone()) == (25, True)


def test_auto_waits_until_it_knows_the_route(scene):
    scene.begin("hedge: auto")
    for _ in range(3):
        call, received = scene.send()
        assert scene.upstream.is_left_alone()
        received.answer()
        call.result()
    began_at = time.monotonic()
    call, _ = scene.send()
    scene.upstream.take().answer(b"hedge")
    assert (call.result().body, time.monotonic() - began_at > 0.5) == (b"hedge", True)
