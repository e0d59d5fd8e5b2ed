"""A config file into which suggestions are to be written."""

import json
import re
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

from msgspec.structs import replace
from ruamel.yaml.error import YAMLError

from sidecar.advice.round_trip import with_changes
from sidecar.advice.suggestion import (
    DISCOVERED,
    SHARED,
    SHARES_ITS_NAME,
    Proposal,
    Suggestion,
    as_duration,
    counted,
)
from sidecar.config.document import compose
from sidecar.config.errors import ConfigError, Mistakes
from sidecar.config.files import MOST_FILE_BYTES
from sidecar.config.layers import overlaid, service_of
from sidecar.config.origins import Traced
from sidecar.config.plain import Map, at, map_at, plain
from sidecar.config.source import Source
from sidecar.config.variables import PodEnvironment
from sidecar.core.lifecycle.cluster_info import INBOUND, ClusterSettings
from sidecar.core.routing.table import Route

IN_HELM_VALUES = ("sidecar", "config")


def _content(name: str, data: bytes) -> Map:
    mistakes = Mistakes(name)
    return map_at(overlaid({}, plain(compose(data, mistakes), mistakes)))


def _place_of(suggestion: Suggestion) -> tuple[str, ...]:
    return () if suggestion.direction == INBOUND else ("outbound", "dependencies", suggestion.upstream)


class ConfigFile:
    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.data = name, data
        self._whole = _content(name, data)
        self._within = IN_HELM_VALUES if map_at(self._whole, *IN_HELM_VALUES) else ()
        self._config = map_at(self._whole, *self._within)
        self._encoding = json.detect_encoding(data)
        self.text = data.decode(self._encoding)
        self.stated_service = service_of(self._config)
        self.service = self.stated_service or Path(name).stem
        self.traced = self._trace(data)

    def _trace(self, data: bytes) -> Traced:
        """The pod has its own variables, and may be given its upstream from outside the file."""
        names = re.findall(r"\$\{(\w+)", self.text) + ["SIDECAR_UPSTREAM"] * ("upstream" not in self._config)
        source = Source(self.name, PodEnvironment(dict.fromkeys(names), whole=False), {}, here=False)
        return source.trace(data, self._within)

    def adopt(self, proposal: Proposal) -> None:
        """Make its routes those of the file, which need not be what the pods have loaded."""
        known = {(_place_of(each), each.key or each.route): each for each in proposal.routes}
        routes, clusters = list[Suggestion](), self.traced.settings.clusters
        for cluster in clusters:
            routes += self._routes_of(cluster, proposal.service, known)
        listed = {(_place_of(each), each.pattern) for each in routes}
        places = {_place_of(each) for each in [*routes, *(each for each in known.values() if each.address)]}
        used = {(_place_of(each), name) for each in routes for name in (each.key, each.route)}
        rest = [each for label, each in known.items() if label not in used]
        new = [each for each in rest if each.verdict == DISCOVERED and _place_of(each) in places]
        routes += [each for each in new if (_place_of(each), each.pattern) not in listed]
        if absent := sum(not each.is_default for each in rest) - sum(not each.is_default for each in new):
            proposal.notes.append(f"Left out: {counted(absent, 'route')} that {self.name} has no place for.")
        proposal.routes = routes

    def _routes_of(
        self, cluster: ClusterSettings, service: str, known: dict[tuple[tuple[str, ...], str], Suggestion]
    ) -> Iterator[Suggestion]:
        limits: dict[str, set[float]] = {}
        for route in cluster.routes.routes:
            limits.setdefault(route.label, set()).add(route.policy.timeout_s)
        for route in cluster.routes.routes:
            own = _as_listed(cluster, route, service)
            found = known.get((_place_of(own), route.key)) or known.get((_place_of(own), route.label))
            origin = self.traced.origin_of(cluster, route, "timeout") if self.traced.unknown else None
            is_pinned = origin is not None and not origin.known
            if found and found.verdict != DISCOVERED:
                own = replace(
                    found,
                    key=own.key,
                    current_ms=found.current_ms if is_pinned else own.current_ms,
                    margin_ms=own.margin_ms,
                    detached_ms=own.detached_ms,
                )
            own.is_pinned = is_pinned
            if is_pinned:
                own.keep("its limit comes from a variable")
            elif len(limits[route.label]) > 1:
                own.verdict = SHARED
                own.keep(SHARES_ITS_NAME)
            yield own

    def _changes(self, proposal: Proposal) -> Map:
        changes: Map = {}

        def section(*keys: str) -> Map:
            return reduce(lambda owner, key: owner.setdefault(key, {}), (*self._within, *keys), changes)

        for each in proposal.routes:
            place, limit = _place_of(each), as_duration(each.limit_ms)
            if each.address:
                section(*place)["upstream"] = each.address
            elif each.key and each.verdict == DISCOVERED:
                keys = dict.fromkeys(each.other_keys, "true")
                section(*place, "routes")[each.key] = {"timeout": limit} | keys if keys else limit
            elif each.key and each.limit_ms != each.current_ms:
                has_keys = isinstance(at(self._config, *place, "routes", each.key), dict)
                section(*place, "routes")[each.key] = {"timeout": limit} if has_keys else limit
        return changes

    def with_limits(self, proposal: Proposal) -> "ConfigFile":
        """It has been read back, and means what it did but for the changes."""
        changes = self._changes(proposal)
        if not changes:
            return self
        try:
            data = with_changes(self.text, changes).encode(self._encoding)
            if len(data) > MOST_FILE_BYTES:
                raise ConfigError(["it would be larger than 1 MiB"])
            edited = ConfigFile(self.name, data)
            if edited._whole != overlaid(self._whole, changes):
                raise ConfigError(["something else in it would change"])
        except (ConfigError, YAMLError) as error:
            why = error.lines[0] if isinstance(error, ConfigError) else " ".join(str(error).split())
            raise ConfigError(
                [f"{self.name}: cannot edit the file ({why}): run without --write, and copy the limits"]
            ) from None
        return edited


def _as_listed(cluster: ClusterSettings, route: Route, service: str) -> Suggestion:
    policy = route.policy
    return Suggestion(
        direction=cluster.direction,
        upstream=service if cluster.direction == INBOUND else cluster.name,
        route=route.label,
        key=route.key or None,
        current_ms=round(policy.timeout_s * 1000, 3),
        comment="kept: no pod has this route yet",
        margin_ms=round(policy.margin_s * 1000, 3),
        detached_ms=policy.detached_s and policy.detached_s * 1000,
    )
