"""A lane is one way through the sidecar: an upstream, its routes, and where their events are recorded."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from sidecar.core.counts import RouteCounts
from sidecar.core.deadline_headers import DeadlineHeaders
from sidecar.core.routes import RouteTable
from sidecar.core.watches import Watches

# Takes an event's name and its fields.
Emit = Callable[[str, Mapping[str, object]], None]


class Pulse:
    """How the waits for one upstream have ended. It tells one slow request from a wedged service."""

    __slots__ = ("waiting", "answered", "unanswered")

    def __init__(self) -> None:
        self.waiting = 0
        self.answered = 0
        self.unanswered = 0


class Lane(Struct, frozen=True, kw_only=True):
    """A reload makes a new one. A request keeps the lane that it began with."""

    direction: str
    service: str
    upstream_name: str
    address: str  # for the log alone
    connect_s: float
    routes: RouteTable
    deadline_headers: DeadlineHeaders
    counts: Mapping[str, RouteCounts]  # by the route's label
    pulse: Pulse
    watches: Watches
    emit: Emit
    access_log: bool = False
