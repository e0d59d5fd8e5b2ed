"""From the edge to the culprit: ids, log lines and Proxy-Status, along a chain of real sidecars."""

import re

import pytest

from tests.scenarios.conftest import Scene
from tests.support.callers import CALLERS
from tests.support.upstreams import Upstream

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE}-00f067aa0ba902b7-01"


def call_from(pod, parent, line="GET /", authority="next", copied=("baggage", "traceparent"), **fields):
    fields |= {name: parent.fields[name] for name in copied if name in parent.fields}
    return pod.new_caller(pod.sidecar.outbound_port, authority=authority).request(line, fields)


@pytest.fixture
def chain(protocol, start):
    """Builds pods from the last to the first, and returns them with the edge first. Each calls `next`."""
    pods = []

    def chain(*configs):
        for name, config in reversed(list(zip(["edge", "orders", "inventory"], configs, strict=False))):
            dependency = f"{{next: {{upstream: '{pods[0].sidecar.url}'}}}}" if pods else "{}"
            config += f"\noutbound: {{listen: 0, dependencies: {dependency}}}"
            pods.insert(0, Scene(protocol, start).begin(config, name=name))
        return pods

    yield chain
    for pod in pods:
        pod.upstream.close()


def through(pods, fields):
    """The last service is stuck, and the others turn a failed call into a 500. Return the edge's reply."""
    calls, parents = [pods[0].caller.request("GET /cart", fields)], []
    for pod in pods[:-1]:
        parents.append(pod.upstream.take())
        calls.append(call_from(pod, parents[-1], "GET /stock/7"))
    for parent in reversed(parents):
        assert calls.pop().result().status >= 500
        parent.answer(b"oops", 500)
    return calls.pop().result()


def test_one_search_finds_every_hops_line_and_each_names_the_call(chain):
    pods = edge, orders, inventory = chain("", "", "timeout: 100ms")
    reply = through(pods, {"x-request-id": "ticket-1", "traceparent": TRACEPARENT})
    assert (reply.status, reply.body) == (500, b"oops")

    lines = [
        edge.sidecar.event("call_timeout", request_id="ticket-1", direction="inbound", status=500),
        edge.sidecar.event("call_timeout", request_id="ticket-1.1", parent_id="ticket-1", status=500),
        orders.sidecar.event("call_timeout", request_id="ticket-1.1", direction="inbound"),
        orders.sidecar.event("inner_timeout", request_id="ticket-1.1.1", status=504),
    ]
    culprits = [re.sub(r"\d+ ms", "N", line["culprit"]) for line in lines]
    assert culprits == ["next: call_timeout after N"] * 2 + ["next: response_timeout after N"] * 2
    assert [(call["upstream"], call["result"]) for call in lines[2]["calls"]] == [("next", "504")]
    lines.append(inventory.sidecar.event("timeout", request_id="ticket-1.1.1"))
    assert {line["trace_id"] for line in lines} == {TRACE}

    for pod, ids in zip(pods, [["1.1", "1"], ["1.1.1", "1.1"], ["1.1.1"]], strict=True):
        for wanted in ("ticket-1", TRACE):
            records = pod.sidecar.admin(f"/requests/{wanted}").json["requests"]
            assert [record["request_id"] for record in records] == [f"ticket-{each}" for each in ids]
        assert pod.sidecar.admin("/requests/ticket-").status == 404

    def counted(pod, name):
        return [pod.sidecar.metric(f"{name}_total", direction=way) for way in ("inbound", "outbound")]

    assert (counted(edge, "call_timeouts"), counted(edge, "inner_timeouts")) == ([1, 1], [0, 0])
    assert (counted(orders, "call_timeouts"), counted(orders, "inner_timeouts")) == ([1, 0], [0, 1])


@pytest.mark.parametrize(
    ("edge", "orders", "said"),
    [
        (False, False, 'details="a call timed out"; call-timeout'),
        (False, True, 'details="a call timed out"; call-timeout'),
        (True, False, 'call-timeout; culprit="next: call_timeout after N"'),
        (True, True, 'call-timeout; culprit="next: response_timeout after N"'),
    ],
)
def test_the_innermost_cause_reaches_the_edge_only_where_calls_are_revealed(chain, edge, orders, said):
    reply = through(chain(f"reveal_calls: {edge}", f"reveal_calls: {orders}", "timeout: 100ms"), {})
    member = re.sub(r"\d+ ms", "N", reply.fields["proxy-status"])
    assert member.startswith("edge; received-status=500; ") and member.endswith(said)
    assert ("next" in member) is edge


def test_an_observing_sidecar_adds_no_header_and_still_names_the_culprit(chain):
    pods = chain("mode: observe", "timeout: 100ms")
    assert "proxy-status" not in through(pods, {}).fields
    assert pods[0].sidecar.event("call_timeout")["culprit"].startswith("next: response_timeout")


@pytest.fixture
def pod(scene):
    scene.far = Upstream(scene.protocol)
    scene.begin(f"""
        reveal_calls: true
        routes: {{/brief: 600ms}}
        outbound:
          listen: 0
          dependencies: {{next: {{upstream: '{scene.far.url}', routes: {{/brief: 50ms}}}}}}
    """)
    yield scene
    scene.far.close()


@pytest.mark.parametrize("status", [200, 404])
def test_a_service_that_gets_by_without_the_call_has_not_failed(pod, status):
    request, parent = pod.send()
    assert call_from(pod, parent, "GET /brief").result().status == 504
    parent.answer(status=status)
    assert "proxy-status" not in request.result().fields
    assert pod.sidecar.metric("call_timeouts_total") == 0


def test_a_500_with_no_timeout_behind_it_is_left_alone(pod):
    request, parent = pod.send()
    call = call_from(pod, parent)
    pod.far.take().answer(status=500)
    call.result()
    parent.answer(status=500)
    assert "proxy-status" not in request.result().fields
    assert pod.sidecar.metric("call_timeouts_total") == 0


def test_the_sidecars_own_504_names_a_call_that_timed_out_before_it(pod):
    request, parent = pod.send("GET /brief", {"traceparent": TRACEPARENT})
    call_from(pod, parent, "GET /brief")
    reply = request.result()
    assert '; call-timeout; culprit="next /brief: response_timeout after ' in reply.fields["proxy-status"]
    assert reply.problem["trace_id"] == TRACE
    assert pod.sidecar.event("timeout", direction="inbound")["culprit"].startswith("next /brief: ")


def test_a_call_that_took_most_of_a_writes_time_is_its_culprit(pod):
    request, parent = pod.send("POST /brief")
    call_from(pod, parent)
    assert "call-timeout" not in request.result().fields["proxy-status"]
    assert pod.sidecar.event("timeout", direction="inbound")["culprit"].startswith("next: running after ")


def test_a_culprits_name_stays_text_and_bounded(pod):
    request, parent = pod.send()
    call = call_from(pod, parent)
    name = "%0D%0ASet-Cookie: a%22%FF" + "x" * 5000
    pod.far.take().answer(status=500, fields={"proxy-status": f'far; call-timeout; culprit="{name}"'})
    call.result()
    parent.answer(status=500)
    fields = request.result().fields
    assert "set-cookie" not in fields and fields["proxy-status"].count('"') == 4
    assert len(fields["proxy-status"]) < 500


def test_a_grpc_error_after_a_timeout_is_a_call_timeout(start):
    pod = Scene("http2", start)
    pod.begin(f"outbound: {{listen: 0, dependencies: {{next: {{upstream: '{pod.upstream.url}'}}}}}}")
    grpc = {"content-type": "application/grpc"}
    request, parent = pod.send("POST /a.B/C", grpc)
    call = call_from(pod, parent, "POST /a.B/D", **grpc)
    pod.upstream.take().grpc_error(4)
    call.result()
    parent.grpc_error(2)
    assert "call-timeout" in request.result().fields["proxy-status"]
    assert pod.sidecar.event("call_timeout", grpc_status=2)["culprit"].startswith("next: grpc 4 after ")
    assert pod.sidecar.metric("inner_timeouts_total", direction="outbound") == 1
    pod.upstream.close()


def id_of_call(pod, parent, **options):
    call = call_from(pod, parent, **options)
    request_id = pod.far.take().answer().fields["x-request-id"]
    assert call.result().status == 200
    return request_id


def test_calls_extend_their_parents_id_and_stay_unique(pod):
    first, again = (pod.send(fields={"x-request-id": "ticket-1"})[1] for _ in range(2))
    ids = [id_of_call(pod, parent) for parent in (first, first, again)]
    ids.append(id_of_call(pod, first, **{"x-request-id": ""}))
    assert ids == [f"ticket-1.{number}" for number in (1, 2, 3, 4)]
    assert id_of_call(pod, first, **{"x-request-id": "own"}) == "own"
    assert re.fullmatch(r"[0-9a-f]{32}", id_of_call(pod, first, copied=()))
    if pod.protocol == "http1":  # HTTP/2 reaches only listed hosts
        unlisted = f"localhost:{pod.far.port}"
        assert re.fullmatch(r"[0-9a-f]{32}", id_of_call(pod, first, authority=unlisted))


@pytest.mark.parametrize("length", [198, 199, 5000])
def test_ids_stay_bounded(pod, length):
    parents = [pod.send(fields={"x-request-id": "x" * (length - 1) + last})[1] for last in "ab"]
    ids = {id_of_call(pod, parent) for parent in parents}
    assert len(ids) == 2 and all(len(each) <= 200 and each.startswith("x" * 160) for each in ids)


@pytest.mark.parametrize(
    "value",
    [TRACEPARENT.upper(), TRACEPARENT + "-more", f"00-{'0' * 32}-{'1' * 16}-01", "ff" + TRACEPARENT[2:], ""],
)
def test_a_traceparent_that_is_not_valid_gives_no_trace_id(scene, value):
    reply = scene.begin().caller.request(fields={"traceparent": value, "x-deadline-ms": 0}).result()
    assert "trace_id" not in reply.problem and "trace_id" not in scene.sidecar.event("timeout")


@pytest.mark.parametrize(("running", "linked", "warnings"), [(True, 0, 1), (True, 1, 0), (False, 0, 0)])
def test_a_sidecar_that_links_none_of_many_calls_says_so_once(pod, running, linked, warnings):
    """Calls that are made while no request runs have nothing to be linked to."""
    parent = pod.send()[1] if running else None
    for _ in range(linked):
        id_of_call(pod, parent)
    pod.far.handle = lambda received: received.answer()
    service = CALLERS[pod.protocol](lambda: pod.connect(pod.sidecar.outbound_port), "next")
    for _ in range(210):
        assert service.request().result().status == 200
    assert [pod.sidecar.metric("calls_total", linked=each) for each in ("true", "false")] == [linked, 210]
    assert pod.sidecar.errors_so_far() == []
    said = pod.sidecar.events("calls_not_linked")
    assert len(said) == warnings and all("copy the `baggage` header" in line["detail"] for line in said)
