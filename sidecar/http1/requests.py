"""Reads a request's head, and makes the head that the upstream gets."""

import re
from functools import lru_cache
from typing import Final

from sidecar.core.lifecycle.edits import AttemptEdits, HeaderEdits, edit_on_arrival
from sidecar.core.message.paths import is_visible
from sidecar.core.message.request import RPC_TYPES, Request
from sidecar.core.message.syntax import TOKEN, BadMessage, other_protocol, remember
from sidecar.core.message.trace_context import TRACEPARENT, UNSAMPLED
from sidecar.http1.heads import NOT_HTTP, TOO_MANY_ZEROS, HeadReader
from sidecar.http1.layout import Splitter, WholeHead, add_line, remove_plain_lines
from sidecar.http1.request_shape import RequestShape, request_shape
from sidecar.http1.templates import Templates

_REQUEST_LINE: Final = re.compile(rb"(%s) ([!-~\x80-\xff]++) HTTP/1\.([0-9])(?![^\r\n])" % TOKEN)
HTTP2_BEGINNING: Final = b"PRI * HTTP/2.0"  # which has the form of a head with no fields
_FIRST_LINE: Final = re.compile(rb"%s|%s\r\n" % (_REQUEST_LINE.pattern, re.escape(HTTP2_BEGINNING)))


def _normalize(head: bytes) -> bytes:
    """Bare line feeds throughout are fine. A mixture is not: a proxy before us may have seen other fields."""
    return head if b"\r" in head else head.replace(b"\n", b"\r\n")


def request_reader() -> HeadReader:
    return HeadReader(_FIRST_LINE, _normalize)


class Http1Request(Request):
    """Its positions are those of values among the parts of its split head."""

    _whole: WholeHead | None = None  # those parts joined, if a header has been looked up

    def __init__(
        self, method: bytes, target: bytes, shape: RequestShape, length: int, parts: list[bytes], size: int
    ) -> None:
        super().__init__(method, target)
        self.is_rpc, self.expects_continue = shape.is_rpc, shape.expects_continue
        self.shape = shape
        self.length = length  # of the body, or CHUNKED
        self._parts = parts
        self._size = size

    @property
    def is_last(self) -> bool:
        """Whether the caller has promised that nothing follows this head."""
        shape = self.shape
        return not (shape.keep_alive or self.length or shape.traits.upgrade or shape.traits.connect)

    def values(self, name: bytes) -> list[bytes]:
        if self._whole is None:
            self._whole = WholeHead(b"".join(self._parts))
        return self._whole.values(name)

    def http_version(self) -> str:
        return "1.0" if self.shape.traits.http10 else "1.1"

    def size(self) -> int:
        return self._size

    def value_at(self, position: int) -> bytes:
        return self._parts[position].strip(b" \t")

    def set_at(self, position: int, value: bytes) -> None:
        self._parts[position] = b" " + value

    def remove_at(self, position: int) -> None:
        self._parts[position - 1] = self._parts[position] = b""

    def append(self, name: bytes, value: bytes, unique: bool) -> None:
        add_line(self._parts, name, value)

    def head(self, edits: AttemptEdits) -> bytes:
        parts = self._parts
        own = len(parts)
        for name, value in edits.fields:
            add_line(parts, name, value)
        parts.append(b"\r\n\r\n")
        head = b"".join(parts)
        while len(parts) > own:
            parts.pop()
        end = len(self.method) + 1 + len(self.target)
        return head[:end] + edits.query + head[end:] if edits.query else head


@lru_cache(maxsize=64)  # many clusters mark the same fields
def _splitter_for(names: tuple[bytes, ...], ignores_unsampled: bool) -> Splitter:
    conditions = {
        b"authorization": rb"[ \t]*(?:ntlm|negotiate)",
        b"content-type": rb"[ \t]*(?:%s)" % b"|".join(map(re.escape, RPC_TYPES)),
    }
    exceptions = {TRACEPARENT: b" " + UNSAMPLED} if ignores_unsampled else None
    return Splitter(names, (b"expect", b"te"), conditions, exceptions)


class RequestParser:
    def __init__(self, edits: HeaderEdits) -> None:
        self.edits = edits
        templates = edits.templates
        if not isinstance(templates, Templates):
            templates = edits.templates = Templates(_splitter_for(edits.names, edits.ignores_unsampled))
        self._templates = templates

    def recognize(
        self, data: bytes, limit: int, peer: bytes, identity: bytes
    ) -> tuple[Http1Request | None, bytes]:
        """If the data begins with a whole head of a usual kind: its request, and what follows."""
        shape, parts, rest = self._templates.recognize(data, limit, None)
        if isinstance(shape, RequestShape):
            first, start = parts[0], len(shape.method) + 1
            target = first[start : first.find(32, start)]
            if is_visible(target):
                return self._request(target, shape, parts, len(data) - len(rest) - 4, peer, identity), rest
        return None, data

    def parse(self, head: bytes, peer: bytes, identity: bytes = b"") -> Http1Request:
        parts, edits = self._templates.splitter.split(head), self.edits
        words = parts[0].split(b" ", 2)
        if len(words) < 3 or not is_visible(words[1]):
            raise BadMessage(other_protocol(head) or NOT_HTTP)
        method, target, version = words[0], words[1], words[2][:9]  # with the byte that ends the line
        marks = b"".join(parts[1::3])
        key = method, version, marks
        shape = edits.shapes.get(key)
        if not isinstance(shape, RequestShape):  # otherwise that method and version have passed before
            if (line := _REQUEST_LINE.match(head)) is None:
                raise BadMessage(other_protocol(head) or NOT_HTTP)
            shape = request_shape(method, line[3], marks, edits)
            remember(edits.shapes, key, method + marks, shape)
        if self._templates.missed():
            self._templates.learn(head, method + b" ", b"[^ ]++ " + re.escape(version[:8]), shape, None)
        return self._request(target, shape, parts, len(head), peer, identity)

    def _request(
        self, target: bytes, shape: RequestShape, parts: list[bytes], size: int, peer: bytes, identity: bytes
    ) -> Http1Request:
        method = shape.method
        for index in shape.dropped:
            parts[index] = b""
        if shape.rewritten:
            remove_plain_lines(parts, shape.named_by_connection)
            parts[0] = b"%s %s HTTP/1.1%s" % (method, target, parts[0][len(method) + len(target) + 10 :])
            parts.append(shape.added)
        try:
            length = int(parts[shape.length_at]) if shape.length_at else shape.length
        except ValueError:
            raise BadMessage(TOO_MANY_ZEROS) from None
        request = Http1Request(method, target, shape, length, parts, size)
        edit_on_arrival(request, self.edits, shape.positions, peer, identity)
        return request
