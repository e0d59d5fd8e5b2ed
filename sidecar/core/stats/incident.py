"""What is going wrong on one route now. It begins with a failure, and ends once the route has recovered."""

from typing import Final

STRETCH_S: Final = 30.0  # it is judged by the stretch that is running, and the one before
RECOVERED_AFTER_S: Final = 10.0
RECOVERED_AFTER_REQUESTS: Final = 10
FORGOTTEN_AFTER_S: Final = 60.0  # a quiet route may take that long to show anything

# A kind of failure: its cause, the source of the limit that passed if one did, and the mode.
Trouble = tuple[str, str, str]


class Sighting:
    """How often one trouble was met, and how it last looked."""

    __slots__ = ("count", "limit_ms", "culprit")

    def __init__(self) -> None:
        self.count = self.limit_ms = 0
        self.culprit = ""


class Incident:
    """`requests` is always the route's count of them, with the one that fails."""

    def __init__(self, requests: int, now: float) -> None:
        self.began_at = self.last_at = self._stretch_at = now
        self._requests_at_last = requests
        self._requests_before = self._requests_before_stretch = requests - 1
        self._earlier: dict[Trouble, Sighting] = {}
        self._stretch: dict[Trouble, Sighting] = {}

    def is_over(self, requests: int, now: float) -> bool:
        has_served = requests - self._requests_at_last >= RECOVERED_AFTER_REQUESTS
        return now - self.last_at >= (RECOVERED_AFTER_S if has_served else FORGOTTEN_AFTER_S)

    def add(self, trouble: Trouble, limit_ms: int, culprit: str, requests: int, now: float) -> None:
        if now - self._stretch_at >= STRETCH_S:
            self._earlier, self._stretch, self._stretch_at = self._stretch, {}, now
            self._requests_before, self._requests_before_stretch = self._requests_before_stretch, requests - 1
        sighting = self._stretch.get(trouble)
        if sighting is None:
            sighting = self._stretch[trouble] = Sighting()
        sighting.count += 1
        sighting.limit_ms, sighting.culprit = limit_ms, culprit
        self.last_at, self._requests_at_last = now, requests

    def sightings(self) -> list[tuple[Trouble, int, Sighting]]:
        """Each with its count over both stretches, and the latest."""
        return [
            (
                trouble,
                sum([each[trouble].count for each in (self._earlier, self._stretch) if trouble in each]),
                last,
            )
            for trouble, last in (self._earlier | self._stretch).items()
        ]

    def judged(self, requests: int) -> int:
        """How many requests those stretches have had."""
        return requests - self._requests_before
