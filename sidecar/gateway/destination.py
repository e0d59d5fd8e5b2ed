"""One upstream under the config in force: its lane, and the connections to it."""

from typing import Final

from msgspec import structs

from sidecar.core.lane import INBOUND, Lane
from sidecar.core.policy import Upstream
from sidecar.http1.pool import Pool
from sidecar.http1.request_shape import Rewrites
from sidecar.http1.requests import RequestParser
from sidecar.net.dial import Dialer
from sidecar.net.room import Room
from sidecar.net.source_address import ANY_OWN

MOST_SOURCES: Final = 64


def _dropped_names(inbound: bool, trusted_unduly: bool) -> tuple[bytes, ...]:
    if not inbound:
        return (b"proxy-authorization",)  # it was meant for us
    # gunicorn trusts any peer of a Unix socket, and lets it choose the view with these.
    return (b"script_name", b"path_info") if trusted_unduly else ()


class Destination:
    def __init__(self, lane: Lane, pool: Pool, listed: bool = True, remote: bool = False) -> None:
        """One that is not `listed` is a host that the config does not name. `remote`: its callers are."""
        self.lane = lane
        self.pool = pool
        self.listed = listed
        endpoint, inbound = pool.dialer.upstream.endpoint, lane.direction == INBOUND
        self.secure = endpoint.secure
        self.rewrites = Rewrites(
            deadline_names=lane.deadline_headers.names,
            inbound=inbound,
            linked=lane.linked,
            replaces_host=listed and not inbound and endpoint.authority is not None,
            host=(endpoint.authority or "localhost").encode(),
            dropped=_dropped_names(inbound, remote and endpoint.authority is None),
        )
        self.parser = RequestParser(self.rewrites)
        self._without_tls: Destination | None = None
        self._by_source: dict[str, Destination] = {}

    def called_from(self, source: str) -> "Destination":
        """For a caller that is not local. No connection serves two source addresses."""
        found = self._by_source.get(source)
        if found is not None:
            return found
        if self.pool.dialer.upstream.connect_from == "loopback":
            return self
        if len(self._by_source) >= MOST_SOURCES and source != ANY_OWN:
            return self.called_from(ANY_OWN)
        found = self._by_source[source] = Destination(self.lane, self.pool.for_source(source), remote=True)
        return found

    def without_tls(self) -> "Destination":
        """For a tunnel whose client brings its own."""
        if self._without_tls is None:
            pool, upstream = self.pool, self.pool.dialer.upstream
            plain = structs.replace(upstream, endpoint=structs.replace(upstream.endpoint, secure=False))
            self._without_tls = Destination(self.lane, new_pool(plain, pool.room, pool.age_s), self.listed)
        return self._without_tls


def new_pool(upstream: Upstream, room: Room, age_s: float) -> Pool:
    return Pool(Dialer(upstream), room, upstream.keepalive_s, age_s)
