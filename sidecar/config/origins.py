"""A valid config, and where each of its settings came from."""

from functools import cached_property

from msgspec import Struct

from sidecar.config.errors import KeyPath, Mistakes
from sidecar.config.schema import File, RouteKeys, Section, UpstreamKeys
from sidecar.config.settings import OTHER, Settings
from sidecar.core.lifecycle.cluster_info import INBOUND, ClusterSettings
from sidecar.core.routing.table import Route

# A section of the file, and where it stands. A route that is only a duration has no section.
_Level = tuple[KeyPath, Section | float | None]


class Origin(Struct, frozen=True):
    path: KeyPath
    place: str  # `file:line`, a variable or a flag
    known: bool = True  # False if the value comes from a variable that only the pod will have


class Traced:
    def __init__(self, name: str, settings: Settings, file: File, mistakes: Mistakes) -> None:
        self.name = name
        self.settings = settings
        self.unknown = mistakes.unknown
        self._file = file
        self._places = mistakes.places

    def at(self, path: KeyPath) -> Origin:
        place = self._places.get(path, 1)
        return Origin(
            path, place if isinstance(place, str) else f"{self.name}:{place}", path not in self.unknown
        )

    def place_of(self, cluster: ClusterSettings, route: Route) -> Origin:
        """Where the route stands or, for a cluster's default, the cluster."""
        return self.at(self._levels(cluster, route)[0][0])

    def origin_of(self, cluster: ClusterSettings, route: Route, key: str) -> Origin | None:
        """The nearest place that gives this key. None if it has its built-in default."""
        levels = self._levels(cluster, route)
        if key == "mode" and cluster.direction != INBOUND:
            levels.append(((), self._file))
        for place, keys in levels:
            if isinstance(keys, Section) and key in keys.__struct_encode_fields__:
                attribute = keys.__struct_fields__[keys.__struct_encode_fields__.index(key)]
                if getattr(keys, attribute) is not None or (*place, key) in self.unknown:
                    return self.at((*place, key))
            elif key == "timeout" and (keys is not None or place in self.unknown):
                return self.at(place)
        return None

    def _levels(self, cluster: ClusterSettings, route: Route) -> list[_Level]:
        """The nearest first."""
        levels: list[_Level] = [((), self._file)]
        if cluster.direction != INBOUND:
            levels = [(("outbound",), self._file.outbound)]
            if cluster.name != OTHER:
                levels.insert(0, self._dependencies[cluster.name])
        return [self._routes[levels[0][0], route.key], *levels] if route.key else levels

    @cached_property
    def _dependencies(self) -> dict[str, tuple[KeyPath, UpstreamKeys]]:
        listed = self._file.outbound.dependencies if self._file.outbound else None
        return {name: (("outbound", "dependencies", name), keys) for name, keys in (listed or {}).items()}

    @cached_property
    def _routes(self) -> dict[tuple[KeyPath, str], tuple[KeyPath, RouteKeys | float | None]]:
        owners: list[tuple[KeyPath, UpstreamKeys]] = [((), self._file), *self._dependencies.values()]
        return {
            (place, " ".join(key.split())): ((*place, "routes", key), keys)
            for place, owner in owners
            for key, keys in (owner.routes or {}).items()
        }
