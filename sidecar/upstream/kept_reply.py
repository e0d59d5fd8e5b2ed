"""A failing reply that is set aside while another try is made. If that does no better, the caller gets it."""

from collections.abc import Callable
from typing import Final

from sidecar.net.memory import Charge

MOST_KEPT_BYTES: Final = 64 * 1024
PIECE_OVERHEAD_BYTES: Final = 256


class KeptReply:
    def __init__(self, open_ended: bool, says_not_sent: bool, request_open: bool, now: float) -> None:
        self.open_ended = open_ended
        self.says_not_sent = says_not_sent
        self.request_open = request_open  # the upstream never got the request's end
        self.since_at = now
        self.is_passed = False
        self._deliveries: list[Callable[[float], None]] = []
        self._bytes = 0
        self._charge = Charge(0)

    def add(self, delivery: Callable[[float], None], size: int) -> bool:
        """Return False if it is too large to keep."""
        self._deliveries.append(delivery)
        self._bytes += size + PIECE_OVERHEAD_BYTES
        self._charge.set(self._bytes)
        return self._bytes <= MOST_KEPT_BYTES

    def pass_on(self, now: float) -> None:
        self.is_passed = True
        while self._deliveries:
            self._deliveries.pop(0)(now)

    def discard(self) -> None:
        self._deliveries.clear()
        self._charge.set(0)
