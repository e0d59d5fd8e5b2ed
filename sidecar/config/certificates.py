"""Reads the certificates and keys that a config names, and says what is wrong with them."""

import re
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from sidecar.config.errors import KeyPath, Mistakes
from sidecar.config.files import read_bounded
from sidecar.config.schema import PairKeys
from sidecar.core.network import KeyPair
from sidecar.pki.pem import MOST_PEM_BYTES, decode_first, load_pair, names_of

_BEGINNING = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----")
_MISMATCHES = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")


def untimely(pair: KeyPair, now: float) -> str:
    """Why nobody would accept it now, if that is so."""
    if now > pair.valid_until:
        return f"the certificate in {pair.path} expired at {_written(pair.valid_until)}"
    if now < pair.valid_from:
        return f"the certificate in {pair.path} is not valid until {_written(pair.valid_from)}"
    return ""


def _written(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M:%S} UTC"


class PemFiles:
    """Each file is read once, however many keys name it."""

    def __init__(self, folder: Path | None, mistakes: Mistakes) -> None:
        """Relative paths start from `folder`. With none, no file is read."""
        self.contents: dict[Path, bytes | None] = {}  # None for one that could not be read
        self.pairs: dict[KeyPath, KeyPair] = {}
        self._folder = folder
        self._mistakes = mistakes
        self._good_authorities: set[str] = set()
        self._good_pairs: dict[tuple[Path, Path], KeyPair] = {}

    def authorities(self, name: str | None, key: KeyPath) -> str | None:
        if not (name and self._folder):
            return None
        path = self._folder / name
        if (pem := self._read(path, key, "CERTIFICATE")) is None or pem in self._good_authorities:
            return pem
        with suppress(ssl.SSLError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
            self._good_authorities.add(pem)
            return pem
        self._mistakes.add(key, _damaged(path))
        return None

    def pair(self, keys: PairKeys, place: KeyPath, is_required: bool = False) -> KeyPair | None:
        names = {"cert_file": keys.cert_file, "key_file": keys.key_file}
        missing = [key for key in names if not (names[key] or self._mistakes.already_has((*place, key)))]
        if len(missing) == 1 or (missing and is_required):
            self._mistakes.add(
                place, f"it has no {' or '.join(missing)}: write both, even if one file holds both"
            )
        if not (keys.cert_file and keys.key_file and self._folder):
            return None
        paths = self._folder / keys.cert_file, self._folder / keys.key_file
        if pair := self._good_pairs.get(paths) or self._load_pair(*paths, place):
            self.pairs[place] = self._good_pairs[paths] = pair
        return pair

    def _load_pair(self, cert_path: Path, key_path: Path, place: KeyPath) -> KeyPair | None:
        at_cert, at_key = (*place, "cert_file"), (*place, "key_file")
        chain, key = (
            self._read(cert_path, at_cert, "CERTIFICATE"),
            self._read(key_path, at_key, "PRIVATE KEY"),
        )
        if chain is None or key is None:
            return None
        if re.search(r"BEGIN ENCRYPTED|Proc-Type: *4,ENCRYPTED", key):
            self._mistakes.add(at_key, f"the key in {key_path} is encrypted: decrypt it with `openssl pkey`")
            return None
        for path, pem, at in ((cert_path, chain, at_cert), (key_path, key, at_key)):
            if len(pem) > MOST_PEM_BYTES:
                self._mistakes.add(at, f"{path} is larger than 64 KiB: give only the certificate's own chain")
                return None
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=chain)
            certificate = decode_first(chain)
        except (ssl.SSLError, ValueError):
            self._mistakes.add(at_cert, _damaged(cert_path))
            return None
        pair = KeyPair(
            path=str(cert_path),
            chain_pem=chain,
            key_pem=key,
            valid_from=ssl.cert_time_to_seconds(certificate["notBefore"]),
            valid_until=ssl.cert_time_to_seconds(certificate["notAfter"]),
            uris=tuple(names_of(certificate, "URI")),
        )
        try:
            load_pair(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), pair)
        except OSError:
            self._mistakes.add(at_key, _why_unusable(cert_path, key_path))
            return None
        return pair

    def _read(self, path: Path, key: KeyPath, label: str) -> str | None:
        """`label` is that of the PEM block which it must hold."""
        try:
            data = self.contents[path] = self.contents.get(path) or read_bounded(path)
        except OSError as error:
            self.contents[path] = None
            self._mistakes.add(key, f"cannot read {path}: {error.strerror}")
            return None
        # Comments come in any language, and a pasted block keeps its indent.
        pem = re.sub(r"(?m)^[ \t]+", "", data.decode("ascii", errors="ignore"))
        labels = _BEGINNING.findall(pem)
        if not any(each.endswith(label) for each in labels):
            other = f", only a {labels[0].lower()}" if labels else ""
            self._mistakes.add(key, f"{path} holds no {label.lower()}{other}: give a PEM file")
        elif len(labels) != len(re.findall(r"-----END [A-Z0-9 ]+-----", pem)):
            self._mistakes.add(key, _damaged(path))
        else:
            return pem
        return None


def _damaged(path: Path) -> str:
    return f"{path} is damaged or cut short: give a whole PEM file"


def _why_unusable(cert_path: Path, key_path: Path) -> str:
    reason = ""
    try:  # `ssl` gives OpenSSL's reason only for real files
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert_path, key_path, password="")
    except OSError as error:
        reason = getattr(error, "reason", None) or ""
    if reason in _MISMATCHES:
        return f"the key in {key_path} does not match the first certificate in {cert_path}: give its own key"
    if reason.endswith(("TOO_SMALL", "TOO_WEAK")):
        return f"the certificate in {cert_path} is too weak: use RSA 2048 or P-256, signed with SHA-256"
    return _damaged(key_path)
