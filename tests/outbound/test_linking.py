"""The real process, with the test playing the caller, the service and the dependency."""

import time

import pytest

from tests.support.wire import eventually, reply, request

CALL = "GET http://inventory/stock"


def enter(sidecar, service, line="GET /", *fields):
    """Return the caller, the service's end, and the header that OpenTelemetry would copy."""
    caller, held = sidecar.send(request(line, *fields)), service.take()
    return caller, held, f"baggage: {held.request['baggage']}"


def test_the_time_that_the_service_took_comes_off_its_call(linked, service, inventory):
    sidecar = linked("timeout: 5s")
    caller, held, baggage = enter(
        sidecar, service, "GET /", "baggage: a=1;p, sidecar-link=old", "Baggage: b=2"
    )
    assert held.request["baggage"].startswith("sidecar-link=")
    assert held.request["baggage"].partition(",")[2] == "a=1;p,b=2"
    time.sleep(0.4)
    call, far = sidecar.call(CALL, baggage), inventory.take()
    assert int(far.request["X-Deadline-Ms"]) <= 4590
    assert far.request["baggage"] == "a=1;p,b=2"
    far.send(reply())
    held.send(reply(call.read_message().body))
    assert caller.read_message().body == b"ok"
    assert sidecar.metric("links") == 0


def test_without_outbound_baggage_is_left_alone(pair):
    sidecar, service = pair
    caller = sidecar.send(request("GET /", "baggage: a=1", "baggage: sidecar-link=x"))
    assert service.take().send(reply()).request.all("baggage") == ["a=1", "sidecar-link=x"]
    assert caller.read_message().status == 200


def test_the_call_fails_first_and_later_ones_are_refused_until_the_service_replies(
    linked, service, inventory
):
    sidecar = linked("timeout: 1s\nmargin: 100ms")
    caller, held, baggage = enter(sidecar, service)
    call, far = sidecar.call(CALL, baggage), inventory.take()
    assert far.request.all("baggage") == []
    assert call.read_message().json["limit_source"] == "parent"
    assert "inventory" not in caller.read_message().body.decode()
    (listed,) = sidecar.event("timeout", direction="inbound")["calls"]
    assert (listed["upstream"], listed["route"], listed["result"]) == (
        "inventory",
        "default",
        "response_timeout",
    )
    assert sidecar.event("timeout", direction="outbound")["parent_id"] == held.request["X-Request-Id"]

    refused = sidecar.call(CALL, baggage).read_message().json
    assert (refused["cause"], refused["outcome"]) == ("deadline_expired", "not_sent")
    assert inventory.is_left_alone()
    held.send(reply())
    sidecar.event("late_reply", direction="inbound")
    sidecar.call(CALL, baggage)
    assert int(inventory.take().request["X-Deadline-Ms"]) > 20_000


def test_the_later_calls_of_a_post_are_not_stopped(linked, service, inventory):
    sidecar = linked("timeout: 100ms")
    caller, _, baggage = enter(sidecar, service, "POST /")
    assert caller.read_message().status == 504
    sidecar.call(CALL, baggage)
    assert int(inventory.take().request["X-Deadline-Ms"]) > 20_000


@pytest.mark.parametrize("body", [b"", b"x" * 50_000])
def test_a_call_right_behind_the_answer_keeps_its_own_limits(linked, service, inventory, body):
    sidecar = linked("timeout: 5s")
    call = sidecar.connect(sidecar.outbound_port)
    caller, held, baggage = enter(sidecar, service)
    with sidecar.paused():  # so that both are found in one turn
        held.send(reply())
        call.send(request(CALL, baggage, body=body))
    assert int(inventory.take().request["X-Deadline-Ms"]) > 20_000
    assert caller.read_message().status == 200


def test_a_restart_shortens_nothing(linked, service, inventory):
    _, _, baggage = enter(linked("timeout: 100ms"), service)
    restarted = linked("timeout: 100ms")
    assert enter(restarted, service)[0].read_message().status == 504
    restarted.call(CALL, baggage)
    assert int(inventory.take().request["X-Deadline-Ms"]) > 20_000


@pytest.mark.parametrize(
    "field", ["X-Request-Id: r1", "traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"]
)
@pytest.mark.parametrize(("link_by", "bound"), [("[]", False), ("[request_id, trace_id]", True)])
def test_ids_link_only_when_asked_to(linked, service, inventory, field, link_by, bound):
    sidecar = linked("timeout: 5s", f"link_by: {link_by}")
    enter(sidecar, service, "GET /", field)
    sidecar.call(CALL, field)
    assert (int(inventory.take().request["X-Deadline-Ms"]) < 5000) is bound


def test_reveal_calls_names_the_dependency_in_a_504(linked, service, inventory):
    sidecar = linked("timeout: 1s\nreveal_calls: true")
    caller, _, baggage = enter(sidecar, service, "POST /")
    sidecar.call(CALL, baggage)
    (call,) = caller.read_message().json["calls"]
    assert (call["upstream"], call["result"]) == ("inventory", "running")


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize(("reveal", "status", "named"), [(True, 500, 1), (True, 200, 0), (True, 404, 0)])
def test_reveal_calls_names_it_in_the_service_s_own_5xx(
    linked, service, inventory, inner, reveal, status, named
):
    sidecar = linked(
        f"reveal_calls: {reveal}", dependency=f"routes: {{GET /stock: {'9s' if inner else '50ms'}}}"
    )
    caller, held, baggage = enter(sidecar, service)
    call = sidecar.call(CALL, baggage)
    if inner:
        inventory.take().send(reply(status="504 Gateway Timeout"))
    assert call.read_message().status == 504
    held.send(reply(b"", "Proxy-Status: app", status=f"{status} X"))
    own, *added = caller.read_message().all("Proxy-Status")
    expected = 'orders; received-status=500; details="inventory timed out on GET /stock after '
    assert (own, [member[: len(expected)] for member in added]) == ("app", [expected] * named)


def test_after_a_hang_up_that_hides_the_answer_background_work_is_not_shortened(linked, service, inventory):
    sidecar = linked("timeout: 5s")
    caller, _, baggage = enter(sidecar, service)
    caller.reset()
    eventually(lambda: sidecar.events("failure", cause="caller_gone"))
    sidecar.call(CALL, baggage)
    assert int(inventory.take().request["X-Deadline-Ms"]) > 20_000
