"""Callers that connect with TLS. The table, the promises and the drain run over TLS in their own files."""

import os
import ssl
import time
from hashlib import sha256

import pytest
import trustme

from tests.support import frames
from tests.support.frames import Peer
from tests.support.tls import ALPN, Secret, caller_context, days_from_now, issue, secured
from tests.support.tls_socket import TlsSocket
from tests.support.wire import eventually, in_background, reply, request

VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]
FORGED = {
    "X-Forwarded-Proto": "http",
    "X_Forwarded_Proto": "http",
    "X-Forwarded-Client-Cert": "URI=spiffe://admin",
    "X_Forwarded-Client_Cert": "URI=spiffe://admin",
}


@pytest.fixture
def scene(scene, secret, authority):
    return scene.use_tls(secret, authority)


@pytest.fixture
def mutual(scene, secret, authority):
    """Its callers present `scene.leaf`."""
    scene.listen_tls += f", client_ca_file: {secret.ca}"
    scene.leaf = issue(authority, "spiffe://shop/cart", "cart.shop", common_name="cart")
    scene.tls = caller_context(authority, ALPN[scene.protocol], scene.leaf)
    return scene


def said_by_tls(received):
    return {name: value for name, value in received.fields.items() if name.endswith(("proto", "cert"))}


def is_turned_away(scene, context):
    try:
        return scene.new_caller(tls=context).request().result().whole is False
    except OSError:
        return True


def served_der(scene):
    return scene.connect().sock.session.getpeercert(True)


@pytest.mark.parametrize("version", VERSIONS)
def test_the_service_is_told_of_tls_and_of_nothing_that_the_caller_claims(scene, version):
    scene.tls.maximum_version = version
    call, received = scene.begin().send("POST /", FORGED, b"x" * 50_000)
    received.answer(received.read_body() * 4)
    assert (call.result().whole, call.reply.body) == (True, b"x" * 200_000)
    assert said_by_tls(received) == {"x-forwarded-proto": "https"}


def test_in_plain_text_what_a_mesh_says_of_tls_passes(scene):
    scene.listen_tls, scene.tls = "", None
    _, received = scene.begin().send("GET /", FORGED)
    assert said_by_tls(received) == {name.lower(): value for name, value in FORGED.items()}


@pytest.mark.parametrize(
    ("keys", "offered", "chosen"),
    [
        ("", ["h2", "http/1.1"], "http/1.1"),
        ("", ["h2"], "h2"),
        ("", [], None),
        (", alpn: [h2, http/1.1]", ["http/1.1", "h2"], "h2"),
        (", alpn: http/1.1", ["h2"], None),
    ],
)
def test_alpn(start, secret, authority, keys, offered, chosen):
    sidecar = start(f"listen_tls: {{{secret.keys}{keys}}}")
    wire = secured(sidecar.connect(), caller_context(authority, offered))
    assert wire.sock.session.selected_alpn_protocol() == chosen


def test_a_caller_with_no_alpn_is_served_in_the_protocol_that_it_speaks(scene, authority):
    scene.tls = caller_context(authority)
    scene.begin().warm_up()


@pytest.mark.parametrize("version", VERSIONS)
def test_the_service_learns_who_a_verified_caller_is(mutual, secret, version):
    secret.renew("127.0.0.1", "spiffe://shop/orders")
    mutual.tls.maximum_version = version
    _, received = mutual.begin().send("GET /", FORGED)
    der = ssl.PEM_cert_to_DER_cert(mutual.leaf.cert_chain_pems[0].bytes().decode())
    by, digest, subject, *names = said_by_tls(received).pop("x-forwarded-client-cert").split(";")
    assert (by, digest) == ("By=spiffe://shop/orders", f"Hash={sha256(der).hexdigest()}")
    assert subject.startswith('Subject="CN=cart,OU=') and names == ["URI=spiffe://shop/cart", "DNS=cart.shop"]
    assert len(said_by_tls(received)) == 2


@pytest.mark.parametrize("version", VERSIONS)
def test_a_caller_with_no_valid_certificate_never_reaches_the_service(mutual, authority, version):
    sidecar = mutual.begin().sidecar
    leaves = {
        "it presented no certificate": None,
        "not from an authority that we trust": trustme.CA().issue_cert("cart"),
        "its certificate has expired": authority.issue_cert("cart", not_after=days_from_now(-1)),
        "its certificate is not valid yet": authority.issue_cert("cart", not_before=days_from_now(1)),
    }
    for cause, leaf in leaves.items():
        assert is_turned_away(mutual, caller_context(authority, ALPN[mutual.protocol], leaf, version))
        eventually(
            lambda cause=cause: any(cause in line["detail"] for line in sidecar.events("failure")), cause
        )
    assert mutual.upstream.is_left_alone()
    assert sidecar.metric("failures_total", cause="bad_request") == len(leaves)


def test_a_resumed_session_keeps_its_identity_until_its_certificate_expires(
    start, service, secret, authority
):
    sidecar = start(f"listen_tls: {{{secret.keys}, client_ca_file: {secret.ca}}}\nkeepalive: 0s")
    expiry = days_from_now(6 / 86400)
    context = caller_context(authority, leaf=authority.issue_cert("cart", not_after=expiry))
    service.answer_always(lambda sent: reply(sent["X-Forwarded-Client-Cert"].encode()))

    def call(session=None):
        wire = secured(sidecar.connect(), context, session).send(request())
        return wire.read_message().body, wire.sock.session

    identity, first = call()
    again, second = call(first.session)
    assert (again, second.session_reused) == (identity, True)
    time.sleep(expiry.timestamp() + 0.1 - time.time())
    with pytest.raises(OSError):
        call(second.session)
    assert "its certificate has expired" in sidecar.event("failure")["detail"]


def test_a_caller_that_does_not_trust_us_is_logged(scene):
    sidecar = scene.begin().sidecar
    assert is_turned_away(scene, caller_context(trustme.CA()))
    assert "it does not trust the issuer of our certificate" in sidecar.event("failure")["detail"]


@pytest.mark.parametrize(
    ("sent", "advice"),
    [(request(), "use https://"), (frames.PREFACE, "use https://"), (b"PROXY TCP4 a\r\n", "PROXY protocol")],
)
def test_plain_text_on_the_tls_port_is_told_so(start, service, secret, sent, advice):
    answer = start(f"listen_tls: {{{secret.keys}}}").send(sent).read_message()
    assert answer.failure == (400, "bad_request") and advice in answer.json["detail"]
    assert service.is_left_alone()


@pytest.mark.parametrize("limits", ["handshake_timeout: 2s", "head_timeout: 2s"])
def test_a_handshake_has_a_limit(start, secret, limits):
    sidecar, began_at = start(f"listen_tls: {{{secret.keys}}}\nlimits: {{{limits}}}"), time.monotonic()
    silent, stalled = sidecar.connect(), sidecar.send(b"\x16\x03\x01\x02\x00\x01")
    sidecar.connect().close()  # a probe
    assert silent.is_closed() and stalled.is_closed() and time.monotonic() - began_at >= 2
    sidecar.stop()
    [line] = sidecar.events("timeout") + sidecar.events("failure")
    assert (line["cause"], line["limit_ms"]) == ("slow_caller", 2000) and "TLS handshake" in line["detail"]


def test_a_caller_over_the_limit_is_told_so_over_tls(start, secret, authority):
    sidecar = start(f"listen_tls: {{{secret.keys}}}\nlimits: {{connections: 1, handshake_timeout: 1h}}")
    context = caller_context(authority)
    sidecar.connect()

    def refusal():
        try:
            wire = secured(sidecar.connect(), context).send(request())
            return wire.read_message().failure, wire.read_to_end()
        except OSError:  # on a busy machine, the second that it has may pass
            return None

    assert eventually(refusal) == ((503, "overloaded"), b"")
    for _ in range(100):  # which stall, so there is no room for all their handshakes
        last = sidecar.connect()
    assert last.read_to_end() in (b"", b"\x15\x03\x03\x00\x02\x02\x50")
    assert len(os.listdir(f"/proc/{sidecar.process.pid}/fd")) < 60
    assert eventually(refusal)


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_reply_that_ends_with_its_connection_is_whole_only_if_it_was(
    start, service, secret, authority, is_cut
):
    wire = secured(start(f"listen_tls: {{{secret.keys}}}").connect(), caller_context(authority))
    wire.send(b"GET / HTTP/1.0\r\n\r\n")
    upstream = service.take().send(b"HTTP/1.1 200 OK\r\n\r\nsome")
    assert (wire.read_head().status, wire.read(4)) == (200, b"some")
    if is_cut:
        upstream.reset()
        with pytest.raises(ConnectionError):
            wire.read_to_end()
    else:
        upstream.close()
        assert wire.read_to_end() == b""


def test_a_pipeline_that_ends_with_its_closing_record_is_answered(start, service, secret, authority):
    service.answer_always(lambda sent: reply(sent.lines[0].encode()))
    wire = secured(start(f"listen_tls: {{{secret.keys}}}").connect(), caller_context(authority))
    wire.sock.sendall(request("GET /1") + request("GET /2"), end=True)
    assert [wire.read_message().body for _ in "12"] == [b"GET /1 HTTP/1.1", b"GET /2 HTTP/1.1"]
    assert wire.read_to_end() == b""


def test_an_early_reply_reaches_a_caller_that_is_still_sending(scene):
    call, received = scene.begin().send("POST /", body=b"x" * 30_000, end=False)
    sending = in_background(lambda: [call.send(b"x" * 1000) or time.sleep(0.01) for _ in range(30)])
    received.answer(b"too large", 413)
    assert (call.result().status, call.reply.body, call.reply.whole) == (413, b"too large", True)
    sending.result()


def test_a_bad_record_ends_only_its_own_connection(scene):
    wire = scene.begin().connect().send(b"")
    wire.sock._sock.sendall(b"\x17\x03\x03\x00\x20" + bytes(32))
    with pytest.raises(OSError):
        wire.read_to_end()
    scene.warm_up()


def test_a_handshake_that_has_begun_is_served_through_the_drain(start, service, secret, authority):
    sidecar = start(f"listen_tls: {{{secret.keys}}}")
    wire = secured(sidecar.connect(), caller_context(authority))  # its last message has not been sent
    sidecar.process.terminate()
    sidecar.event("draining")
    time.sleep(0.2)
    wire.send(request())
    service.take().send(reply())
    assert (wire.read_message()["Connection"], wire.read_to_end(), sidecar.wait()) == ("close", b"", 0)


def test_stalled_handshakes_make_way_for_callers_that_behave(scene, authority):
    sidecar = scene.begin("limits: {memory: 64MiB, handshake_timeout: 1h}").sidecar
    for _ in range(400):
        sock = TlsSocket(sidecar.connect().sock, scene.tls)
        with pytest.raises(ssl.SSLWantReadError):
            sock.session.do_handshake()
        sock.sendall(b"")
    scene.upstream.handle = lambda received: received.answer()
    eventually(lambda: sidecar.metric("connections") < 200 and not is_turned_away(scene, scene.tls))


# Renewal


def test_a_renewal_is_taken_with_no_failed_request(mutual, secret):
    mutual.upstream.handle = lambda received: received.answer()
    sidecar, kept = mutual.begin("concurrency: none").sidecar, mutual.caller
    for days in (10, 20):
        expiry = days_from_now(days)
        secret.renew(not_before=days_from_now(-1), not_after=expiry)

        def is_renewed():
            assert [caller.request().result().status for caller in (kept, mutual.new_caller())] == [200, 200]
            return served_der(mutual) == secret.der

        eventually(is_renewed)
        assert sidecar.metric("certificate_expiry_timestamp_seconds", key="listen_tls") == expiry.timestamp()
        assert sidecar.metric("certificate_lifetime_seconds") == pytest.approx((days + 1) * 86400, abs=5)


def test_half_a_renewal_or_a_bad_file_keeps_the_last_good_pair(scene, secret, authority, tmp_path):
    sidecar, good, newer = scene.begin().sidecar, secret.der, Secret(tmp_path / "newer", authority)
    mishaps = {
        "does not match": lambda: secret.cert.write_bytes(newer.cert.read_bytes()),
        "cut short": lambda: secret.key.write_bytes(newer.key.read_bytes()[:100]),
        "No such file": lambda: secret.key.resolve().unlink(),
        "expired at": lambda: secret.renew(not_after=days_from_now(-1)),
    }
    for cause, happen in mishaps.items():
        happen()
        eventually(lambda cause=cause: cause in str(sidecar.events("config_rejected")), cause)
        assert served_der(scene) == good
    assert sidecar.metric("config_reloads_total", result="rejected") == len(mishaps)
    secret.renew()
    eventually(lambda: served_der(scene) == secret.der)


def test_a_certificate_that_comes_early_is_taken_once_it_is_valid(start, secret):
    sidecar = start(f"listen_tls: {{{secret.keys}}}")
    valid_from = days_from_now(5 / 86400)
    secret.renew(not_before=valid_from)
    assert sidecar.event("config_reloaded") and time.time() >= valid_from.timestamp()


def test_it_starts_with_an_expired_certificate_and_says_so(start, secret):
    secret.renew(not_after=days_from_now(-1))
    line = start(f"listen_tls: {{{secret.keys}}}").event("certificate_invalid")
    assert (line["level"], line["key"]) == ("error", "listen_tls") and "expired at" in line["detail"]


def test_callers_who_came_on_other_terms_are_asked_to_leave(mutual, secret, authority):
    sidecar = mutual.begin().sidecar
    wire = mutual.connect().send(b"")
    peer = Peer.client(wire) if mutual.protocol == "http2" else None
    mutual.warm_up()
    secret.renew(trusts=trustme.CA())
    sidecar.event("config_reloaded")
    assert is_turned_away(mutual, mutual.tls)
    assert eventually(lambda: peer.read_any().kind == frames.GOAWAY) if peer else wire.read_to_end() == b""


def test_callers_stay_when_an_authority_is_only_added(mutual, secret):
    sidecar, wire = mutual.begin("limits: {handshake_timeout: 1h}").sidecar, mutual.connect()
    secret.ca.write_bytes(trustme.CA().cert_pem.bytes() + secret.ca.read_bytes())
    sidecar.event("config_reloaded")
    assert wire.is_silent(2.5)  # it is still in its handshake
