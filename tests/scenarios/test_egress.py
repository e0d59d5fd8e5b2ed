"""Calls through an egress proxy. The test plays the proxy; `interop/test_egress_proxies.py` has real ones."""

import socket
from base64 import b64encode
from contextlib import suppress

import pytest

from tests.support import frames
from tests.support.frames import Peer
from tests.support.tls import ALPN
from tests.support.upstreams import Upstream
from tests.support.wire import Service, in_background, reply, request

PASSWORD = "p@ss/w#rd"
CREDENTIALS = "Basic " + b64encode(f"shop:{PASSWORD}".encode()).decode()
OPEN = b"HTTP/1.1 200 Connection established\r\nVia: 1.1 test\r\n\r\n"


@pytest.fixture
def proxy():
    proxy = Service()
    proxy.keys = f"proxy: '{proxy.url.replace('//', '//shop:p%40ss/w#rd@')}'"
    yield proxy
    proxy.close()


@pytest.fixture
def calling(scene, proxy, authority):
    """Its dependency has TLS, and a name that only the proxy can find."""
    context = authority.server("far.invalid")
    context.set_alpn_protocols(ALPN[scene.protocol])
    scene.upstream.close()
    scene.upstream = Upstream(scene.protocol, tls=context)
    trust = f"tls: {{ca_file: {authority.path}}}"
    return lambda keys="": scene.begin_calling(f"{proxy.keys}, {trust}, {keys}", "https://far.invalid")


def join(wire, port):
    far = socket.create_connection(("127.0.0.1", port))

    def pump(source, sink):
        with source, suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)

    in_background(pump, wire.sock, far)
    in_background(pump, far, wire.sock)


def assert_no_credentials(sidecar, *replies):
    pages = [sidecar.admin(path).body for path in ("/", "/status", "/metrics", "/requests")]
    sidecar.stop()
    everything = str([sidecar.log, pages, replies])
    assert not any(secret in everything for secret in (PASSWORD, "p%40ss", CREDENTIALS[6:]))


def test_a_call_with_tls_goes_through_one_tunnel_that_is_kept(calling, proxy):
    scene = calling("keepalive: 1m")
    call, tunnel = scene.caller.request(), proxy.take()
    assert tunnel.request.lines[0] == "CONNECT far.invalid:443 HTTP/1.1"
    assert (tunnel.request["Host"], tunnel.request["Proxy-Authorization"]) == ("far.invalid:443", CREDENTIALS)
    tunnel.drip(OPEN)
    join(tunnel, scene.upstream.port)
    received = scene.upstream.take()
    received.answer()
    assert call.result().status == 200 and "proxy-authorization" not in received.fields
    scene.warm_up()
    assert proxy.is_left_alone()


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (reply(CREDENTIALS.encode(), status=f"407 {CREDENTIALS}"), "refused the credentials (407)"),
        (reply(status="403 Forbidden"), "answered CONNECT with 403"),
        (b"SSH-2.0\r\n", "is not HTTP"),
        (b"HTTP/1.1 200 OK\r\n" + b"X: y\r\n" * 5000, "is larger than 16384 bytes"),
        (b"HTTP/1.1 200 OK\r\n", "closed the connection"),
    ],
    ids=range(5),
)
def test_a_refused_tunnel_names_its_cause(calling, proxy, answer, why):
    scene = calling()
    call = scene.caller.request("POST /")
    tunnel = proxy.take()
    with suppress(OSError):  # the sidecar may have closed by now
        tunnel.send(answer).half_close()
    problem = call.result().problem
    assert (problem["status"], problem["cause"], problem["outcome"]) == (
        503,
        "connection_refused",
        "not_sent",
    )
    assert "egress proxy" in problem["detail"] and problem["detail"].endswith(why)
    assert_no_credentials(scene.sidecar, call.reply)


@pytest.mark.parametrize("keys", ["timeout: 2s", "connect: 2s"])
@pytest.mark.parametrize("answer", [b"", OPEN], ids=["before the tunnel", "in the handshake"])
def test_the_limits_cover_a_silent_proxy(calling, proxy, keys, answer):
    call = calling(keys).caller.request("POST /")
    tunnel = proxy.take().send(answer)
    problem = call.result().problem
    assert (problem["cause"], problem["outcome"], problem["limit_ms"]) == (
        "connect_timeout",
        "not_sent",
        2000,
    )
    assert call.reply.took_s >= 2 and tunnel.read_to_end()[:1] == (b"\x16" if answer else b"")


def test_a_proxy_that_is_down_is_named(scene):
    down = Upstream("http1")
    down.stop_listening()
    scene.begin_calling(f"proxy: '{down.url}'")
    problem = scene.caller.request().result().problem
    assert (
        problem["cause"] == "connection_refused" and "egress proxy could not be reached" in problem["detail"]
    )
    assert scene.upstream.is_left_alone()
    down.close()


def test_none_goes_direct(scene, proxy):
    dependency = f"far: {{upstream: '{scene.upstream.url}', listen: 0, proxy: none}}"
    scene.begin(f"outbound: {{listen: 0, {proxy.keys}, dependencies: {{{dependency}}}}}")
    scene.caller = scene.new_caller(scene.sidecar.ports["far"])
    scene.warm_up()
    assert proxy.is_left_alone()


@pytest.mark.parametrize("keep_host", [True, False])
def test_keep_host_sends_the_clients_own(scene, keep_host):
    _, received = scene.begin_calling(f"keep_host: {keep_host}").send()
    host = received.fields.get("host") or received.fields[":authority"]
    assert host == ("test" if keep_host else scene.upstream.url.removeprefix("http://"))


def test_http2_with_no_tls_needs_a_tunnel_and_its_server_may_speak_first(start, proxy):
    sidecar = start(
        f"outbound: {{listen: 0, {proxy.keys}, dependencies: {{far: {{upstream: 'http://far:81'}}}}}}"
    )
    Peer.client(sidecar.connect(sidecar.outbound_port)).call(fields={":authority": "far"})
    tunnel = proxy.take().send(OPEN + frames.settings())
    assert (
        tunnel.request.lines[0] == "CONNECT far:81 HTTP/1.1"
        and tunnel.read(len(frames.PREFACE)) == frames.PREFACE
    )
    assert dict(Peer(tunnel, is_server=True).read_message().fields)[":authority"] == "far:81"


# Only HTTP/1.1 can be sent to a proxy outside a tunnel.


@pytest.fixture
def sidecar(start, proxy):
    listed = "far: {upstream: 'http://far.invalid:81', listen: 0}, "
    listed += "s3: {upstream: 'http://s3.invalid', keep_host: true}"
    return start(f"outbound: {{listen: 0, keepalive: 1m, {proxy.keys}, dependencies: {{{listed}}}}}")


@pytest.mark.parametrize(("called", "named"), [("far", "far.invalid:81"), ("other.invalid", "other.invalid")])
def test_a_plain_call_names_its_whole_url(sidecar, proxy, called, named):
    wire = None
    for _ in range(2):
        caller = sidecar.call(f"POST http://{called}/a?b", "Proxy-Authorization: Basic mine", body=b"x")
        wire = wire or proxy.accept()
        sent = wire.read_message()
        assert (sent.lines[0], sent.body) == (f"POST http://{named}/a?b HTTP/1.1", b"x")
        assert sent["Proxy-Authorization"] == CREDENTIALS and int(sent["X-Deadline-Ms"]) < 25_000
        wire.send(reply())
        assert caller.read_message().body == b"ok"


def test_a_challenge_to_a_plain_call_is_named_and_not_passed_on(sidecar, proxy):
    caller = sidecar.call("GET http://far/")
    proxy.take().send(reply(CREDENTIALS.encode(), "Proxy-Authenticate: Basic", status="407 No"))
    answer = caller.read_message()
    assert answer.status == 502 and answer.json["detail"].endswith("refused the credentials (407)")
    assert_no_credentials(sidecar, answer)


@pytest.mark.parametrize(
    ("sent", "target"),
    [
        (request("GET http://far/ws", "Upgrade: websocket", "Connection: Upgrade"), "far.invalid:81"),
        (request("TRACE http://far/"), "far.invalid:81"),
        (request("GET http://s3/"), "s3.invalid:80"),
    ],
    ids=["an upgrade", "TRACE", "keep_host"],
)
def test_what_a_proxy_would_spoil_goes_through_a_tunnel(sidecar, proxy, sent, target):
    sidecar.connect(sidecar.outbound_port).send(sent)
    tunnel = proxy.take().send(OPEN)
    assert tunnel.request.lines[0] == f"CONNECT {target} HTTP/1.1"
    inner = tunnel.read_message()
    assert inner.lines[0].split()[1].startswith("/") and not inner.all("Proxy-Authorization")


def test_a_dependencys_port_cannot_be_made_to_name_another_host(sidecar, proxy):
    sidecar.connect(sidecar.ports["far"]).send(request("GET @other.invalid/"))
    assert proxy.take().request.lines[0] == "CONNECT far.invalid:81 HTTP/1.1"


def test_a_clients_own_tunnel_goes_through_the_proxy_and_its_server_may_speak_first(sidecar, proxy):
    caller = sidecar.call("CONNECT mail.invalid:25")
    tunnel = proxy.take()
    assert tunnel.request.lines[0] == "CONNECT mail.invalid:25 HTTP/1.1" and caller.is_silent()
    tunnel.send(OPEN + b"220 hello")
    assert (caller.read_head().status, caller.read(9)) == (200, b"220 hello")
    caller.send(b"QUIT")
    assert tunnel.read(4) == b"QUIT"
