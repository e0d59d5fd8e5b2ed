"""Timers for limits that almost never pass.

An owner keeps the true due time in a variable. Moving that later, or clearing it, never touches the
timer: the alarm rings at the old time, and the owner looks again.
"""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import inf
from time import monotonic
from typing import Final

MOST_RUNG_AT_ONCE: Final = 64  # then the sockets get their turn
LEAST_WORTH_SWEEPING: Final = 1000


class Alarm:
    __slots__ = ("rings_at", "ring", "ticket")

    def __init__(self, ring: Callable[[], None]) -> None:
        self.rings_at = inf
        self.ring: Callable[[], None] | None = ring
        self.ticket = 0  # of its one entry in the schedule that counts

    def ring_by(self, due_at: float) -> None:
        if due_at < self.rings_at and self.ring is not None:
            self.rings_at = due_at
            schedule.add(self)

    def discard(self) -> None:
        """For good. It also breaks the reference cycle with the owner."""
        self.ring, self.ticket = None, 0


class Schedule:
    """An entry that no longer counts stays until its time, or until such entries may be the greater part."""

    def __init__(self) -> None:
        self.next_at = inf
        self._heap: list[tuple[float, int, Alarm]] = []
        self._tickets = 0
        self.wake: Callable[[], None] = lambda: None  # has the reactor run soon
        self.is_watched = False  # the reactor is running
        self._sweep_at_size = LEAST_WORTH_SWEEPING

    def add(self, alarm: Alarm) -> None:
        self._tickets = alarm.ticket = self._tickets + 1
        heappush(self._heap, (alarm.rings_at, alarm.ticket, alarm))
        if len(self._heap) > self._sweep_at_size:
            self._heap[:] = [entry for entry in self._heap if entry[1] == entry[2].ticket]
            heapify(self._heap)
            self._sweep_at_size = 2 * len(self._heap) + LEAST_WORTH_SWEEPING
        self.next_at = self._heap[0][0]
        if not self.is_watched:
            self.wake()

    def ring_due(self, now: float) -> None:
        heap = self._heap
        for _ in range(MOST_RUNG_AT_ONCE):
            if self.next_at > now:
                return
            _, ticket, alarm = heappop(heap)
            self.next_at = heap[0][0] if heap else inf
            if ticket == alarm.ticket and alarm.ring is not None:
                alarm.rings_at, alarm.ticket = inf, 0
                alarm.ring()


schedule: Final = Schedule()


def soon(callback: Callable[[], None]) -> None:
    """After the present turn, and after the alarms that are already due."""
    Alarm(callback).ring_by(monotonic())
