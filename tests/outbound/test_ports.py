"""Where calls go, and how they look when they arrive."""

import signal
import socket
import ssl

import pytest

from tests.support.wire import Service, eventually, free_port, reply, request

ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


@pytest.mark.parametrize(
    "origin",
    ["inventory", "INVENTORY.:80", "user:secret@inventory:{port}", "127.0.0.1:{port}", "stock.internal"],
)
def test_each_name_of_a_dependency_leads_to_its_upstream(linked, inventory, origin):
    sidecar = linked(dependency="hosts: stock.internal\nroutes: {'GET /stock/{sku}': 300ms}")
    target = f"http://{origin.format(port=inventory.port)}/stock/a%2Fb?q=//"
    caller = sidecar.call(f"GET {target}", "Proxy-Connection: keep-alive", "Proxy-Authorization: Basic eA==")
    seen = inventory.take().send(reply()).request
    assert seen.lines[:2] == ["GET /stock/a%2Fb?q=// HTTP/1.1", f"Host: 127.0.0.1:{inventory.port}"]
    assert [line.partition(":")[0] for line in seen.lines[2:]] == ["X-Request-Id", "X-Deadline-Ms"]
    assert int(seen["X-Deadline-Ms"]) <= 290
    assert caller.read_message().body == b"ok"
    labels = {"direction": "outbound", "upstream": "inventory", "route": "GET /stock/{sku}"}
    assert sidecar.metric("requests_total", **labels) == 1


@pytest.mark.parametrize(("tail", "target"), [("", "/"), ("?a=1", "/?a=1"), ("//x", "//x")])
def test_any_other_host_is_called_as_named(linked, make_service, tail, target):
    sidecar, (other, _) = linked(outbound="timeout: 7s"), make_service("http")
    caller = sidecar.call(f"GET {other.url}{tail}")
    seen = other.take().send(reply()).request
    assert seen.lines[:2] == [f"GET {target} HTTP/1.1", "Host: test"]
    assert 1000 < int(seen["X-Deadline-Ms"]) <= 6990
    assert caller.read_message().status == 200
    assert sidecar.metric("requests_total", upstream="other", route="default") == 1


def test_one_connection_may_call_several_hosts(linked, inventory, make_service):
    sidecar, (other, _) = linked(), make_service("http")
    inventory.answer_always(lambda _: reply(b"inventory"))
    other.answer_always(lambda _: reply(b"other"))
    calls = [request("GET http://inventory/"), request(f"GET {other.url}/")]
    caller = sidecar.connect(sidecar.outbound_port).send(b"".join(calls * 2))
    assert [caller.read_message().body for _ in range(4)] == [b"inventory", b"other"] * 2


def test_a_port_of_its_own_sends_everything_to_the_dependency(linked, inventory):
    sidecar = linked(dependency="listen: 0\ntimeout: 100ms")
    caller = sidecar.connect(sidecar.ports["inventory"]).send(request("GET /a"))
    assert inventory.take().request["Host"] == f"127.0.0.1:{inventory.port}"
    problem = caller.read_message().json
    assert (problem["cause"], problem["service"], problem["upstream"]) == (
        "response_timeout",
        "orders",
        "inventory",
    )


def test_a_call_to_that_port_that_comes_by_http_proxy_keeps_the_dependency_s_limits(linked, inventory):
    sidecar = linked(dependency="listen: 0\ntimeout: 1h")
    sidecar.call(f"GET http://localhost:{sidecar.ports['inventory']}/a")
    assert int(inventory.take().request["X-Deadline-Ms"]) > 3_000_000


@pytest.mark.parametrize(
    "line",
    [
        "GET /a",
        "GET ftp://inventory/",
        "GET http:///a",
        "GET http://a:99999/",
        "GET http://a..b/",
        "CONNECT a",
    ],
)
def test_a_call_that_names_no_host_is_told_so(linked, line):
    answer = linked().call(line).read_message()
    assert answer.failure == (400, "bad_request")
    assert "name a host" in answer.json["detail"]


def test_a_call_to_the_outbound_port_itself_cannot_loop(linked):
    sidecar = linked()
    own = f"127.0.0.1:{sidecar.outbound_port}"
    caller = sidecar.connect(sidecar.outbound_port)
    assert (
        caller.send(f"GET http://{own}/ HTTP/1.1\r\nHost: {own}\r\n\r\n".encode()).read_message().status
        == 400
    )


def test_the_inbound_port_is_no_proxy(linked, service, inventory):
    caller = linked().send(request(f"GET {inventory.url}/a"))
    assert service.take().send(reply()).request.lines[0] == f"GET {inventory.url}/a HTTP/1.1"
    assert caller.read_message().status == 200
    assert inventory.is_left_alone()


def test_outbound_ports_bind_loopback_whatever_is_set(start, inventory):
    config = (
        f"outbound: {{listen: '0.0.0.0:0', dependencies: {{a: {{upstream: '{inventory.url}', listen: 0}}}}}}"
    )
    sidecar = start(config, variables={"SIDECAR_BIND": "*"})
    sidecar.connect(host="127.0.0.2")  # stands for another address of the pod
    for port in (sidecar.outbound_port, sidecar.ports["a"]):
        with pytest.raises(ConnectionRefusedError):
            sidecar.connect(port, host="127.0.0.2")


@pytest.fixture
def secure(start, make_service, authority):
    dependency, _ = make_service("https", tls=authority.server("pay.test"))
    keys = f"upstream: '{dependency.url}', tls: {{ca_file: {authority.path}, server_name: pay.test}}"
    return start(f"outbound: {{listen: 0, dependencies: {{pay: {{{keys}}}}}}}"), dependency


def test_tls_is_added_for_a_dependency(secure):
    sidecar, dependency = secure
    caller = sidecar.call("GET http://pay/charge")
    assert dependency.take().send(reply()).request.lines[0] == "GET /charge HTTP/1.1"
    assert caller.read_message().status == 200


def test_a_tunnel_of_plain_http_still_gets_tls(secure):
    sidecar, dependency = secure
    caller = sidecar.call("CONNECT pay:80").send(request("GET /charge"))
    assert dependency.take().send(reply()).request.lines[0] == "GET /charge HTTP/1.1"
    assert caller.read_head().head == ESTABLISHED
    assert caller.read_message().status == 200


def test_a_client_s_own_tls_passes_through_a_tunnel_which_is_logged_once(secure, authority):
    sidecar, dependency = secure
    dependency.answer_always(lambda _: reply(b"private"))
    for _ in range(2):
        caller = sidecar.call("CONNECT pay:443")
        assert caller.read_head().head == ESTABLISHED
        context = ssl.create_default_context(cafile=authority.path)
        caller.sock = context.wrap_socket(caller.sock, server_hostname="pay.test")
        assert caller.send(request()).read_message().body == b"private"
    sidecar.call("GET /").read_message()
    sidecar.event("failure")
    assert [line["upstream"] for line in sidecar.events("tunnelled")] == ["pay"]


def test_a_call_that_asks_for_tls_never_goes_without(linked, inventory):
    caller = linked().call(f"GET https://127.0.0.1:{inventory.port}/secret")
    wire = inventory.accept()
    assert wire.read(1) == b"\x16"  # a TLS handshake
    wire.close()
    assert caller.read_message().failure == (503, "tls_error")


def test_only_silence_ends_a_tunnel(linked, inventory):
    sidecar = linked(outbound="timeout: 700ms\nidle: 50ms\nstream: false")
    caller = sidecar.call(f"CONNECT 127.0.0.1:{inventory.port}", "X-Deadline-Ms: 1").send(b"early")
    far = inventory.accept()
    assert (far.read(5), caller.read_head().head) == (b"early", ESTABLISHED)
    for _ in range(10):
        assert far.is_silent(0.1)
        assert caller.send(b"x") and far.read(1) == b"x"
    assert caller.is_closed()
    line = sidecar.event("timeout")
    assert (line["cause"], line["limit_ms"]) == ("idle_timeout", 700)


def test_a_tunnel_to_nobody_is_refused_with_the_cause(linked):
    answer = linked().call(f"CONNECT 127.0.0.1:{free_port()}").read_message()
    assert answer.failure == (503, "connection_refused")


def test_a_worker_has_no_inbound_side(launch, inventory, tmp_path):
    path = tmp_path / "worker.yaml"
    path.write_text(f"outbound: {{listen: 0, dependencies: {{db: {{upstream: '{inventory.url}'}}}}}}")
    worker = launch("run", "--config", path, "--admin", "0")
    assert worker.port is None
    caller = worker.call("GET http://db/")
    held = inventory.take()
    assert 20_000 < int(held.request["X-Deadline-Ms"]) <= 24_990
    worker.process.send_signal(signal.SIGTERM)
    worker.event("draining")
    held.send(reply())
    assert (caller.read_message().status, worker.wait()) == (200, 0)


def test_outbound_stays_up_until_inbound_requests_have_finished(linked, service, inventory):
    sidecar = linked()
    caller, held = sidecar.send(request()), service.take()
    sidecar.process.send_signal(signal.SIGTERM)
    sidecar.event("draining")
    eventually(lambda: socket.socket().connect_ex(("127.0.0.1", sidecar.port)), "the inbound port to close")
    inventory.answer_always(lambda _: reply(b"in stock"))
    held.send(reply(sidecar.call("GET http://inventory/").read_message().body))
    assert (caller.read_message().body, sidecar.wait()) == (b"in stock", 0)


def test_a_reload_moves_a_dependency_and_says_what_needs_a_restart(linked, inventory):
    sidecar, moved = linked(dependency="listen: 0"), Service()
    text = sidecar.config.read_text().replace(inventory.url, moved.url)
    sidecar.config.write_text(f"{text}\n    new: {{upstream: '{inventory.url}', listen: {free_port()}}}\n")
    assert sidecar.event("restart_needed")["key"] == "outbound.dependencies.new.listen"
    moved.answer_always(lambda _: reply(b"moved"))
    inventory.answer_always(lambda _: reply(b"new"))
    assert sidecar.connect(sidecar.ports["inventory"]).send(request()).read_message().body == b"moved"
    assert sidecar.call("GET http://inventory/").read_message().body == b"moved"
    assert sidecar.call("GET http://new/").read_message().body == b"new"
    moved.close()


def test_many_hosts_add_no_series(linked):
    sidecar, port = linked(), free_port()
    caller = sidecar.connect(sidecar.outbound_port)

    def series_after(hosts):
        for host in hosts:
            line = f"GET http://127.0.{host // 250}.{host % 250 + 1}:{port}/{host}"
            assert caller.send(request(line)).read_message().status == 503
        return len(sidecar.samples())

    assert series_after(range(1)) == series_after(range(1, 1200))


def test_a_reload_keeps_idle_connections_to_hosts_that_are_not_listed(linked, make_service):
    sidecar, (other, _) = linked(outbound="keepalive: 1m"), make_service("http")
    call, far = sidecar.call(f"GET {other.url}/"), other.take().send(reply())
    call.read_message()
    sidecar.config.write_text(sidecar.config.read_text().replace("  keepalive", "  timeout: 7s\n  keepalive"))
    sidecar.event("config_reloaded")
    sidecar.call(f"GET {other.url}/")
    assert int(far.read_message()["X-Deadline-Ms"]) < 7000
