"""What the config decides, as immutable values."""

from enum import Enum
from math import inf

from msgspec import Struct

from sidecar.core.server_cap import ServerCap


class Stream(Enum):
    AUTO = "auto"
    ALWAYS = "true"
    NEVER = "false"


class Policy(Struct, frozen=True, kw_only=True):
    """The limits of one operation."""

    timeout_s: float = 30.0
    upload_s: float | None = None
    stream: Stream = Stream.AUTO
    stream_s: float = inf
    idle_s: float = 300.0
    margin_s: float = 0.01  # never below LEAST_MARGIN_S
    grace_s: float = 5.0
    inherit: bool = True
    idempotent: bool | None = None  # None: the method decides
    propagate: bool | None = None  # None: as `idempotent`
    detached_s: float | None = None
    server_cap: ServerCap | None = None
    reveal_calls: bool = False
    observe: bool = False
    # Whether the route set `timeout` or left it to the top level: "route" or "default".
    timeout_source: str = "default"

    @property
    def mode(self) -> str:
        return "observe" if self.observe else "enforce"


class Limits(Struct, frozen=True, kw_only=True):
    """What protects the sidecar itself."""

    head_bytes: int = 64 * 1024
    head_timeout_s: float = 10.0
    caller_idle_s: float = 660.0  # above the 10 minutes for which load balancers keep a connection
    connections: int | None = None  # None: as many as the descriptor limit allows
    watches: int = 10_000
    detached: int = 1000
    connection_age_s: float = 60.0


class Address(Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


# As a listener's host: IPv4, and IPv6 where there is any.
EVERY_ADDRESS = "*"


class Endpoint(Struct, frozen=True):
    """Where an upstream listens: a TCP address, or the path of a Unix socket."""

    address: Address | str
    secure: bool = False

    @property
    def authority(self) -> str | None:
        """As a `Host` header names it."""
        if isinstance(self.address, str):
            return None
        return str(self.address).removesuffix(":443" if self.secure else ":80")

    def __str__(self) -> str:
        if isinstance(self.address, str):
            return f"unix:{self.address}"
        return f"{'https' if self.secure else 'http'}://{self.address}"


class Upstream(Struct, frozen=True, kw_only=True):
    """How to reach an upstream."""

    endpoint: Endpoint
    connect_s: float = 5.0
    keepalive_s: float = 1.0  # below gunicorn's 2 s, because a POST cannot be sent again
    connect_from: str = "auto"
    verify: bool = True
    ca_pem: str | None = None
    server_name: str | None = None
