"""Certificates as cert-manager writes them, and a TLS socket that two threads may share."""

import ssl
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count

import trustme
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, load_pem_private_key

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


class TlsSocket:
    """It is strict: an end with no closing record is an error."""

    def __init__(self, sock, context, session=None, server_side=False):
        self._sock, self._incoming, self._outgoing = sock, ssl.MemoryBIO(), ssl.MemoryBIO()
        name = None if server_side else "127.0.0.1"
        self.session = context.wrap_bio(self._incoming, self._outgoing, server_side, name, session)
        self._lock, self._sending = threading.Lock(), threading.Lock()

    def __getattr__(self, name):
        return getattr(self._sock, name)

    def shake(self):
        """Our last message is sent with the first data, as quick clients do."""
        while True:
            try:
                self.session.do_handshake()
                return self
            except ssl.SSLWantReadError:
                self.sendall(b"")
                self._fill()
            except ssl.SSLError:
                with suppress(OSError):
                    self._sock.sendall(self._outgoing.read())
                raise

    def _fill(self):
        data = self._sock.recv(1 << 20)
        if not data:
            raise ConnectionAbortedError("it closed with no close_notify")
        with self._lock:
            self._incoming.write(data)

    def sendall(self, data, end=False):
        with self._sending:
            with self._lock:
                if data:
                    self.session.write(data)
                if end:
                    with suppress(ssl.SSLWantReadError):
                        self.session.unwrap()
                records = self._outgoing.read()
            self._sock.sendall(records)

    def recv(self, size):
        while True:
            try:
                with self._lock:
                    return self.session.read(size)
            except ssl.SSLZeroReturnError:
                return b""
            except ssl.SSLWantReadError:
                self._fill()


def secured(wire, context, session=None):
    wire.sock = TlsSocket(wire.sock, context, session)
    wire.sock.shake()
    return wire
