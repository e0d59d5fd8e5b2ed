"""The retry budget, the delay of `hedge: auto`, pushback and the health of addresses, in virtual time."""

import random
from bisect import bisect_left
from math import exp, inf

import pytest

from sidecar.core.lifecycle.tries import NOT_SENT, Setback, Tries
from sidecar.core.retry.budget import RetryBudget
from sidecar.core.retry.hedge_delay import HedgeDelay
from sidecar.core.retry.pushback import pushback_s
from sidecar.net.addresses import AddressHealth
from tests.support.lives import Life
from tests.support.settings import make_cluster, make_request


@pytest.mark.parametrize("seed", range(10))
def test_the_budget_allows_its_share_and_ten_more_in_any_ten_seconds(seed):
    rng, now, requests, spent = random.Random(seed), 0.0, [], []
    budget, per_s = RetryBudget(rng.choice([0, 0.1, 0.5])), rng.choice([2, 30, 200])
    while now < 60:
        now += rng.expovariate(per_s) + 12 * (rng.random() < 0.02 / per_s)
        budget.count_request(now)
        requests.append(now)
        for _ in range(3):
            if budget.spend(now):
                spent.append(now)
                in_window = [len(times) - bisect_left(times, now - 10) for times in (spent, requests)]
                assert in_window[0] <= budget.share * in_window[1] + 10
    assert len(spent) > 0.7 * budget.share * len(requests) + 20


def hedged(rng, delay, usual_s, sigma, count, slow_share=0.02):
    """Return each request's latency, and the share that were hedged."""
    latencies, hedges = [], 0
    for _ in range(count):
        first_s, second_s = (
            100 * usual_s if rng.random() < slow_share else usual_s * exp(rng.gauss(0, sigma))
            for _ in range(2)
        )
        hedges += first_s > delay.delay_s
        latencies.append(min(first_s, delay.delay_s + second_s))
        delay.sample(first_s if latencies[-1] == first_s else second_s, latencies[-1], 5)
    return sorted(latencies), hedges / count


@pytest.mark.parametrize("usual_s", [0.002, 0.05, 3])
@pytest.mark.parametrize("sigma", [0, 0.2, 0.6])
def test_auto_cuts_the_tail_for_few_more_requests(usual_s, sigma):
    latencies, share = hedged(random.Random(f"{usual_s} {sigma}"), HedgeDelay(), usual_s, sigma, 20_000)
    assert (latencies[-20] < 10 * usual_s, share < 0.045) == (True, True)


@pytest.mark.parametrize("factor", [0.05, 20])
def test_auto_follows_a_change_of_latency(factor):
    rng, delay = random.Random(0), HedgeDelay()
    hedged(rng, delay, 0.1, 0.4, 1000)
    hedged(rng, delay, 0.1 * factor, 0.4, 200)
    assert 1.5 < delay.delay_s / (0.1 * factor) < 8


def test_a_crowd_is_judged_against_the_usual_number_waiting():
    delay = HedgeDelay()
    hedged(random.Random(0), delay, 0.1, 0.4, 100)
    assert [delay.is_crowded(waiting) for waiting in (20, 21)] == [False, True]


def test_no_hedge_joins_a_queue():
    cluster = make_cluster("hedge: 10ms\ntimeout: 500ms\nretry_budget: 100%", [])
    load = cluster.load_of(cluster.routes.default)
    load.note_budget(0.5)
    load.note_reply(0.05, True, 0.0)

    def may_hedge_after(latency_s):
        for _ in range(100):
            tries = Tries(Life(cluster, make_request(), 0.0).exchange)
            tries.sent(0.0)
            tries.timed(False, latency_s)
        return tries.may_hedge("", True, 0.01)

    assert [may_hedge_after(latency_s) for latency_s in (0.05, 0.2, 0.06)] == [True, False, True]


@pytest.mark.parametrize("limit_s", [0.05, 5, 300])
def test_backoff_is_jittered_and_lasts_until_the_time_is_nearly_up(limit_s):
    cluster, runs = make_cluster(f"retry: true\ntimeout: {limit_s}s", []), []
    for _ in range(2):
        tries, starts = Tries(Life(cluster, make_request("POST /"), 0.0).exchange), [0.0]
        while (start_at := tries.plan_retry(Setback(NOT_SENT), "", starts[-1])) != inf:
            assert start_at - starts[-1] <= min(limit_s / 10, 1) + 1e-9
            starts.append(start_at)
        assert 0.84 * limit_s < starts[-1] < 0.95 * limit_s
        assert len(starts) < 30 + 2 * limit_s
        runs.append(starts)
    assert runs[0] != runs[1]


@pytest.mark.parametrize(
    ("fields", "seconds"),
    [
        ({}, 0),
        ({"retry_after": "2"}, 2),
        ({"retry_after": "0.5"}, 0.5),
        ({"retry_after": "Thu, 01 Jan 1970 00:01:43 GMT"}, 3),
        ({"retry_after": "Thu Jan  1 00:01:43 1970"}, 3),
        ({"retry_after": "Sunday, 06-Nov-94 08:49:37 GMT", "date": "Sun, 06 Nov 1994 08:49:33 GMT"}, 4),
        *[
            ({"retry_after": bad}, 0)
            for bad in ("", "-3", "nan", "soon", "é", "1 Jan 99999999999999999999 0:0")
        ],
        ({"grpc_retry_pushback_ms": "250", "retry_after": "9"}, 0.25),
        ({"grpc_retry_pushback_ms": "-1"}, inf),
    ],
)
def test_pushback(fields, seconds):
    assert pushback_s(make_request(**fields), 100.0) == seconds


def test_an_address_is_avoided_for_a_while_and_never_all_of_them():
    health = AddressHealth()
    health.resolved(frozenset("abc"))
    assert [health.to_avoid(list(tried), 0) for tried in ("a", "ab", "abc")] == [{"a"}, {"a", "b"}, {"c"}]
    for address in "aaaaabbbb":
        health.failed(address, 1)
    health.answered("b")
    health.failed("b", 1)
    assert [health.to_avoid(list(tried), 2) for tried in ("", "b", "bc")] == [{"a"}, {"a", "b"}, {"a", "c"}]
    assert health.to_avoid([], 11) == set()
    health.failed("a", 12)
    assert health.to_avoid([], 13) == {"a"}
    for address in "bc" * 5:
        health.failed(address, 13)
    assert health.to_avoid([], 14) == set()
