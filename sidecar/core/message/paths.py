"""The copy of a request's target that routes are matched against. The target itself is never changed."""

import re
from typing import Final
from urllib.parse import unquote_to_bytes

_SCHEME_AND_HOST: Final = re.compile(rb"[A-Za-z][-+.A-Za-z0-9]*://[^/?#]*")
_DOT: Final = 46
_HASH: Final = 35
_PERCENT: Final = 37
_NO_SPACE_OR_CONTROL: Final = bytes.maketrans(bytes([*range(33), 127]), b"?" * 34)
_ESCAPE: Final = re.compile(rb"%([0-9A-Fa-f]{2})")
# Escaping one of these changes its meaning (RFC 3986, 2.2). Any other byte is the same either way.
_RESERVED: Final = frozenset(b":/?#[]@!$&'()*+,;=%")


def is_visible(target: bytes) -> bool:
    """Any such target passes, such as raw UTF-8: the service decides what it accepts."""
    return len(target) > 0 and target.translate(_NO_SPACE_OR_CONTROL) == target


def path_of(target: bytes) -> bytes:
    """Without scheme, credentials, host and query. Empty for `OPTIONS *` and `CONNECT host:port`."""
    path = target.partition(b"?")[0].partition(b"#")[0]
    if path[:1] == b"/":
        return path
    origin = _SCHEME_AND_HOST.match(path)
    return (path[origin.end() :] or b"/") if origin else b""


def _decode(escape: re.Match[bytes]) -> bytes:
    byte = int(escape[1], 16)
    return escape[0].upper() if byte in _RESERVED else bytes([byte])


def decode_unreserved(text: bytes) -> bytes:
    return _ESCAPE.sub(_decode, text)


def segments_of(target: bytes) -> list[bytes] | None:
    """Unreserved escapes decoded, dot segments resolved, empty segments dropped. None if there is no path."""
    path = target.partition(b"?")[0]
    if path.startswith(b"/") and _PERCENT not in path and _HASH not in path:
        plain = path[1:].split(b"/")
        for segment in plain:
            if not len(segment) or segment[0] == _DOT:
                break
        else:
            return plain
    path = path_of(target)
    segments: list[bytes] = []
    for segment in decode_unreserved(path).split(b"/"):
        if segment == b"..":
            del segments[-1:]
        elif segment and segment != b".":
            segments.append(segment)
    return segments if path else None


def query_of(target: bytes) -> list[tuple[bytes, bytes | None]]:
    """Decoded names and values. The value of a name with no `=` is None."""
    query = target.partition(b"#")[0].partition(b"?")[2].replace(b"+", b" ")
    pairs = (pair.partition(b"=") for pair in query.split(b"&") if pair)
    return [
        (unquote_to_bytes(name), unquote_to_bytes(value) if equals else None) for name, equals, value in pairs
    ]
