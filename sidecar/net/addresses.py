"""Which of a name's addresses to keep away from: those that keep failing, and those just tried."""

from math import inf
from typing import Final

FAILURES_IN_A_ROW: Final = 5
AVOIDED_FOR_S: Final = 10.0
FORGOTTEN_AFTER_S: Final = 30.0  # until then, one more failure is enough

NONE: Final[frozenset[str]] = frozenset()


class AddressHealth:
    def __init__(self) -> None:
        self.known = NONE
        self.avoids_until_at = -inf  # any address
        self._failures: dict[str, tuple[int, float]] = {}  # how many, and when the last was

    def resolved(self, addresses: frozenset[str]) -> None:
        self.known = addresses
        self._failures = {address: kept for address, kept in self._failures.items() if address in addresses}

    def failed(self, address: str, now: float) -> None:
        if address in self.known:
            count, last_at = self._failures.get(address, (0, now))
            count = count + 1 if now < last_at + FORGOTTEN_AFTER_S else 1
            self._failures[address] = count, now
            if count >= FAILURES_IN_A_ROW:
                self.avoids_until_at = now + AVOIDED_FOR_S

    def answered(self, address: str) -> None:
        if self._failures:
            self._failures.pop(address, None)

    def to_avoid(self, tried: list[str], now: float) -> frozenset[str]:
        """Never all of them. `tried` are those of one request, the latest last."""
        failing = [
            address
            for address, (count, last_at) in self._failures.items()
            if count >= FAILURES_IN_A_ROW and now < last_at + AVOIDED_FOR_S
        ]
        for unwanted in (failing + tried, failing + tried[-1:], failing, tried[-1:]):
            if not self.known.issubset(unwanted):
                return self.known.intersection(unwanted)
        return NONE
