"""A quick slice of the simulator, which drives the real controller in virtual time."""

from dataclasses import replace
from itertools import pairwise

import pytest

from sidecar.core.overload.admission import AUTO, NO_LIMIT, Admission
from sidecar.core.overload.auto_limit import LIFE_BUDGETS
from sidecar.core.overload.place import Place
from sidecar.core.overload.queue import MOST_TENANTS, Ticket, WaitQueue, tenant_of
from sidecar.core.overload.route_load import RouteLoad
from sim.generator import draw
from sim.judge import GRAVE, RECOVERY_BUDGETS, judge, judge_shape
from sim.play import Run, Sidecar
from sim.shapes import MOST_HARM, SHAPES, Traffic
from sim.world import served

SHORT = pytest.param("thrashing", marks=pytest.mark.xfail(strict=True, reason="see docs/performance.md"))


@pytest.mark.parametrize("name", [SHORT if name == "thrashing" else name for name in SHAPES])
def test_each_shape_meets_its_target(name):
    score, target = judge_shape(name, 1)
    assert score >= target


@pytest.mark.parametrize("name", [name for name in SHAPES if SHAPES[name](1).world.calm_at])
def test_once_the_trouble_is_over_all_are_served(name):
    world = SHAPES[name](1).world
    assert served(Run(world, AUTO).results, world.calm_at + RECOVERY_BUDGETS) >= 100 - MOST_HARM


# In three of the last four, a limit that avoids every miss yields fewer replies than none does. In the other,
# the routes learn their usual latency in an overload, so that all their later replies look like cache hits.
@pytest.mark.parametrize("seed", [*range(24), 50091, 50934, 51412, 60827])
def test_a_generated_world_comes_to_no_harm(seed):
    verdict = judge(draw(seed), with_gain=False)
    assert verdict.harm <= GRAVE
    assert verdict.lasting_harm <= MOST_HARM
    assert not verdict.sheds_for_nothing


def test_with_no_limit_the_simulated_service_collapses():
    shape = SHAPES["2x"](1)
    assert shape.measure(Run(shape.world, NO_LIMIT).results) < 15


def test_a_thrashing_service_does_not_collapse():
    assert judge_shape("thrashing", 1)[0] > 50


def test_the_judge_sees_the_harm_of_a_limit_that_is_too_low():
    shape = SHAPES["pairs"](1)
    assert shape.measure(Run(shape.world, 1).results) < 15


def test_at_ordinary_load_nothing_waits():
    world = SHAPES["78%"](1).world
    assert Run(world, AUTO).results == Run(world, NO_LIMIT).results


@pytest.mark.parametrize("seed", range(100, 112))
@pytest.mark.parametrize("concurrency", [AUTO, 3])
def test_every_place_is_given_back(seed, concurrency):
    world = draw(seed)
    world.requests = [replace(each, tenant="abc"[n % 3]) for n, each in enumerate(world.requests[:4000])]
    run = Run(world, concurrency)
    admission = run.sidecar.admission
    assert len(run.results) == len(world.requests)
    assert (admission.at_work, admission.queue.count) == (0, 0)
    assert admission.auto.limit is None or admission.auto.limit.awaited == [0, 0, 0]
    assert not any(load.awaited or load.at_work for load in admission.loads.values())
    assert not (admission.slow_callers or admission.queue._places)


def test_the_result_is_the_same_at_any_speed():
    def score(speed):
        world = SHAPES["2x"](1).world
        world.routes = {"a": replace(world.routes["a"], timeout_s=1 / speed)}
        world.requests = [replace(r, at=r.at / speed, work_s=r.work_s / speed) for r in world.requests]
        return served(Run(replace(world, grace_s=5 / speed), AUTO).results)

    assert score(64) == pytest.approx(score(1 / 64), abs=1)


@pytest.mark.parametrize("party", [3, 5, 20])
def test_no_state_needs_a_success_to_end(party):
    """Under a limit of fewer than `party`, nothing can succeed."""
    traffic = Traffic(0)
    for number in range(300):
        absent = 4 <= number / 10 < 6
        traffic.burst(party - absent, number / 10, meeting=(number, party), wait_s=0.02)
    results = Run(traffic.world, AUTO).results
    assert "shed" in {each.outcome for each in results}
    assert served(results, 6 + RECOVERY_BUDGETS) == 100


def test_evidence_expires_in_a_quiet_time():
    traffic = Traffic(0).using(service="workers", size=100).flow(200, 0, 5, work_s=0.1)
    traffic.flow(3000, 5, 10, work_s=0.1).burst(100, 40, work_s=0.6)
    results = Run(traffic.world, AUTO).results
    assert served(results, 5, 10) < 50
    assert {round(each.ended_at, 6) for each in results if each.at == 40} == {40.6}


def test_a_limit_does_not_outlast_its_overload():
    """Afterwards the service keeps up, but only with more at once than the limit would allow it."""
    traffic = Traffic(0).using(service="group commit").flow(25, 0, 3, work_s=0.004)
    traffic.flow(500, 3, 15, work_s=0.004).flow(185, 15, 40, work_s=0.004)
    results = Run(traffic.world, AUTO).results
    assert served(results, 3, 15) < 50
    assert served(results, 15 + RECOVERY_BUDGETS) >= 100 - MOST_HARM


def test_a_limit_that_keeps_working_must_still_be_begun_again(monkeypatch):
    began_at, take = {}, Sidecar.take

    def noting(sidecar, job):
        began_at.setdefault(sidecar.admission.auto.limit, sidecar.clock.now)
        take(sidecar, job)

    monkeypatch.setattr(Sidecar, "take", noting)
    Run(SHAPES["long-overload"](1).world, AUTO)
    assert max(later - earlier for earlier, later in pairwise([*began_at.values(), 400])) < LIFE_BUDGETS + 4


@pytest.mark.parametrize("seed", [42, 59, 133])
def test_a_priority_is_not_forgotten_because_it_works(seed):
    score, target = judge_shape("priority", seed)
    assert score >= target


def test_a_route_whose_requests_begin_to_hang_is_not_taken_to_have_stopped():
    score, target = judge_shape("most-hang", 18)
    assert score >= target


def test_a_hog_is_let_off_by_a_quick_error():
    admission, load = Admission(AUTO), RouteLoad()
    load.gap_s, load.next_at = 2.0, 0.0
    place = Place(admission, load, 1.0)
    assert admission.may_go_at_once(load, 0.0)
    place.take(0.0)
    assert not admission.may_go_at_once(load, 0.0)
    place.replied(False, 0.01)
    assert admission.may_go_at_once(load, 0.01)


def test_a_reload_may_change_the_priority_of_a_route_that_is_held():
    admission, load = Admission(AUTO), RouteLoad()
    places = [Place(admission, load, 1.0) for _ in range(10)]
    for place in places:
        place.take(0.0)
    for place in places[:8]:
        place.missed(1.0)
    assert admission.limit == 2
    limit = admission.auto.limit
    admission.configure_route(load, 0, 2, False)
    for place in places:
        place.release()
    assert (admission.limit, limit.awaited) == (float("inf"), [0, 0, 0])


def test_what_is_kept_for_tenants_is_bounded():
    queue, load = WaitQueue(), RouteLoad()
    tickets = [Ticket(load, 1.0) for _ in range(3 * MOST_TENANTS)]
    for number, ticket in enumerate(tickets):
        ticket.tenant = tenant_of(b"%d" % number)
        queue.add(ticket)
    assert len({ticket.tenant for ticket in tickets}) == MOST_TENANTS + 1
    assert {queue.take_next(lambda _: True, 0.0) for _ in tickets} == set(tickets)
    assert (queue.count, queue.any_load()) == (0, None)
