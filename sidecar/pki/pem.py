"""Hands OpenSSL certificates and keys that are in memory. Their files may have changed since."""

import errno
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sidecar.core.network import KeyPair

MOST_PEM_BYTES = 64 * 1024  # what a pipe holds


@contextmanager
def _as_file(text: str) -> Iterator[str]:
    """`ssl` takes these only by path, and a pod may have nowhere to write."""
    reader, writer = os.pipe()
    try:
        with open(writer, "wb", buffering=0) as pipe:
            os.set_blocking(writer, False)
            if pipe.write(text.encode()) != len(text):
                raise OSError(errno.EFBIG, "a pipe did not hold a certificate or a key")
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)


def load_pair(context: ssl.SSLContext, pair: KeyPair) -> None:
    with _as_file(pair.chain_pem) as chain, _as_file(pair.key_pem) as key:
        context.load_cert_chain(chain, key, password="")  # with none, OpenSSL would ask the terminal


def decode_first(chain_pem: str) -> dict[str, Any]:
    """In the form of `getpeercert`. `ssl` has no public name for this."""
    with _as_file(chain_pem) as chain:
        decoded: dict[str, Any] = ssl._ssl._test_decode_cert(chain)  # type: ignore[attr-defined]
    return decoded


def names_of(certificate: dict[str, Any], kind: str) -> list[str]:
    """Its alternative names of this kind, such as URI or DNS."""
    return [name for each, name in certificate.get("subjectAltName", ()) if each == kind]
