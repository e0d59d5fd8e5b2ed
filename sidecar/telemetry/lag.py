"""How late the loop runs its timers, which is how late a deadline may fire."""

import asyncio
from collections import deque
from time import monotonic

SAMPLE_EVERY_S = 0.25
WINDOW_S = 15.0


class LoopLag:
    def __init__(self) -> None:
        self._samples_s = deque([0.0], maxlen=round(WINDOW_S / SAMPLE_EVERY_S))

    @property
    def worst_s(self) -> float:
        return max(self._samples_s)

    async def measure(self) -> None:
        while True:
            due_at = monotonic() + SAMPLE_EVERY_S
            await asyncio.sleep(SAMPLE_EVERY_S)
            self._samples_s.append(max(monotonic() - due_at, 0.0))
