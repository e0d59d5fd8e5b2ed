import pytest

from tests.support.lives import Life
from tests.support.settings import make_cluster, make_request

SPEED = "timeout_before_checking_execution_speed"


def capped(keys, target="/", spent_s=0.0, budget=None, method="POST", **headers):
    cluster, request = make_cluster(keys, []), make_request(f"{method} {target}", **headers)
    exchange = Life(cluster, request, 1234.5678, budget)
    exchange.deadline.upload_began()
    edits = exchange.send(1234.5678 + spent_s)
    query, fields = edits.query, [field for field in edits.fields if field[0] != b"X-Deadline-Ms"]
    return target + query.decode() + "".join(f" {name.decode()}={value.decode()}" for name, value in fields)


@pytest.mark.parametrize(
    ("keys", "target", "expected"),
    [
        ("timeout: 60m\nserver_cap: clickhouse", "/", f"/?max_execution_time=3605&{SPEED}=0"),
        ("server_cap: Prometheus", "/q?a=1", "/q?a=1&timeout=35s"),
        ("server_cap: prometheus", "/q?", "/q?timeout=35s"),
        ("server_cap: prometheus", "/q?%74imeout=2m", "/q?%74imeout=2m"),
        ("server_cap: prometheus\nstream: 1m\nupload: 10s", "/", "/?timeout=105s"),
        ("server_cap: prometheus\nmode: observe", "/", "/"),
        ("server_cap: prometheus\ndetached: 1h\nstream: true", "/", "/"),
        ("server_cap: {preset: prometheus, query: {timeout: 9s}}", "/", "/?timeout=35s"),
        ("server_cap: {preset: prometheus, query: {timeout: 9s}}\ndetached: 1h", "/", "/?timeout=9s"),
        (
            f"server_cap: {{preset: clickhouse, query: {{{SPEED}: 3}}}}",
            "/",
            f"/?max_execution_time=35&{SPEED}=3",
        ),
        (f"server_cap: {{preset: clickhouse, query: {{{SPEED}: null}}}}", "/", "/?max_execution_time=35"),
        ("server_cap: {query: {'a b': 'x&y=é'}}", "/", "/?a%20b=x%26y%3D%C3%A9"),
        ("server_cap: {headers: {X-Cap: '{ms} ms', X-B: {seconds}}}", "/", "/ X-B=35 X-Cap=35000 ms"),
    ],
)
def test_what_is_added(keys, target, expected):
    assert capped(keys, target) == expected


def test_it_follows_the_time_that_is_left_and_is_never_zero():
    keys = "server_cap: prometheus\ngrace: 0s"
    assert capped(keys, spent_s=10.2) == "/?timeout=20s"
    assert capped(keys, budget=b"1001") == "/?timeout=2s"
    assert capped(keys, spent_s=30) == "/?timeout=1s"


def test_a_header_that_the_caller_supplied_stands():
    assert capped("server_cap: {headers: {X-Cap: {ms}}}", x_cap="1") == "/"


@pytest.mark.parametrize(
    ("preset", "line", "is_capped"),
    [
        *[
            ("clickhouse", f"GET {path}", False)
            for path in ("/", "/ping", "/replicas_status?verbose=1", "/play")
        ],
        ("clickhouse", "HEAD /gateway/ping", False),
        *[("clickhouse", line, True) for line in ("GET /?query=x", "POST /", "GET /predefined")],
        *[("prometheus", f"GET {path}", False) for path in ("/-/ready", "/metrics", "/prom/api/v1/labels")],
        ("prometheus", "POST /api/v1/write", False),
        *[
            ("prometheus", line, True)
            for line in ("GET /api/v1/query?query=up", "POST /p/api/v1/query_range")
        ],
    ],
)
def test_a_preset_caps_only_what_can_be_a_query(preset, line, is_capped):
    method, target = line.split()
    keys = f"server_cap: {{preset: {preset}, query: {{own: 1}}}}"
    assert (capped(keys, target, method=method) != target) is is_capped
