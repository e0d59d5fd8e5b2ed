"""Services under stock `opentelemetry-instrument` share their budget with calls, and their trace with us."""

import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.interop.clients import HERE, without_proxies
from tests.interop.servers import serving
from tests.support.collector import Collector
from tests.support.process import ANY_PORTS, Sidecar
from tests.support.wire import Service, eventually, free_port, reply, request

CONFIG = """
upstream: http://127.0.0.1:{port}
timeout: 1s
routes: {{/think/0: 30s}}
tracing: {{endpoint: "{collector}"}}
outbound:
  listen: 0
  timeout: 25s
  dependencies:
    inventory: {{upstream: "{inventory}", keepalive: 0s}}
"""
OWN_LIMIT_MS = range(20_000, 25_000)


@pytest.fixture(scope="module", params=["flask", "fastapi"])
def site(request, tmp_path_factory):
    """A sidecar before the service, with the `inventory` that the service calls."""
    port, folder, inventory = free_port(), tmp_path_factory.mktemp("site"), Service()
    collector = Collector()
    (folder / "sidecar.yaml").write_text(
        CONFIG.format(port=port, inventory=inventory.url, collector=collector.url)
    )
    sidecar = Sidecar(["run", "--config", folder / "sidecar.yaml", *ANY_PORTS])
    sidecar.inventory, sidecar.collector = inventory, collector
    server = {
        "flask": ["flask", "--app", HERE / "flask_service.py", "run"],
        "fastapi": ["uvicorn", "--app-dir", HERE, "fastapi_service:app"],
    }[request.param]
    instrument = Path(sys.executable).with_name("opentelemetry-instrument")
    variables = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("METRICS", "LOGS")}
    variables |= {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    }
    variables |= {"OTEL_BSP_SCHEDULE_DELAY": "100", "no_proxy": "127.0.0.1"}
    variables["http_proxy"] = f"http://127.0.0.1:{sidecar.outbound_port}"
    try:
        command = [instrument, sys.executable, "-m", *server, "--port", port]
        with serving(command, port, folder, without_proxies(**variables)):
            assert exchange(sidecar, "GET /think/0")[1].status == 200  # the first request is slow
            yield sidecar
    finally:
        inventory.close()
        sidecar.stop()
        collector.close()


def exchange(site, *arguments):
    """Return the call that the dependency got, and the caller's reply."""
    caller = site.send(request(*arguments))
    return site.inventory.take().send(reply(b"in stock")).request, caller.read_message()


def test_thinking_for_400_ms_of_a_second_leaves_under_600(site):
    call, answer = exchange(site, "GET /think/400")
    assert int(call["X-Deadline-Ms"]) < 600
    assert (answer.status, answer.body) == (200, b"in stock")


def test_the_sidecars_spans_and_the_services_nest(site):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    call, _ = exchange(site, "GET /think/0", f"traceparent: 00-{trace}-00f067aa0ba902b7-01")

    def ancestry():
        spans = {span.id: span for span in site.collector.spans if span.trace == trace}
        line = [spans.get(call["traceparent"].split("-")[2])]
        while line[0] and line[0].parent != "00f067aa0ba902b7":
            line.insert(0, spans.get(line[0].parent))
        return line[0] and line

    spans = eventually(ancestry)
    assert [(span.kind, span.scope == "deadline-sidecar") for span in spans] == [
        *[("SERVER", True), ("CLIENT", True), ("SERVER", False)],
        *[("CLIENT", False), ("INTERNAL", True), ("CLIENT", True)],
    ]
    assert all(outer.began <= inner.began + 0.005 for outer, inner in pairwise(spans))


def test_the_link_stays_in_the_pod_and_other_baggage_goes_on(site):
    call, _ = exchange(site, "GET /think/0", "baggage: tenant=7", "baggage: sidecar-link=forged")
    assert call["baggage"] == "tenant=7"
    assert exchange(site, "GET /think/0")[0].all("baggage") == []


def test_a_call_that_runs_out_is_named_in_its_parents_log_line(site):
    caller = site.send(request("GET /think/1", "X-Request-Id: stuck"))
    site.inventory.take()
    assert caller.read_message().status == 504
    line = site.event("timeout", parent_id="stuck")
    assert (line["upstream"], line["limit_source"]) == ("inventory", "parent")


def test_after_the_deadline_a_call_is_refused_unsent(site):
    assert site.ask("GET /think/1200", "X-Request-Id: late").failure == (504, "response_timeout")
    refusal = site.event("timeout", parent_id="late")
    assert (refusal["cause"], refusal["outcome"]) == ("deadline_expired", "not_sent")
    calls = site.event("late_reply", request_id="late")["calls"]
    assert [(call["upstream"], call["result"]) for call in calls] == [("inventory", "deadline_expired")]
    assert site.inventory.is_left_alone()


def test_a_posts_call_goes_out_after_the_deadline_with_its_own_limit(site):
    call, answer = exchange(site, "POST /think/1200", "X-Request-Id: charge")
    assert answer.failure == (504, "response_timeout")
    assert int(call["X-Deadline-Ms"]) in OWN_LIMIT_MS
    calls = site.event("late_reply", request_id="charge", status=200)["calls"]
    assert [call["result"] for call in calls] == ["200"]  # so it was linked


@pytest.mark.parametrize("site", ["fastapi"], indirect=True)
@pytest.mark.parametrize("after_ms", [0, 1200])
def test_a_background_task_keeps_its_own_limit(site, after_ms):
    call, answer = exchange(site, f"GET /later/{after_ms}", "baggage: tenant=7")
    assert answer.status == 200
    assert call["baggage"] == "tenant=7"  # so the link came with it
    assert int(call["X-Deadline-Ms"]) in OWN_LIMIT_MS
