"""A timer for limits that almost never pass.

Its owner keeps the true due time in a variable. Moving that later, or clearing it, never touches the
loop: the alarm rings at the old time, and the owner looks again.
"""

import asyncio
from collections.abc import Callable
from math import ceil, inf
from time import monotonic


class Alarm:
    __slots__ = ("rings_at", "_ring", "_handle")

    def __init__(self, ring: Callable[[], None]) -> None:
        self.rings_at = inf
        self._ring: Callable[[], None] | None = ring
        self._handle: asyncio.Handle | None = None

    def ring_by(self, due_at: float) -> None:
        if due_at < self.rings_at and self._ring is not None:
            self.rings_at = due_at
            if self._handle is not None:
                self._handle.cancel()
            self._set_timer()

    def discard(self) -> None:
        """For good. It also breaks the reference cycle with the owner."""
        self._ring = None
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def _set_timer(self) -> None:
        delay_ms = ceil((self.rings_at - monotonic()) * 1000)
        self._handle = asyncio.get_running_loop().call_later(max(delay_ms, 0) / 1000, self._wake)

    def _wake(self) -> None:
        if monotonic() < self.rings_at:  # uvloop counts in whole milliseconds, and may wake early
            self._set_timer()
        elif self._ring is not None:
            self._handle, self.rings_at = None, inf
            self._ring()
