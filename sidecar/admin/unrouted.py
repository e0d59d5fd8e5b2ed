"""Describes the sample of requests that matched no route, for /unrouted."""

from collections.abc import Iterator

from sidecar.config.settings import Settings
from sidecar.core.lifecycle.cluster_info import INBOUND
from sidecar.core.message.request import SampleRequest
from sidecar.core.stats.status import UnroutedKind
from sidecar.core.stats.unrouted import UnroutedSample


def describe_unrouted(sample: UnroutedSample, settings: Settings) -> Iterator[UnroutedKind | None]:
    """None stands for one that a reload has given a route or a dependency, or whose dependency is gone."""
    tables = {(cluster.direction, cluster.name): cluster.routes for cluster in settings.clusters}
    listed = {str(host): name for host, name in settings.outbound.hosts.items()} if settings.outbound else {}
    for kind, seen in list(sample.seen.items()):
        direction, upstream, address, method, path, is_rpc = kind
        if direction == INBOUND:
            upstream = settings.service
        elif name := listed.get(address.partition("://")[2]):
            upstream, address = name, ""
        table, request = tables.get((direction, upstream)), SampleRequest(method.encode(), path.encode())
        if table is None or not (address or path) or table.match(request).key:
            yield None
        else:
            yield UnroutedKind(
                direction=direction,
                upstream=upstream,
                address=address,
                method=method,
                path=path,
                is_rpc=is_rpc,
                seen=seen,
            )
