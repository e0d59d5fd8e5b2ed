"""Reads a request's head, and makes the head that the upstream gets."""

import re
from collections.abc import Hashable
from functools import lru_cache
from typing import Final

from sidecar.core.baggage import CONTEXT_NAME, relink
from sidecar.core.deadline_headers import Formats, budget_fields
from sidecar.core.dialects import RPC_TYPES
from sidecar.core.exchange import Exchange
from sidecar.core.messages import TOKEN, BadMessage, other_protocol, remember
from sidecar.core.request_ids import new_request_id
from sidecar.core.server_cap import Fields
from sidecar.http1.heads import NOT_HTTP, TOO_MANY_ZEROS, HeadReader
from sidecar.http1.layout import remove_plain_lines, splitter
from sidecar.http1.request_shape import RequestHead, RequestShape, Rewrites, request_shape

# Any method and any target, such as raw UTF-8: the service decides what it accepts.
_REQUEST_LINE: Final = re.compile(rb"(%s) ([!-~\x80-\xff]++) HTTP/1\.([0-9])(?![^\r\n])" % TOKEN)
_match_request_line: Final = _REQUEST_LINE.match
HTTP2_BEGINNING: Final = b"PRI * HTTP/2.0"  # which has the form of a head with no fields
_FIRST_LINE: Final = re.compile(rb"%s|%s\r\n" % (_REQUEST_LINE.pattern, re.escape(HTTP2_BEGINNING)))


def _mend(head: bytes) -> bytes:
    """Bare line feeds throughout are fine. A mixture is not: a proxy before us may have seen other fields."""
    return head if b"\r" in head else head.replace(b"\n", b"\r\n")


def request_reader() -> HeadReader:
    return HeadReader(_FIRST_LINE, _mend)


@lru_cache(maxsize=1024)  # a route's budget is nearly always the same number
def deadline_lines(formats: Formats, budget_ms: int, head_budget_ms: int) -> bytes:
    """And the blank line that ends the head."""
    fields = budget_fields(formats, budget_ms, head_budget_ms)
    return b"".join([b"\r\n%s: %s" % field for field in reversed(fields)]) + b"\r\n\r\n"


def with_cap(head: bytes, target: bytes, query: bytes, fields: Fields) -> bytes:
    end = head.index(b" ") + 1 + len(target)
    return b"".join([head[:end], query, head[end:], *[b"\r\n%s: %s" % field for field in fields]])


def head_to_send(request: RequestHead, exchange: Exchange, now: float) -> bytes:
    formats, budget_ms, head_budget_ms = exchange.sending(now)
    if formats is None:
        return request.head + b"\r\n\r\n"
    head = request.bare_head
    if exchange.policy.server_cap is not None:
        head = with_cap(head, request.target, *exchange.server_cap(now))
    return head + deadline_lines(formats, budget_ms, head_budget_ms)


@lru_cache(maxsize=64)  # many destinations mark the same fields
def _pattern_for(names: tuple[bytes, ...], inbound: bool, linked: bool) -> re.Pattern[bytes]:
    return splitter(
        [
            b"host",
            b"x-request-id",
            *names,
            *[b"x-forwarded-for"] * inbound,
            *[b"baggage", CONTEXT_NAME] * linked,
        ],
        (b"expect", b"te"),
        rb"authorization:[ \t]*(?:ntlm|negotiate)",
        rb"content-type:[ \t]*(?:%s)" % b"|".join(map(re.escape, RPC_TYPES)),
    )


class RequestParser:
    def __init__(self, rewrites: Rewrites) -> None:
        self._rewrites = rewrites
        self._inbound = rewrites.inbound
        self._linked = rewrites.linked
        self._host = b" " + rewrites.host
        self._shapes: dict[Hashable, RequestShape] = {}
        self._split = _pattern_for(
            rewrites.deadline_names + rewrites.dropped, rewrites.inbound, rewrites.linked
        ).split

    def parse(self, head: bytes, peer: bytes) -> RequestHead:
        line = _match_request_line(head)
        if line is None:
            raise BadMessage(other_protocol(head) or NOT_HTTP)
        method, target, minor = line.groups()
        parts = self._split(head)
        marks = b"".join(parts[1::3])
        key = method, minor, marks
        shape = self._shapes.get(key) or remember(
            self._shapes, key, method + marks, request_shape(method, minor, marks, self._rewrites)
        )

        for index in shape.dropped:
            parts[index] = b""
        if shape.rewritten:
            remove_plain_lines(parts, shape.named_by_connection)
            parts[0] = parts[0].replace(b" HTTP/1." + minor, b" HTTP/1.1", 1)
            parts.append(shape.added)
        if not self._inbound:
            if shape.host_at:
                parts[shape.host_at] = self._host
        elif shape.forwarded_for_at:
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
        link = self._link(parts, shape) if self._linked else None
        request = RequestHead(method, target, request_id, shape, length, b"".join(parts))
        request.link = link
        if shape.deadlines_at:
            request.deadline_fields = []
            for name, index in shape.deadlines_at:
                request.deadline_fields.append((name, parts[index].strip(b" \t")))
                parts[index - 1] = parts[index] = b""
            request.bare_head = b"".join(parts)
        return request

    def _link(self, parts: list[bytes], shape: RequestShape) -> bytes | None:
        baggage, context, link = relink(
            [parts[index] for index in shape.baggage_at],
            [parts[index] for index in shape.context_at],
            self._inbound,
        )
        if baggage is not None:
            _replace(parts, shape.baggage_at, b"\r\nbaggage: ", baggage)
        if context is not None:
            _replace(parts, shape.context_at, b"\r\nCorrelation-Context: ", context)
        return link


def _replace(parts: list[bytes], values_at: tuple[int, ...], mark: bytes, value: bytes) -> None:
    for index in values_at:
        parts[index - 1] = parts[index] = b""
    if value:
        parts += mark, value
