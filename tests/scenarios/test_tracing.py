"""Spans, as a collector gets them."""

import ssl
import time
from contextlib import closing
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from sidecar.core.message.trace_context import TraceContext
from sidecar.core.stats.spans import SERVER, Span, SpanQueue
from sidecar.tracing.otlp import Batch
from tests.support.collector import Collector
from tests.support.process import COMMAND
from tests.support.upstreams import Upstream
from tests.support.wire import eventually

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SAMPLED = {"traceparent": f"00-{TRACE}-{CALLER}-01"}


@pytest.fixture
def collector():
    with closing(Collector()) as collector:
        yield collector


@pytest.fixture
def traced(scene, collector):
    def traced(config="", keys="", **options):
        return scene.begin(f"tracing: {{endpoint: '{collector.url}', {keys}}}\n{config}", **options)

    return traced


def has(span, **attributes):
    """Of the sidecar's own attributes."""
    return {name: span.attributes.get(f"sidecar.{name}") for name in attributes} == attributes


def serve(scene, fields=SAMPLED, line="GET /", status=200):
    call, received = scene.send(line, fields)
    received.answer(status=status)
    assert call.result().status == status
    return received


def test_a_request_and_its_try_follow_the_conventions(traced, collector):
    scene, before = traced("routes: {'GET /orders/{id}?full': 2s}"), time.time()
    received = serve(
        scene, SAMPLED | {"tracestate": "a=1", "x-request-id": "r"}, "GET /orders/7?full&key=secret"
    )
    server, client = collector.take(2, TRACE)
    assert [(span.kind, span.parent) for span in (server, client)] == [
        ("SERVER", CALLER),
        ("CLIENT", server.id),
    ]
    assert (received.fields["traceparent"], received.fields["tracestate"]) == (
        f"00-{TRACE}-{client.id}-01",
        "a=1",
    )
    for span in (server, client):
        assert (span.name, span.state, span.failed) == ("GET /orders/{id}", "a=1", False)
        assert (span.resource, span.scope) == ({"service.name": "orders"}, "deadline-sidecar")
        assert before - 0.01 < span.began < span.ended < time.time()
        assert has(span, limit_ms=2000, limit_source="route", queued_ms=0, cause=None)
    common = {
        "http.request.method": "GET",
        "http.response.status_code": 200,
        "network.protocol.version": {"http1": "1.1", "http2": "2"}[scene.protocol],
    }
    own = {
        "url.scheme": "http",
        "url.path": "/orders/7",
        "http.route": "/orders/{id}",
        "sidecar.request_id": "r",
    }
    assert (common | own).items() <= server.attributes.items()
    own = {
        "url.full": f"{scene.upstream.url}/orders/7",
        "server.address": "127.0.0.1",
        "server.port": scene.upstream.port,
    }
    assert (common | own).items() <= client.attributes.items()
    assert 0 < server.attributes["sidecar.budget_left_ms"] <= client.attributes["sidecar.budget_ms"] <= 2000
    assert "secret" not in str(collector.spans)
    assert eventually(lambda: scene.sidecar.metric("spans_exported_total") == 2)


@pytest.mark.parametrize(("status", "failed"), [(404, [False, True]), (503, [True, True])])
def test_a_4xx_is_an_error_only_for_the_client(traced, collector, status, failed):
    serve(traced(), line="PURGE /", status=status)
    spans = collector.take(2)
    assert [span.failed for span in spans] == failed and spans[1].attributes["error.type"] == str(status)
    assert (spans[0].name, spans[0].attributes["http.request.method_original"]) == ("HTTP", "PURGE")


def test_a_timeout_is_exported_at_once_and_its_try_waits_for_the_late_reply(traced, collector):
    call, received = traced().send(fields=SAMPLED | {"x-deadline-ms": 300})
    assert call.result().problem["trace_id"] == TRACE
    [server] = collector.take(1)
    assert has(server, cause="response_timeout", limit_ms=300, limit_source="caller", budget_left_ms=0)
    assert (server.failed, server.attributes["http.response.status_code"]) == (True, 504)
    received.answer(status=201)
    _, client = collector.take(2)
    assert (client.attributes["error.type"], client.attributes["http.response.status_code"]) == (
        "response_timeout",
        201,
    )
    assert client.began_ns >= server.began_ns
    assert client.attributes["sidecar.late_ms"] == pytest.approx(
        (client.ended - server.began) * 1000 - 300, abs=5
    )


def test_spans_that_began_together_are_exported_so_in_any_batch():
    span = Span(SpanQueue(), TraceContext(TRACE.encode(), CALLER.encode(), 1, b""), SERVER, "GET", {}, 7.0)
    batches = [Batch("orders") for _ in range(100)]
    for batch in batches:
        batch.add(span)
    assert len({batch.encode() for batch in batches}) == 1


def test_a_try_that_is_never_answered_says_so(traced, collector):
    traced("timeout: 200ms\ngrace: 50ms").send(fields=SAMPLED)
    assert has(collector.take(2)[1], cause="response_timeout", abandoned="grace", late_ms=None)


def test_an_observed_timeout_is_no_error(traced, collector):
    scene = traced("timeout: 50ms\nmode: observe")
    _, received = scene.send(fields=SAMPLED)
    scene.sidecar.event("timeout", trace_id=TRACE)
    received.answer()
    server, client = collector.take(2)
    assert has(server, cause="response_timeout", mode="observe") and not (server.failed or client.failed)
    assert client.id in received.fields["traceparent"]


def test_each_try_has_a_span_and_a_traceparent_of_its_own(traced, collector):
    scene = traced("retry: true\nhedge: 300ms")
    call, first = scene.send(fields=SAMPLED)
    tries = [first.answer(status=503), scene.upstream.take(), scene.upstream.take().answer()]
    assert call.result().status == 200
    server, *clients = collector.take(4)
    assert [each.fields["traceparent"].split("-")[2] for each in tries] == [span.id for span in clients]
    assert [span.attributes.get("http.request.resend_count") for span in clients] == [None, 1, 2]
    assert [span.failed for span in (server, *clients)] == [False, True, False, False]
    assert has(server, tries=3) and has(clients[1], cancelled=True) and has(clients[2], hedge=True)


def test_a_refused_connection_is_its_trys_cause(traced, collector):
    scene = traced()
    scene.upstream.stop_listening()
    assert scene.caller.request(fields=SAMPLED).result().status == 503
    server, client = collector.take(2)
    assert has(server, cause="connection_refused", outcome="not_sent") and client.failed
    assert has(client, cause="connection_refused")


def test_the_time_in_the_queue_is_carried(traced, collector):
    scene = traced("concurrency: 1")
    _, first = scene.send()
    scene.caller.request(fields=SAMPLED)
    eventually(lambda: scene.sidecar.metric("queued"))
    time.sleep(0.1)
    first.answer()
    scene.upstream.take().answer()
    assert all(span.attributes["sidecar.queued_ms"] >= 100 for span in collector.take(2))


@pytest.mark.parametrize(("protocol", "listed"), [("http1", True), ("http2", True), ("http1", False)])
def test_a_linked_call_joins_its_parents_trace_and_only_a_listed_host_is_told(
    traced, collector, protocol, listed
):
    with closing(Upstream(protocol)) as far:
        scene = traced(f"outbound: {{listen: 0, dependencies: {{far: {{upstream: '{far.url}'}}}}}}")
        _, parent = scene.send(fields=SAMPLED | {"tracestate": "a=1"})
        service = scene.new_caller(
            scene.sidecar.outbound_port, authority="far" if listed else f"localhost:{far.port}"
        )
        call = service.request(fields={"baggage": parent.fields["baggage"]})
        received = far.take().answer(status=504)
        call.result()
        parent.answer(status=500)
        server, _, internal, client = collector.take(4, TRACE)
    assert (internal.kind, internal.parent, client.parent) == ("INTERNAL", server.id, internal.id)
    told = received.fields.get("traceparent"), received.fields.get("tracestate")
    assert told == ((f"00-{TRACE}-{client.id}-01", "a=1") if listed else (None, None))
    assert has(internal, cause="inner_timeout") and has(server, cause="call_timeout")
    assert server.attributes["sidecar.culprit"].startswith(f"{'far' if listed else 'other'}: 504 after ")


@pytest.mark.parametrize("sample", ["0%", "100%"])
def test_the_callers_decision_stands_and_only_sample_begins_a_trace(traced, collector, sample):
    scene = traced(keys=f"sample: {sample}")
    for value in (f"00-{TRACE}-{CALLER}-00", f"00-{TRACE}-{CALLER}-04", f"01-{TRACE}-{CALLER}-00-more"):
        assert serve(scene, {"traceparent": value}).fields["traceparent"] == value
    received = serve(scene, {"traceparent": "nonsense", "tracestate": "a=1"})
    scene.sidecar.stop()  # which sends what is left
    if sample == "0%":
        assert (received.fields["traceparent"], collector.spans) == ("nonsense", [])
    else:
        server, client = collector.take(2)
        assert (server.parent, received.fields["traceparent"]) == ("", f"00-{server.trace}-{client.id}-01")
        assert "tracestate" not in received.fields


def test_it_is_imported_only_once_a_config_turns_it_on(scene, collector):
    scene.begin(command=COMMAND)
    maps, plain = Path(f"/proc/{scene.sidecar.process.pid}/maps"), scene.sidecar.config.read_text()
    assert serve(scene).fields["traceparent"] == SAMPLED["traceparent"] and "_upb" not in maps.read_text()
    scene.sidecar.config.write_text(f"{plain}\ntracing: {{endpoint: '{collector.url}/v1/traces'}}")
    scene.sidecar.event("config_reloaded")
    serve(scene)
    assert collector.take(2) and collector.posts[0][0] == "/v1/traces" and "_upb" in maps.read_text()
    scene.sidecar.config.write_text(plain)
    eventually(lambda: len(scene.sidecar.events("config_reloaded")) == 2)
    assert serve(scene).fields["traceparent"] == SAMPLED["traceparent"]


def test_the_usual_variables_apply(scene, authority, secret):
    tls = authority.server()
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    with closing(Collector(tls)) as collector:
        exporter = {
            "ENDPOINT": f"{collector.url}/otlp/",
            "HEADERS": "api-key=unused",
            "TRACES_HEADERS": "api-key=a%2Cb, tenant=7",
            "COMPRESSION": "gzip",
            "CERTIFICATE": authority.path,
            "CLIENT_CERTIFICATE": secret.cert,
            "CLIENT_KEY": secret.key,
        }
        variables = {f"OTEL_EXPORTER_OTLP_{name}": str(value) for name, value in exporter.items()}
        variables |= {"OTEL_SERVICE_NAME": "front", "OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=a%20b"}
        serve(scene.begin("tracing: true", variables=variables, command=COMMAND))
        assert collector.take(2)[0].resource == {"service.name": "front", "k8s.pod.name": "a b"}
    path, headers = collector.posts[0]
    assert (path, headers["api-key"], headers["tenant"]) == ("/otlp/v1/traces", "a,b", "7")
    assert (headers["Content-Type"], headers["Content-Encoding"]) == ("application/x-protobuf", "gzip")


def rejecting(count):
    answer = ExportTraceServiceResponse()
    answer.partial_success.rejected_spans = count
    return answer.SerializeToString()


@pytest.mark.parametrize(
    ("answer", "dropped"), [((503, b""), 0), ((200, b"{}"), 0), ((400, b""), 2), ((200, rejecting(1)), 1)]
)
def test_only_a_passing_fault_is_retried_and_every_lost_span_is_counted(traced, collector, answer, dropped):
    collector.answers.append(answer)
    scene = traced()
    serve(scene)
    counts = [2 - dropped, dropped]
    eventually(
        lambda: [scene.sidecar.metric(f"spans_{fate}_total") for fate in ("exported", "dropped")] == counts
    )


@pytest.mark.parametrize("fault", ["stuck", "absent"])
def test_a_collector_in_trouble_costs_only_spans(traced, collector, fault):
    collector.awake.clear() if fault == "stuck" else collector.close()
    scene = traced("timeout: 100ms\ngrace: 0s", variables={"OTEL_EXPORTER_OTLP_TIMEOUT": "300"})
    for dropped in (2, 4):
        assert scene.caller.request(fields=SAMPLED).result().status == 504
        eventually(lambda dropped=dropped: scene.sidecar.metric("spans_dropped_total") == dropped)
    scene.caller.request(fields=SAMPLED).result()
    scene.sidecar.stop()
    [line] = scene.sidecar.events("export_failed")
    assert {"stuck": "did not answer within 0.3 s", "absent": "could not be reached"}[fault] in line["detail"]


def test_the_queue_of_spans_is_bounded(start, collector):
    collector.awake.clear()
    sidecar = start(f"tracing: {{endpoint: '{collector.url}'}}")
    wire, head = (
        sidecar.connect(),
        f"GET / HTTP/1.1\r\nX-Deadline-Ms: 0\r\ntraceparent: {SAMPLED['traceparent']}",
    )
    for _ in range(5000):
        assert wire.send(f"{head}\r\nHost: a\r\n\r\n".encode()).read_message().status == 504
    dropped = sidecar.metric("spans_dropped_total")
    assert dropped >= 5000 - 4096 - 512
    collector.awake.set()
    eventually(lambda: sidecar.metric("spans_exported_total") + sidecar.metric("spans_dropped_total") == 5000)
