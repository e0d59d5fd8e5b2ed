"""How the waits for one upstream have ended. It tells one slow request from a wedged service."""

from math import inf


class UpstreamHealth:
    def __init__(self) -> None:
        self.sent = self.answered = self._unanswered = 0
        self._gave_up_at = self._last_late_at = -inf
        self._blind_after = -1

    @property
    def waiting(self) -> int:
        return self.sent - self.answered - self._unanswered

    def give_up(self, now: float) -> None:
        self._unanswered += 1
        self._gave_up_at = now

    def answered_late(self, now: float, near_end_of_grace: bool) -> None:
        self._unanswered -= 1
        self.answered += 1
        self._last_late_at = now
        self._blind_after = self.answered if near_end_of_grace else -1

    def state(self, sent_at: float, answered_then: int, still_waits: bool, grace_s: float) -> str:
        """For a request sent at that instant. `answered_then` counts the answers that say nothing of it."""
        if self.answered > answered_then or self._last_late_at + grace_s > sent_at:
            return "reporting"
        if self._blind_after == self.answered:  # later replies may have come after we had hung up
            return "unknown"
        return "not_reporting" if self.waiting > still_waits or self._gave_up_at > sent_at else "unknown"
