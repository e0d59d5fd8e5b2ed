"""Where the sidecar listens, which names lead to which dependency, and the mistakes between the two."""

import ipaddress
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations

from sidecar.config.errors import KeyPath, Mistakes
from sidecar.config.schema import DependencyKeys
from sidecar.core.lifecycle.cluster_info import ClusterSettings
from sidecar.core.network import EVERY_ADDRESS, Address, Endpoint

LOOPBACK = "127.0.0.1"
_WILDCARDS = (EVERY_ADDRESS, "0.0.0.0", "::")


def listener(given: Address | None, default_port: int, bind: str) -> Address:
    """`bind` is the host of a bare port."""
    return Address(bind, default_port) if given is None else Address(given.host or bind, given.port)


def outbound_listener(given: Address, path: KeyPath, mistakes: Mistakes) -> Address:
    """Whoever reaches an outbound port can act as the service, so it binds loopback whatever is set."""
    if given.host in ("", "localhost", *_WILDCARDS):
        return Address(LOOPBACK, given.port)
    if not _is_loopback(given.host):
        mistakes.add(path, f"an outbound port is for this pod alone: write only the port, {given.port}")
    return given


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _reaches(host: str, bound: str) -> bool:
    """Whether a connection to `host` would arrive at a socket that is bound to `bound`."""
    if bound in _WILDCARDS:
        return host in _WILDCARDS or _is_loopback(host)
    same = {"localhost": LOOPBACK, "0.0.0.0": LOOPBACK}
    return same.get(host, host) == same.get(bound, bound) or (host, bound) == ("localhost", "::1")


def check_listeners(
    listeners: Mapping[KeyPath, Address], upstreams: Mapping[KeyPath, Endpoint | None], mistakes: Mistakes
) -> None:
    by_port: dict[int, list[tuple[KeyPath, Address]]] = {}
    for path, address in listeners.items():
        if address.port:
            by_port.setdefault(address.port, []).append((path, address))
    for key, upstream in upstreams.items():
        target = upstream and upstream.address
        if not isinstance(target, Address):
            continue
        for path, address in by_port.get(target.port, ()):
            calls_own_service = key[1:] and key[-1] == "upstream" and path == ("listen",)
            if _reaches(target.host, address.host) and not calls_own_service:
                mistakes.add(
                    key,
                    f"that is the sidecar's own `{'.'.join(path)}` address: give the two different ports",
                )
    for sharing in by_port.values():
        for (first, one), (second, other) in combinations(sharing[:3], 2):
            if _reaches(one.host, other.host) or _reaches(other.host, one.host):
                mistakes.add(
                    second if second in mistakes.places else first,
                    f"`{'.'.join(first)}` and `{'.'.join(second)}` are the same address: "
                    "give them different ports",
                )


def _aliases(host: str, upstream: Endpoint) -> Iterator[Address]:
    """A name alone stands for the usual ports. Any other port on that host is another service."""
    yield Address(host, 80)
    if upstream.secure:
        yield Address(host, 443)
    if isinstance(upstream.address, Address):
        yield Address(host, upstream.address.port)


def hosts_of(
    dependencies: Sequence[tuple[KeyPath, DependencyKeys, ClusterSettings]], mistakes: Mistakes
) -> dict[Address, str]:
    """The dependency that each host and port names. Weakest first: its upstream, its name, its `hosts`."""
    by_upstream: dict[Address, str] = {}
    by_name: dict[Address, str] = {}
    listed: dict[Address, str] = {}
    # Of two with one upstream, the one with the longer limit gets the calls that name only the upstream.
    for place, keys, cluster in sorted(
        dependencies, key=lambda each: (each[2].routes.default.policy.timeout_s, each[2].name)
    ):
        upstream = cluster.upstream.endpoint
        if isinstance(upstream.address, Address):
            by_upstream[upstream.address] = cluster.name
            if upstream.secure and upstream.address.port == 443:  # called as http://, to have TLS added
                by_upstream.setdefault(Address(upstream.address.host, 80), cluster.name)
        by_name |= dict.fromkeys(_aliases(cluster.name.lower(), upstream), cluster.name)
        for host in filter(None, keys.hosts or ()):
            for alias in [host] if host.port else _aliases(host.host, upstream):
                if listed.setdefault(alias, cluster.name) != cluster.name:
                    mistakes.add((*place, "hosts"), f"{listed[alias]} lists {host.host} too: keep one")
    return by_upstream | by_name | listed
