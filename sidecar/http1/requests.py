"""Reads a request's head, and makes the head that the upstream gets."""

import re
from collections.abc import Hashable
from functools import lru_cache

from sidecar.core.deadline_headers import Formats
from sidecar.core.request_ids import new_request_id
from sidecar.http1.heads import NOT_HTTP, TOKEN, TOO_MANY_ZEROS, BadMessage, HeadReader
from sidecar.http1.layout import remember, remove_plain_lines, splitter
from sidecar.http1.request_shape import RequestHead, RequestShape, request_shape

# Any method and any target, such as raw UTF-8: the service decides what it accepts.
_REQUEST_LINE = re.compile(rb"(%s) ([!-~\x80-\xff]++) HTTP/1\.([0-9])(?![^\r\n])" % TOKEN)


def _mend(head: bytes) -> bytes:
    """Bare line feeds throughout are fine. A mixture is not: a proxy before us may have seen other fields."""
    return head if b"\r" in head else head.replace(b"\n", b"\r\n")


def request_reader() -> HeadReader:
    return HeadReader(_REQUEST_LINE, _mend)


@lru_cache(maxsize=1024)  # a route's budget is nearly always the same number
def deadline_lines(formats: Formats, budget_ms: int) -> bytes:
    """And the blank line that ends the head."""
    ending = b"\r\n\r\n"
    for header in formats:
        ending = b"\r\n%s: %s%s" % (header.name, header.write(budget_ms), ending)
    return ending


class RequestParser:
    def __init__(self, deadline_names: tuple[bytes, ...], default_host: bytes) -> None:
        """`default_host` is for HTTP/1.0 requests that name none, since they go on as HTTP/1.1."""
        self._deadline_names = deadline_names
        self._default_host = default_host
        self._shapes: dict[Hashable, RequestShape] = {}
        self._pattern = splitter(
            (b"host", b"x-request-id", b"x-forwarded-for", *deadline_names),
            (b"expect", b"te"),
            rb"authorization:[ \t]*(?:ntlm|negotiate)",
        )

    def parse(self, head: bytes, peer: bytes) -> RequestHead:
        line = _REQUEST_LINE.match(head)
        if line is None:
            raise BadMessage(NOT_HTTP)
        method, target, minor = line.groups()
        parts = self._pattern.split(head)
        marks = b"".join(parts[1::3])
        key = method, minor, marks
        shape = self._shapes.get(key) or remember(
            self._shapes, key, method + marks, request_shape(*key, self._deadline_names, self._default_host)
        )

        for index in shape.dropped:
            parts[index] = b""
        if shape.rewritten:
            remove_plain_lines(parts, shape.named_by_connection)
            parts[0] = parts[0].replace(b" HTTP/1." + minor, b" HTTP/1.1", 1)
            parts.append(shape.added)
        if shape.forwarded_for_at:
            earlier = parts[shape.forwarded_for_at].rstrip(b" \t")
            parts[shape.forwarded_for_at] = (earlier + b", " if earlier else b" ") + peer
        else:
            parts += b"\r\nX-Forwarded-For: ", peer
        if not shape.request_id_at:
            request_id = new_request_id()
            parts += b"\r\nX-Request-Id: ", request_id
        elif not (request_id := parts[shape.request_id_at].strip(b" \t")):
            request_id = new_request_id()
            parts[shape.request_id_at] = b" " + request_id
        try:
            length = int(parts[shape.length_at]) if shape.length_at else shape.length
        except ValueError:
            raise BadMessage(TOO_MANY_ZEROS) from None
        head = b"".join(parts)
        if not shape.deadlines_at:
            return RequestHead(method, target, request_id, shape, length, head, head)
        deadline_fields = []
        for name, index in shape.deadlines_at:
            deadline_fields.append((name, parts[index].strip(b" \t")))
            parts[index - 1] = parts[index] = b""
        return RequestHead(method, target, request_id, shape, length, head, b"".join(parts), deadline_fields)
