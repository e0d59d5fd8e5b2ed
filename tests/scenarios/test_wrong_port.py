"""What is not HTTP, or names no host, gets a 400 or a 502 that says what it is."""

import pytest

from tests.support.wire import request

TLS_HELLO = b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03" + bytes(32)


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        (b"PROXY TCP4 192.0.2.1 192.0.2.2 5000 80\r\n" + request(), "PROXY protocol"),
        (b"PROXY UNKNOWN\r\n", "PROXY protocol"),
        (b"\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x0c" + bytes(12) + request(), "PROXY protocol"),
        (TLS_HELLO, "TLS"),
    ],
)
def test_another_protocol_from_a_caller(pair, sent, named):
    message = pair[0].send(sent).read_message()
    assert message.failure == (400, "bad_request")
    assert named in pair[0].event("failure", request_id=message["X-Request-Id"])["detail"]


def test_an_upstream_that_wants_tls(scene, start, service):
    scene.sidecar = start()
    call = scene.new_caller().request()
    service.accept().send(b"\x15\x03\x03\x00\x02\x02\x46" + bytes(9))
    problem = call.result().problem
    assert (problem["cause"], "TLS" in problem["detail"]) == ("bad_response", True)


def test_a_host_that_is_none(scene):
    sidecar = scene.begin("outbound: {listen: 0}").sidecar
    for host in ("[..]", "[:::]", "[127.0.0.1]", "a..b", "a:0", "a:99999", ".".join(["a" * 60] * 5)):
        caller = scene.new_caller(sidecar.outbound_port, authority=host)
        problem = caller.request().result().problem
        assert (problem["status"], "not a valid host" in problem["detail"]) == (400, True), host
    assert sidecar.call("CONNECT [..]:443").read_message().failure == (400, "bad_request")
