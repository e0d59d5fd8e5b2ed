"""Certificates as cert-manager writes them, and callers that use them."""

import ssl
from datetime import UTC, datetime, timedelta
from itertools import count

import trustme
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

from tests.support.tls_socket import TlsSocket

ALPN = {"http1": ["http/1.1"], "http2": ["h2"]}


def days_from_now(days):
    return datetime.now(UTC).replace(microsecond=0) + timedelta(days=days)


def issue(authority, *names, **options):
    """trustme takes no URI as a name, so its certificate is signed again with those."""
    uris = [x509.UniformResourceIdentifier(name) for name in names if "://" in name]
    hosts = [name for name in names if "://" not in name]
    leaf = authority.issue_cert(*hosts or ["unused"], **options)
    if not uris:
        return leaf
    made = x509.load_pem_x509_certificate(leaf.cert_chain_pems[0].bytes())
    own_names = made.extensions.get_extension_for_class(x509.SubjectAlternativeName).value if hosts else []
    validity = made.not_valid_before_utc, made.not_valid_after_utc
    builder = x509.CertificateBuilder(
        made.issuer, made.subject, made.public_key(), made.serial_number, *validity
    )
    builder = builder.add_extension(x509.SubjectAlternativeName([*uris, *own_names]), False)
    for extension in made.extensions:
        if not isinstance(extension.value, x509.SubjectAlternativeName):
            builder = builder.add_extension(extension.value, extension.critical)
    signed = builder.sign(load_pem_private_key(authority.private_key_pem.bytes(), None), SHA256())
    return trustme.LeafCert(leaf.private_key_pem.bytes(), signed.public_bytes(Encoding.PEM), [])


class Secret:
    """A Secret's volume. As the kubelet does, it changes all its files by moving one link."""

    def __init__(self, folder, authority, *names, **options):
        self.folder, self._authority, self._versions = folder, authority, count()
        self.cert, self.key, self.ca = (folder / name for name in ("tls.crt", "tls.key", "ca.crt"))
        self.keys = f"cert_file: {self.cert}, key_file: {self.key}"
        self.renew(*names, **options)
        for path in (self.cert, self.key, self.ca):
            path.symlink_to(f"..data/{path.name}")

    def renew(self, *names, authority=None, trusts=None, **options):
        self.leaf = issue(authority or self._authority, *names or ["127.0.0.1"], **options)
        version = self.folder / f"..{next(self._versions)}"
        version.mkdir(parents=True)
        (version / "tls.crt").write_bytes(b"".join(blob.bytes() for blob in self.leaf.cert_chain_pems))
        self.leaf.private_key_pem.write_to_path(version / "tls.key")
        (trusts or self._authority).cert_pem.write_to_path(version / "ca.crt")
        (self.folder / "..new").symlink_to(version.name)
        (self.folder / "..new").replace(self.folder / "..data")
        return self

    @property
    def der(self):
        return ssl.PEM_cert_to_DER_cert(self.leaf.cert_chain_pems[0].bytes().decode())


def caller_context(authority, alpn=(), leaf=None, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = version
    authority.configure_trust(context)
    if alpn:
        context.set_alpn_protocols(alpn)
    if leaf:
        leaf.configure_cert(context)
    return context


def secured(wire, context, session=None):
    wire.sock = TlsSocket(wire.sock, context, session)
    wire.sock.shake()
    return wire
