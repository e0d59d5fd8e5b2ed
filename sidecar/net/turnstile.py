"""Lets tasks take their dear steps a few at a time, so that the sockets and the alarms are served between."""

import asyncio
from collections import deque
from time import monotonic

SLICE_S = 0.002
MOST_WOKEN = 8


class Turnstile:
    """A step starts at once while the steps of this pass of the loop have taken less than a slice."""

    def __init__(self) -> None:
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._slice_ends_at = 0.0
        self._loop: asyncio.AbstractEventLoop | None = None  # while a slice is running on it

    async def turn(self, has_begun: bool = False) -> None:
        """Work that `has_begun` goes first, so that a burst is not all finished at its very end."""
        loop = asyncio.get_running_loop()
        while True:
            if self._loop is not loop:
                self._begin_slice(loop)
            if monotonic() < self._slice_ends_at and (has_begun or not self._waiting):
                return
            waiter = loop.create_future()
            (self._waiting.appendleft if has_begun else self._waiting.append)(waiter)
            await waiter
            has_begun = True

    def _begin_slice(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._slice_ends_at = loop, monotonic() + SLICE_S
        loop.call_soon(self._end_slice, loop)

    def _end_slice(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = None
        for _ in range(min(len(self._waiting), MOST_WOKEN)):
            if not (waiter := self._waiting.popleft()).done():
                waiter.set_result(None)
        if self._waiting:
            loop.call_soon(self._keep_going, loop)

    def _keep_going(self, loop: asyncio.AbstractEventLoop) -> None:
        """Even if all who were woken have been cancelled."""
        if self._loop is None:
            self._begin_slice(loop)


turnstile = Turnstile()
