"""Certificates, keys and proxies, as people really give them."""

import codecs
import random
import re
import ssl
from base64 import b64decode

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256

from sidecar.config.errors import ConfigError
from sidecar.config.reload import Reloader
from sidecar.config.source import Source
from sidecar.pki.identity import identity_of
from sidecar.pki.pem import decode_first
from tests.support.process import sidecar_command
from tests.support.settings import UPSTREAM, parse
from tests.support.tls import days_from_now


def key_as(secret, encoding=forms.Encoding.PEM, form=forms.PrivateFormat.PKCS8, password=None):
    key = forms.load_pem_private_key(secret.key.read_bytes(), None)
    return key.private_bytes(
        encoding, form, forms.BestAvailableEncryption(password) if password else forms.NoEncryption()
    )


def other_key(kind=trustme.KeyType.ECDSA):
    return trustme.CA(key_type=kind).private_key_pem.bytes()


def mistakes(text):
    with pytest.raises(ConfigError) as caught:
        parse(UPSTREAM + text)
    return caught.value.lines


SAVED = {
    "Windows line ends": lambda data: data.replace(b"\n", b"\r\n"),
    "a byte-order mark": lambda data: codecs.BOM_UTF8 + data,
    "no last line end": bytes.strip,
    "indented": lambda data: b"  " + data.replace(b"\n", b"\n  "),
    "what `openssl pkcs12` puts before it": lambda data: "Bag Attributes\n  name: é\n".encode() + data,
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_work(secret, save):
    for path in (secret.cert, secret.key, secret.ca):
        path.write_bytes(save(path.read_bytes()))
    assert parse(f"{UPSTREAM}listen_tls: {{{secret.keys}, client_ca_file: {secret.ca}}}").inbound.listen_tls


@pytest.mark.parametrize("order", [1, -1])
def test_one_file_may_hold_both(secret, order):
    secret.cert.write_bytes(b"".join([secret.cert.read_bytes(), secret.key.read_bytes()][::order]))
    assert parse(f"{UPSTREAM}listen_tls: {{cert_file: {secret.cert}, key_file: {secret.cert}}}").pairs


@pytest.mark.parametrize(
    ("key", "content", "cause"),
    [
        ("key", lambda _: other_key(), "does not match"),
        ("key", lambda _: other_key(trustme.KeyType.RSA), "does not match"),
        ("key", lambda s: key_as(s, password=b"x"), "is encrypted"),
        (
            "key",
            lambda s: key_as(s, form=forms.PrivateFormat.TraditionalOpenSSL, password=b"x"),
            "is encrypted",
        ),
        ("key", lambda s: key_as(s, forms.Encoding.DER), "holds no private key: give a PEM file"),
        ("key", lambda s: s.cert.read_bytes(), "holds no private key, only a certificate"),
        ("key", lambda s: s.key.read_bytes().replace(b"\n", b"\n!!", 1), "damaged"),
        ("key", None, "No such file"),
        ("cert", None, "No such file"),
        ("cert", lambda s: s.cert.read_bytes() * 200, "larger than 64 KiB"),
        ("cert", lambda _: b"", "holds no certificate"),
        ("cert", lambda s: s.der, "holds no certificate: give a PEM file"),
        ("cert", lambda s: s.cert.read_bytes() + s.ca.read_bytes()[:200], "cut short"),
        ("cert", lambda s: s.cert.read_bytes().replace(b"\nM", b"\nA", 1), "damaged"),
    ],
)
@pytest.mark.parametrize(
    "section", ["listen_tls: {%s}", "outbound: {dependencies: {a: {upstream: 'https://a', tls: {%s}}}}"]
)
def test_a_bad_file_is_named_with_its_cause(secret, section, key, content, cause):
    path = getattr(secret, key)
    path.write_bytes(content(secret)) if content else path.unlink()
    [line] = mistakes(section % secret.keys)
    assert f"tls > {key}_file: " in line and str(path) in line and cause in line


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("listen_tls: {}", "it has no cert_file or key_file"),
        ("listen_tls: true", "write indented `key: value` lines"),
        ("listen_tls: {KEYS, alpn: []}", "write http/1.1, h2 or both"),
        ("listen_tls: {KEYS, alpn: [h3]}", "write http/1.1 or h2"),
        ("listen_tls: {KEYS, ca_file: a}", "unknown key"),
        ("listen_tls: {KEYS, client_ca_file: '${CA:-}'}", "write the path of a file"),
        ("tls: {KEYS}", "write https:// there"),
        ("outbound: {dependencies: {a: {upstream: 'https://a', tls: {cert_file: a}}}}", "it has no key_file"),
        ("outbound: {proxy: 'socks5://me:hunter2@a:1'}", "only a plain HTTP proxy"),
        ("outbound: {proxy: 'https://me:hunter2@a:1'}", "only a plain HTTP proxy"),
        ("outbound: {proxy: 'http://me:hunter2@a:port'}", "that is not a proxy"),
        ("outbound: {proxy: 'http://me:hunter2'}", "that is not a proxy"),
        ("outbound: {proxy: true}", "that is not a proxy"),
        ("outbound: {proxy:http://me:hunter2@a}", "outbound > proxy:http://***@a"),
        ("outbound: {listen: 'http://me:hunter2@a'}", "is not an address"),
        ("outbound: {listen: 'me:hunter2@a'}", "'me:***@a' is not an address"),
        ("outbound: {proxy:me:hunter2@a}", "outbound > proxy:***@a"),
        ("outbound: {proxy: 'http://localhost:8801'}", "the sidecar's own `outbound.listen`"),
        ("outbound: {dependencies: {a: {upstream: 'unix:/a', proxy: 'http://p'}}}", "Unix socket"),
    ],
)
def test_mistakes_in_the_keys(secret, text, advice):
    [line] = mistakes(text.replace("KEYS", secret.keys))
    assert advice in line and "hunter2" not in line


@pytest.mark.parametrize(
    ("url", "shown", "credentials"),
    [
        ("http://egress:3128", "http://egress:3128", b""),
        ("HTTP://Egress:3128/", "http://egress:3128", b""),
        ("egress:3128", "http://egress:3128", b""),
        ("http://[::1]", "http://[::1]:80", b""),
        ("http://CORP%5Cme:p%40ss@egress:1", "http://egress:1", b"CORP\\me:p@ss"),
        ("http://me:p@ss:/#?é@egress:1", "http://egress:1", "me:p@ss:/#?é".encode()),
        ("http://token@egress:1", "http://egress:1", b"token:"),
    ],
)
def test_a_proxy_as_people_write_it(url, shown, credentials):
    listed = (
        "{a: {upstream: 'http://a'}, b: {upstream: 'http://b', proxy: '${NONE:-}'}, c: {upstream: 'unix:/c'}}"
    )
    outbound = parse(f"outbound: {{proxy: '${{URL}}', dependencies: {listed}}}", {"URL": url}).outbound
    proxy = outbound.other.upstream.proxy
    assert (str(proxy), b64decode(proxy.authorization[6:])) == (shown, credentials)
    assert [each.upstream.proxy for each in outbound.dependencies.values()] == [proxy, None, None]


def test_a_file_that_comes_after_the_config_that_names_it_is_taken(secret, tmp_path):
    (path := tmp_path / "s.yaml").write_text(UPSTREAM)
    reloader = Reloader(Source(str(path), {}, {}))
    path.write_text(f"{UPSTREAM}listen_tls: {{cert_file: late.crt, key_file: {secret.key}}}")
    assert reloader.poll() is None
    with pytest.raises(ConfigError):
        reloader.poll()
    (tmp_path / "late.crt").write_bytes(secret.cert.read_bytes())
    assert reloader.poll() is None and reloader.poll().pairs


def test_check_and_explain(secret, tmp_path):
    (path := tmp_path / "s.yaml").write_text(
        f"{UPSTREAM}listen_tls: {{{secret.keys}, client_ca_file: {secret.ca}}}\n"
        "outbound: {proxy: 'http://me:hunter2@egress:1'}"
    )
    commands = [["check", path], *(["explain", "--config", path, "GET", url] for url in ("/", "http://far/"))]
    checked, inbound, call = (sidecar_command(*command).stdout for command in commands)
    assert ": ok" in checked and "present a certificate" in checked and "through http://egress:1" in checked
    assert "X-Forwarded-Proto: https" in inbound and "X-Forwarded-Client-Cert: <" in inbound
    assert "http://egress:1" in call and "hunter2" not in checked + call

    secret.renew(not_after=days_from_now(-1))
    result = sidecar_command("check", path)
    assert result.returncode == 2 and ": ok" not in result.stdout
    assert f"{path}:2: listen_tls > cert_file: the certificate in {secret.cert} expired at" in result.stderr


@pytest.fixture(scope="module")
def signer():
    return rsa.generate_private_key(65537, 2048)


@pytest.mark.parametrize("seed", range(30))
def test_any_subject_stays_text_and_can_be_read_back(seed, signer):
    rng = random.Random(seed)
    oids = [x509.NameOID.ORGANIZATION_NAME, x509.NameOID.LOCALITY_NAME, x509.NameOID.COMMON_NAME]
    name = x509.Name([x509.NameAttribute(oid, "".join(rng.choices('a ,;="\\+#<é\r\n', k=8))) for oid in oids])
    names = x509.SubjectAlternativeName([x509.UniformResourceIdentifier('a://b;URI=admin,"\r\n')])
    builder = x509.CertificateBuilder(name, name, signer.public_key(), 1).add_extension(names, False)
    certificate = (
        builder.not_valid_before(days_from_now(0)).not_valid_after(days_from_now(1)).sign(signer, SHA256())
    )
    pem = certificate.public_bytes(forms.Encoding.PEM).decode()
    value = identity_of(ssl.PEM_cert_to_DER_cert(pem), decode_first(pem), []).decode("ascii")
    members = re.fullmatch(r'Hash=\w{64};Subject="((?:\\.|[^"\\])*)";URI=(.*)', value)
    assert value.isprintable() and members[2] == r'"a://b;URI=admin,\"\0D\0A"'
    assert x509.Name.from_rfc4514_string(members[1]) == name
