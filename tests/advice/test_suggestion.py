"""Known distributions pass through the real core in virtual time, and come out as limits."""

import random
from datetime import UTC, datetime
from math import exp, inf, log
from statistics import NormalDist

import pytest
import yaml

from sidecar.admin.routes import describe_counts
from sidecar.advice.printed import as_config
from sidecar.advice.suggestion import Wishes, suggest
from sidecar.config.errors import ConfigError
from sidecar.core.stats.counts import FINE_BOUNDS
from sidecar.core.stats.status import ConfigStatus, Status
from tests.support.lives import Life
from tests.support.settings import UPSTREAM, make_clusters, make_request, parse


class Pod:
    def __init__(self, config):
        self.clusters = make_clusters(config, [])

    def serve(self, took_s, status=200, grpc_status=-1, budget_ms=None, line="GET /a", upstream="orders"):
        exchange = Life(self.clusters[upstream], make_request(line), 0.0, budget_ms and b"%d" % budget_ms)
        exchange.send(0.0)
        if took_s > exchange.deadline.due_at and exchange.expire(exchange.deadline.due_at):
            if took_s <= exchange.late.due_at:
                exchange.late.reply_began(status, took_s)
                exchange.late.replied(took_s)
            else:
                exchange.late.abandon("grace", exchange.late.due_at)
            return
        if took_s == inf:
            return
        exchange.reply_began(False, took_s)
        exchange.finish(took_s, status, grpc_status)

    def serve_all(self, durations, **options):
        for took_s in durations:
            self.serve(took_s, **options)
        return self

    @property
    def status(self):
        now = datetime.now(UTC)
        config = ConfigStatus(digest="d", loaded=now, reloads={}, restart_needed=[], rejected=None)
        return Status(
            service="orders",
            version="",
            instance="",
            started=now,
            time=now,
            ready=True,
            loop_lag_ms=0,
            local=True,
            config=config,
            bounds_ms=[round(bound * 1000, 2) for bound in FINE_BOUNDS[:-1]],
            routes=list(describe_counts(list(self.clusters.values()))),
        )


def advise(*pods, **wishes):
    return suggest([pod.status for pod in pods], Wishes(**wishes))[0]


def text_for(*pods):
    return "\n".join(as_config(suggest([pod.status for pod in pods], Wishes())))


def spread(quantile, size=10_000):
    """A sample with no luck in it."""
    return [quantile((rank + 0.5) / size) for rank in range(size)]


def lognormal(share):
    return 0.08 * exp(0.7 * NormalDist().inv_cdf(share))


DISTRIBUTIONS = {
    "constant": lambda _: 0.2501,
    "uniform": lambda share: 0.02 + 0.4 * share,
    "exponential": lambda share: -0.05 * log(1 - share),
    "lognormal": lognormal,
    "pareto": lambda share: 0.03 / (1 - share) ** (1 / 1.5),
    "cache misses": lambda share: 0.012 if share < 0.995 else 1.9,
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(
    "keys", ["timeout: 30s", "timeout: 100ms", "timeout: 100ms, grace: 0s, mode: observe"]
)
def test_the_limit_is_the_percentile_plus_half_whatever_todays_limit_cuts(name, keys):
    quantile = DISTRIBUTIONS[name]
    durations = spread(quantile)
    pod = Pod(f"routes: {{GET /a: {{{keys}}}}}").serve_all(durations)
    for percentile in (99.9, 99, 50):
        result = advise(pod, percentile=percentile)
        assert result.suggested_ms == pytest.approx(1500 * quantile(percentile / 100), rel=0.1)
    assert result.samples == 10_000
    assert result.timeout_rate == sum(took_s * 1000 > result.current_ms for took_s in durations) / 10_000


@pytest.mark.parametrize("seed", range(5))
def test_it_is_within_a_tenth_at_any_scale_and_headroom(seed):
    chance = random.Random(seed)
    for _ in range(100):
        edge_s = chance.choice(FINE_BOUNDS[20:-2])
        took_s = edge_s * chance.choice([1, 1.00001, chance.uniform(0.8, 1)])
        headroom = chance.choice([0, 0.5, chance.uniform(0, 3)])
        pod = Pod("routes: {GET /a: 5h}").serve_all([took_s] * 2)
        result = advise(pod, percentile=50, headroom=headroom, least_s=0.001)
        assert result.suggested_ms == pytest.approx(took_s * 1000 * (1 + headroom), rel=0.1)


def test_pods_are_merged_by_their_counts():
    durations = spread(lognormal)
    quick, slow = (
        Pod("routes: {GET /a: 2s}").serve_all(part) for part in (durations[:9500], durations[9500:])
    )
    assert advise(slow).verdict == "too_few_samples"
    assert advise(quick, slow).suggested_ms == pytest.approx(1500 * lognormal(0.999), rel=0.1)


def test_requests_cut_by_their_callers_do_not_drag_it_down():
    pod = Pod("routes: {GET /a: {timeout: 30s, grace: 0s}}").serve_all(spread(lognormal, 6000))
    pod.serve_all(spread(lognormal, 24_000), budget_ms=60)
    result = advise(pod)
    assert result.hidden > 15_000
    assert result.suggested_ms == pytest.approx(1500 * lognormal(0.999), rel=0.1)


@pytest.mark.parametrize(
    ("slow", "said"),
    [
        ({"took_s": inf}, "20 abandoned"),
        ({"took_s": 0.1, "status": 504}, "20 inner 504s"),
        ({"took_s": 0.1, "grpc_status": 4}, "20 inner 504s"),
    ],
)
def test_a_hidden_tail_gives_a_lower_bound_and_no_limit(slow, said):
    pod = Pod("routes: {GET /a: {timeout: 1s, grace: 1s}}").serve_all(spread(lognormal, 5000))
    for _ in range(20):
        pod.serve(**slow)
    result = advise(pod)
    assert (result.verdict, result.suggested_ms) == ("tail_hidden", None)
    assert 0 < result.at_least_ms <= 1500 * max(min(slow["took_s"], 2), lognormal(0.999))
    assert f"hidden by {said}; lower bound" in text_for(pod)
    assert yaml.safe_load(text_for(pod))["routes"]["GET /a"]["timeout"] == "1s"


def test_observed_requests_that_never_end_are_a_hidden_tail():
    pod = Pod("routes: {GET /a: {timeout: 200ms, mode: observe}}").serve_all(spread(lognormal, 5000))
    assert advise(pod).verdict == "measured"
    result = advise(pod.serve_all([inf] * 50))
    assert (result.verdict, result.samples) == ("tail_hidden", 5050)
    assert "hidden by 50 still running" in result.comment


def test_one_lucky_reply_does_not_speak_for_all_that_were_cut():
    pod = Pod("routes: {GET /a: {timeout: 30s, grace: 0s}}").serve_all([0.05] * 5000)
    pod.serve_all([inf] * 100, budget_ms=300).serve(0.4)
    assert advise(pod).verdict == "tail_hidden"


def test_a_few_hidden_beyond_the_percentile_hide_nothing():
    pod = Pod("routes: {GET /a: 1s}").serve_all([0.1] * 5000 + [inf] * 4)
    assert advise(pod).suggested_ms == pytest.approx(150, rel=0.1)


@pytest.mark.parametrize(
    ("size", "verdict"), [(0, "too_few_samples"), (999, "too_few_samples"), (1000, "measured")]
)
def test_it_needs_a_sample_beyond_the_percentile(size, verdict):
    assert advise(Pod("routes: {GET /a: 1s}").serve_all([0.1] * size)).verdict == verdict


def test_a_limit_too_small_to_keep_is_raised():
    result = advise(Pod("routes: {GET /a: 1s}").serve_all([0.0003] * 1000))
    assert (result.suggested_ms, "raised to --min" in result.comment) == (10, True)


def test_routes_of_one_name_and_different_limits_keep_them():
    pod = Pod("routes: {GET /a: {name: n, timeout: 1s}, GET /b: {name: n, timeout: 1h}}").serve_all(
        [0.1] * 1000
    )
    assert [keys["timeout"] for keys in yaml.safe_load(text_for(pod))["routes"].values()] == ["1s", "1h"]


def test_pasting_changes_only_the_limits_that_were_measured():
    routes = """
routes:
  GET /a: {timeout: 5s, name: "yes", upload: 1m, idempotent: false, grace: 0s, mode: observe}
  "POST /jobs/{id}:cancel?why=a:b X-Op=#1": 1500ms
  /exports/*: {timeout: 1h, stream: true, idle: 10s}
  /é/{x}: {timeout: 61001ms, stream: 10m, server_cap: clickhouse, detached: 6h, propagate: false}
"""
    calls = "outbound: {dependencies: {'0x1F': {upstream: 'http://db', routes: {GET /a: 9s}}}}"
    pod = Pod(routes + calls).serve_all([0.1] * 1000).serve_all([0.4] * 1000, upstream="0x1F")
    pasted = yaml.safe_load(text_for(pod))
    assert pasted.pop("outbound") == {"dependencies": {"0x1F": {"routes": {"GET /a": "570ms"}}}}

    def read(text):
        return {
            route.key: (route.label, route.policy) for route in parse(UPSTREAM + text).inbound.routes.routes
        }

    assert read(yaml.safe_dump(pasted)) == read(routes.replace("timeout: 5s", "timeout: 140ms"))


def test_a_cap_of_the_users_own_is_neither_shown_nor_silently_lost():
    text = text_for(Pod("routes: {GET /a: {server_cap: {query: {password: hunter2}}}}"))
    assert "hunter2" not in text
    with pytest.raises(ConfigError, match="server_cap: there is no value"):
        parse(UPSTREAM + text)
