"""On the shared outbound port: the destination that a call names."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv6Address
from typing import Final

from msgspec import structs

from sidecar.core.lane import Pulse
from sidecar.core.messages import BadMessage
from sidecar.core.policy import Address, Endpoint
from sidecar.gateway.destination import Destination, new_pool

MOST_OTHER_HOSTS: Final = 1000
LONGEST_NAME: Final = 254
NO_HOST: Final = "this port is an HTTP proxy: name a host in the target, like GET http://inventory/stock"

_AUTHORITY: Final = re.compile(
    rb"(?:[^/?#]*@)?(?:\[([0-9a-f:.]{2,45})\]|((?:[a-z0-9_-]{1,63}\.){0,40}[a-z0-9_-]{1,63}\.?))(?::([0-9]{0,5}))?"
)


def _address(authority: bytes, default_port: int) -> Address:
    match = _AUTHORITY.fullmatch(authority.lower())
    if match and 0 < (port := int(match[3] or default_port)) < 65536:
        with suppress(ValueError):
            host = str(IPv6Address(match[1].decode())) if match[1] else match[2].decode()
            if len(host) <= LONGEST_NAME:
                return Address(host, port)
    raise BadMessage("what it names is not a valid host and port: name a host like inventory:8800")


class Directory:
    def __init__(self, listed: Mapping[Address, Destination], other: Destination) -> None:
        self.other = other  # the pattern for hosts that are not listed
        self.own_ports: dict[Address, Destination] = {}  # a client with http_proxy brings those here too
        self._listed = listed
        self._others: OrderedDict[Endpoint, Destination] = OrderedDict()
        self._found: dict[bytes, Destination] = {}

    def by_origin(self, origin: bytes) -> Destination:
        """For a request to `http://host:port` or `https://host:port`."""
        found = self._found.get(origin)
        if found is None:
            scheme, _, authority = origin.partition(b"://")
            secure = scheme.lower() == b"https"
            address = _address(authority, 443 if secure else 80)
            found = self._listed_at(address)
            if found is None or (secure and not found.secure):
                found = self._other_at(Endpoint(address, secure))  # what asks for TLS never goes without
            if len(self._found) == MOST_OTHER_HOSTS:
                self._found.clear()
            if b"@" not in origin:
                self._found[origin] = found
        return found

    def by_host(self, authority: bytes) -> Destination | None:
        """For a request that names only a `Host`. This port is never listed, so it cannot loop."""
        return self._listed_at(_address(authority, 80))

    def for_tunnel(self, authority: bytes) -> Destination:
        address = _address(authority, 0)
        listed = self._listed_at(address)
        if listed is None:
            return self._other_at(Endpoint(address))
        # Some clients tunnel plain HTTP too, and that still needs our TLS.
        return listed if address.port == 80 else listed.without_tls()

    def others(self) -> Iterator[Destination]:
        return iter(self._others.values())

    def _listed_at(self, address: Address) -> Destination | None:
        unrooted = Address(address.host.rstrip("."), address.port)
        return self.own_ports.get(address) or self._listed.get(address) or self._listed.get(unrooted)

    def _other_at(self, endpoint: Endpoint) -> Destination:
        found = self._others.get(endpoint)
        if found is None:
            if len(self._others) == MOST_OTHER_HOSTS:
                self._others.popitem(last=False)[1].pool.close()
                self._found.clear()
            lane, pool = self.other.lane, self.other.pool
            found = self._others[endpoint] = Destination(
                replace(lane, address=str(endpoint), pulse=Pulse()),
                new_pool(structs.replace(pool.dialer.upstream, endpoint=endpoint), pool.room, pool.age_s),
                listed=False,
            )
        return found
