"""A quick slice of the simulator, which drives the real controller in virtual time."""

import pytest

from sidecar.core.overload.admission import AUTO, NO_LIMIT, Admission
from sidecar.core.overload.place import Place
from sidecar.core.overload.route_load import RouteLoad
from sim.kinds import KINDS, MOST_HARM, Run, Scale

# The usual scale, a quick service with a loose limit, and a slow one with many workers.
SCALES = [Scale(), Scale(6, 0.002, 20, seed=1), Scale(20, 2.0, 8, seed=2)]


@pytest.mark.parametrize("scale", SCALES, ids=["usual", "quick", "slow"])
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_trouble_meets_its_target_and_then_passes(name, scale):
    result, afterwards = KINDS[name].score(scale)
    assert result >= (KINDS[name].target or -MOST_HARM)
    assert afterwards >= -MOST_HARM or name == "thrashing"  # that service can collapse at ordinary load too


def test_with_no_limit_the_simulated_service_collapses():
    assert KINDS["2x"].play(Run(Scale(), NO_LIMIT)) < 15


def test_at_ordinary_load_nothing_waits():
    run = Run(Scale(), AUTO)
    KINDS["78%"].play(run)
    assert run.sidecar.admission.shed_at < 0


@pytest.mark.parametrize("name", KINDS)
def test_every_place_is_given_back(name):
    run = Run(Scale(4, ratio=6), AUTO)
    KINDS[name].play(run)
    admission = run.sidecar.admission
    assert (admission.at_work, admission.awaited, admission.counted, admission.queue.count) == (0, 0, 0, 0)
    assert not admission.slow_callers


def test_the_result_is_the_same_at_any_speed():
    quick, slow = (Run(Scale(work_s=work_s), AUTO).serve(grace_s=100 * work_s) for work_s in (2**-9, 2.0))
    assert quick.trouble(2).goodput() == pytest.approx(slow.trouble(2).goodput(), abs=2)


def test_a_route_that_was_a_hog_is_let_off_by_a_quick_error():
    admission, load = Admission(AUTO), RouteLoad()
    load.hog_limit = 1
    first, second, third = (Place(admission, load, 1.0) for _ in range(3))
    assert admission.may_go_at_once(first, 0.0)
    first.take(0.0)
    assert not admission.may_go_at_once(second, 0.0)
    first.replied(False, 0.01)
    second.take(0.01)
    assert admission.may_go_at_once(third, 0.01)
