"""One budget from a request to the calls that it causes."""

import time

import pytest

from tests.support.upstreams import Upstream

ENVOY = "x-envoy-expected-rq-timeout-ms"


@pytest.fixture
def pod(scene):
    """`call` makes a call to a dependency, and returns both its ends."""
    far = Upstream(scene.protocol)
    scene.begin(f"timeout: 5s\noutbound: {{listen: 0, dependencies: {{far: {{upstream: '{far.url}'}}}}}}")
    service = scene.new_caller(scene.sidecar.outbound_port, authority="far")
    scene.call = lambda fields: (service.request(fields=fields), far.take())
    yield scene
    far.close()


def test_a_dotnet_callers_context_carries_the_link(pod):
    _, parent = pod.send(fields={"correlation-context": "tenant=7, sidecar-link=stale"})
    assert "baggage" not in parent.fields
    context = parent.fields["correlation-context"]
    assert context.startswith("sidecar-link=") and context.endswith(",tenant=7")
    _, call = pod.call({"correlation-context": context.replace(",", ", ")})
    assert (call.fields["correlation-context"], int(call.fields["x-deadline-ms"]) < 5000) == (
        "tenant=7",
        True,
    )


@pytest.mark.parametrize("names", [["correlation-context"], ["baggage", "correlation-context"]])
def test_a_dotnet_service_copies_baggage_to_its_own_header(pod, names):
    _, parent = pod.send(fields={"baggage": "a=1", "correlation-context": "sidecar-link=stale, b=2"})
    assert parent.fields["correlation-context"] == "b=2"
    _, call = pod.call(dict.fromkeys(names, parent.fields["baggage"]))
    assert [call.fields[name] for name in names] == ["a=1"] * len(names)
    assert int(call.fields["x-deadline-ms"]) < 5000


def test_a_call_is_held_to_envoys_limit_until_its_parent_has_a_head(pod):
    _, parent = pod.send(fields={ENVOY: 600})
    call, _ = pod.call({"baggage": parent.fields["baggage"]})
    problem = call.result().problem
    assert (problem["limit_source"], problem["limit_ms"] < 600) == ("parent", True)


def test_a_call_that_feeds_a_download_is_not_cut_at_envoys_limit_or_told_to_stop_there(pod):
    _, parent = pod.send(fields={ENVOY: 1000})
    call, far = pod.call({"baggage": parent.fields["baggage"]})
    assert 3000 < int(far.fields["x-deadline-ms"]) < 5000
    far.head()
    parent.head()
    time.sleep(1.1)
    far.data(b"all", end=True)
    assert (call.result().whole, call.reply.body) == (True, b"all")
