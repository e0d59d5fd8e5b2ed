"""The admin port's JSON."""

import pytest

from tests.support.wire import eventually, request


@pytest.mark.parametrize("path", ["/status", "/routes"])
def test_a_long_answer_comes_in_many_pieces(start, path):
    sidecar = start("routes:\n" + "".join(f"  /r{number}: 1s\n" for number in range(5000)))
    wire = sidecar.connect(sidecar.admin_port).send(request(f"GET {path}"))
    wire.read_head()
    assert int(wire.read_until(b"\r\n"), 16) < len(sidecar.admin(path).body) / 4
    assert len(sidecar.admin(path).json["routes"]) == 5001


def test_the_newest_timeouts_can_be_asked_for(start):
    sidecar = start()
    for number in range(3):
        sidecar.ask(f"GET /{number}", "X-Deadline-Ms: 0")
    records = eventually(lambda: sidecar.admin("/requests?timeouts=2").json["requests"])
    assert [record["path"] for record in records] == ["/2", "/1"]
    assert sidecar.admin("/requests?timeouts=-1").status == 400


def test_the_overview_does_not_grow_with_the_routes(start):
    sidecar = start("routes:\n" + "".join(f"  /r{number}: 1s\n" for number in range(5000)))
    wire = sidecar.connect()
    for number in range(0, 5000, 5):
        assert wire.send(request(f"GET /r{number}", "X-Deadline-Ms: 0")).read_message().status == 504
    overview = sidecar.admin("/overview")
    assert len(overview.body) < 30_000 and overview.json["failing"]["upstreams"][0]["count"] == 1000
    assert len(sidecar.admin("/overview?rows=9999").json["routes"]) == 1000


@pytest.mark.parametrize(
    ("query", "status"),
    [("rows=-1", 400), ("rows=", 400), ("rows=0", 200), (f"filter={'x' * 501}", 400)]
    + [(f"filter={text}", 200) for text in ("%FF+/%FF", "http://[", "/..%00", "a+b+/c")],
)
def test_the_overview_takes_or_refuses_any_query(pair, query, status):
    assert pair[0].admin(f"/overview?{query}").status == status


def test_a_mesh_is_not_local(start):
    sidecar = start()
    sidecar.ask("GET /private-path", "X-Deadline-Ms: 0")
    assert b"private-" in sidecar.admin("/overview").body
    wire = sidecar.connect(sidecar.admin_port, source="127.0.0.6")
    assert b"private-" not in wire.send(request("GET /overview")).read_message().body


def test_other_paths_and_methods_are_refused(pair):
    sidecar, _ = pair
    asked = [("/nothing", "GET"), ("/requests/", "GET"), ("/metrics", "POST"), ("/healthz?a=b", "GET")]
    assert [sidecar.admin(*each).status for each in asked] == [404, 404, 405, 200]
