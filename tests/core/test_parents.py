"""Which parent binds which call, in virtual time. Instants are in milliseconds."""

import random

import pytest

from sidecar.core.deadlines.calls import MOST_CALLS
from sidecar.core.deadlines.parents import MOST_SHARING_AN_ID, MOST_UNANSWERED
from sidecar.core.failure.causes import Cause
from sidecar.core.message.baggage import relink
from sidecar.core.message.request_ids import new_request_id
from tests.support.lives import Life
from tests.support.settings import make_clusters, make_request

OWN = (25_000, "default")


def at(ms):
    return 500 + ms / 1000


class Pod:
    def __init__(self, keys="", outbound=""):
        self.log = []
        self.clusters = make_clusters(
            f"routes: {{/x: {{timeout: 1s, {keys}}}, /long: 9s}}\noutbound: {{{outbound}}}", self.log
        )
        self.parents = self.clusters["orders"].registries.parents

    def _begin(self, cluster, request, ms, budget=None):
        return Life(cluster, request, at(ms), budget and b"%d" % budget)

    def parent(self, line="GET /x", ms=0, request_id=b"id", budget=None):
        request = make_request(line)
        request.parent_token, request.request_id = new_request_id(), request_id
        exchange = self._begin(self.clusters["orders"], request, ms, budget)
        exchange.sending(at(ms))
        return exchange

    def call(self, ms, parent=None, link=None, budget=None):
        request = make_request()
        request.parent_token, request.request_id = parent.request.parent_token if parent else link, b"id"
        return self._begin(self.clusters["other"], request, ms, budget)

    def limit(self, *arguments, **keywords):
        limit_s, source = self.call(*arguments, **keywords).deadline.stated(True)
        return round(limit_s * 1000), source


@pytest.mark.parametrize(
    ("keys", "outbound", "line", "budget", "limit"),
    [
        ("", "", "GET /x", None, (595, "parent")),
        ("margin: 1s", "", "GET /x", None, (570, "parent")),
        ("", "timeout: 300ms", "GET /x", None, (300, "default")),
        ("", "", "GET /x", 100, (100, "caller")),
        ("", "inherit: false", "GET /x", None, OWN),
        ("propagate: false", "", "GET /x", None, OWN),
        ("", "", "POST /x", None, OWN),
        ("", "", "POST /x", 980, (595, "parent")),
        ("propagate: true", "", "POST /x", None, (595, "parent")),
        ("idempotent: true", "", "POST /x", None, (595, "parent")),
        ("stream: 2s", "", "GET /x", None, (2595, "parent")),
        ("stream: true", "", "GET /x", None, OWN),
        ("detached: 1h", "", "GET /x", 980, (980, "caller")),
        ("mode: observe", "", "GET /x", None, OWN),
        ("mode: observe", "mode: observe", "GET /x", None, (595, "parent")),
    ],
)
def test_a_call_400_ms_into_a_second(keys, outbound, line, budget, limit):
    pod = Pod(keys, outbound)
    assert pod.limit(400, pod.parent(line), budget=budget) == limit


def test_one_hop_costs_one_margin():
    pod = Pod()
    assert pod.call(400, pod.parent()).send(at(400)).budget_ms == 590


def test_the_caller_s_header_reaches_the_call():
    pod = Pod()
    assert pod.limit(100, pod.parent(budget=500)) == (395, "parent")


@pytest.mark.parametrize("keys", ["", "stream: true"])
def test_calls_are_refused_for_a_minute_past_the_deadline(keys):
    pod = Pod(keys)
    parent = pod.parent()
    parent.expire(at(1000))
    parent.late.abandon("grace", at(6000))
    call = pod.call(60_900, parent)
    assert call.expire(call.deadline.due_at).problem.cause == "deadline_expired"
    assert pod.limit(61_100, parent) == OWN


def test_any_sign_of_an_answer_ends_the_link():
    pod = Pod()
    answered, late, broken = pod.parent(), pod.parent(), pod.parent()
    answered.reply_began(False, at(10))
    late.expire(at(1000))
    late.late.reply_began(200, at(1100))
    broken.fail(Cause.CONNECTION_LOST, at(10))
    assert [pod.limit(2000, parent) for parent in (answered, late, broken)] == [OWN] * 3
    assert len(pod.parents) == 0


@pytest.mark.parametrize(("budget", "limit"), [(None, OWN), (3000, (3000, "caller"))])
def test_a_call_that_is_running_at_the_answer_gets_its_own_limit_back(budget, limit):
    pod = Pod()
    parent = pod.parent()
    call = pod.call(0, parent, budget=budget)
    call.sending(at(0))
    parent.reply_began(False, at(10))
    problem = call.expire(call.deadline.due_at).problem
    assert (problem.elapsed_ms, problem.limit_source) == limit


@pytest.mark.parametrize(
    ("streams", "ms", "cause"), [(True, 3010, "idle_timeout"), (False, 2000, "connect_timeout")]
)
def test_its_nearer_limits_still_hold(streams, ms, cause):
    pod = Pod(outbound="stream: true, idle: 3s, connect: 2s")
    parent = pod.parent()
    call = pod.call(0, parent)
    call.dialing(at(0))
    if streams:
        call.sending(at(0))
        call.reply_began(False, at(10))
    parent.reply_began(True, at(20))
    problem = call.expire(call.deadline.due_at).problem
    assert (problem.elapsed_ms, problem.cause) == (ms, cause)


def test_of_parents_with_one_id_the_most_generous_counts():
    pod = Pod(outbound="link_by: request_id")
    pod.parent().expire(at(1000))
    assert pod.limit(1000) == (0, "parent")
    pod.parent("GET /long", ms=1000)
    assert pod.limit(2000) == (7995, "parent")
    pod.parent("POST /x", ms=2000)
    assert pod.limit(2000) == OWN


def test_a_retry_s_background_work_is_not_refused_for_the_first_attempt():
    pod = Pod(outbound="link_by: request_id")
    pod.parent().expire(at(1000))
    pod.parent(ms=1100).reply_began(False, at(1200))
    assert pod.limit(1300) == OWN


def test_a_post_s_background_work_is_not_refused_for_a_later_request_with_its_id():
    pod = Pod(outbound="link_by: request_id")
    pod.parent("POST /x").reply_began(False, at(10))
    pod.parent(ms=20).expire(at(1020))
    assert pod.limit(1100) == OWN


@pytest.mark.parametrize("link", [b"", b"forged", b"0" * 32])
def test_a_member_that_is_not_listed_overrides_the_ids(link):
    pod = Pod(outbound="link_by: request_id")
    pod.parent()
    assert (pod.limit(400), pod.limit(400, link=link)) == ((595, "parent"), OWN)


def test_an_id_that_everyone_has_binds_nothing():
    pod = Pod(outbound="link_by: request_id")
    for _ in range(MOST_SHARING_AN_ID + 1):
        pod.parent()
    assert pod.limit(400) == OWN


def test_the_table_is_bounded_and_empties():
    pod = Pod(outbound="link_by: request_id")
    for number in range(MOST_UNANSWERED + 500):
        pod.parent(request_id=b"%d" % number).expire(at(1000))
    assert len(pod.parents) == len(pod.parents._by_id) == MOST_UNANSWERED
    pod.parent(ms=70_000).expire(at(71_000))
    assert len(pod.parents) == len(pod.parents._by_id) == 1


def test_of_many_calls_the_log_keeps_those_that_took_the_time():
    pod = Pod()
    parent = pod.parent("GET /long")
    for number in range(500):
        call = pod.call(number, parent)
        call.finish(at(number + (700 if number == 7 else 1)))
    pod.call(8000, parent, budget=5000)
    parent.expire(at(9000))
    calls = pod.log[-1]["calls"]
    assert len(calls) == MOST_CALLS
    assert [(call["ms"], call["result"]) for call in calls if call["ms"] > 1] == [
        (700, "200"),
        (1000, "running"),
    ]


@pytest.mark.parametrize("seed", range(5))
def test_a_call_is_never_shortened_beyond_what_its_own_parent_allows(seed):
    rng, pod = random.Random(seed), Pod(outbound="link_by: request_id")
    parents, now = {}, 0
    for _ in range(400):
        now += rng.randrange(300)
        parent = pod.parent(rng.choice(["GET /x", "GET /long", "POST /x"]), now, rng.choice([b"id", b"b"]))
        parents[parent] = None
        for other in list(parents):
            if at(now) >= other.deadline.ends_at or rng.random() < 0.3:
                del parents[other]
                other.expire(at(now)) if at(now) >= other.deadline.ends_at else other.reply_began(
                    False, at(now)
                )
        for other in parents:
            left_ms = (other.deadline.ends_at - at(now)) * 1000
            least = OWN[0] if other.request.method == b"POST" else min(left_ms - 6, left_ms * 0.9 - 2)
            assert least <= pod.limit(now, other)[0] <= (OWN[0] if least == OWN[0] else left_ms)
            if other.request.request_id == b"id":
                assert pod.limit(now)[0] >= least


@pytest.mark.parametrize(
    ("sent", "others"),
    [
        ([], b""),
        ([b" ", b""], b""),
        ([b" a=1, b=2;p ", b"c=3"], b"a=1, b=2;p,c=3"),
        ([b"sidecar-link=x;p=1,a=1", b" sidecar-link = y"], b"a=1"),
        ([b"my-sidecar-link=x,a=sidecar-link=y"], b"my-sidecar-link=x,a=sidecar-link=y"),
    ],
)
def test_a_member_goes_in_and_comes_off_and_leaves_the_others(sent, others):
    inward, _, token = relink(sent, [], inbound=True)
    assert relink([inward], [], inbound=False) == (others, None, token)
    assert relink([others, inward.partition(b",")[0]], [], inbound=False) == (others, None, token)


@pytest.mark.parametrize("full", [b"a=" + b"x" * 8180, b",".join(b"k%d=1" % n for n in range(64))])
def test_a_member_never_costs_the_service_its_own_baggage(full):
    assert relink([full], [], inbound=True)[0] == full
