"""On the shared outbound port: the cluster that a call names."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Final

from sidecar.core.message.syntax import BadMessage
from sidecar.core.network import Address, Endpoint
from sidecar.upstream.cluster import Cluster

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


class ClusterMap:
    def __init__(
        self, listed: Mapping[Address, Cluster], other: Cluster, previous: "ClusterMap | None"
    ) -> None:
        self.other = other  # the pattern for hosts that are not listed
        self.own_ports: dict[Address, Cluster] = {}  # a client with http_proxy brings those here too
        self._listed = listed
        self._others: OrderedDict[Endpoint, Cluster] = OrderedDict()
        self._found: dict[bytes, Cluster] = {}
        if previous is not None and previous.other.connector is other.connector:
            for endpoint, old in previous._others.items():
                info = other.info.for_host(old.info.address, old.info)
                self._others[endpoint] = Cluster(info, old.connector)

    def known_origin(self, origin: bytes) -> Cluster | None:
        """If a valid request has named it before."""
        return self._found.get(origin)

    def by_origin(self, origin: bytes) -> Cluster:
        """For a request to `http://host:port` or `https://host:port`."""
        found = self._found.get(origin)
        if found is None:
            scheme, _, authority = origin.partition(b"://")
            secure = scheme.lower() == b"https"
            address = _address(authority, 443 if secure else 80)
            found = self._listed_at(address)
            if found is None or (secure and not found.edits.secure):
                found = self._other_at(Endpoint(address, secure))  # what asks for TLS never goes without
            if len(self._found) == MOST_OTHER_HOSTS:
                self._found.clear()
            if b"@" not in origin:
                self._found[origin] = found
        return found

    def by_host(self, authority: bytes) -> Cluster | None:
        """For a request that names only a `Host`. This port is never listed, so it cannot loop."""
        return self._listed_at(_address(authority, 80))

    def for_tunnel(self, authority: bytes) -> Cluster:
        address = _address(authority, 0)
        listed = self._listed_at(address)
        if listed is None:
            return self._other_at(Endpoint(address))
        # Some clients tunnel plain HTTP too, and that still needs our TLS.
        return listed if address.port == 80 else listed.without_tls()

    def others(self) -> Iterator[Cluster]:
        return iter(self._others.values())

    def _listed_at(self, address: Address) -> Cluster | None:
        unrooted = Address(address.host.rstrip("."), address.port)
        return self.own_ports.get(address) or self._listed.get(address) or self._listed.get(unrooted)

    def _other_at(self, endpoint: Endpoint) -> Cluster:
        found = self._others.get(endpoint)
        if found is None:
            if len(self._others) == MOST_OTHER_HOSTS:
                self._others.popitem(last=False)[1].connector.close()
                self._found.clear()
            info = self.other.info.for_host(str(endpoint))
            found = self._others[endpoint] = Cluster(info, self.other.connector.to(endpoint, False))
        return found
