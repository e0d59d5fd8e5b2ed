"""A route's key, `[METHOD ]/path[?name=value][ Header=value]`, parsed.

Keys that mean the same give equal patterns.
"""

import re
from enum import IntEnum

from msgspec import Struct

from sidecar.core.message.paths import decode_unreserved, query_of
from sidecar.core.message.syntax import TOKEN

MOST_SEGMENTS = 64
LONGEST_KEY = 2000

HEADER_NAME = re.compile(TOKEN.decode())
_METHOD = re.compile(r"[A-Za-z][-_A-Za-z]*")
_PARAMETER = re.compile(r"\{[\w.-]+\}")
_REGEX = re.compile(r"[\[\]\\|^]|\.[*+]|\(\?|\$$|^~")
# Each pair finds another router's way to write a parameter, and gives ours.
_OTHER_ROUTERS = [
    (re.compile(r"(?<=/)(?:\*\*|\*\w+|<path:\w+>|\{(?:\*+\w+|\w+(?::path|\.\.\.|=\*\*|\*))\})$"), "*"),
    (re.compile(r"(?<=/):(\w+)"), r"{\1}"),
    (re.compile(r"<(?:\w+:)?(\w+)>"), r"{\1}"),
    (re.compile(r"\$\{(\w+)\}|\{\{(\w+)\}\}"), r"{\1\2}"),
    (re.compile(r"\{(\w+)[:=][^{}]*\}"), r"{\1}"),
    (re.compile(r"(?<=/)\*(?=/)"), "{name}"),
]


class Kind(IntEnum):
    """How specific a segment is. The least wins."""

    LITERAL = 0
    PARTIAL = 1
    PARAMETER = 2
    REST = 3


class Segment(Struct, frozen=True):
    kind: Kind
    # The text before, between and after the parameters.
    texts: tuple[bytes, ...] = ()

    def matches_partly(self, segment: bytes) -> bool:
        """Each parameter takes a byte or more. Not a regex, which could backtrack for seconds."""
        first, *middle, last = self.texts
        if not (segment.startswith(first) and segment.endswith(last)):
            return False
        position, end = len(first), len(segment) - len(last)
        for text in middle:
            position = segment.find(text, position + 1, end)
            if position < 0:
                return False
            position += len(text)
        return position < end


class Pattern(Struct, frozen=True):
    method: bytes | None
    segments: tuple[Segment, ...]
    query: frozenset[tuple[bytes, bytes | None]]
    headers: frozenset[tuple[bytes, bytes]]


def parse_key(key: str) -> Pattern:
    """Raise a ValueError that says what to write, if the key is not ours."""
    words = key.split()
    if len(key) > LONGEST_KEY or not "".join(words).isprintable():
        raise ValueError(f"write at most {LONGEST_KEY} characters, all printable")
    method = None
    if len(words) > 1 and "/" not in words[0] and "=" not in words[1].partition("/")[0]:
        if not _METHOD.fullmatch(words[0]) or words[0].upper() in ("ANY", "ALL"):
            raise ValueError(f"{words[0]!r} is not a method: name one, or none to match them all")
        method = words.pop(0).upper().encode()
    if not words:
        raise ValueError("the key is empty: write a path, like GET /orders/{id}")
    target, *conditions = words
    return Pattern(
        method,
        _parse_path(target),
        _parse_query(target),
        frozenset(_parse_header(condition) for condition in conditions),
    )


def _parse_path(target: str) -> tuple[Segment, ...]:
    path = target.partition("?")[0]
    ours = path
    for theirs, replacement in _OTHER_ROUTERS:
        ours = theirs.sub(replacement, ours)
    if _REGEX.search(ours) or path.endswith("("):
        raise ValueError("a route is not a regex: write {name} for one segment, and a final /* for the rest")
    if ours != path:
        raise ValueError(f"that is another router's syntax: write {ours}")
    if "://" in path:
        raise ValueError("a route names no host: write only the path, like /orders/{id}")
    if not path.startswith("/"):
        raise ValueError(f"a path starts with a slash: write /{path}")
    if "#" in target:
        raise ValueError("a fragment never reaches a server: remove the # and what follows")
    texts = [text for text in path.split("/") if text]
    if len(texts) > MOST_SEGMENTS:
        raise ValueError(f"write at most {MOST_SEGMENTS} segments, and /* for the rest")
    if texts[-1:] == ["*"]:
        return (*map(_parse_segment, texts[:-1]), Segment(Kind.REST))
    return tuple(map(_parse_segment, texts))


def _parse_segment(text: str) -> Segment:
    if "*" in text:
        raise ValueError("* stands alone at the end, like /files/*: for part of a segment, write {name}")
    pieces = _PARAMETER.split(text)
    if any("{" in piece or "}" in piece for piece in pieces):
        raise ValueError(f"{text!r} is not a parameter: write a name in braces, like {{id}}")
    if "" in pieces[1:-1]:
        raise ValueError(f"nothing separates the parameters in {text!r}: write one")
    texts = tuple(decode_unreserved(piece.encode()) for piece in pieces)
    if texts in ((b".",), (b"..",)):
        raise ValueError("dot segments are resolved before matching: write the path without them")
    if texts == (b"", b""):
        return Segment(Kind.PARAMETER)
    return Segment(Kind.LITERAL if len(texts) == 1 else Kind.PARTIAL, texts)


def _parse_query(target: str) -> frozenset[tuple[bytes, bytes | None]]:
    query = target.partition("?")[2]
    if _PARAMETER.search(query) or "=*" in query:
        raise ValueError("a query condition is literal: write ?name=value, or ?name for any value")
    return frozenset(query_of(target.encode()))


def _parse_header(condition: str) -> tuple[bytes, bytes]:
    name, _, value = condition.partition("=")
    if not (HEADER_NAME.fullmatch(name) and value):
        raise ValueError(
            f"{condition!r} is not a condition: write Header=value, or %20 for a space in a path"
        )
    return name.lower().encode(), value.encode()
