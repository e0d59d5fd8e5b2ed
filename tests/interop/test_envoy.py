"""Behind a real Envoy, the sidecar cuts nothing that Envoy would let through. Two stand in a row, so that the
header which the first forwards is judged too."""

import json
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.interop.servers import serving
from tests.support.callers import CALLERS
from tests.support.upstreams import Upstream
from tests.support.wire import connect, eventually, free_port

pytestmark = pytest.mark.skipif(not find_spec("envoy"), reason="Envoy is not installed")

EXTENSIONS = "type.googleapis.com/envoy.extensions"
ROUTES = "routes: {/upload: {upload: 10m}, /try/download: {stream: 60m}}"


def envoy_config(port, upstream_port):
    def address(port):
        return {"socket_address": {"address": "127.0.0.1", "port_value": port}}

    actions = {"/try/": {"timeout": "0s", "retry_policy": {"per_try_timeout": "1s"}}, "/": {"timeout": "1s"}}
    routes = [
        {"match": {"prefix": path}, "route": {"cluster": "s", **keys}} for path, keys in actions.items()
    ]
    manager = {
        "@type": f"{EXTENSIONS}.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "edge",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
        "http_filters": [
            {"name": "r", "typed_config": {"@type": f"{EXTENSIONS}.filters.http.router.v3.Router"}}
        ],
    }
    options = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
    same_protocol = {"use_downstream_protocol_config": {"http2_protocol_options": {}}}
    endpoints = [{"lb_endpoints": [{"endpoint": {"address": address(upstream_port)}}]}]
    cluster = {
        "name": "s",
        "load_assignment": {"cluster_name": "s", "endpoints": endpoints},
        "typed_extension_protocol_options": {
            options: {"@type": f"type.googleapis.com/{options}", **same_protocol}
        },
    }
    listener = {
        "address": address(port),
        "filter_chains": [{"filters": [{"name": "h", "typed_config": manager}]}],
    }
    return json.dumps({"static_resources": {"listeners": [listener], "clusters": [cluster]}})


@pytest.fixture(params=CALLERS)
def edge(request, start, tmp_path):
    """A caller of Envoy, with the `upstream` and the `outer` sidecar."""
    upstream, port = Upstream(request.param), free_port()
    outer = start(ROUTES, start(ROUTES, upstream.url).url)
    (tmp_path / "envoy.json").write_text(envoy_config(port, outer.port))
    envoy = Path(find_spec("envoy").submodule_search_locations[0], "_bin", "envoy")
    with serving([envoy, "-c", "envoy.json", "--concurrency", 1, "--disable-hot-restart"], port, tmp_path):
        caller = CALLERS[request.param](lambda: connect(port))
        caller.upstream, caller.outer = upstream, outer
        yield caller
    upstream.close()


def test_uploads_conversations_and_downloads_outlast_envoys_timeout(edge):
    def begin(*arguments, **keywords):
        call, received = edge.request(*arguments, **keywords), edge.upstream.take()
        assert 0 < int(received.fields["x-envoy-expected-rq-timeout-ms"]) <= 1000
        return call, received

    upload = begin("POST /upload", body=b"x", end=False)
    duplex = begin("POST /t.S/Duplex", {"content-type": "application/grpc"}, b"x", end=False)
    downloads = [begin("GET /try/download"), begin("GET /try/unlisted")]
    for _, received in (duplex, *downloads):
        received.head()
    for turn in range(5):
        time.sleep(0.4)
        for call, _ in (upload, duplex):
            call.send(b"x", end=turn == 4)
        for _, received in (duplex, *downloads):
            received.data(b"x")
    upload[1].answer(upload[1].read_body()[1:])
    for _, received in (duplex, *downloads):
        received.read_body()
        received.data(b"", end=True)
    replies = [call.result() for call, _ in (upload, duplex, *downloads)]
    assert [(reply.status, reply.whole, reply.body) for reply in replies] == [(200, True, b"x" * 5)] * 4


def test_a_stuck_service_is_a_timeout_and_never_a_caller_that_has_gone(edge):
    assert edge.request().result().status == 504
    eventually(lambda: edge.outer.metric("requests_total"))  # Envoy may have answered first
    assert (edge.outer.metric("requests_total", code="504"), edge.outer.metric("failures_total")) == (1, 0)
