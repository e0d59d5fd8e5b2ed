"""A timer for limits that almost never pass.

Its owner keeps the true due time in a variable. Moving that later, or clearing it, never touches the
loop: the alarm rings at the old time, and the owner looks again.
"""

import asyncio
from collections.abc import Callable
from math import ceil, inf
from time import monotonic

from sidecar.net.link import catch_up


class Alarm:
    __slots__ = ("rings_at", "_ring", "_handle")

    def __init__(self, ring: Callable[[float], None]) -> None:
        """`ring` is given an instant by which every ready socket has been read."""
        self.rings_at = inf
        self._ring: Callable[[float], None] | None = ring
        self._handle: asyncio.Handle | None = None

    def ring_by(self, due_at: float) -> None:
        if due_at < self.rings_at and self._ring is not None:
            self.rings_at = due_at
            if self._handle is not None:
                self._handle.cancel()
            self._wait()

    def discard(self) -> None:
        """For good. It also breaks the reference cycle with the owner."""
        self._ring = None
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def _wait(self) -> None:
        loop = asyncio.get_running_loop()
        now = monotonic()
        if now < self.rings_at:  # uvloop counts in whole milliseconds, and may wake early
            self._handle = loop.call_later(ceil((self.rings_at - now) * 1000) / 1000, self._wait)
        else:
            # After a pause (CPU throttling), due timers run before ready reads. It takes two turns of
            # the queue for the loop to poll, so that a reply which came in time is read first.
            self._handle = loop.call_soon(self._let_reads_win, now)

    def _let_reads_win(self, now: float) -> None:
        self._handle = asyncio.get_running_loop().call_soon(self._fire, now)

    def _fire(self, now: float) -> None:
        self._handle = None
        catch_up()
        self.rings_at = inf
        if self._ring is not None:
            self._ring(now)
