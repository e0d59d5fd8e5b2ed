"""Durations as people write them. Each has a unit, because `30` means seconds to some and ms to others."""

import re
from decimal import Decimal
from math import inf
from typing import Final

LONGEST_S: Final = 366 * 86400.0
LEAST_MARGIN_S: Final = 0.001

_UNIT_MS: Final = {
    spelling: unit_ms
    for unit_ms, spellings in [
        (1, "ms msec msecs milli millis millisecond milliseconds"),
        (1000, "s sec secs second seconds"),
        (60_000, "m min mins minute minutes"),
        (3_600_000, "h hr hrs hour hours"),
        (86_400_000, "d day days"),
    ]
    for spelling in spellings.split()
}
_TERM: Final = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]+)\s*")
_BARE_NUMBER: Final = re.compile(r"[0-9]*\.?[0-9]+(?:e\+?[0-9]{1,2})?")
_LONGEST_TEXT: Final = 100


def parse_duration(text: str) -> float:
    """Return seconds, or raise a ValueError that says what to write."""
    written = text.strip().lower()
    unreadable = ValueError(
        f"{text!r} is not a duration: write a number and a unit, like 250ms, 1.5s or 1h30m"
    )
    if not 0 < len(written) <= _LONGEST_TEXT:
        raise unreadable
    if _BARE_NUMBER.fullmatch(written):
        number = format(Decimal(written), "f")  # Helm writes 3600000 as 3.6e+06
        raise ValueError(f"{number} has no unit: write {number}s or {number}ms")

    total_ms = Decimal(0)
    position, previous_unit_ms = 0, None
    while position < len(written):
        term = _TERM.match(written, position)
        unit_ms = _UNIT_MS.get(term[2]) if term else None
        if term is None or unit_ms is None or (previous_unit_ms and unit_ms >= previous_unit_ms):
            raise unreadable
        total_ms += Decimal(term[1]) * unit_ms
        position, previous_unit_ms = term.end(), unit_ms

    if 0 < total_ms < 1:
        raise ValueError(f"{text!r} is too short to keep: write 1ms or more")
    if total_ms > LONGEST_S * 1000:
        raise ValueError(f"{text!r} is too long: write {format_duration(LONGEST_S)} or less")
    return float(total_ms / 1000)


def format_duration(seconds: float) -> str:
    """The largest unit that holds the value whole."""
    ms = round(seconds * 1000, 3)
    for unit in "dhms":
        if ms and ms % _UNIT_MS[unit] == 0:
            return f"{int(ms // _UNIT_MS[unit])}{unit}"
    return f"{ms:.15g}ms"


def whole_ms(seconds: float) -> int:
    """Round down, but not for the dust that binary fractions leave (1.001 * 1000 is 1000.999…)."""
    return int(seconds * 1000 + 1e-4)


def less_margin(left_s: float, margin_s: float) -> float:
    """What is passed inwards, so that the inner limit fails first."""
    return left_s - (margin_s if margin_s * 10.0 <= left_s else max(left_s / 10, LEAST_MARGIN_S))


def less_half_margin(left_s: float, margin_s: float) -> float:
    """A call has two steps inwards, to its own limit and to its upstream's. Together they take one margin."""
    return left_s if left_s == inf else (left_s + less_margin(left_s, margin_s)) / 2
