"""Adds up the time that a request spends waiting for its own caller to send or to read.

Whoever held up most of the time is to blame for a timeout, not whoever happened to have the last turn.
"""


class CallerTime:
    __slots__ = ("_sending_s", "_reading_s", "_since_at")

    def __init__(self) -> None:
        self._sending_s = self._reading_s = 0.0  # before the reply's head, and after it
        self._since_at: float | None = None

    @property
    def waiting(self) -> bool:
        return self._since_at is not None

    def note(self, waiting: bool, now: float, head_at: float) -> None:
        """Whether progress depends on the caller from `now` on. `head_at`: when the reply began."""
        since_at, self._since_at = self._since_at, now if waiting else None
        if since_at is not None:
            reading_s = max(now - max(since_at, head_at), 0.0)
            self._reading_s += reading_s
            self._sending_s += now - since_at - reading_s

    def took_most(self, from_at: float, with_sending: bool, head_at: float, now: float) -> bool:
        """Of the time since `from_at`, or of the time since the reply began."""
        self.note(self.waiting, now, head_at)
        if head_at <= now and self._reading_s * 2 > now - head_at:
            return True
        return (self._reading_s + (self._sending_s if with_sending else 0.0)) * 2 > now - from_at
