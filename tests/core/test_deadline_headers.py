from math import inf

import pytest

from sidecar.core.durations import LONGEST_S
from sidecar.core.message.deadline_headers import KNOWN_FORMATS, DeadlineHeaders, own_format

OURS, GRPC, CONNECT, ENVOY = KNOWN_FORMATS
MALFORMED = None


@pytest.mark.parametrize(
    ("header", "value", "seconds"),
    [
        *[
            (OURS, text, s)
            for text, s in {b"250": 0.25, b"0.5": 0.0005, b"0": 0, b"-3": 0, b"+7": 0.007}.items()
        ],
        *[(OURS, text, MALFORMED) for text in [b"", b"5s", b"nan", b"inf", b"1e3", b"1_0", b"1,000", b"0x1"]],
        (OURS, b"9" * 50, LONGEST_S),
        (OURS, b"9" * 400, inf),
        *[(GRPC, text, s) for text, s in {b"2S": 2, b"1M": 60, b"1H": 3600, b"5m": 0.005, b"0n": 0}.items()],
        *[(GRPC, text, MALFORMED) for text in [b"5", b"5s", b"123456789m", b"-1S", b"1.5S"]],
        (CONNECT, b"1500", 1.5),
        *[(CONNECT, text, MALFORMED) for text in [b"0", b"1.5", b"12345678901"]],
        (ENVOY, b"1500", 1.5),
        (ENVOY, b"0", inf),
        (ENVOY, b"soon", MALFORMED),
    ],
)
def test_each_header_means_what_its_owner_says(header, value, seconds):
    *budgets_s, formats, malformed = DeadlineHeaders().inherit([(header.name.lower(), value)])
    assert budgets_s[not header.to_head] == inf
    assert (budgets_s[header.to_head], malformed) == (
        (inf, (header,)) if seconds is MALFORMED else (pytest.approx(seconds), ())
    )
    assert set(formats) == {OURS, header}


def test_the_smallest_wins_and_each_name_goes_on_once():
    fields = [
        (b"grpc-timeout", b"3S"),
        (b"x-deadline-ms", b"900"),
        (b"grpc-timeout", b"1S"),
        (b"x-deadline-ms", b"800"),
    ]
    assert DeadlineHeaders().inherit(fields) == (0.8, inf, (OURS, GRPC), ())


def test_a_header_that_is_only_written_shortens_nothing():
    assert DeadlineHeaders(read=[], write=[GRPC]).inherit([(b"grpc-timeout", b"1n")]) == (
        inf,
        inf,
        (GRPC,),
        (),
    )


@pytest.mark.parametrize(
    "header", [*KNOWN_FORMATS, own_format("X-Timeout", "s")], ids=lambda header: header.name
)
@pytest.mark.parametrize("ms", [1, 780, 1000, 10_000, 99_999_999, 100_000_500, int(LONGEST_S * 3000)])
def test_what_is_written_is_valid_and_never_longer(header, ms):
    assert min(ms, 10**10 - 1) - 1000 < header.read(header.write(ms)) * 1000 <= ms + 1e-3
