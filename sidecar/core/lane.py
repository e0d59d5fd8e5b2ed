"""A lane is one way through the sidecar: an upstream, its routes, and where their events are recorded."""

from collections.abc import Callable, Mapping
from math import inf

from msgspec import Struct

from sidecar.core.deadline_headers import DeadlineHeaders
from sidecar.core.routes import RouteTable
from sidecar.core.watches import Watches

# Takes an event's name and its fields.
Emit = Callable[[str, Mapping[str, object]], None]


class Pulse:
    """How the waits for one upstream have ended. It tells one slow request from a wedged service."""

    __slots__ = ("sent", "answered", "gave_up_at", "_unanswered")

    def __init__(self) -> None:
        self.sent = self.answered = self._unanswered = 0
        self.gave_up_at = -inf

    @property
    def waiting(self) -> int:
        return self.sent - self.answered - self._unanswered

    def give_up(self, now: float) -> None:
        self._unanswered += 1
        self.gave_up_at = now

    def answered_late(self) -> None:
        self._unanswered -= 1
        self.answered += 1


class Lane(Struct, frozen=True, kw_only=True):
    """A reload makes a new one. A request keeps the lane that it began with."""

    direction: str
    service: str
    upstream_name: str
    address: str  # for the log alone
    connect_s: float
    routes: RouteTable
    deadline_headers: DeadlineHeaders
    pulse: Pulse
    watches: Watches
    emit: Emit
    access_log: bool = False
