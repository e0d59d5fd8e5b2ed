"""What `outbound` inherits, which names lead where, and its mistakes."""

import pytest

from sidecar.config.errors import ConfigError
from sidecar.core.network import Address
from tests.support.settings import UPSTREAM, parse


def test_outbound_takes_only_the_mode_and_the_headers_from_the_top():
    settings = parse(
        UPSTREAM
        + """
timeout: 1s
grace: 1s
connect: 1s
mode: observe
deadline_headers: {read: [{name: X-T, unit: s}]}
outbound:
  margin: 5ms
  keepalive: 9s
  dependencies:
    db: {upstream: "http://db", timeout: 2s, deadline_headers: {write: X-T}, routes: {/a: {mode: enforce}}}
"""
    )
    db, other = settings.outbound.dependencies["db"], settings.outbound.other
    policies = [route.policy for route in [*db.routes.routes, other.routes.default]]
    assert [(p.timeout_s, p.grace_s, p.margin_s, p.mode) for p in policies] == [
        (2, 5, 0.005, "enforce"),
        (2, 5, 0.005, "observe"),
        (25, 5, 0.005, "observe"),
    ]
    assert (db.upstream.connect_s, db.upstream.keepalive_s) == (5, 9)
    assert (db.deadline_headers.names, other.deadline_headers.names) == (
        (b"x-t",),
        (b"x-t", b"x-deadline-ms"),
    )
    assert settings.outbound.listen == Address("127.0.0.1", 8801)


def test_which_host_and_port_names_which_dependency():
    hosts = parse("""
        outbound:
          dependencies:
            Pay: {upstream: "https://pay.test", hosts: ["[::1]:81", Billing]}
            slow: {upstream: "http://db:8123", timeout: 1h}
            fast: {upstream: "http://db:8123", timeout: 1s}
    """).outbound.hosts
    assert {str(host): name for host, name in hosts.items()} == {
        **dict.fromkeys(["pay:80", "pay:443", "pay.test:80", "pay.test:443"], "Pay"),
        **dict.fromkeys(["[::1]:81", "billing:80", "billing:443"], "Pay"),
        **dict.fromkeys(["db:8123", "slow:80", "slow:8123"], "slow"),
        **dict.fromkeys(["fast:80", "fast:8123"], "fast"),
    }


def test_a_service_may_call_itself_through_its_own_sidecar():
    settings = parse(UPSTREAM + "outbound: {dependencies: {me: {upstream: 'http://127.0.0.1:8800'}}}")
    assert [cluster.name for cluster in settings.clusters] == ["service", "me", "other"]


@pytest.mark.parametrize(
    ("text", "key", "advice"),
    [
        ("outbound: {listen: '192.0.2.1:8801'}", "outbound > listen", "write only the port, 8801"),
        ("outbound: {listen: 8000}", "upstream", "own `outbound.listen` address"),
        ("outbound: {listen: 8802}", "outbound > listen", "different ports"),
        ("outbound: {link_by: cookie}", "outbound > link_by > 1", "request_id or trace_id"),
        ("outbound: {routes: {/a: 1s}}", "outbound > routes", "unknown key"),
        ("outbound: {dependencies: {db: {timeout: 1s}}}", "db", "write `upstream: http://db`"),
        ("outbound: {dependencies: {db: 'http://db'}}", "db", "indented `key: value` lines"),
        ("outbound: {dependencies: {other: {upstream: 'http://a'}}}", "other", "another name"),
        ("outbound: {dependencies: {a: {upstream: 'http://localhost:8801'}}}", "a > upstream", "own"),
        (
            "outbound: {dependencies: {a: {upstream: 'http://a', hosts: 'http://b'}}}",
            "hosts > 1",
            "db.internal",
        ),
        (
            "outbound: {dependencies: {a: &a {upstream: 'http://a', hosts: 'c:1'}, b: *a}}",
            "hosts",
            "a lists c",
        ),
        ("detached: true", "detached", "like 6h"),
        ("server_cap: mysql", "server_cap", "clickhouse or prometheus"),
        ("server_cap: {query: {t: '{secs}'}}", "query > t", "write {seconds} or {ms}"),
        ('server_cap: {headers: {A: "1\\r\\nB: 2"}}', "headers > A", "one line"),
        ("server_cap: {headers: {x-deadline-ms: 1}}", "x-deadline-ms", "already sends"),
        ("server_cap: {headers: {Content-Length: 1}}", "Content-Length", "name of a header"),
        ("server_cap: clickhouse\nroutes: {/a: {stream: true}}", "/a > stream", "like `stream: 60m`"),
        ("stream: true\nroutes: {/a: {server_cap: prometheus}}", "/a > server_cap", "like `stream: 60m`"),
    ],
)
def test_a_mistake_names_its_key_and_the_fix(text, key, advice):
    with pytest.raises(ConfigError) as caught:
        parse(UPSTREAM + text)
    (line,) = caught.value.lines
    assert f"{key}: " in line
    assert advice in line


def test_routes_with_no_upstream_are_not_taken_for_a_worker():
    with pytest.raises(ConfigError, match="upstream: none is given"):
        parse("outbound: {}\nroutes: {/a: 1s}")
