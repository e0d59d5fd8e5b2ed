"""Settings and clusters from config text, with no file and no process."""

from textwrap import dedent

from sidecar.config.source import Source
from sidecar.core.lifecycle.cluster_info import ClusterInfo, Registries
from sidecar.core.lifecycle.stats_registry import StatsRegistry
from sidecar.core.message.request import SampleRequest
from sidecar.core.network import Address, Endpoint, Limits, Upstream
from sidecar.downstream.port import ListenerGroup, Port
from sidecar.upstream.cluster import Cluster
from sidecar.upstream.connector import Connector
from sidecar.upstream.quota import ConnectionQuota

UPSTREAM = "upstream: http://127.0.0.1:8000\n"


def parse(text, environ=None, **flags):
    data = text if isinstance(text, bytes) else dedent(text).encode()
    return Source("s.yaml", environ or {}, flags).parse(data)


def make_clusters(text, log):
    """By the label of their upstream, the service's being `orders`. Events are appended to `log`."""
    settings = parse(f"service: orders\n{UPSTREAM}{dedent(text)}")
    registries = Registries(settings.limits, lambda event, fields: log.append({"event": event, **fields}))
    registries.parents.link_by = settings.outbound.link_by if settings.outbound else ()
    StatsRegistry().adopt((each.direction, each.name, each.routes) for each in settings.clusters)
    linked = settings.outbound is not None
    return {
        cluster.name: ClusterInfo.of(cluster, "orders", registries, linked=linked)
        for cluster in settings.clusters
    }


def make_cluster(text, log):
    return make_clusters(text, log)["orders"]


def make_request(line="GET /x", **headers):
    fields = [(name.replace("_", "-").lower().encode(), value.encode()) for name, value in headers.items()]
    request = SampleRequest(*line.encode().split(b" "), fields)
    request.request_id = b"id-1"
    return request


def make_port(info, dial_now):
    """Its connections to the upstream come from `dial_now`."""
    upstream = Upstream(endpoint=Endpoint(Address("127.0.0.1", 1)))
    connector = Connector(upstream, ConnectionQuota(100, info.registries.watches), 60.0)
    connector.dialer.dial_now = lambda avoided: dial_now()
    return Port(ListenerGroup(Limits(), 100), Cluster(info, connector))
