"""A lane is one way through the sidecar: an upstream, its routes, and where their events are recorded."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Final

from sidecar.core.deadline_headers import DeadlineHeaders
from sidecar.core.links import Links
from sidecar.core.policy import Address, Limits, Stream, Upstream
from sidecar.core.recent import Recent
from sidecar.core.routes import Route, RouteTable
from sidecar.core.watches import Watches

INBOUND: Final = "inbound"
OUTBOUND: Final = "outbound"

# Takes an event's name and its fields.
Emit = Callable[[str, Mapping[str, object]], None]


class Pulse:
    """How the waits for one upstream have ended. It tells one slow request from a wedged service."""

    __slots__ = ("sent", "answered", "gave_up_at", "last_late_at", "_blind_after", "_unanswered")

    def __init__(self) -> None:
        self.sent = self.answered = self._unanswered = 0
        self.gave_up_at = self.last_late_at = -inf
        self._blind_after = -1

    @property
    def waiting(self) -> int:
        return self.sent - self.answered - self._unanswered

    def give_up(self, now: float) -> None:
        self._unanswered += 1
        self.gave_up_at = now

    def answered_late(self, now: float, near_end_of_grace: bool) -> None:
        self._unanswered -= 1
        self.answered += 1
        self.last_late_at = now
        self._blind_after = self.answered if near_end_of_grace else -1

    @property
    def is_past_grace(self) -> bool:
        """The last reply was nearly too late to be seen, so later ones may have come after we hung up."""
        return self._blind_after == self.answered


class Books:
    """What every lane of one sidecar shares. It outlives reloads."""

    def __init__(self, limits: Limits, emit: Emit) -> None:
        self.emit = emit
        self.watches = Watches(limits.watches)
        self.followers = Watches(sys.maxsize)  # of detached work, which has its own limit and never makes way
        self.recent = Recent(limits.detached)
        self.links = Links()


@dataclass
class LaneSettings:
    """What the config says of a lane."""

    direction: str
    name: str  # the label of its upstream
    upstream: Upstream
    routes: RouteTable
    deadline_headers: DeadlineHeaders
    listen: Address | None = None
    cors_origins: tuple[bytes, ...] = ()


@dataclass
class Lane:
    """A reload makes a new one. A request keeps the lane that it began with."""

    direction: str
    service: str
    upstream_name: str
    address: str  # for the log alone
    connect_s: float
    routes: RouteTable
    deadline_headers: DeadlineHeaders
    pulse: Pulse
    books: Books
    cors_origins: tuple[bytes, ...]
    linked: bool = False  # whether requests and the calls that they cause are tied together
    access_log: bool = False

    @classmethod
    def of(cls, settings: LaneSettings, service: str, books: Books, pulse: Pulse, **flags: bool) -> "Lane":
        return cls(
            direction=settings.direction,
            service=service,
            upstream_name=settings.name,
            address=str(settings.upstream.endpoint),
            connect_s=settings.upstream.connect_s,
            routes=settings.routes,
            deadline_headers=settings.deadline_headers,
            pulse=pulse,
            books=books,
            cors_origins=settings.cors_origins,
            **flags,
        )

    def tunnel_route(self) -> Route:
        """An outbound tunnel is opaque, so only `connect` and silence limit it."""
        policy = self.routes.default.policy
        return self.routes.default.but(
            timeout_s=self.connect_s + policy.timeout_s,
            idle_s=max(policy.idle_s, policy.timeout_s),
            stream=Stream.ALWAYS,
            stream_s=inf,
            inherit=False,
            detached_s=None,
        )
