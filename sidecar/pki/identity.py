"""A caller's certificate as the value of `X-Forwarded-Client-Cert`, in Envoy's text format."""

import re
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from sidecar.pki.pem import names_of

_SHORT_NAMES = {
    "commonName": "CN",
    "countryName": "C",
    "domainComponent": "DC",
    "localityName": "L",
    "organizationName": "O",
    "organizationalUnitName": "OU",
    "stateOrProvinceName": "ST",
    "streetAddress": "street",
    "userId": "UID",
    "surname": "SN",
    "givenName": "GN",
}
_SPECIAL_IN_A_SUBJECT = re.compile(r'[,+"\\<>;]|^[ #]| $')  # RFC 2253, 2.4
_NOT_PRINTABLE = re.compile(r"[^ -~]")
_NEEDS_QUOTES = re.compile(r'[,;= "]')


def identity_of(der: bytes, certificate: dict[str, Any], own_uris: Sequence[str]) -> bytes:
    members = [
        *(f"By={_name(uri)}" for uri in own_uris),
        f"Hash={sha256(der).hexdigest()}",
        f'Subject="{_subject(certificate["subject"])}"',
        *(f"{kind}={_name(name)}" for kind in ("URI", "DNS") for name in names_of(certificate, kind)),
    ]
    return ";".join(members).encode()


def _subject(parts: Sequence[Sequence[tuple[str, str]]]) -> str:
    def attribute(kind: str, value: str) -> str:
        escaped = _SPECIAL_IN_A_SUBJECT.sub(r"\\\g<0>", value)
        return f"{_SHORT_NAMES.get(kind, kind)}={_printable(escaped)}"

    return ",".join("+".join(attribute(*each) for each in reversed(part)) for part in reversed(parts))


def _name(name: str) -> str:
    """No name can end its own member, or the header."""
    text = _printable(name.replace("\\", "\\\\").replace('"', '\\"'))
    return f'"{text}"' if _NEEDS_QUOTES.search(text) else text


def _printable(text: str) -> str:
    return _NOT_PRINTABLE.sub(lambda found: "\\" + found[0].encode().hex("\\").upper(), text)
