import json
import re

import pytest

from tests.support.process import ANY_PORTS, sidecar_command
from tests.support.wire import reply

CONFIG = """\
service: orders
upstream: ${SERVICE:-http://127.0.0.1:8000}
margin: 50ms
routes:
  GET /orders/{id}: 80s
  /orders/*: 90s
  POST /graphql X-Operation=Export:
    name: export
    timeout: 1m
    stream: 30m
  PUT /files: {timeout: 100s, upload: 10m}
  /events: {stream: true}
  /watched: {mode: observe}
  /fixed: {inherit: false}
outbound:
  listen: 0
  timeout: 100s
  dependencies:
    db:
      upstream: ${SERVICE:-http://db.example:8123}
      listen: ${DB_PORT:-8810}
      connect: 1s
      server_cap: clickhouse
      routes:
        POST /?job=backfill: {detached: 6h}
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "s.yaml").write_text(CONFIG)
    return tmp_path / "s.yaml"


def explain(config, line, *headers, **variables):
    options = [word for header in headers for word in ("-H", header)]
    result = sidecar_command("explain", "--config", config, *line.split(), *options, "--json", **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("line", "headers", "expected"),
    [
        ("GET /orders/7", [], ("orders", "GET /orders/{id}", 80_000, "route")),
        ("head /a/../orders//7/?x=1#y", [], ("orders", "GET /orders/{id}", 80_000, "route")),
        ("GET /orders/7", ["x-deadline-ms:250"], ("orders", "GET /orders/{id}", 250, "caller")),
        ("POST /graphql", ["X-Operation: Export"], ("orders", "export", 60_000, "route")),
        ("POST /graphql", [], ("orders", "default", 30_000, "default")),
        ("GET http://localhost:8800/orders", [], ("orders", "/orders/*", 90_000, "route")),
        ("GET http://orders/orders", [], ("orders", "/orders/*", 90_000, "route")),
        ("POST http://db?job=backfill", [], ("db", "POST /?job=backfill", 100_000, "default")),
        ("GET http://db.example:8123/", [], ("db", "default", 100_000, "default")),
        ("POST http://127.0.0.1:8810?job=backfill", [], ("db", "POST /?job=backfill", 100_000, "default")),
        ("GET https://elsewhere.example/orders/7", [], ("other", "default", 100_000, "default")),
    ],
)
def test_route_and_limit(config, line, headers, expected):
    found = explain(config, line, *headers)
    assert (found["upstream"], found["route"], found["limit_ms"], found["limit_source"]) == expected


def test_each_setting_names_its_source(config):
    def sources(line, **variables):
        settings = explain(config, line, **variables)["settings"]
        return {key: each["source"].removeprefix(f"{config}:") for key, each in settings.items()}

    assert sources("GET /orders/7").items() >= {"timeout": "5", "margin": "3", "grace": "default"}.items()
    assert (
        sources("GET /events", SIDECAR_TIMEOUT="1s").items()
        >= {"timeout": "SIDECAR_TIMEOUT", "stream": "12"}.items()
    )
    assert (
        sources("POST http://db/?job=backfill").items()
        >= {
            "timeout": "17",
            "margin": "default",
            "connect": "22",
            "server_cap": "23",
            "detached": "25",
        }.items()
    )


def test_a_sampled_trace_goes_on_from_a_span_of_the_sidecars(config):
    config.write_text(CONFIG + "tracing: {endpoint: 'http://collector.example:4318'}\n")
    trace = "00-0af7651916cd43dd8448eb211c80319c"
    for flags, span in [("01", "<random>"), ("00", "b7ad6b7169203331")]:
        found = explain(config, "GET /orders/7", f"traceparent: {trace}-b7ad6b7169203331-{flags}")
        assert dict(found["forwarded"]["headers"])["traceparent"] == f"{trace}-{span}-{flags}"


def test_the_text_for_people(config):
    text = sidecar_command("explain", "GET", "/orders/7", "--config", config).stdout
    for line in [f"GET /orders/{{id}}  {config}:5", "more specific than /orders/*", "X-Deadline-Ms: 79950"]:
        assert line in text


def test_an_rpc_with_no_route_is_a_stream(config):
    found = explain(config, "POST /shop.Stock/Watch", "Content-Type: application/grpc", "grpc-timeout: 0m")
    assert (found["settings"]["stream"]["value"], found["refused"]["grpc_status"]) == (True, 4)


def test_refusals_and_tunnels(config):
    for value, refusal in [("0", (504, "deadline_expired")), ("soon", (400, "bad_request"))]:
        found = explain(config, "GET /orders/7", f"X-Deadline-Ms: {value}")
        assert (found["refused"]["status"], found["refused"]["cause"], found["forwarded"]) == (*refusal, None)
    found = explain(config, "CONNECT db.example:8123")
    assert (found["tunnel"], found["upstream"]) == (True, "db")


REQUESTS = [
    ("GET /orders/7?a=%20", "Accept: */*", "Connection: x-hop", "X-Hop: 1", "baggage: a=1"),
    ("GET /orders/7", "grpc-timeout: 50S", "X-Forwarded-For: 10.0.0.1", "X-Request-Id: mine"),
    ("POST /graphql", "X-Operation: Export"),
    ("PUT /files", "Content-Length: 5"),
    ("GET /events",),
    ("GET /events", "X-Deadline-Ms: 700000"),
    ("GET /watched", "X-Deadline-Ms: 0"),
    ("GET /fixed", "X-Deadline-Ms: 5"),
    ("POST http://db/?query=1", "Proxy-Authorization: a"),
    ("POST http://db/?job=backfill",),
]


def test_what_it_says_is_forwarded_is_what_the_real_proxy_forwards(config, launch, service):
    variables = {"SERVICE": service.url, "DB_PORT": "0"}
    sidecar = launch("run", "--config", config, *ANY_PORTS, variables=variables)
    for line, *headers in REQUESTS:
        said = explain(config, line, "Host: test", *headers, **variables)["forwarded"]
        port = sidecar.outbound_port if "://" in line else sidecar.port
        sidecar.connect(port).send("\r\n".join([f"{line} HTTP/1.1", "Host: test", *headers, "", ""]).encode())
        upstream = service.accept()
        real = re.sub(r"[0-9a-f]{32}", "<random>", "\n".join(upstream.read_head().lines))
        upstream.send(reply(b"", "Connection: close"))
        lines = [f"{said['method']} {said['target']} HTTP/1.1", *map(": ".join, said["headers"])]
        expected = re.split(r"([0-9]+)", "\n".join(lines).replace("<the caller's address>", "127.0.0.1"))
        real = re.split(r"([0-9]+)", real)
        assert real[::2] == expected[::2]
        # The real clock runs, so a budget may be less by the time that has passed.
        assert all(0.95 * int(b) <= int(a) <= int(b) for a, b in zip(real[1::2], expected[1::2], strict=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["GET", "orders/7"], "neither a path nor a URL"),
        (["GET", "http://[x/"], "neither a path nor a URL"),
        (["GET", "http://localhost:port/"], "neither a path nor a URL"),
        (["/orders/7", "GET"], "write the method first"),
        (["GET", "/a b"], "write %20"),
        (["GET", "/", "-H", "X-A=1"], "write -H 'Name: value'"),
        (["GET", "/", "-H", "Content-Length: x"], "refuse this request as malformed"),
    ],
)
def test_a_mistake_is_one_line(config, arguments, message):
    result = sidecar_command("explain", "--config", config, *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_the_nearest_concurrency_is_the_one_shown(config):
    config.write_text(
        "upstream: http://127.0.0.1:8000\nroutes:\n  /a: 1s\n  /b: {concurrency: 2, priority: low}"
    )
    usual, own = (explain(config, line)["settings"] for line in ("GET /a", "GET /b"))
    assert (usual["concurrency"], usual["priority"]["value"]) == (
        {"value": "auto", "source": "default"},
        "normal",
    )
    assert (own["concurrency"], own["priority"]["value"]) == ({"value": 2, "source": f"{config}:4"}, "low")
    assert "/b  (2 at once, low priority)" in sidecar_command("check", config).stdout


def test_fair_by_and_the_grace_of_a_fixed_concurrency_are_shown(config):
    config.write_text("upstream: http://127.0.0.1:8000\nfair_by: X-Tenant\nroutes: {/b: {concurrency: 2}}")
    usual, fixed = (explain(config, line)["settings"] for line in ("GET /a", "GET /b"))
    assert usual["fair_by"] == {"value": "X-Tenant", "source": f"{config}:2"}
    assert (usual["grace"]["value"], fixed["grace"]) == ("5s", {"value": "5m", "source": "idle"})
    assert "(fair by X-Tenant)" in sidecar_command("check", config).stdout
