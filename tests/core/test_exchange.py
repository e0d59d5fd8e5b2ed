"""The life of a request in virtual time. Instants are milliseconds after its first byte."""

import random
from collections import Counter
from math import inf

import pytest

from sidecar.core.failure.causes import Cause
from sidecar.core.lifecycle.exchange import DIALING, ENDED
from tests.support.lives import Life
from tests.support.settings import make_cluster, make_request

EPOCH = 12345.678


def at(ms):
    return EPOCH + ms / 1000


EVENTS = {
    "body": lambda exchange, now: exchange.deadline.upload_began(),
    "slow_head": lambda exchange, now: exchange.head_was_slow(now),
    "dial": lambda exchange, now: exchange.dialing(now),
    "send": lambda exchange, now: exchange.sending(now),
    "on_caller": lambda exchange, now: exchange.wait_on_caller(True, now),
    "on_service": lambda exchange, now: exchange.wait_on_caller(False, now),
    "uploaded": lambda exchange, now: exchange.upload_ended(now),
    "head": lambda exchange, now: exchange.reply_began(False, now),
    "events": lambda exchange, now: exchange.reply_began(True, now),
    "moved": lambda exchange, now: exchange.moved(now),
    "hang_up": lambda exchange, now: exchange.hang_up(now),
}


class World:
    def __init__(self, keys="", top="connect: 5s"):
        self.log = []
        self.cluster = make_cluster(f"{top}\nroutes:\n  /x: {{timeout: 1s, {keys}}}", self.log)
        self.counts = self.cluster.routes.routes[0].counts

    def live(self, script="", budget=None, line="GET /x"):
        """A script is events with their instants. None of them may find the exchange already due."""
        exchange = Life(self.cluster, make_request(line), at(0), None if budget is None else b"%g" % budget)
        for step in script.split():
            event, _, ms = step.partition("@")
            assert at(float(ms or 0)) < exchange.deadline.due_at, f"it was due before {step}"
            EVENTS[event](exchange, at(float(ms or 0)))
        return exchange


def verdict(exchange, stalled=False):
    """Let it run out."""
    problem = exchange.expire(exchange.deadline.due_at, stalled).problem
    return problem.elapsed_ms, problem.cause, problem.limit_ms, problem.limit_source


# The route's keys (beside `timeout: 1s`), the caller's budget, what happens; then when it fails, and as what.
GRID = [
    # timeout, in each phase
    ("", None, "dial", 1000, "connect_timeout", 1000, "route"),
    ("", None, "dial send@5", 1000, "response_timeout", 1000, "route"),
    ("", None, "body send on_caller", 1000, "slow_caller", 1000, "route"),
    ("", None, "body send uploaded@300", 1000, "response_timeout", 1000, "route"),
    ("", None, "send head@900", 1000, "body_timeout", 1000, "route"),
    ("", None, "send head@10 moved@500 moved@999", 1000, "body_timeout", 1000, "route"),
    ("", None, "send head@10 on_caller@20", 1000, "slow_caller", 1000, "route"),
    ("stream: false", None, "send events@10 moved@900", 1000, "body_timeout", 1000, "route"),
    # the caller's header, in each phase
    ("", 0, "", 0, "deadline_expired", 0, "caller"),
    ("", -50, "", 0, "deadline_expired", 0, "caller"),
    ("", 300, "dial", 300, "connect_timeout", 300, "caller"),
    ("", 300.5, "send", 300, "response_timeout", 300, "caller"),
    ("", 300, "send head@10", 300, "body_timeout", 300, "caller"),
    ("upload: 9s", 300, "body send on_caller", 300, "slow_caller", 300, "caller"),
    ("upload: 9s", 3000, "body send on_caller uploaded@2500", 3000, "slow_caller", 3000, "caller"),
    ("stream: true", 3000, "send head@10 moved@2000", 3000, "body_timeout", 3000, "caller"),
    # ...and where it must not fire
    ("", 5000, "send", 1000, "response_timeout", 1000, "route"),
    ("", 1000, "send", 1000, "response_timeout", 1000, "route"),
    ("inherit: false", 0, "send", 1000, "response_timeout", 1000, "route"),
    ("idle: 2s", 300, "send events@10", 2010, "idle_timeout", 2000, "route"),
    # upload
    ("upload: 9s", None, "body send on_caller", 9000, "slow_caller", 9000, "route"),
    ("upload: 200ms", None, "body send on_caller", 200, "slow_caller", 200, "route"),
    ("upload: 9s", None, "body send on_caller uploaded@8000", 9000, "response_timeout", 1000, "route"),
    ("upload: 9s", None, "body send uploaded@8000 head@8900", 9000, "body_timeout", 1000, "route"),
    ("upload: 200ms", None, "send", 1000, "response_timeout", 1000, "route"),
    ("upload: 200ms, idle: 2s", None, "body send events@10 uploaded@20", 2010, "idle_timeout", 2000, "route"),
    # stream and idle
    ("stream: true", None, "send", 1000, "response_timeout", 1000, "route"),
    ("stream: true", None, "send head@900", 300_900, "idle_timeout", 300_000, "default"),
    ("", None, "send events@900 moved@200000", 500_000, "idle_timeout", 300_000, "default"),
    ("stream: 5s", None, "send head@900 moved@5000", 5900, "body_timeout", 5000, "route"),
    ("stream: 5s", None, "send events@900 moved@5000", 5900, "body_timeout", 5000, "route"),
    ("stream: 5s, idle: 2s", None, "send head@900", 2900, "idle_timeout", 2000, "route"),
    ("stream: true, idle: 2s", None, "send head@900 on_caller@900", 2900, "slow_caller", 2000, "route"),
    ("stream: true, idle: 100ms", None, "send", 1000, "response_timeout", 1000, "route"),
    ("idle: 100ms", None, "send head@10 moved@20", 1000, "body_timeout", 1000, "route"),
    # whoever took most of the time is to blame
    ("", None, "slow_head@900 send@900", 1000, "slow_caller", 1000, "route"),
    ("", None, "slow_head@100 send@100", 1000, "response_timeout", 1000, "route"),
    ("", None, "body send on_caller uploaded@950", 1000, "slow_caller", 1000, "route"),
    ("", None, "body send on_caller uploaded@900 head@950", 1000, "slow_caller", 1000, "route"),
    ("", None, "body send on_caller on_service@10 on_caller@990", 1000, "send_timeout", 1000, "route"),
    ("", None, "send head@700 on_caller@710", 1000, "slow_caller", 1000, "route"),
    ("", None, "send head@10 on_caller@20 on_service@50", 1000, "body_timeout", 1000, "route"),
    ("", None, "send hang_up@10", 1000, "caller_gone", 1000, "route"),
]


@pytest.mark.parametrize("row", GRID, ids=lambda row: f"{row[0]}|{row[1]}|{row[2]}")
def test_each_limit_in_each_phase(row):
    keys, budget, script, *expected = row
    assert verdict(World(keys).live(script, budget)) == tuple(expected)


def test_connect_limits_only_the_connecting():
    world = World(top="connect: 100ms")
    assert verdict(world.live("dial@50")) == (150, "connect_timeout", 100, "default")
    assert verdict(world.live("dial send@99")) == (1000, "response_timeout", 1000, "route")


def test_a_service_that_does_not_read_is_a_send_timeout():
    assert verdict(World().live("body send"), stalled=True) == (1000, "send_timeout", 1000, "route")


def test_a_request_with_no_route_has_the_default_limit():
    assert verdict(World().live("send", line="GET /y")) == (30_000, "response_timeout", 30_000, "default")


@pytest.mark.parametrize(
    ("keys", "budget", "script", "sent_ms", "forwarded"),
    [
        ("", None, "", 0, 990),
        ("", None, "", 300.5, 689),
        ("", 500, "", 0, 490),
        ("", 5000, "", 0, 990),
        ("", 50, "", 0, 45),  # a tenth of what is left
        ("", 5, "", 0, 4),  # at least 1 ms
        ("", 0.5, "", 0, 1),  # never below 1
        ("margin: 0s", None, "", 0, 999),
        ("margin: 50ms", None, "", 0, 950),
        ("inherit: false", 100, "", 0, 990),
        ("upload: 9s", None, "body", 0, 9990),
        ("upload: 9s", 3000, "body", 0, 2990),
        ("upload: 9s", None, "body uploaded@100", 100, 990),
        ("upload: 9s, stream: 1m", None, "body", 0, 69_990),
        ("stream: 5s", None, "", 0, 5990),
        ("stream: true", 5000, "", 100, 4890),
        ("stream: true", None, "", 0, None),
    ],
)
def test_the_forwarded_budget(keys, budget, script, sent_ms, forwarded):
    budget_ms = World(keys).live(script, budget).send(at(sent_ms)).budget_ms
    assert (budget_ms or None) == forwarded


@pytest.mark.parametrize(
    ("keys", "line", "script", "cause", "expected"),
    [
        (
            "",
            "POST /x",
            "dial",
            Cause.CONNECTION_REFUSED,
            (503, "connection_refused", "not_sent", True, "absent"),
        ),
        ("", "POST /x", "send", Cause.CONNECTION_LOST, (502, "connection_lost", "unknown", False, "unknown")),
        ("", "PUT /x", "send", Cause.CONNECTION_LOST, (502, "connection_lost", "unknown", True, "unknown")),
        (
            "idempotent: true",
            "POST /x",
            "send",
            Cause.BAD_RESPONSE,
            (502, "bad_response", "unknown", True, "unknown"),
        ),
        (
            "idempotent: false",
            "GET /x",
            "send",
            Cause.SHUTDOWN,
            (502, "shutdown", "unknown", False, "unknown"),
        ),
        (
            "",
            "GET /x",
            "send dial",
            Cause.CONNECTION_REFUSED,
            (502, "connection_lost", "unknown", True, "unknown"),
        ),
        (
            "",
            "GET /x",
            "send hang_up",
            Cause.CONNECTION_LOST,
            (499, "caller_gone", "unknown", True, "unknown"),
        ),
        (
            "",
            "POST /x",
            "body send on_caller",
            Cause.SLOW_CALLER,
            (408, "slow_caller", "unknown", False, "unknown"),
        ),
        (
            "",
            "POST /x",
            "body send uploaded",
            Cause.SLOW_CALLER,
            (504, "slow_caller", "unknown", False, "unknown"),
        ),
    ],
)
def test_a_failure_says_whether_a_retry_is_safe(keys, line, script, cause, expected):
    problem = World(keys).live(script, line=line).fail(cause, at(5)).problem
    assert (
        problem.status,
        problem.cause,
        problem.outcome,
        problem.retry_safe,
        problem.upstream_state,
    ) == expected


@pytest.mark.parametrize(
    ("other", "own", "state"),
    [
        ("send head@5", "", "reporting"),
        ("send", "", "not_reporting"),
        ("", "", "unknown"),
        ("", "head@5", "unknown"),
    ],
)
def test_the_upstreams_state_is_judged_by_other_requests(other, own, state):
    world = World()
    world.live("send head").finish(at(0))  # before this one waited, so it says nothing
    exchange = world.live(f"send {own}")
    world.live(other)
    assert exchange.expire(at(1000)).problem.upstream_state == state


@pytest.mark.parametrize(
    ("late_ms", "silent_ms", "state"),
    [
        (100, 0, "reporting"),
        (100, 9000, "not_reporting"),
        (4900, 0, "reporting"),
        (4900, 9000, "unknown"),  # its replies have grown later than we wait for
    ],
)
def test_a_late_reply_is_a_sign_of_life(late_ms, silent_ms, state):
    world = World()
    slow = world.live("send")
    slow.expire(at(1000))
    slow.late.reply_began(200, at(1000 + late_ms))
    began_at = at(1001 + late_ms + silent_ms)
    exchanges = [Life(world.cluster, make_request(), began_at) for _ in range(2)]
    for exchange in exchanges:
        exchange.sending(began_at)
    assert exchanges[0].expire(began_at + 1).problem.upstream_state == state


def test_the_last_of_many_timeouts_knows_that_others_waited():
    world = World()
    exchanges = [world.live("send") for _ in range(3)]
    assert {exchange.expire(at(1000)).problem.upstream_state for exchange in exchanges} == {"not_reporting"}


def test_a_late_reply_is_counted_with_its_status_and_lateness():
    world = World("grace: 2s")
    exchange = world.live("send")
    exchange.expire(at(1001))
    assert exchange.late.due_at == pytest.approx(at(3001))
    exchange.late.reply_began(201, at(1400))
    exchange.late.replied(at(1400))
    assert (world.counts.late_replies, world.counts.lateness.histogram.total) == (
        {201: 1},
        pytest.approx(0.4),
    )
    assert (world.log[-1]["event"], world.log[-1]["status"], world.log[-1]["late_ms"]) == (
        "late_reply",
        201,
        400,
    )


def test_observe_counts_once_and_changes_nothing():
    world = World("mode: observe")
    exchange = world.live(budget=0)
    assert exchange.expire(at(0)) is None
    assert exchange.send(at(1)).fields == []
    exchange.reply_began(True, at(5000))
    assert exchange.deadline.due_at == inf
    assert +Counter(world.counts.timeouts) == {("deadline_expired", "caller", "observe"): 1}
    exchange.hang_up(at(6000))
    assert verdict(exchange)[:2] == (11_000, "caller_gone")


def test_durations_and_shares_of_the_limit_fall_in_their_buckets():
    world = World()
    for script, ms, status in [
        ("send head", 3, 200),
        ("send head", 800, 404),
        ("send events@300", 60_000, 200),
    ]:
        exchange = world.live(script)
        exchange.finish(at(ms), status)
    filled = [
        {bound: count for bound, count in zip(histogram.bounds, histogram.buckets, strict=True) if count}
        for histogram in (world.counts.duration, world.counts.budget_used)
    ]
    assert filled == [{0.005: 1, 0.5: 1, 1.0: 1}, {0.1: 1, 0.5: 1, 0.9: 1}]
    assert world.counts.requests == {200: 2, 404: 1}


@pytest.mark.parametrize("seed", range(10))
def test_in_any_order_of_events_a_request_ends_once_and_never_early(seed):
    rng = random.Random(seed)
    world = World(
        rng.choice(["", "upload: 2s", "stream: 2s, idle: 700ms", "stream: true, idle: 1s"]), "connect: 400ms"
    )
    for _ in range(300):
        exchange, now = world.live(budget=rng.choice([None, rng.uniform(-10, 3000)])), at(0)
        steps = rng.choice([[], ["body"]]) + rng.choice(
            [["send"], ["dial", "send"], ["send", "dial", "send"]]
        )
        rest = [rng.choice(["head", "events"]), "uploaded", "moved", "on_caller", "on_service", "moved"]
        for step in [*steps, *rng.sample(rest, len(rest)), *rng.choice([[], [], ["hang_up"]]), "finish"]:
            now += rng.expovariate(rng.choice([5, 100]))
            # An event that is read before the timer rings wins, even if it is late.
            if now >= exchange.deadline.due_at and (rng.random() < 0.8 or step == "send"):
                problem = exchange.expire(now, rng.random() < 0.1).problem
                assert problem.elapsed_ms >= problem.limit_ms or problem.cause == "caller_gone"
                break
            if rng.random() < 0.03:
                exchange.fail(
                    Cause.CONNECTION_REFUSED if exchange.phase == DIALING else Cause.BAD_REQUEST, now
                )
                break
            EVENTS.get(step, Life.finish)(exchange, now)
        assert exchange.phase == ENDED
        late_outcome = exchange.late
        for late in rng.choices(
            [True, False], k=3 * bool(late_outcome)
        ):  # the reply, the timer and the cap race
            if late:
                late_outcome.reply_began(200, now)
                late_outcome.replied(now)
            else:
                late_outcome.abandon("grace", now)

    counts = world.counts
    timeouts = sum(count for (cause, *_), count in counts.timeouts.items() if cause == "response_timeout")
    assert sum(counts.requests.values()) == 300
    assert counts.in_flight == counts.watching == world.cluster.health.waiting == 0
    assert timeouts == counts.late_replies[200] + counts.abandoned > 0
    assert timeouts == sum(line["event"] in ("late_reply", "abandoned") for line in world.log)
