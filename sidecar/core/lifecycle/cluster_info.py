"""A cluster is an upstream with its routes: the service, a dependency, or a host that is not listed.

This is the part of it that has no socket.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Final

from sidecar.core.deadlines.parents import ParentRegistry
from sidecar.core.lifecycle.watch_list import WatchList
from sidecar.core.message.deadline_headers import DeadlineHeaders
from sidecar.core.network import Address, Limits, ListenTls, Upstream
from sidecar.core.overload.admission import NO_LIMIT, Admission
from sidecar.core.overload.route_load import RouteLoad
from sidecar.core.permits import Usage
from sidecar.core.retry.budget import USUAL_SHARE, RetryBudget
from sidecar.core.routing.policy import PRIORITIES, StreamMode
from sidecar.core.routing.table import Route, RouteTable
from sidecar.core.stats.health import UpstreamHealth
from sidecar.core.stats.recent import RecentRequests
from sidecar.core.stats.spans import SpanQueue
from sidecar.core.stats.totals import Totals
from sidecar.core.stats.unrouted import UnroutedSample

INBOUND: Final = "inbound"
OUTBOUND: Final = "outbound"

# Takes an event's name and its fields.
Emit = Callable[[str, Mapping[str, object]], None]


class Registries:
    """What every cluster of one sidecar shares. It outlives reloads."""

    def __init__(self, limits: Limits, emit: Emit) -> None:
        self.emit = emit
        self.watches = WatchList(limits.watches)
        self.detached_watches = WatchList(
            sys.maxsize
        )  # of detached work, which has its own limit and never makes way
        self.recent = RecentRequests(limits.detached)
        self.parents = ParentRegistry()
        self.totals = {INBOUND: Totals(), OUTBOUND: Totals()}
        self.spans = SpanQueue()
        self.unrouted = UnroutedSample()
        self.sample_share = 0.0  # of the requests that are part of no trace, those that begin one
        self.large_replays = Usage()
        self.call_gave_up_at = -inf  # the last call to do so whose parent is not known


@dataclass
class ClusterSettings:
    """What the config says of a cluster."""

    direction: str
    name: str  # the label of its upstream
    upstream: Upstream
    routes: RouteTable
    deadline_headers: DeadlineHeaders
    concurrency: int = NO_LIMIT
    fair_by: str = ""
    retry_share: float = USUAL_SHARE
    listen: Address | None = None
    listen_tls: ListenTls | None = None
    cors_origins: tuple[bytes, ...] = ()


@dataclass
class ClusterInfo:
    """A reload makes a new one. A request keeps the one that it began with."""

    direction: str
    service: str
    upstream_name: str
    address: str  # for the log alone
    connect_s: float
    routes: RouteTable
    deadline_headers: DeadlineHeaders
    health: UpstreamHealth
    admission: Admission
    retry_budget: RetryBudget
    registries: Registries
    totals: Totals
    cors_origins: tuple[bytes, ...]
    fair_by: bytes  # in lower case
    linked: bool = False  # whether requests and the calls that they cause are tied together
    access_log: bool = False
    traced: bool = False
    listed: bool = True  # in the config, and so trusted with ids that the service did not give it

    @classmethod
    def of(
        cls,
        settings: ClusterSettings,
        service: str,
        registries: Registries,
        previous: "ClusterInfo | None" = None,
        **flags: bool,
    ) -> "ClusterInfo":
        """What has been learnt of the upstream carries over from the `previous` config."""
        info = cls(
            direction=settings.direction,
            service=service,
            upstream_name=settings.name,
            address=str(settings.upstream.endpoint),
            connect_s=settings.upstream.connect_s,
            routes=settings.routes,
            deadline_headers=settings.deadline_headers,
            health=previous.health if previous else UpstreamHealth(),
            admission=previous.admission if previous else Admission(settings.concurrency),
            retry_budget=previous.retry_budget if previous else RetryBudget(),
            registries=registries,
            totals=registries.totals[settings.direction],
            cors_origins=settings.cors_origins,
            fair_by=settings.fair_by.lower().encode(),
            **flags,
        )
        info.configure_admission(settings.concurrency)
        info.retry_budget.share = settings.retry_share
        return info

    def for_host(self, address: str, previous: "ClusterInfo | None" = None) -> "ClusterInfo":
        """This is the pattern for hosts that are not listed. What is learnt of each is its own."""
        info = replace(
            self,
            address=address,
            listed=False,
            health=previous.health if previous else UpstreamHealth(),
            admission=previous.admission if previous else Admission(self.admission.concurrency),
            retry_budget=previous.retry_budget if previous else RetryBudget(),
        )
        info.configure_admission(self.admission.concurrency)
        info.retry_budget.share = self.retry_budget.share
        return info

    def configure_admission(self, concurrency: int) -> None:
        admission, earlier = self.admission, self.admission.loads
        admission.loads = {}
        for route in self.routes.routes if earlier else ():
            if route.key in earlier:
                self._keep_load(route, earlier[route.key])
        admission.configure(concurrency)

    def load_of(self, route: Route) -> RouteLoad:
        load, admission = route.load, self.admission
        if load is None or load.admission is not admission:  # hosts that are not listed share their routes
            load = route.load = admission.loads.get(route.key) or self._keep_load(route, RouteLoad(admission))
        return load

    def _keep_load(self, route: Route, load: RouteLoad) -> RouteLoad:
        policy = route.policy
        rank = PRIORITIES.index(policy.priority)
        self.admission.configure_route(load, policy.route_concurrency, rank, policy.observe)
        self.admission.loads[route.key] = load
        return load

    def tunnel_route(self) -> Route:
        """An outbound tunnel is opaque, so only `connect` and silence limit it."""
        policy = self.routes.default.policy
        return self.routes.default.but(
            timeout_s=self.connect_s + policy.timeout_s,
            idle_s=max(policy.idle_s, policy.timeout_s),
            stream=StreamMode.ALWAYS,
            stream_s=inf,
            inherit=False,
            detached_s=None,
        )
