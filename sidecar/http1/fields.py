"""What the heads of requests and replies share: finding their end, judging and splitting their fields.

- llhttp judges every field before any is used, and what is forwarded is what it judged.
- A head is split around the few fields that matter here. The rest passes as it came.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

import httptools

# In place of a body's length.
UNSTATED, CHUNKED = -1, -2

# Each field's line begins with the line break before it, so these names do too.
CONNECTION = b"\r\nconnection"
CONTENT_LENGTH = b"\r\ncontent-length"
TRANSFER_ENCODING = b"\r\ntransfer-encoding"
UPGRADE = b"\r\nupgrade"
_NEVER_FORWARDED = (b"\r\nkeep-alive", b"\r\nproxy-connection", b"\r\nhttp2-settings")

TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
_STARTS_WITH_TOKEN = re.compile(TOKEN[:-1]).match
_find_blank_line = re.compile(rb"\n\r?\n").search
_LENGTH_LINE = re.compile(rb"\r\ncontent-length:([^\r]*)", re.IGNORECASE)
_HARMLESS_CONTROLS = bytes([*range(1, 9), 11, 12, *range(14, 32), 127])
_MASK_CONTROLS = bytes.maketrans(_HARMLESS_CONTROLS, b"?" * len(_HARMLESS_CONTROLS))
_NO_OPTIONS: frozenset[bytes] = frozenset()
_PLAIN_OPTIONS = frozenset([b"close", b"keep-alive", b"upgrade"])


class BadMessage(Exception):
    """Its text is shown to the caller, so it never quotes the message."""


class HeadTooLarge(BadMessage):
    def __init__(self, limit: int) -> None:
        super().__init__(f"its head is larger than {limit} bytes")


class HeadReader:
    """Collects bytes up to the blank line, in time linear in their number."""

    __slots__ = ("partial", "_start_line", "_start_line_seen")

    def __init__(self, start_line: re.Pattern[bytes]) -> None:
        self.partial: bytearray | None = None
        self._start_line = start_line
        self._start_line_seen = False

    def take(self, data: bytes, limit: int) -> tuple[bytes | None, bytes]:
        """Return a whole head and the bytes after it, or None while it is not whole."""
        partial = self.partial
        if partial is None:
            data = data.lstrip(b"\r\n")  # RFC 9112, 2.2
            blank_line = _find_blank_line(data, 0, limit)
            if blank_line is not None:
                end = blank_line.end()
                return data[:end], data[end:]
            if not data:
                return None, b""
            partial = self.partial = bytearray()
            self._start_line_seen = False

        searched = len(partial)
        partial += data
        blank_line = _find_blank_line(partial, max(searched - 2, 0), limit)
        if blank_line is not None:
            self.partial = None
            return bytes(partial[: blank_line.end()]), bytes(partial[blank_line.end() :])
        # Another protocol is told at once, and not left waiting for a blank line.
        if not self._start_line_seen:
            self._start_line_seen = partial.find(b"\n", searched, limit) >= 0
            if not (self._start_line.match if self._start_line_seen else _STARTS_WITH_TOKEN)(partial):
                raise BadMessage("it does not begin like HTTP/1.1")
        if len(partial) >= limit:
            raise HeadTooLarge(limit)
        return None, b""


def _new_judge() -> httptools.HttpResponseParser:
    parser = httptools.HttpResponseParser(None)
    parser.set_dangerous_leniencies(lenient_keep_alive=True)  # only so that it goes on after `close`
    return parser


_judge = _new_judge()


def fault_in(head: bytes) -> str | None:
    """What llhttp finds wrong with the fields of a head, if anything.

    The start line is passed off as the reason phrase of a 304. That reply has no body, so one parser
    serves every head, and llhttp's narrow views on methods and targets play no part.
    """
    global _judge
    try:
        _judge.feed_data(b"HTTP/1.1 304 " + head)
    except httptools.HttpParserError as error:
        _judge = _new_judge()
        return str(error)
    return None


def tolerate(head: bytes) -> bytes:
    """Mend what llhttp refuses but RFC 9110 allows (5.5 and 8.6). Raise if that is not enough."""
    lengths = {value.strip(b" \t") for line in _LENGTH_LINE.findall(head) for value in line.split(b",")}
    if len(lengths) == 1:
        start, _, *others = _LENGTH_LINE.split(head)
        head = b"".join([start, b"\r\nContent-Length: ", *lengths, *others[::2]])
    if fault := fault_in(head.translate(_MASK_CONTROLS)):
        raise BadMessage(fault)
    return head


def splitter(names: Iterable[bytes], *beginnings: bytes) -> re.Pattern[bytes]:
    """Splits a head around the hop-by-hop fields, those named, and lines that begin like these patterns."""
    common = (CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE, *_NEVER_FORWARDED)
    lines = [*(re.escape(name.lstrip()) + b":" for name in (*common, *names)), *beginnings]
    # The engine skips a branch that starts with a set of letters faster than one that ignores case.
    by_initial: dict[bytes, list[bytes]] = {}
    for line in lines:
        cut = 2 if line.startswith(b"\\") else 1
        by_initial.setdefault(line[:cut], []).append(line[cut:])
    branches = [
        b"[%s%s](?i:%s)" % (first, first.upper(), b"|".join(rest)) for first, rest in by_initial.items()
    ]
    return re.compile(rb"(\r\n(?:%s)[^\r]*)" % b"|".join(branches))


def value_of(line: bytes) -> bytes:
    return line.partition(b":")[2].strip(b" \t")


def members_of(value: bytes) -> list[bytes]:
    """The members of a list such as `keep-alive, Upgrade`, in lower case."""
    return [stripped for member in value.lower().split(b",") if (stripped := member.strip(b" \t"))]


@lru_cache(maxsize=32)
def _options_of(value: bytes) -> frozenset[bytes]:
    return frozenset(members_of(value))


def split_fields(
    head: bytes, pattern: re.Pattern[bytes]
) -> tuple[list[bytes], int, frozenset[bytes], dict[bytes, list[int]]]:
    """Take a judged head apart.

    Return its parts, which joined are the head without hop-by-hop fields and without its blank line;
    its Content-Length; its Connection options; and where each other field of the pattern is among the parts.
    """
    parts = pattern.split(head[:-4])
    length, options = UNSTATED, _NO_OPTIONS
    found: dict[bytes, list[int]] = {}
    for index in range(1, len(parts), 2):
        name, _, value = parts[index].partition(b":")
        name = name.lower()
        if name == CONTENT_LENGTH:
            length = int(value) if len(value) < 30 else int(value.strip().lstrip(b"0") or b"0")
        elif name == CONNECTION:
            options = options | _options_of(value) if options else _options_of(value)
            parts[index] = b""
        elif name in _NEVER_FORWARDED:
            parts[index] = b""
        elif name in found:
            found[name].append(index)
        else:
            found[name] = [index]
    if not options <= _PLAIN_OPTIONS:
        # Only the plain fields: Connection must not be able to remove the framing or a deadline.
        parts[::2] = [_without(options, lines) for lines in parts[::2]]
    return parts, length, options, found


def _without(names: frozenset[bytes], lines: bytes) -> bytes:
    first, *fields = lines.split(b"\r\n")
    return b"\r\n".join([first, *(line for line in fields if line.partition(b":")[0].lower() not in names)])


def take_out(parts: list[bytes], indexes: Iterable[int]) -> None:
    for index in indexes:
        parts[index] = b""


def members_at(parts: list[bytes], indexes: Iterable[int]) -> list[bytes]:
    return [member for index in indexes for member in members_of(value_of(parts[index]))]
