"""Bounds what retries and hedges together add to one upstream's requests."""

from math import inf
from typing import Final

USUAL_SHARE: Final = 0.1
WINDOW_S: Final = 10
ALWAYS_ALLOWED: Final = 10  # in a window, so that an upstream with little traffic is retried too


class RetryBudget:
    """It counts by the second. What was spent is remembered a little longer than what was earned."""

    def __init__(self, share: float = USUAL_SHARE) -> None:
        self.share = share
        self.pushed_back_until_at = -inf  # the upstream has asked for less
        self._second_ends_at = -inf
        self._requests = self._spent = 0  # in this second
        self._earlier: list[tuple[float, int, int]] = []  # those three, for each second in the window

    def count_request(self, now: float) -> None:
        if now >= self._second_ends_at:
            self._begin_second(now)
        self._requests += 1

    def spend(self, now: float) -> bool:
        """Return whether one more try is allowed."""
        if now >= self._second_ends_at:
            self._begin_second(now)
        requests, spent = self._requests, self._spent
        for ended_at, requests_then, spent_then in self._earlier:
            requests += requests_then if ended_at - 1 >= now - WINDOW_S else 0
            spent += spent_then if ended_at > now - WINDOW_S else 0
        if spent + 1 > self.share * requests + ALWAYS_ALLOWED:
            return False
        self._spent += 1
        return True

    def _begin_second(self, now: float) -> None:
        self._earlier.append((self._second_ends_at, self._requests, self._spent))
        del self._earlier[: -WINDOW_S - 1]
        self._second_ends_at, self._requests, self._spent = now + 1, 0, 0
