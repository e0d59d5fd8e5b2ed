"""Files as people save them mean what they say."""

import json
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import yaml
from msgspec import structs

from sidecar.config.schema import json_schema
from sidecar.config.source import Source
from sidecar.core.network import Address, Endpoint
from sidecar.core.routing.policy import Policy, StreamMode
from tests.support.settings import UPSTREAM, parse

ROOT = Path(__file__).parents[2]
SAMPLES = sorted((ROOT / "config").glob("*.yaml"))

CLEAN = """\
service: orders
upstream: http://127.0.0.1:8000
access_log: true
limits:
  watches: 3600000
routes:
  GET /orders/{id}: 800ms
  /exports/*:
    timeout: 60m
    stream: true
    inherit: false
"""
FROM_HELM = """\
---
# Source: chart/templates/config.yaml
access_log: "true"
drain: {}
limits:
  watches: 3.6e+06
routes:
  /exports/*:
    grace: null
    inherit: false
    stream: true
    timeout: 60m
  /removed: null
  ? GET /orders/{id}
  : 800ms
service: orders
tls: null
upstream: http://127.0.0.1:8000
"""
WITH_ANCHORS = """\
x-base: &base {timeout: 1s, inherit: false, stream: false}
x-long: &long {<<: *base, timeout: 60m}
<<: {service: orders, upstream: "http://127.0.0.1:8000"}
access_log: &yes true
limits: {watches: 3_600_000}
routes:
  GET /orders/{id}: 800ms
  /exports/*:
    stream: *yes
    <<: [*long, *base]
"""
VARIANTS = {
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "quotes": CLEAN.replace("800ms", '"800ms"')
    .replace("true", "'true'")
    .replace("/exports/*", "'/exports/*'"),
    "letter case": CLEAN.replace("true", "YES").replace("false", "Off").replace("ms", " MS"),
    "case of keys": CLEAN.replace("timeout", "Timeout")
    .replace("access_log", "accessLog")
    .replace("http", "HTTP"),
    "stray space": CLEAN.replace("\n", " \t\n\n").replace("GET /", "GET   /").rstrip(),
    "separators": f"---\n{CLEAN}...\n---\n",
    "block scalar": CLEAN.replace("60m", ">\n      60m"),
    "JSON": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "Helm": FROM_HELM,
    "anchors": WITH_ANCHORS,
}


def meaning(settings):
    cluster = settings.inbound
    inbound = SimpleNamespace(
        routes={route.label: route.policy for route in cluster.routes.routes},
        others=(cluster.name, cluster.upstream, cluster.listen, cluster.deadline_headers.names),
    )
    return structs.replace(settings, inbound=inbound, digest="")


def test_a_clean_file():
    settings = meaning(parse(CLEAN))
    assert (settings.service, settings.access_log, settings.limits.watches) == ("orders", True, 3_600_000)
    assert settings.inbound.routes == {
        "GET /orders/{id}": Policy(timeout_s=0.8, timeout_source="route"),
        "/exports/*": Policy(timeout_s=3600, stream=StreamMode.ALWAYS, inherit=False, timeout_source="route"),
        "default": Policy(timeout_s=30),
    }


@pytest.mark.parametrize("name", VARIANTS)
def test_a_file_as_people_save_it_means_the_same(name):
    assert meaning(parse(VARIANTS[name])) == meaning(parse(CLEAN))


def test_the_nearest_policy_key_wins():
    settings = parse(UPSTREAM + "timeout: 5s\nstream: 1m\ngrace: 1s\nroutes: {/a: {stream: auto, grace: 0s}}")
    route, default = (route.policy for route in settings.inbound.routes.routes)
    assert route == Policy(timeout_s=5, grace_s=0, sets_grace=True)
    assert default == Policy(timeout_s=5, grace_s=1, sets_grace=True, stream=StreamMode.ALWAYS, stream_s=60)


def test_flag_over_environment_over_file():
    def timeout_s(environ, **flags):
        return parse(UPSTREAM + "timeout: 1s", environ, **flags).inbound.routes.default.policy.timeout_s

    assert timeout_s({"SIDECAR_TIMEOUT": "", "SIDECAR_PORT": "tcp://192.0.2.1:80"}) == 1
    assert timeout_s({"SIDECAR_TIMEOUT": "2s"}) == 2
    assert timeout_s({"SIDECAR_TIMEOUT": "2s"}, timeout="3s") == 3


@pytest.mark.parametrize(("environ", "seconds"), [({}, 60), ({"T": ""}, 60), ({"T": "5"}, 5)])
def test_variables_in_values(environ, seconds):
    assert parse(UPSTREAM + "timeout: ${T:-60}s", environ).inbound.routes.default.policy.timeout_s == seconds


def test_a_name_may_be_any_text():
    name = "caf\u00e9 \U0001f469\u200d\U0001f4bb"
    assert parse(f"{UPSTREAM}service: {name}").service == name


def test_a_variable_is_only_ever_text():
    assert parse(UPSTREAM + "service: ${S}", {"S": "a: ${B} #c"}).service == "a: ${B} #c"


@pytest.mark.parametrize(
    ("text", "bind", "address"),
    [
        ("9000", None, Address("127.0.0.1", 9000)),
        (":9000", None, Address("127.0.0.1", 9000)),
        ("9000", "*", Address("*", 9000)),
        ("0.0.0.0:9000", "::1", Address("0.0.0.0", 9000)),
        ("'[::1]:9000'", None, Address("::1", 9000)),
    ],
)
def test_listen_addresses(text, bind, address):
    assert parse(f"{UPSTREAM}listen: {text}", {"SIDECAR_BIND": bind or ""}).inbound.listen == address


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [
        ("http://App_1/", Endpoint(Address("app_1", 80))),
        ("https://app.test", Endpoint(Address("app.test", 443), secure=True)),
        ("http://[::1]:81", Endpoint(Address("::1", 81))),
        ("unix:/run/a.sock", Endpoint("/run/a.sock")),
        ("unix:///run/a.sock", Endpoint("/run/a.sock")),
    ],
)
def test_upstreams(text, endpoint):
    assert parse(f"upstream: {text}").inbound.upstream.endpoint == endpoint


def test_the_full_sample_states_the_defaults():
    source = Source(str(ROOT / "config" / "full.yaml"), {}, {})
    full, bare = meaning(source.parse(source.read())), meaning(parse(UPSTREAM + "service: orders"))
    full.inbound.routes = {"default": full.inbound.routes["default"]}
    assert structs.replace(full, outbound=None, tracing=None) == bare


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_the_schema_accepts_the_samples(sample):
    jsonschema.validate(yaml.safe_load(sample.read_text()), json_schema())


@pytest.mark.parametrize(
    "text", ["timeout: 30", "timout: 1s", "routes: {/a: {stream: often}}", "limits: {watches: -1}"]
)
def test_the_schema_refuses_mistakes(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), json_schema())
