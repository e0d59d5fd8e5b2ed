"""Opens the ports that the first config names, and points each at its cluster under every later one."""

from functools import partial

from sidecar.config.settings import OTHER, Settings
from sidecar.core.lifecycle.cluster_info import INBOUND, OUTBOUND, ClusterInfo, ClusterSettings, Registries
from sidecar.core.lifecycle.stats_registry import StatsRegistry
from sidecar.core.network import Address
from sidecar.downstream.port import ListenerGroup, Port
from sidecar.listeners.accept import accept
from sidecar.net.listener import Listener
from sidecar.net.refusals import Refusals
from sidecar.upstream.cluster import Cluster
from sidecar.upstream.cluster_map import ClusterMap
from sidecar.upstream.connector import Connector
from sidecar.upstream.quota import ConnectionQuota

# A cluster's direction and name.
ClusterKey = tuple[str, str]
INBOUND_PORT, SHARED_PORT = (INBOUND, ""), (OUTBOUND, OTHER)


def _key_of(cluster: ClusterSettings) -> ClusterKey:
    return INBOUND_PORT if cluster.direction == INBOUND else (OUTBOUND, cluster.name)


def _addresses(settings: Settings) -> dict[ClusterKey, Address]:
    addresses = {_key_of(cluster): cluster.listen for cluster in settings.clusters if cluster.listen}
    return addresses | ({SHARED_PORT: settings.outbound.listen} if settings.outbound else {})


def _config_key(key: ClusterKey) -> str:
    known = {INBOUND_PORT: "listen", SHARED_PORT: "outbound.listen"}
    return known.get(key, f"outbound.dependencies.{key[1]}.listen")


def _is_dependency(key: ClusterKey) -> bool:
    return key not in (INBOUND_PORT, SHARED_PORT)


class ListenerManager:
    def __init__(self, settings: Settings, registries: Registries, capacity: int) -> None:
        """`capacity` is how many callers the descriptors allow, and as many connections to upstreams."""
        self.stats = StatsRegistry()
        self.bound = _addresses(settings)
        self.ports: dict[ClusterKey, Port] = {}
        self._listeners: dict[ClusterKey, Listener] = {}
        self._registries = registries
        self._clusters: dict[ClusterKey, Cluster] = {}
        self._cluster_map: ClusterMap | None = None
        capacity = max(capacity - len(self.bound) // 2, 2)
        self._quota = ConnectionQuota(capacity, registries.watches)
        # Each side has a share of its own, or a flood of callers would leave none for the service's calls.
        directions = dict.fromkeys(direction for direction, _ in self.bound)
        self.groups = {
            direction: ListenerGroup(settings.limits, capacity // len(directions)) for direction in directions
        }
        self.configure(settings)

    @property
    def clusters(self) -> list[ClusterInfo]:
        return [cluster.info for cluster in self._clusters.values()]

    def listen(self) -> None:
        refusals = Refusals()
        for key, address in self.bound.items():
            self._listeners[key] = Listener(address, partial(accept, self.ports[key], refusals))
        self._list_own_ports()

    def _list_own_ports(self) -> None:
        for key, listener in self._listeners.items():
            if self._cluster_map is not None and _is_dependency(key):
                for host in (listener.address.host, "localhost"):
                    self._cluster_map.own_ports[Address(host, listener.address.port)] = self.ports[
                        key
                    ].cluster

    def stop_listening(self, direction: str) -> None:
        for key, listener in self._listeners.items():
            if key[0] == direction:
                listener.close()

    def addresses(self) -> dict[str, object]:
        """Where it listens, for the log."""
        bound = {key: str(listener.address) for key, listener in self._listeners.items()}
        named = {"listen": bound.pop(INBOUND_PORT, None), "outbound": bound.pop(SHARED_PORT, None)}
        ports = {name: address for (_, name), address in bound.items()}
        return {name: value for name, value in (named | {"ports": ports}).items() if value}

    def configure(self, settings: Settings) -> list[str]:
        """Return the keys whose change needs a restart."""
        registries, limits, outbound = self._registries, settings.limits, settings.outbound
        registries.watches.limit, registries.recent.detached_limit = limits.watches, limits.detached
        registries.parents.link_by = outbound.link_by if outbound else ()
        registries.sample_share = settings.tracing.sample_share if settings.tracing else 0.0
        for group in self.groups.values():
            group.configure(limits)
        old_connectors = self._connectors()
        self._clusters = {_key_of(each): self._cluster(each, settings) for each in settings.clusters}
        self.stats.adopt((info.direction, info.upstream_name, info.routes) for info in self.clusters)
        if outbound is not None:
            listed = {host: self._clusters[OUTBOUND, name] for host, name in outbound.hosts.items()}
            self._cluster_map = ClusterMap(listed, self._clusters[SHARED_PORT], self._cluster_map)
        wanted = _addresses(settings)
        owners = self._owners(wanted)
        self._point_ports(owners)
        if settings.inbound is not None and INBOUND_PORT in self.ports:
            self.ports[INBOUND_PORT].tls = settings.inbound.listen_tls
        self._list_own_ports()
        for connector in old_connectors - self._connectors():
            connector.close()
        unapplied = [key for key in self.bound if key not in owners]
        unapplied += [key for key in wanted if key not in owners.values() and key not in unapplied]
        return [*map(_config_key, unapplied)]

    def _cluster(self, settings: ClusterSettings, whole: Settings) -> Cluster:
        old, age_s = self._clusters.get(_key_of(settings)), whole.limits.connection_age_s
        linked = whole.inbound is not None and whole.outbound is not None
        previous = old.info if old else None
        info = ClusterInfo.of(
            settings,
            whole.service,
            self._registries,
            previous,
            linked=linked,
            access_log=whole.access_log,
            traced=whole.tracing is not None,
        )
        if old and old.connector.reaches(settings.upstream, age_s):
            return Cluster(info, old.connector)
        return Cluster(info, Connector(settings.upstream, self._quota, age_s))

    def _owners(self, wanted: dict[ClusterKey, Address]) -> dict[ClusterKey, ClusterKey]:
        """For each open port that the config still has, whose it is. A dependency may have been renamed."""
        by_address = {address: key for key, address in wanted.items() if address.port and _is_dependency(key)}
        owners = {}
        for key, address in self.bound.items():
            owner = by_address.get(address, key) if _is_dependency(key) else key
            if wanted.get(owner) == address:
                owners[key] = owner
        return owners

    def _point_ports(self, owners: dict[ClusterKey, ClusterKey]) -> None:
        """A port that the config no longer has goes on as it was, until the restart."""
        for key in self.bound:
            if (cluster := self._clusters.get(owners.get(key, key))) is not None:
                port = self.ports.setdefault(key, Port(self.groups[key[0]], cluster))
                port.cluster, port.cluster_map = cluster, self._cluster_map if key == SHARED_PORT else None

    def _connectors(self) -> set[Connector]:
        others = self._cluster_map.others() if self._cluster_map else ()
        clusters = [*self._clusters.values(), *(port.cluster for port in self.ports.values()), *others]
        return {cluster.connector for cluster in clusters}
