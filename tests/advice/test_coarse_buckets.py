"""What is made of Prometheus's buckets, beside the durations that went into them."""

import random
import re
from itertools import accumulate

import pytest

from sidecar.advice.prometheus import Sample, suggest_from
from sidecar.advice.suggestion import Wishes
from sidecar.core.durations import parse_duration
from tests.advice.test_suggestion import Pod

LABELS = {"sidecar_service": "orders", "direction": "inbound", "upstream": "orders", "route": "GET /a"}


def suggestion(limit, durations):
    route = Pod(f"routes: {{GET /a: {limit}}}").serve_all(durations).clusters["orders"].routes.routes[0]
    counts, limits = route.counts, [Sample(LABELS, (0, route.policy.timeout_s))]

    def buckets(histogram):
        pairs = zip(histogram.bounds, accumulate(histogram.buckets), strict=False)
        return [Sample(LABELS | {"le": str(bound)}, (0, count)) for bound, count in pairs if count]

    answers = dict.fromkeys(["limit", "longest_limit", "shortest_limit"], limits) | {
        "pods": [],
        "durations": buckets(counts.duration),
        "lateness": buckets(counts.lateness.histogram),
        "timeouts": [
            Sample(LABELS | dict(zip(["cause", "source", "mode"], kind, strict=True)), (0, count))
            for kind, count in counts.timeouts.items()
        ],
    }
    return suggest_from(answers, 3600, Wishes(percentile=99))[0].routes[0]


@pytest.mark.parametrize("seed", range(40))
def test_the_range_holds_the_true_percentile_and_no_limit_is_too_short(seed):
    chance = random.Random(seed)
    median_s = chance.choice([0.01, 0.04, 0.15])
    durations = sorted(median_s * chance.lognormvariate(0, 0.6) for _ in range(500))
    result, true_s = suggestion(chance.choice(["30ms", "100ms", "170ms", "9s"]), durations), durations[-6]
    low, high = re.search(r"between (\S+) and ([^\s;,]+)", result.comment).groups()
    assert parse_duration(low) <= true_s <= parse_duration(high)
    assert result.verdict == "within_bucket" or result.suggested_ms >= true_s * 1500


def test_a_limit_that_the_buckets_cannot_fault_is_kept():
    assert suggestion("9s", [0.11] * 200).suggested_ms == 380
    result = suggestion("200ms", [0.11] * 200)
    assert (result.verdict, result.suggested_ms) == ("within_bucket", None)
    assert "between 100ms and 250ms, and the buckets cannot tell where" in result.comment
