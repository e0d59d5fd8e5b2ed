"""Serves the sockets and the alarms, as one callback of the event loop.

A turn reads every ready socket, then handles all that it read, then writes all that resulted. So each stage
runs from a warm cache, and a peer is woken once for many messages.

Requests seldom come in batches, and a pass of the event loop for each would add a fifth to their cost. So the
callback goes on taking turns for a moment, unless a task is at work on the loop.
"""

import asyncio
import gc
import time
from math import inf
from typing import Final

from sidecar.core.permits import Usage
from sidecar.net.alarm import schedule
from sidecar.net.memory import memory
from sidecar.net.poller import READABLE, poller, readers
from sidecar.net.transport import BULK_BYTES, Transport, batch, newcomers, resting, transports

# A longer turn would make its clock, and so the budgets that it forwards, stale.
MOST_IN_A_TURN: Final = 64
NEWCOMERS_IN_A_TURN: Final = 24
CHEAP_BYTES: Final = 2048  # a read of this size cannot take long, so it is not timed
LONGEST_RUN_S: Final = 0.002
MANY_REQUESTS: Final = 500
COLLECT_EVERY_S: Final = 0.02
TIMER_ROUNDING_S: Final = 0.001  # uvloop's. Its timer is set this much early, and our own clock decides.

monotonic: Final = time.monotonic
_poll: Final = poller.poll
_READABLE: Final[int] = READABLE


class Reactor:
    def __init__(self) -> None:
        self.tasks = Usage()  # that are at work on the loop, and must not be kept waiting
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.Handle | None = None
        self._timer_at = inf
        self._collect_at = 0.0

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._timer, self._timer_at = loop, None, inf
        loop.add_reader(poller.fileno(), self._run)
        schedule.wake = self._wake

    def _wake(self) -> None:
        self._run_by(0.0)

    def _run_by(self, due_at: float) -> None:
        if due_at < self._timer_at and self._loop is not None and not self._loop.is_closed():
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_later(max(due_at - monotonic() - TIMER_ROUNDING_S, 0.0), self._ring)
            self._timer_at = due_at

    def _ring(self) -> None:
        self._timer, self._timer_at = None, inf
        self._run()

    def _run(self) -> None:
        schedule.is_watched = True
        try:
            now: float = monotonic()
            ends_at = now + LONGEST_RUN_S
            if now >= self._collect_at:
                self._collect_at = now + COLLECT_EVERY_S
                _age_young_objects()
            was_full = False  # newcomers then wait for the next run, which is 2 ms away at most
            while True:
                if now >= schedule.next_at:
                    _ring_alarms(now)
                    now = monotonic()
                if resting:  # one in each turn, however many there are
                    _end_rest(resting.popleft())
                for _ in range(0 if was_full else min(len(newcomers), NEWCOMERS_IN_A_TURN)):
                    _end_rest(newcomers.popleft())
                batch.flush()
                yields = self.tasks.taken > 0
                wait_s = 0.0 if yields or resting or newcomers else min(ends_at, schedule.next_at) - now
                was_full = _turn(max(wait_s, 0.0))
                now = monotonic()
                if (yields and not was_full) or now >= ends_at:
                    return
        finally:
            schedule.is_watched = False
            self._run_by(0.0 if resting or newcomers else schedule.next_at)


def _age_young_objects() -> None:
    """Python collects only when objects grow in number. In a steady crowd, all would be young by then."""
    if memory.streams + len(transports) > MANY_REQUESTS:
        gc.collect(1)


def _ring_alarms(now: float) -> None:
    batch.is_open = True
    try:
        schedule.ring_due(now)
    finally:
        batch.is_open = False
    batch.flush()


def _end_rest(transport: Transport) -> None:
    try:
        if transport.open:
            transport.end_rest()
    except Exception as error:
        transport.crashed(error)


def _turn(wait_s: float) -> bool:
    """Return whether it was full."""
    arrivals: list[Transport] = []
    others: list[int] = []
    ready: list[tuple[int, int]] = _poll(wait_s, MOST_IN_A_TURN)
    is_full = len(ready) == MOST_IN_A_TURN
    for descriptor, events in ready:
        transport = transports.get(descriptor)
        if transport is None:
            others.append(descriptor)
            continue
        if is_full and transport.yields_as_newcomer():
            continue
        data = transport.fetched = transport.fetch() if events == _READABLE else None
        arrivals.append(transport)
        if data is not None and len(data) > BULK_BYTES:  # passed on at once, while it is in the cache
            _handle(arrivals)
            arrivals.clear()
    _handle(arrivals)
    for descriptor in others:
        if reader := readers.get(descriptor):  # otherwise it was a transport that closed earlier in this turn
            reader()
    return is_full


def _handle(arrivals: list[Transport]) -> None:
    now: float = monotonic()
    batch.is_open = True
    try:
        for transport in arrivals:
            data, transport.fetched = transport.fetched, None
            try:
                if data is None:
                    transport.catch_up(reads=1)
                elif not data:
                    transport.end_input()
                elif transport.open and len(data) <= CHEAP_BYTES:
                    transport.received(data, now)
                elif transport.open:
                    now = _handle_large(transport, data)
            except Exception as error:
                transport.crashed(error)
            if (
                now >= schedule.next_at + LONGEST_RUN_S
            ):  # the turn has been long, so alarms do not wait for its end
                schedule.ring_due(now)
                batch.flush()
                now = monotonic()
    finally:
        batch.is_open = False
    batch.flush()


def _handle_large(transport: Transport, data: bytes) -> float:
    """Return the time at its end."""
    began_at: float = monotonic()
    transport.received(data, began_at)
    now: float = monotonic()
    transport.took(now - began_at, len(data))
    return now


reactor: Final = Reactor()
