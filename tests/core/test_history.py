"""What the status page remembers, in virtual time."""

import random
from bisect import bisect_left
from math import inf

import pytest

from sidecar.admin.failing import judge
from sidecar.core.stats.activity import IN_TIME, Activity
from sidecar.core.stats.counts import FINE_BOUNDS
from sidecar.core.stats.timeline import Load, Timeline

TIMEOUT = ("response_timeout", "route", "enforce")


def end(activity, now, trouble=None, took_s=0.01):
    if trouble:
        activity.note(trouble, 500, "", now)
    activity.count_request(bisect_left(FINE_BOUNDS, took_s), IN_TIME, took_s, now)


def state(activity, now):
    incident = activity.incident(now)
    return incident and judge(incident, activity.all_requests).state


@pytest.mark.parametrize("seed", range(20))
def test_the_window_holds_the_last_five_minutes_and_nothing_older_than_six(seed):
    rng, activity, now, ended = random.Random(seed), Activity(), 1000.0, []
    for _ in range(400):
        now += rng.expovariate(1 / rng.choice([0.1, 5, 5, 100]))
        if rng.random() < 0.8:
            ended.append((now, rng.random() < 0.2, rng.uniform(0.001, 2)))
            end(activity, now, TIMEOUT if ended[-1][1] else None, ended[-1][2])
            continue
        least, most = (sum(at > now - age_s for at, *_ in ended) for age_s in (300, 360))
        assert least <= activity.gist(False, now).requests <= most
        for whole_life in (False, True):
            tally = activity.tally(whole_life, now)
            counted = ended[len(ended) - tally.requests :]
            assert tally.requests == (len(ended) if whole_life else activity.gist(False, now).requests)
            assert tally.troubles.get(TIMEOUT, 0) == sum(failed for _, failed, _ in counted)
            total_s = sum(bucket.total_s for bucket in tally.buckets.values())
            assert total_s == pytest.approx(sum(took_s for *_, took_s in counted), abs=0.001)


def test_a_long_good_past_does_not_hide_an_incident_nor_a_long_incident_its_easing():
    activity = Activity()
    for tick in range(70_000):
        end(activity, tick / 100)
    for tick in range(1200):
        end(activity, 700 + tick / 10, TIMEOUT)
    verdict = judge(activity.incident(820), activity.all_requests)
    assert verdict.state == "failing" and verdict.failed == verdict.judged <= 600
    for tick in range(6100):
        end(activity, 820 + tick / 100, None if tick % 100 else TIMEOUT)
    assert state(activity, 881) == "troubled"


@pytest.mark.parametrize(("good", "over_after_s"), [(10, 10), (9, 60)])
def test_an_incident_ends_once_the_route_has_served_or_been_quiet(good, over_after_s):
    activity = Activity()
    end(activity, 100, TIMEOUT)
    for _ in range(good):
        end(activity, 101)
    assert [state(activity, 100 + over_after_s + more_s) for more_s in (-0.1, 0)] == ["failing", None]


@pytest.mark.parametrize(
    "trouble", [("response_timeout", "route", "observe"), ("caller_gone", "", "enforce")]
)
def test_what_harmed_nobody_or_was_the_callers_doing_is_never_serious(trouble):
    activity = Activity()
    end(activity, 100, trouble)
    assert state(activity, 100) == "troubled"


def test_the_timeline_is_bounded_and_loses_no_count_or_peak():
    timeline, rng = Timeline({"served": 0}, 0), random.Random(1)
    for second in range(1, 4003):
        loads = {("outbound", f"d{rng.randrange(1000)}"): Load(0, 1, inf) for _ in range(10)}
        peak = {("inbound", "own"): Load(9, 4, 4)} if second == 3992 else {}
        timeline.sample({"served": 3 * second}, loads | peak, second)
    steps = timeline.steps(inf)
    assert (len(steps), steps[0].began_at, steps[-1].ended_at) == (361, 2200, 4002)
    assert sum(step.counts["served"] for step in steps) == 3 * (4002 - 2200)
    assert max(len(step.loads) for step in steps) == 8
    assert [step.ended_at for step in steps if step.loads.get(("inbound", "own")) == (9, 4, 4)] == [3995]
    assert timeline.steps(300)[0].began_at == 3700
