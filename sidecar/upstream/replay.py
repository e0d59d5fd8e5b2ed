"""A copy of a request's body so far, for an attempt that has yet to be sent."""

from typing import Final

MOST_REPLAYED_BYTES: Final = 64 * 1024


class ReplayBuffer:
    """Until the first attempt is sent it holds all that has come, which backpressure bounds."""

    def __init__(self) -> None:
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
        if self.size > MOST_REPLAYED_BYTES:
            self.is_whole, self._first, self._rest = False, b"", None
