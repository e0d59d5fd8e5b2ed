"""How long `hedge: auto` waits on one route: a multiple of its recent latency.

The multiple rises when a request outlasts the delay, and falls a little when one does not. The two steps are
sized so that it settles where HEDGED_SHARE do. So no latencies are stored, and a try that was cancelled
before its reply, whose latency nobody knows, still counts.
"""

from math import exp, inf, log
from typing import Final

HEDGED_SHARE: Final = 0.035
LEAST_SAMPLES: Final = 3
RECENT_SAMPLES: Final = 32
CROWD_SAMPLES: Final = 256
SMALL_CROWD: Final = 10
LEAST_DELAY_S: Final = 0.002
STEP: Final = 0.05  # of the multiple's logarithm
LEAST_MULTIPLE: Final = 1.5
FIRST_MULTIPLE: Final = 3.0
MOST_MULTIPLE: Final = 6.0


class HedgeDelay:
    def __init__(self) -> None:
        self.recent_s = 0.0  # the geometric mean, which a long tail does not swamp
        self._log_recent = 0.0
        self._samples = 0
        self._usually_waiting = 0.0
        self._multiple = FIRST_MULTIPLE

    @property
    def delay_s(self) -> float:
        return inf if self._samples < LEAST_SAMPLES else max(self._multiple * self.recent_s, LEAST_DELAY_S)

    def is_crowded(self, waiting: int) -> bool:
        """A queue shows in this number well before it shows in the latency."""
        return waiting > 2 * self._usually_waiting + SMALL_CROWD

    def sample(self, latency_s: float, waited_s: float, waiting: int) -> None:
        """`latency_s` is that of the try which answered, and `waited_s` is from before any hedge."""
        step = STEP * (1 - HEDGED_SHARE if waited_s > self.delay_s else -HEDGED_SHARE)
        self._multiple = min(max(self._multiple * exp(step), LEAST_MULTIPLE), MOST_MULTIPLE)
        self._samples = min(self._samples + 1, CROWD_SAMPLES)
        self._usually_waiting += (waiting - self._usually_waiting) / self._samples
        self._log_recent += (log(max(latency_s, 1e-6)) - self._log_recent) / min(
            self._samples, RECENT_SAMPLES
        )
        self.recent_s = exp(self._log_recent)
