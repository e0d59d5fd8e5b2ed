"""A copy of a request's body so far, for an attempt that has yet to be sent."""

from typing import Final

MOST_REPLAYED_BYTES: Final = 64 * 1024


class ReplayBuffer:
    """Until the first attempt is sent it holds all that has come, which backpressure bounds."""

    def __init__(self) -> None:
        self.is_whole = True
        self._body = bytearray()

    def add(self, data: bytes) -> None:
        if self.is_whole:
            self._body += data

    def body(self) -> bytes:
        return bytes(self._body)

    def trim(self) -> None:
        """No attempt is waiting for it."""
        if len(self._body) > MOST_REPLAYED_BYTES:
            self.discard()

    def discard(self) -> None:
        self.is_whole = False
        self._body.clear()
