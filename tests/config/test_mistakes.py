"""Every mistake gets its file, line and key, and what to write."""

import pytest

from sidecar.config.errors import ConfigError
from tests.support.settings import UPSTREAM, parse


def errors(text, environ=None, **flags):
    with pytest.raises(ConfigError) as caught:
        parse(text, environ, **flags)
    return caught.value.lines


@pytest.mark.parametrize(
    ("text", "place", "advice"),
    [
        ("timeout: 30", "2: timeout", "write 30s or 30ms"),
        ("timeout: 1:30", "2: timeout", "like 250ms"),
        ("timeout: 0s", "2: timeout", "above zero"),
        ("timeout: off", "2: timeout", "above zero"),
        ("timeout:", "2: timeout", "write one after the colon"),
        ("timeout: [1s]", "2: timeout", "write one value"),
        ("timeout: ${NOPE}", "2: timeout", "write ${NOPE:-default}"),
        ("timeout: ${T:30s}", "2: timeout", "${NAME:-default}"),
        ("timout: 1s", "2: timout", "write timeout"),
        ("zzz: 1", "2: zzz", "write one of"),
        ("timeout: 1s\nTimeout: 2s", "3: Timeout", "repeats line 2"),
        ("inherit: maybe", "2: inherit", "neither true nor false"),
        ("connect_from: pod", "2: connect_from", "auto or loopback"),
        ("cors_origins: shop.example", "2: cors_origins > 1", "write https://shop.example"),
        ("cors_origins: [http://a.example:81/cart]", "2: cors_origins > 1", "write http://a.example:81"),
        ("cors_origins: ['https://*.example']", "2: cors_origins > 1", "each origin by itself"),
        (
            "cors_origins: https://a.example, https://b.example",
            "2: cors_origins > 1",
            "each origin by itself",
        ),
        ("fair_by: X Tenant", "2: fair_by", "write one, like X-Tenant"),
        ("fair_by: 'X-Tenant: a'", "2: fair_by", "not the name of a header"),
        ("concurrency: 0", "2: concurrency", "write auto, none or a whole number"),
        ("routes: {/a: {concurrency: auto}}", "2: routes > /a > concurrency", "beside `routes`"),
        ("routes: {/a: {priority: 1}}", "2: routes > /a > priority", "high or normal or low"),
        ("retry: 3", "2: retry", "like {tries: 3}"),
        ("retry: always", "2: retry", "neither true nor false"),
        ("retry: {tries: 0}", "2: retry > tries", "from 1 to 10"),
        ("retry: {attempts: 2}", "2: retry > attempts", "statuses, tries"),
        ("retry: {statuses: [502, 5xx]}", "2: retry > statuses > 2", "like [502, 503]"),
        ("retry: {statuses: 502 503}", "2: retry > statuses > 1", "like [502, 503]"),
        ("retry: {statuses: [14]}", "2: retry > statuses > 1", "HTTP statuses"),
        ("hedge: 50", "2: hedge", "write 50s or 50ms"),
        ("hedge: 0ms", "2: hedge", "every request twice"),
        ("hedge: p95", "2: hedge", "auto, none, or a duration"),
        ("retry_budget: 0.1", "2: retry_budget", "like 10%"),
        ("retry_budget: 10", "2: retry_budget", "like 10%"),
        ("routes: {/a: {retry_budget: 5%}}", "2: routes > /a > retry_budget", "unknown key"),
        ("limits: {memory: 128}", "2: limits > memory", "like 128MiB"),
        ("limits: {memory: 50%}", "2: limits > memory", "at least 64MiB"),
        ("mode: watch", "2: mode", "enforce or observe"),
        ("stream: 5", "2: stream", "write 5s"),
        ("stream: often", "2: stream", "auto, true, false"),
        ('service: "a\\r\\nb: c"', "2: service", "printable"),
        ("listen: 99999", "2: listen", "like 8800"),
        ("listen: 8000", "1: upstream", "own `listen` address"),
        ("listen: 0.0.0.0:8000", "1: upstream", "own `listen` address"),
        ("admin: localhost:8000", "1: upstream", "own `admin` address"),
        ("admin: 8800", "2: admin", "different ports"),
        ("GET /a: 1s", "2: GET /a", "under `routes:`"),
        ("routes:\n  - /a: 1s", "2: routes", "no dashes"),
        ("routes:\n  /a:1s", "2: routes", "space after :"),
        ("routes:\n  /a:", "3: routes > /a", "write one after the colon"),
        ("routes:\n  /a: 1s\n  /a: 2s", "4: routes > /a", "repeats line 3"),
        ("routes:\n  /{a}: 1s\n  /{b}/: 2s", "4: routes > /{b}/", "the same as /{a}"),
        ("routes:\n  /a/:id: 1s", "3: routes > /a/:id", "write /a/{id}"),
        ("routes:\n  /a: 1s\n  timeout: 1s", "4: routes > timeout", "under its route"),
        ("routes:\n  /a:\n    connect: 1s", "4: routes > /a > connect", "write one of"),
        ("routes:\n  /a: {name: default}", "3: routes > /a > name", "write another"),
        ("limits:\n  watches: many", "3: limits > watches", "whole number"),
        ("limits:\n  watches: 1.5", "3: limits > watches", "whole number"),
        ("limits:\n  head_size: 64", "3: limits > head_size", "from 1KiB"),
        ("tls: {verify: false}", "2: tls", "write https://"),
        ("deadline_headers:\n  read: [X-Mine]", "3: deadline_headers > read > 1", "{name: X-Mine, unit: ms}"),
        ("deadline_headers:\n  write: [{name: X-Mine}]", "3: deadline_headers > write > 1", "both keys"),
        ("deadline_headers:\n  read: [Host]", "3: deadline_headers > read > 1", "cannot carry"),
        (
            "deadline_headers:\n  read: [{name: grpc-timeout, unit: s}]",
            "3: deadline_headers",
            "only its name",
        ),
        ("routes:\n\t/a: 1s", "3", "spaces, not tabs"),
        ("timeout:1s\nadmin: 1", "2", "space after the colon"),
        ("routes: {/a/{id}: 1s}", "2", "put quotes"),
        ('service: "a\nadmin: 1', "2", "close the quote"),
        ("timeout: *nope", "2", "define &name"),
        ("routes:\n\u00a0\u00a0/a: 1s", "3", "no-break space"),
        ("service:\u00a0a\nadmin: 1", "2", "no-break space"),
        ("```yaml\nadmin: 1\n```", "2", "remove the ```"),
        ("---\nadmin: 1", "3", "keep one"),
        ("x-deep: " + "[" * 100_000, "2", "nest"),
        ("x-deep:\n" + "- " * 400_000, "3", "nest"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake(text, place, advice):
    (line,) = errors(UPSTREAM + text)
    assert line.startswith(f"s.yaml:{place}")
    assert advice in line


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (b"", "empty"),
        (b"# only a comment\n", "empty"),
        (b"just words", "`key: value`"),
        (b"service: x", "use --upstream"),
        (b"service: caf\xe9\n", "UTF-8"),
        (b"apiVersion: v1\nkind: ConfigMap", "inside its `data`"),
        (b"upstream: localhost:8000", "write http://localhost:8000"),
        (b"upstream: 8000", "write http://127.0.0.1:8000"),
        (b"upstream: http://app/api", "write http://app"),
        (b"upstream: http://app:port", "write http://host:port"),
        (b"upstream: ftp://app", "write http://host:port"),
        (b"upstream: unix:app.sock", "a whole path"),
        (b"upstream: https://app\ntls: {ca_file: /no/such/file}", "cannot read /no/such/file"),
        (b"upstream: https://app\ntls: {ca_file: %s}" % __file__.encode(), "give a PEM file"),
    ],
)
def test_a_file_that_cannot_work(data, advice):
    (line,) = errors(data)
    assert line.startswith("s.yaml:")
    assert advice in line


def test_a_password_is_not_repeated():
    assert "hunter2" not in errors("upstream: http://me:hunter2@app")[0]


def test_all_mistakes_come_at_once_in_order():
    lines = errors(
        "timeout: 5\nroutes:\n  /:id: 1s\n  /b:\n    grace: 1\n    nope: 1\n",
        {"SIDECAR_LISTEN": "x"},
        admin="y",
    )
    places = [line.split(": ")[0] for line in lines]
    assert places == ["SIDECAR_LISTEN", "--admin", "s.yaml:1", "s.yaml:1", "s.yaml:3", "s.yaml:5", "s.yaml:6"]


def test_aliases_cannot_blow_a_file_up():
    keys = "".join(f"  k{n}: 1\n" for n in range(1000))
    routes = "".join(f"  /r{n}: *big\n" for n in range(1000))
    assert "over 200000 keys" in errors(f"{UPSTREAM}x-big: &big\n{keys}routes:\n{routes}")[0]


def test_a_map_that_merges_itself_is_harmless():
    assert parse(UPSTREAM + "limits: &a {<<: *a, watches: 1}").limits.watches == 1
