"""What the config says of one operation, as an immutable value."""

from dataclasses import dataclass
from enum import Enum
from math import inf
from typing import Final

from sidecar.core.routing.server_cap import ServerCap

PRIORITIES: Final = ("high", "normal", "low")

# In place of a duration, for `hedge`.
NO_HEDGE: Final = inf
AUTO_HEDGE: Final = 0.0


class StreamMode(Enum):
    AUTO = "auto"
    ALWAYS = "true"
    NEVER = "false"


@dataclass(frozen=True)
class Retry:
    tries: int = 3  # that the upstream may have seen, the first included
    statuses: tuple[int, ...] = (502, 503)


@dataclass(frozen=True, kw_only=True)  # not a Struct, whose fields compiled code must look up by name
class Policy:
    """The limits of one operation."""

    timeout_s: float = 30.0
    upload_s: float | None = None
    stream: StreamMode = StreamMode.AUTO
    stream_s: float = inf
    idle_s: float = 300.0
    margin_s: float = 0.01  # never below LEAST_MARGIN_S
    grace_s: float = 5.0
    sets_grace: bool = False
    inherit: bool = True
    idempotent: bool | None = None  # None: the method decides
    propagate: bool | None = None  # None: as `idempotent`
    retry: Retry | None = None
    hedge_s: float = NO_HEDGE
    detached_s: float | None = None
    server_cap: ServerCap | None = None
    reveal_calls: bool = False
    observe: bool = False
    route_concurrency: int = 0  # 0: it has none of its own
    priority: str = "normal"
    # Whether the route set that limit or left it to an outer level: "route" or "default".
    timeout_source: str = "default"
    upload_source: str = "default"
    stream_source: str = "default"
    idle_source: str = "default"

    @property
    def repeats(self) -> bool:
        """Whether it has retries or hedges."""
        return (self.retry is not None or self.hedge_s != NO_HEDGE) and not self.observe

    def keeps_place(self, concurrency: int) -> bool:
        """Whether a number promises how many such requests the upstream works on, even with no caller."""
        return (concurrency > 0 or self.route_concurrency > 0) and not self.observe

    def watch_s(self, concurrency: int) -> float:
        """How long a reply is waited for after the deadline."""
        return self.idle_s if self.keeps_place(concurrency) and not self.sets_grace else self.grace_s

    @property
    def mode(self) -> str:
        return "observe" if self.observe else "enforce"
