"""The headers that carry a budget, each read and written as its owner means it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from typing import Final

from sidecar.core.durations import LONGEST_S

_DECIMAL = re.compile(rb"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)")
_GRPC_UNIT_S: Final = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


@dataclass(eq=False)
class HeaderFormat:
    name: bytes
    # Seconds; infinity for "no deadline"; None if malformed.
    read: Callable[[bytes], float | None]
    # From whole milliseconds.
    write: Callable[[int], bytes]
    # It runs from the request's end to the reply's head, and not over the whole exchange.
    to_head: bool = False


Formats = tuple[HeaderFormat, ...]


def _read_seconds(value: bytes) -> float | None:
    return max(float(value), 0.0) if _DECIMAL.fullmatch(value) else None


def _read_ms(value: bytes) -> float | None:
    if value.isdigit():
        return float(value) / 1000
    seconds = _read_seconds(value)
    return seconds and seconds / 1000


def _read_grpc(value: bytes) -> float | None:
    """At most eight digits, and a unit."""
    digits, unit_s = value[:-1], _GRPC_UNIT_S.get(value[-1:], 0.0)
    return float(digits) * unit_s if unit_s and len(digits) <= 8 and digits.isdigit() else None


def _read_connect(value: bytes) -> float | None:
    """A positive integer of at most ten digits."""
    return (int(value) / 1000 or None) if value.isdigit() and len(value) <= 10 else None


def _read_envoy(value: bytes) -> float | None:
    return (float(value) / 1000 or inf) if value.isdigit() else None


def _write_ms(ms: int) -> bytes:
    return b"%d" % ms


def _write_seconds(ms: int) -> bytes:
    return (b"%d.%03d" % divmod(ms, 1000)).rstrip(b"0").rstrip(b".")


def _write_grpc(ms: int) -> bytes:
    return b"%dm" % ms if ms < 10**8 else b"%dS" % min(ms // 1000, 10**8 - 1)


def _write_connect(ms: int) -> bytes:
    return b"%d" % min(ms, 10**10 - 1)


X_DEADLINE_MS = HeaderFormat(b"X-Deadline-Ms", _read_ms, _write_ms)
KNOWN_FORMATS = (
    X_DEADLINE_MS,
    HeaderFormat(b"grpc-timeout", _read_grpc, _write_grpc),
    HeaderFormat(b"Connect-Timeout-Ms", _read_connect, _write_connect),
    # Envoy's route timeout or, if there is one, that of each try. Nothing says which.
    HeaderFormat(b"x-envoy-expected-rq-timeout-ms", _read_envoy, _write_ms, to_head=True),
)


def own_format(name: str, unit: str) -> HeaderFormat:
    """A header of the user's own, in "ms" or "s"."""
    if unit == "ms":
        return HeaderFormat(name.encode(), _read_ms, _write_ms)
    return HeaderFormat(name.encode(), _read_seconds, _write_seconds)


class DeadlineHeaders:
    def __init__(
        self, read: Iterable[HeaderFormat] = KNOWN_FORMATS, write: Iterable[HeaderFormat] = (X_DEADLINE_MS,)
    ) -> None:
        self._read = {header.name.lower(): header for header in read}
        self._write = {header.name.lower(): header for header in write}
        # Lower-case. The caller's headers of these names are replaced.
        self.names = tuple(self._read | self._write)
        self.always_written = tuple(self._write.values())
        self._last_ms, self._last_fields = 0, _budget_fields(self.always_written, 0, 0)

    def fields(self, formats: Formats, budget_ms: int, head_budget_ms: int) -> list[tuple[bytes, bytes]]:
        """A budget of 0 is no limit, and has no header. The list is shared, so it must not be changed."""
        if formats is not self.always_written or budget_ms != head_budget_ms:
            return _budget_fields(formats, budget_ms, head_budget_ms)
        if budget_ms != self._last_ms:
            self._last_ms, self._last_fields = budget_ms, _budget_fields(formats, budget_ms, budget_ms)
        return self._last_fields

    def inherit(self, fields: Iterable[tuple[bytes, bytes]]) -> tuple[float, float, Formats, Formats]:
        """Return the least budgets, what to write, and what was malformed. The names are in lower case.

        The first budget is for the whole exchange, and the second for the reply's head.
        """
        budget_s, head_budget_s, formats = inf, inf, self.always_written
        malformed: Formats = ()
        for name, value in fields:
            header = self._read.get(name)
            if header is None:
                continue
            if name not in self._write and header not in formats:  # each that arrives goes on
                formats += (header,)
            seconds = header.read(value)
            if seconds is None:
                malformed += (header,)
            elif seconds != inf and header.to_head:
                head_budget_s = min(head_budget_s, min(seconds, LONGEST_S))
            elif seconds != inf:
                budget_s = min(budget_s, min(seconds, LONGEST_S))
        return budget_s, head_budget_s, formats, malformed


@lru_cache(maxsize=1024)  # a route's budget is nearly always the same number
def _budget_fields(formats: Formats, budget_ms: int, head_budget_ms: int) -> list[tuple[bytes, bytes]]:
    fields = []
    for header in formats:
        if ms := head_budget_ms if header.to_head else budget_ms:
            fields.append((header.name, header.write(ms)))
    return fields
