"""The ports that callers connect to, and the callers who are connected."""

from collections.abc import Mapping
from time import monotonic
from typing import Protocol

from sidecar.core.deadlines.deadline import TIMEOUT
from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import Failure
from sidecar.core.lifecycle.admit import unreadable_exchange
from sidecar.core.lifecycle.outcome import fail
from sidecar.core.message.request import Fields
from sidecar.core.network import Limits, ListenTls
from sidecar.upstream.cluster import Cluster
from sidecar.upstream.cluster_map import ClusterMap


class Caller(Protocol):
    def ask_to_leave(self) -> None:
        """Its next reply tells it to use another connection."""

    @property
    def busy(self) -> bool:
        """Whether closing now would cost the caller a reply."""

    def close_if_idle(self) -> None: ...

    def shut_down(self) -> None:
        """The drain is over."""


class ListenerGroup:
    """One side of the sidecar, inbound or outbound."""

    def __init__(self, limits: Limits, capacity: int) -> None:
        """`capacity` is how many callers the descriptors allow."""
        self.callers: set[Caller] = set()
        self.streams = 0  # of HTTP/2, in flight
        self.draining = False
        self._capacity = capacity
        self.configure(limits)

    def configure(self, limits: Limits) -> None:
        self.limits = limits
        # Every request reads these, and a Struct's fields are looked up by name.
        self.head_bytes, self.caller_idle_s = limits.head_bytes, limits.caller_idle_s

    @property
    def connection_limit(self) -> int:
        return min(self.limits.connections or self._capacity, self._capacity)


class Port:
    """A reload changes where its new requests go. Those in flight keep their route and their connection."""

    def __init__(self, group: ListenerGroup, cluster: Cluster) -> None:
        self.group = group
        # With a map, each request names its own cluster, and this one only counts those that do not.
        self.cluster = cluster
        self.cluster_map: ClusterMap | None = None
        self.tls: ListenTls | None = None  # for the connections that come from now on
        self._tunnelled: set[str] = set()

    def emit(self, event: str, fields: Mapping[str, object]) -> None:
        self.cluster.info.registries.emit(event, fields)

    def refuse(
        self, cause: Cause, why: str, began_at: float, status: int = 0, fields: Fields | None = None
    ) -> Failure:
        """For a request that fails before its route is known."""
        exchange = unreadable_exchange(self.cluster.info, began_at, fields)
        return fail(exchange, cause, monotonic(), why, status=status).failure

    def too_slow(self, why: str, limit_s: float, began_at: float) -> Failure:
        exchange = unreadable_exchange(self.cluster.info, began_at)
        exchange.deadline.run(TIMEOUT, limit_s, began_at)
        return fail(exchange, Cause.SLOW_CALLER, monotonic(), why).failure

    def note_cut(self) -> None:
        self.emit("cut", {"detail": "a caller had not read the end of its reply at shutdown"})

    def note_tunnel(self, cluster: Cluster) -> None:
        name = cluster.info.upstream_name
        if cluster.info.listed and name not in self._tunnelled:
            self._tunnelled.add(name)
            detail = "a tunnel hides its requests: call a port of its own (`listen`) to give them deadlines"
            self.emit("tunnelled", {"upstream": name, "detail": detail})


class Peer:
    """Who is at the other end of a caller's connection."""

    def __init__(self, port: Port, address: bytes, source: str) -> None:
        self.port = port
        self.address = address
        self.uses_tls = False
        self.identity = b""  # of its verified certificate
        self._source = source

    def default_cluster(self) -> Cluster:
        cluster = self.port.cluster.called_from(self._source) if self._source else self.port.cluster
        return cluster.called_over_tls() if self.uses_tls else cluster
