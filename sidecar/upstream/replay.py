"""A copy of a request's body so far, for an attempt that has yet to be sent."""

from typing import Final

from sidecar.core.permits import Permit, Usage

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
        self._first = b""  # most bodies come in one piece, which is then never copied
        self._rest: bytearray | None = None

    def add(self, data: bytes) -> None:
        if not self.is_whole:
            return
        if not self._first:
            self._first = data
        elif self._rest is None:
            self._rest = bytearray(data)
        else:
            self._rest += data

    @property
    def size(self) -> int:
        return len(self._first) + (0 if self._rest is None else len(self._rest))

    def body(self) -> bytes:
        return self._first if self._rest is None else self._first + bytes(self._rest)

    def trim(self) -> None:
        """No attempt is waiting for it."""
        size, usage = self.size, self._large_replays
        if size <= MOST_REPLAYED_BYTES:
            return
        if self._permit is None and usage is not None and usage.taken < MOST_LARGE_REPLAYS:
            self._permit = Permit(usage)
        if self._permit is None or size > LARGE_REPLAY_BYTES:
            self.discard()

    def discard(self) -> None:
        self.is_whole, self._first, self._rest = False, b"", None
        if self._permit is not None:
            self._permit.release()
