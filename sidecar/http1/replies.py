"""Reads a reply's head, and makes the head that the caller gets. Also the sidecar's own replies."""

import re
from collections.abc import Hashable
from functools import cache
from typing import Final

from sidecar.core.failure.reply import Failure, reason_phrase
from sidecar.core.message.syntax import ENDLESS_TYPE, BadMessage, remember
from sidecar.http1.heads import TOO_MANY_ZEROS, HeadReader
from sidecar.http1.layout import Splitter, add_line, remove_plain_lines
from sidecar.http1.reply_shape import CLOSING, STATUS_LINE, ReplyShape, reply_shape, staying
from sidecar.http1.request_shape import RequestTraits
from sidecar.http1.templates import Templates

_splitter: Final = Splitter(
    (), (), {b"content-type": rb"[ \t]*+" + ENDLESS_TYPE, b"content-length": rb" 0(?![^\r])"}
)
split_reply: Final = _splitter.split
_LINE_BREAK: Final = re.compile(rb"\r?\n")
_FOLD: Final = re.compile(rb"\r\n[ \t]+")
_SPACE_BEFORE_COLON: Final = re.compile(rb"(\r\n[^:\s]++)[ \t]++:")


def _normalize(head: bytes) -> bytes:
    """A proxy is to normalize these in a reply: RFC 9112, 2.2, 5.1 and 5.2."""
    return _SPACE_BEFORE_COLON.sub(rb"\1:", _FOLD.sub(b" ", _LINE_BREAK.sub(b"\r\n", head)))


def reply_reader() -> HeadReader:
    return HeadReader(STATUS_LINE, _normalize)


def reply_templates() -> Templates:
    return Templates(_splitter)


_shapes: Final[dict[Hashable, ReplyShape]] = {}


def parse_reply(head: bytes, traits: RequestTraits) -> tuple[ReplyShape, bytes, int]:
    """Return its shape, the head to forward without its end, and the length of its body."""
    if 0 in head:  # llhttp does not look at the reason phrase
        raise BadMessage("its status line has a NUL")
    parts = split_reply(head)
    marks = b"".join(parts[1::3])
    key = head[:13], marks, traits
    shape = _shapes.get(key) or remember(_shapes, key, marks, reply_shape(*key))
    return forwarded(shape, parts)


def learn_reply(templates: Templates, head: bytes, shape: ReplyShape, traits: RequestTraits) -> None:
    if templates.missed():
        templates.learn(head, head.partition(b"\r\n")[0], b"", shape, traits)


def forwarded(shape: ReplyShape, parts: list[bytes]) -> tuple[ReplyShape, bytes, int]:
    for index in shape.dropped:
        parts[index] = b""
    if shape.rewritten:
        remove_plain_lines(parts, shape.named_by_connection)
        parts[0] = b"HTTP/1.1" + parts[0][8:]
        parts.append(shape.added)
    try:
        return shape, b"".join(parts), int(parts[shape.length_at]) if shape.length_at else shape.length
    except ValueError:
        raise BadMessage(TOO_MANY_ZEROS) from None


def render_failure(failure: Failure, traits: RequestTraits, keep_alive: bool) -> bytes:
    fields, body = failure.render()
    fields.insert(1, (b"Content-Length", b"%d" % len(body)))
    parts = [_status_line(failure.status)]
    for name, value in fields:
        add_line(parts, name, value)
    parts.append(staying(traits) if keep_alive else CLOSING)
    parts.append(b"" if traits.head_only else body)
    return b"".join(parts)


@cache
def _status_line(status: int) -> bytes:
    return b"HTTP/1.1 %d %s" % (status, reason_phrase(status).encode())
