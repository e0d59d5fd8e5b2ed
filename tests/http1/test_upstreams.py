"""Pooling, resending, and every way of naming an upstream."""

import socket
import ssl
import subprocess
import time

import pytest

from tests.interop.clients import program
from tests.support.process import patched
from tests.support.wire import Service, eventually, free_port, in_background, reply, request

needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")


def warm(sidecar, service):
    """Return a caller, and the service's end of the pooled connection."""
    caller = sidecar.send(request())
    upstream = service.take().send(reply())
    assert caller.read_message().body == b"ok"
    return caller, upstream


@pytest.mark.parametrize("scheme", ["http", "https", "unix"])
def test_callers_share_a_pooled_connection(start, make_service, scheme):
    service, config = make_service(scheme)
    sidecar = start(config + "keepalive: 1m", service.url)
    _, upstream = warm(sidecar, service)
    body = bytes(range(256)) * 8000
    asking = in_background(lambda: sidecar.ask("POST /", "Connection: close", body=body))
    upstream.send(reply(upstream.read_message().body))
    assert asking.result().body == body
    sidecar.send(request("GET /third"))
    assert upstream.read_message().lines[0] == "GET /third HTTP/1.1"


@pytest.mark.parametrize("config", ["", "keepalive: 0s", "keepalive: 1h\nlimits: {connection_age: 300ms}"])
def test_a_pooled_connection_has_a_life(start, service, config):
    assert warm(start(config), service)[1].is_closed()


@pytest.mark.parametrize("leave", ["close", "reset"])
@pytest.mark.parametrize("sent", [request(), request("PUT /", body=b"x" * 65536)], ids=["GET", "PUT"])
def test_an_idempotent_request_is_resent_once(start, service, sent, leave):
    sidecar = start("keepalive: 1m")
    for second_try, expected in [(reply(b"", "Connection: close"), 200), (b"", 502)]:
        caller, upstream = warm(sidecar, service)
        caller.send(sent)
        first = upstream.read_message()
        time.sleep(0.05)
        getattr(upstream, leave)()
        again = service.take()
        assert (again.request.body, again.request["X-Request-Id"]) == (first.body, first["X-Request-Id"])
        assert int(again.request["X-Deadline-Ms"]) <= int(first["X-Deadline-Ms"]) - 40
        again.send(second_try).close()
        assert caller.read_message().status == expected
    assert service.is_left_alone()


@pytest.mark.parametrize(
    ("sent", "beginning"),
    [
        (request("POST /", body=b"x"), b""),
        (request("GET /once"), b""),
        (request("PUT /", body=b"x" * 65537), b""),
        (request(), b"H"),
    ],
    ids=["POST", "not idempotent", "too large to keep", "the reply had begun"],
)
def test_any_other_request_is_never_sent_twice(start, service, sent, beginning):
    caller, upstream = warm(start("keepalive: 1m\nroutes: {/once: {idempotent: false}}"), service)
    caller.send(sent)
    upstream.read_message()
    upstream.send(beginning).close()
    assert caller.read_message().failure == (502, "connection_lost")
    assert service.is_left_alone()


def test_a_resend_that_finds_nobody_is_not_a_503(start, service):
    caller, upstream = warm(start("keepalive: 1m"), service)
    caller.send(request())
    upstream.read_message()
    service.sock.close()
    upstream.close()
    message = caller.read_message()
    assert (*message.failure, message.json["outcome"]) == (502, "connection_lost", "unknown")


@pytest.mark.parametrize("last_words", [b"", reply(b"stale", status="408 Timeout")])
def test_a_post_that_arrives_with_the_close_goes_on_a_new_connection(start, service, last_words):
    sidecar = start("keepalive: 1m")
    caller, upstream = warm(sidecar, service)
    with sidecar.paused():
        caller.send(request("POST /", body=b"x"))
        upstream.send(last_words).close()
    service.take().send(reply(b"fresh"))
    assert caller.read_message().body == b"fresh"


def test_it_works_where_there_is_no_epoll(start, service):
    service.answer_always(lambda asked: reply(asked.body))
    sidecar = start(command=patched("import select, selectors; del select.epoll"))
    assert sidecar.ask("POST /", body=b"x" * 10_000_000).body == b"x" * 10_000_000


def test_a_missing_unix_socket_is_a_503(start):
    assert start("", "unix:/no/such.sock").ask().failure == (503, "connection_refused")


@pytest.mark.parametrize(
    ("served_name", "tls", "status"),
    [
        ("127.0.0.1", "{}", 503),
        ("other.test", "{ca_file: CA}", 503),
        ("other.test", "{ca_file: CA, server_name: other.test}", 200),
        ("other.test", "{verify: false}", 200),
        (None, "{verify: false}", 503),
    ],
)
def test_tls_is_verified_by_default(start, make_service, authority, served_name, tls, status):
    service, _ = make_service("https", tls=served_name and authority.server(served_name))
    sidecar = start("tls: " + tls.replace("CA", str(authority.path)), f"https://127.0.0.1:{service.port}")
    in_background(lambda: (service.take() if served_name else service.accept()).send(reply()))
    assert sidecar.ask().status == status
    assert sidecar.metric("failures_total", cause="tls_error") == (status == 503)


def test_an_authority_from_a_plain_openssl_req_is_trusted_on_every_python(start, make_service, tmp_path):
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    (tmp_path / "names").write_text("subjectAltName=IP:127.0.0.1")
    for command in (
        f"req -x509 {key} -keyout ca.key -out ca.pem -subj /CN=ca",
        f"req {key} -keyout key.pem -out csr.pem -subj /CN=service",
        "x509 -req -in csr.pem -CA ca.pem -CAkey ca.key -CAcreateserial -extfile names -out cert.pem",
    ):
        subprocess.run([program("openssl"), *command.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    service, _ = make_service("https", tls=context)
    service.answer_always(lambda _: reply())
    for trusted in ("ca.pem", "cert.pem"):  # a certificate that is no root may be trusted too
        assert start(f"tls: {{ca_file: {tmp_path / trusted}}}", service.url).ask().status == 200


def test_a_tls_goodbye_ends_a_reply_though_the_socket_stays_open(start, make_service):
    service, config = make_service("https")
    sidecar = start(config, service.url)
    caller = sidecar.send(request())
    upstream = service.take()
    with sidecar.paused():
        in_background(upstream.send(b"HTTP/1.1 200 OK\r\n\r\nall").sock.unwrap)
        time.sleep(0.1)
    assert caller.read_message().body == b"all"


@needs_ipv6
def test_ipv6_on_both_sides(start, make_service):
    service, _ = make_service("http", address=("::1", 0), family=socket.AF_INET6)
    sidecar = start("", f"http://[::1]:{service.port}", variables={"SIDECAR_BIND": "*"})
    for host in ("::1", "127.0.0.1"):
        sidecar.connect(host=host).send(request())
        assert service.take().request["X-Forwarded-For"] == host


@pytest.fixture
def start_with_dns(start, tmp_path):
    """The name `app.test` resolves to the ports that `sidecar.resolve_to` gives, on loopback."""
    zone = tmp_path / "zone"

    def start_with_dns(config, *answers):
        command = patched(f"""
            import pathlib, socket, time
            real = socket.getaddrinfo
            def getaddrinfo(host, port, *arguments, flags=0, **options):
                if host != "app.test" or flags:
                    return real(host, port, *arguments, flags=flags, **options)
                answers = pathlib.Path({str(zone)!r}).read_text().split()
                if answers == ["slow"]:
                    time.sleep(600)
                if not answers:
                    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
                return [real("127.0.0.1", answer, **options)[0] for answer in answers]
            socket.getaddrinfo = getaddrinfo
        """)
        sidecar = start(config, "http://app.test", command=command)
        sidecar.resolve_to = lambda *answers: zone.write_text(" ".join(map(str, answers)))
        sidecar.resolve_to(*answers)
        return sidecar

    return start_with_dns


def test_a_real_name_is_resolved(start, service):
    warm(start("", f"http://localhost:{service.port}"), service)


def test_each_address_is_tried(start_with_dns, service):
    silent = Service(backlog=0)
    with socket.create_connection(("127.0.0.1", silent.port)):  # fills its backlog
        warm(start_with_dns("", free_port(), silent.port, service.port), service)
    silent.close()


def test_steady_traffic_follows_a_name_that_moves(start_with_dns, service, make_service):
    moved, _ = make_service("http")
    service.answer_always(lambda _: reply(b"old"))
    moved.answer_always(lambda _: reply(b"new"))
    sidecar = start_with_dns("limits: {connection_age: 300ms}", service.port)
    caller = sidecar.connect()
    assert caller.send(request()).read_message().body == b"old"
    sidecar.resolve_to(moved.port)
    eventually(lambda: caller.send(request()).read_message().body == b"new")
    assert sidecar.metric("failures_total") == 0


def test_a_name_that_fails_is_a_503_until_it_resolves(start_with_dns, service):
    sidecar = start_with_dns("")
    assert sidecar.ask().failure == (503, "dns_error")
    sidecar.resolve_to(service.port)
    warm(sidecar, service)


def test_a_slow_lookup_blocks_neither_probes_nor_reloads_nor_the_exit(start_with_dns, service):
    sidecar = start_with_dns("connect: 200ms", "slow")
    callers = [sidecar.send(request()) for _ in range(50)]
    assert {caller.read_message().failure for caller in callers} == {(504, "connect_timeout")}
    assert sidecar.admin("/healthz").status == 200
    sidecar.config.write_text(f"upstream: http://localhost:{service.port}")
    sidecar.event("config_reloaded")
    warm(sidecar, service)
    sidecar.process.terminate()
    assert sidecar.wait() == 0


def test_a_tls_session_is_resumed(start, make_service):
    service, trust = make_service("https")
    sidecar, resumed = start(f"{trust}keepalive: 0s", service.url), []
    for _ in range(3):
        caller, upstream = sidecar.send(request()), service.take()
        resumed.append(upstream.sock.session_reused)
        upstream.send(reply())
        assert caller.read_message().status == 200
    assert resumed == [False, True, True]
