"""OpenSSL's settings for each end of a connection. They are slow to make, so they are kept."""

import ssl
from functools import lru_cache

from sidecar.core.network import KeyPair, ListenTls
from sidecar.pki.pem import load_pair

# Python 3.13 changed the default. Its strict checks refuse an authority from a plain `openssl req -x509`.
_VERIFY_FLAGS = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN


@lru_cache(maxsize=64)  # loading the system's authorities takes tens of milliseconds
def client_context(verify: bool, ca_pem: str | None, pair: KeyPair | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=ca_pem)
    context.verify_flags = _VERIFY_FLAGS
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if pair is not None:
        load_pair(context, pair)
    return context


@lru_cache(maxsize=2)  # it holds the keys of its tickets, which should outlive a reload
def server_context(settings: ListenTls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # which trusts none of the system's authorities
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.num_tickets = 1
    context.set_alpn_protocols(settings.alpn)
    load_pair(context, settings.pair)
    if settings.client_ca_pem is not None:
        context.verify_flags, context.verify_mode = _VERIFY_FLAGS, ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=settings.client_ca_pem)
    return context
