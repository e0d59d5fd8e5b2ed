"""The sidecar presents a certificate to an upstream, which may be another sidecar."""

import os
import ssl

import pytest
import trustme

from tests.support.tls import ALPN, Secret, days_from_now
from tests.support.upstreams import Upstream
from tests.support.wire import eventually


@pytest.fixture
def own(authority, tmp_path):
    return Secret(tmp_path / "own", authority, "spiffe://shop/cart")


@pytest.fixture
def call_through_two(scene, start, secret):
    """From a service, by way of its sidecar and another with mutual TLS, to the scene's upstream."""

    def begin(keys):
        far = start(
            f"listen_tls: {{{secret.keys}, client_ca_file: {secret.ca}}}", scene.upstream.url, name="far"
        )
        url = far.url.replace("http", "https")
        return scene.begin_calling(f"timeout: 10s, tls: {{ca_file: {secret.ca}, {keys}}}", url)

    return begin


def test_the_far_service_learns_who_called_and_the_deadline_shrinks(call_through_two, own):
    call, received = call_through_two(own.keys).send("POST /", body=b"question")
    received.answer(received.read_body())
    assert call.result().body == b"question"
    assert received.fields["x-forwarded-client-cert"].endswith(";URI=spiffe://shop/cart")
    assert 0 < int(received.fields["x-deadline-ms"]) <= 9980


def test_a_renewed_one_is_presented_with_no_failed_call(call_through_two, own):
    scene = call_through_two(own.keys)
    scene.upstream.handle = lambda received: received.answer(
        received.fields["x-forwarded-client-cert"].encode()
    )

    def identity():
        reply = scene.caller.request("POST /").result()
        assert reply.status == 200
        return reply.body

    assert identity().endswith(b"cart")
    own.renew("spiffe://shop/basket", not_after=(expiry := days_from_now(3)))
    eventually(lambda: identity().endswith(b"basket"))
    gauge = scene.sidecar.metric("certificate_expiry_timestamp_seconds", key="outbound.dependencies.far.tls")
    assert gauge == expiry.timestamp()


@pytest.mark.parametrize(
    ("renewal", "cause"),
    [
        (None, "it asks for a client certificate"),
        ({"authority": trustme.CA()}, "it does not trust the issuer of our certificate"),
        ({"not_after": days_from_now(-1)}, "it says that our certificate has expired"),
    ],
    ids=["none", "a stranger's", "expired"],
)
def test_a_refused_certificate_is_named_and_the_call_was_not_sent(call_through_two, own, renewal, cause):
    scene = call_through_two(own.renew(**renewal).keys if renewal else "")
    problem = scene.caller.request("POST /", body=b"x").result().problem
    assert (problem["status"], problem["cause"], problem["outcome"]) == (503, "tls_error", "not_sent")
    assert problem["detail"].endswith(cause) and scene.upstream.is_left_alone()


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_any_server_that_asks_for_one_gets_it(scene, own, authority, version):
    context = authority.server()
    context.verify_mode, context.maximum_version = ssl.CERT_REQUIRED, version
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # as from Python 3.13
    context.set_alpn_protocols(ALPN[scene.protocol])
    authority.configure_trust(context)
    scene.upstream.close()
    scene.upstream = Upstream(scene.protocol, tls=context)
    _, received = scene.begin_calling(f"tls: {{ca_file: {own.ca}, {own.keys}}}").send()
    assert received.wire.sock.session.getpeercert(True) == own.der


def test_a_reply_that_ends_inside_a_record_is_cut(start, make_service):
    service, trust = make_service("https")
    caller = start(trust, service.url).send(b"GET / HTTP/1.0\r\n\r\n")
    upstream = service.take().send(b"HTTP/1.1 200 OK\r\n\r\nsome")
    assert (caller.read_head().status, caller.read(4)) == (200, b"some")
    os.write(upstream.sock.fileno(), b"\x17\x03\x03\x00\x40half")
    upstream.close()
    with pytest.raises(ConnectionResetError):
        caller.read_to_end()
