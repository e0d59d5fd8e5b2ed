from sidecar.core.lifecycle.stats_registry import MOST_RETIRED_ROUTES, StatsRegistry
from tests.support.settings import make_cluster


def adopt(stats, routes):
    cluster = make_cluster(f"routes: {{{routes}}}", [])
    stats.adopt([("inbound", "orders", cluster.routes)])
    return {route.key: route.counts for route in cluster.routes.routes}


def test_a_route_keeps_its_counts_even_if_it_goes_and_comes_back():
    stats = StatsRegistry()
    counts = adopt(stats, "/a: 1s")["/a"]
    adopt(stats, "/b: 1s")
    assert counts.timeout_s is None
    assert adopt(stats, "/a: 2s")["/a"] is counts
    assert counts.timeout_s == 2


def test_routes_with_one_name_share_one_series():
    counts = adopt(StatsRegistry(), "/a: {name: n, timeout: 1s}, /b: {name: n, timeout: 2s}")
    assert counts["/a"] is counts["/b"]


def test_retired_routes_are_capped():
    stats = StatsRegistry()
    for turn in range(4):
        adopt(stats, ", ".join(f"/{turn}/{n}: 1s" for n in range(500)))
    assert len(stats.routes) == MOST_RETIRED_ROUTES + 501
