"""A copy of a request's body so far, for an attempt that has yet to be sent."""

from typing import Final

from sidecar.core.permits import Permit, Usage
from sidecar.net.memory import SMALL_BYTES, Charge, memory

MOST_REPLAYED_BYTES: Final = 64 * 1024
# On a route that has retries or hedges, so many bodies at once may be this large.
MOST_LARGE_REPLAYS: Final = 32
LARGE_REPLAY_BYTES: Final = 1024 * 1024


class ReplayBuffer:
    """Until the first attempt is sent it holds all that has come, which backpressure bounds."""

    def __init__(self, large_replays: Usage | None) -> None:
        """With `large_replays`, it may become one of those."""
        self._large_replays = large_replays
        self._permit: Permit | None = None
        self.is_whole = True
        self.size = 0
        self._pieces: list[bytes] = []
        self._charge: Charge | None = None

    def add(self, data: bytes) -> None:
        if not self.is_whole:
            return
        pieces = self._pieces
        if pieces and len(pieces[-1]) + len(data) < SMALL_BYTES:
            pieces[-1] += data  # or tiny ones would take far more than their size
        else:
            pieces.append(data)
        self.size += len(data)
        if self._charge is not None:
            self._charge.set(self.size)
        elif self.size > SMALL_BYTES:
            self._charge = Charge(self.size)

    def body(self) -> bytes:
        return b"".join(self._pieces)

    def trim(self) -> None:
        """No attempt is waiting for it."""
        size, usage = self.size, self._large_replays
        if size > SMALL_BYTES and memory.is_tight:
            self.discard()
        if self.size <= MOST_REPLAYED_BYTES:
            return
        if self._permit is None and usage is not None and usage.taken < MOST_LARGE_REPLAYS:
            self._permit = Permit(usage)
        if self._permit is None or size > LARGE_REPLAY_BYTES:
            self.discard()

    def discard(self) -> None:
        self.is_whole, self.size, self._charge = False, 0, None
        self._pieces.clear()
        if self._permit is not None:
            self._permit.release()
