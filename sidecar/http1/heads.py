"""Finds where a head ends, and has llhttp validate its fields. What is forwarded is what was validated."""

import re
from collections.abc import Callable
from typing import Final

import httptools

from sidecar.core.message.syntax import TOKEN, BadMessage, HeadTooLarge, other_protocol

NOT_HTTP: Final = "it does not begin like HTTP/1.1"
TOO_MANY_ZEROS: Final = (
    "its Content-Length has thousands of digits"  # which llhttp allows, and `int` does not
)

_BEGINNING: Final = re.compile(TOKEN[:-1])
_BLANK_LINE: Final = re.compile(rb"\n\r?\n")
_LENGTH_LINE: Final = re.compile(rb"\r\ncontent-length:([^\r]*)", re.IGNORECASE)
FRAMING_LINE: Final = re.compile(rb"(?m)^(?:content-length|transfer-encoding):", re.IGNORECASE)
_SHRUNK_LINE_BYTES: Final = 200
_HARMLESS_CONTROLS: Final = bytes([*range(1, 9), 11, 12, *range(14, 32), 127])
_MASK_CONTROLS: Final = bytes.maketrans(_HARMLESS_CONTROLS, b"?" * len(_HARMLESS_CONTROLS))


class _Validator:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        parser = httptools.HttpResponseParser(None)
        parser.set_dangerous_leniencies(lenient_keep_alive=True)  # only so that it goes on after `close`
        self.feed: Callable[[bytes], None] = parser.feed_data


_validator: Final = _Validator()


def fault_in(head: bytes) -> str | None:
    """What llhttp finds wrong with the fields of a head, given without its blank line.

    The start line is passed off as the reason phrase of a 304. That reply has no body, so one parser
    serves every head, and llhttp's narrow views on methods and targets play no part.
    """
    feed = _validator.feed
    try:
        feed(b"".join((b"HTTP/1.1 304 ", head, b"\r\n\r\n")))
    except httptools.HttpParserError as error:
        _validator.reset()
        return str(error)
    return None


def _with_one_length(head: bytes) -> bytes:
    """A length that is only repeated is not ambiguous (RFC 9110, 8.6)."""
    stated = [value.strip(b" \t") for line in _LENGTH_LINE.findall(head) for value in line.split(b",")]
    if len(stated) < 2 or len(set(stated)) > 1:
        return head
    start, _, *others = _LENGTH_LINE.split(head)
    return b"".join([start, b"\r\nContent-Length: ", stated[0], *others[::2]])


class HeadReader:
    """Collects bytes up to the blank line, in time linear in their number."""

    __slots__ = ("partial", "_start_line", "_normalize", "_start_line_seen")

    def __init__(self, start_line: re.Pattern[bytes], normalize: Callable[[bytes], bytes]) -> None:
        """`normalize` rewrites the sloppy forms that this side may send, before validation."""
        self.partial: bytearray | None = None
        self._start_line = start_line
        self._normalize = normalize
        self._start_line_seen = False

    def take(self, data: bytes, limit: int) -> tuple[bytes | None, bytes]:
        """Return a valid head, without its blank line, and the bytes after it. None while it is not whole."""
        if self.partial is None:
            end = data.find(b"\r\n\r\n")
            if 0 < end <= limit - 4 and fault_in(head := data[:end]) is None:
                return head, data[end + 4 :]
        return self._collect(data, limit)

    @property
    def size(self) -> int:
        return 0 if self.partial is None else len(self.partial)

    def shrink(self, limit: int) -> None:
        """If the unfinished head is above the limit, keep only its status and its framing."""
        partial = self.partial
        if partial is not None and len(partial) > limit:
            lines = [
                line[:_SHRUNK_LINE_BYTES] + line[_SHRUNK_LINE_BYTES:][-1:] for line in partial.split(b"\n")
            ]
            framing = [line for line in lines[1:-1] if FRAMING_LINE.match(line)][:2]
            self.partial = bytearray(b"\n").join([lines[0], *framing, *lines[1:][-1:]])

    def _collect(self, data: bytes, limit: int) -> tuple[bytes | None, bytes]:
        if self.partial is None:
            data = data.lstrip(b"\r\n")  # RFC 9112, 2.2
            if not data:
                return None, b""
            self.partial = bytearray()
            self._start_line_seen = False
        partial = self.partial
        searched = len(partial)
        partial += data
        if blank_line := _BLANK_LINE.search(partial, max(searched - 2, 0), limit):
            self.partial = None
            return self.validated(bytes(partial[: blank_line.end()])), bytes(partial[blank_line.end() :])
        # Another protocol is told at once, and not left waiting for a blank line.
        if not self._start_line_seen:
            self._start_line_seen = partial.find(b"\n", searched, limit) >= 0
            if not (self._start_line if self._start_line_seen else _BEGINNING).match(partial):
                raise BadMessage(other_protocol(bytes(partial)) or NOT_HTTP)
        if len(partial) >= limit:
            raise HeadTooLarge(limit)
        return None, b""

    def validated(self, whole: bytes) -> bytes:
        if not self._start_line.match(whole):
            raise BadMessage(other_protocol(whole) or NOT_HTTP)
        whole = self._normalize(whole)
        if not whole.endswith(b"\r\n\r\n"):
            raise BadMessage("its lines do not all end alike")
        head = _with_one_length(whole[:-4])
        # llhttp refuses control bytes that a value may keep (RFC 9110, 5.5), and that services accept.
        if fault := fault_in(head.translate(_MASK_CONTROLS)):
            raise BadMessage(fault)
        return head
