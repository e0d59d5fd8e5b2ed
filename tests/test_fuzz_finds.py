"""What the fuzzer has found, and a short seeded run that keeps its targets working."""

import random

import pytest

from fuzz.targets import TARGETS

# Each of these must be refused.
FINDS = [
    ("replies", b"HTTP/1.1 204 Fine\x00\r\n\r\n"),
]


@pytest.mark.parametrize(("target", "data"), FINDS)
def test_a_find_is_refused(target, data):
    assert TARGETS[target][1](data) is False


@pytest.mark.parametrize("target", TARGETS)
def test_a_target_meets_both_good_and_bad_input(target):
    make, check = TARGETS[target]
    assert {check(make(random.Random(seed))) for seed in range(300)} == {True, False}
