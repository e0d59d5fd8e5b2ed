"""What the config says of addresses and connections, as immutable values."""

from msgspec import Struct

USUAL_MEMORY_BYTES = 512 << 20  # where no cgroup has a limit


class Limits(Struct, frozen=True, kw_only=True):
    """What protects the sidecar itself."""

    memory_bytes: int | None = None  # None: the cgroup's
    head_bytes: int = 64 * 1024
    head_timeout_s: float = 10.0
    handshake_timeout_s: float | None = None  # None: the same as for a head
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


class KeyPair(Struct, frozen=True, kw_only=True):
    """A certificate, with those that vouch for it, and its private key."""

    path: str  # of the certificate
    chain_pem: str
    key_pem: str
    valid_from: float  # in Unix time
    valid_until: float
    uris: tuple[str, ...]  # among its names

    def __repr__(self) -> str:
        return f"KeyPair({self.path})"


class ListenTls(Struct, frozen=True, kw_only=True):
    """How callers connect with TLS."""

    pair: KeyPair
    client_ca_pem: str | None = None
    # The service is spoken to in its caller's protocol, and may know only the first.
    alpn: tuple[str, ...] = ("http/1.1", "h2")


class EgressProxy(Struct, frozen=True):
    address: Address
    authorization: bytes = b""  # the value of Proxy-Authorization

    def __repr__(self) -> str:
        return f"http://{self.address}"


class Upstream(Struct, frozen=True, kw_only=True):
    """How to reach an upstream."""

    endpoint: Endpoint
    connect_s: float = 5.0
    keepalive_s: float = 1.0  # below gunicorn's 2 s, because a POST cannot be sent again
    connect_from: str = "auto"
    verify: bool = True
    ca_pem: str | None = None
    server_name: str | None = None
    pair: KeyPair | None = None  # to present to it
    proxy: EgressProxy | None = None
    keep_host: bool = False


class Tracing(Struct, frozen=True, kw_only=True):
    """Where spans go, by OTLP over HTTP."""

    url: str
    sample_share: float
    headers: tuple[tuple[str, str], ...]
    timeout_s: float
    gzip: bool
    ca_pem: str | None
    pair: KeyPair | None

    @property
    def is_secure(self) -> bool:
        return self.url.lower().startswith("https:")

    def __repr__(self) -> str:
        return self.url.partition("?")[0]  # its headers and its query may hold a key
