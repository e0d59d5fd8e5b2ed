"""The beginning of a reply is held back, so that a stall in it can still be answered with a status.

To its caller a held reply is silence, and callers give up on silence. So one that keeps arriving is released.
"""

from collections.abc import Callable
from typing import Final

from sidecar.net.alarm import Alarm
from sidecar.net.memory import Charge

MOST_HELD_BYTES: Final = 64 * 1024
LONGEST_HOLD_S: Final = 1.0
ONE_BURST_S: Final = 0.1  # what comes this soon after the beginning is no sign that more will


class Hold:
    def __init__(self, now: float, most_bytes: int = 0) -> None:
        self._began_at = now
        self._charge = Charge(most_bytes)
        self._alarm: Alarm | None = None

    def more_came(self, now: float, release: Callable[[], None]) -> None:
        if now > self._began_at + ONE_BURST_S:
            if self._alarm is None:
                self._alarm = Alarm(release)
            self._alarm.ring_by(self._began_at + LONGEST_HOLD_S)

    def end(self) -> None:
        if self._alarm is not None:
            self._alarm.discard()
