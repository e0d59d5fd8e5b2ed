"""The documents at the admin port's /status and /unrouted, which `sidecar suggest` reads."""

from datetime import datetime

from msgspec import Struct

# The value of a key, as a config file would give it.
Written = str | bool | int | dict[str, int | list[int]]


class RouteStatus(Struct, kw_only=True, omit_defaults=True, gc=False):
    """Counts run from the start of the process. Routes with one name have the same ones."""

    direction: str
    upstream: str
    route: str
    key: str | None = None
    timeout_ms: float
    upload_ms: float | None = None
    margin_ms: float = 0.0
    detached_ms: float | None = None
    mode: str = "enforce"
    own_keys: dict[str, Written] = {}  # beside `timeout`, where it differs from its level
    requests: int = 0  # that have ended
    in_flight: int = 0
    overdue: int = 0  # those of them that are observed, and past the limit
    timeouts: dict[str, int] = {}  # by cause
    observed: dict[str, int] = {}  # the same, for those that were let run
    failures: dict[str, int] = {}
    late_replies: int = 0
    abandoned: int = 0
    inner_timeouts: int = 0  # the upstream's own 504s, and gRPC's DEADLINE_EXCEEDED
    # By index into `bounds_ms`, the buckets' upper ends. One more bucket has no end.
    answered: dict[int, int] = {}
    late: dict[int, int] = {}  # answered after the caller had been let go
    hidden: dict[int, int] = {}  # took at least this long

    @property
    def series(self) -> tuple[str, str, str]:
        return self.direction, self.upstream, self.route


class Rejection(Struct, kw_only=True):
    time: datetime
    errors: list[str] | None  # for loopback peers only: they quote the file and its variables


class ConfigStatus(Struct, kw_only=True):
    digest: str
    loaded: datetime
    reloads: dict[str, int]
    restart_needed: list[str]
    rejected: Rejection | None


class Status(Struct, kw_only=True):
    service: str
    version: str
    instance: str  # tells one process from another, whatever address it is reached at
    started: datetime
    time: datetime
    ready: bool
    loop_lag_ms: float
    local: bool  # whether this peer may see /requests and /unrouted
    config: ConfigStatus
    bounds_ms: list[float]
    routes: list[RouteStatus] = []  # the last member, so that it can be sent in pieces


class UnroutedKind(Struct, kw_only=True, omit_defaults=True, gc=False):
    direction: str
    upstream: str
    address: str = ""  # of a host that is not listed
    method: str = ""
    path: str = ""  # with its ids masked. A tunnel has none.
    is_rpc: bool = False
    seen: int  # in the sample, so there may have been more


class Unrouted(Struct):
    requests: list[UnroutedKind]
