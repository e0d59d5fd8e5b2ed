from sidecar.core.ledger import MOST_RETIRED_ROUTES, Ledger
from tests.support.settings import make_lane


def adopt(ledger, routes):
    lane = make_lane(f"routes: {{{routes}}}", [])
    ledger.adopt([lane])
    return {route.key: route.counts for route in lane.routes.routes}


def test_a_route_keeps_its_counts_even_if_it_goes_and_comes_back():
    ledger = Ledger()
    counts = adopt(ledger, "/a: 1s")["/a"]
    adopt(ledger, "/b: 1s")
    assert counts.timeout_s is None
    assert adopt(ledger, "/a: 2s")["/a"] is counts
    assert counts.timeout_s == 2


def test_routes_with_one_name_share_one_series():
    counts = adopt(Ledger(), "/a: {name: n, timeout: 1s}, /b: {name: n, timeout: 2s}")
    assert counts["/a"] is counts["/b"]


def test_retired_routes_are_capped():
    ledger = Ledger()
    for turn in range(4):
        adopt(ledger, ", ".join(f"/{turn}/{n}: 1s" for n in range(500)))
    assert len(ledger.routes) == MOST_RETIRED_ROUTES + 501
