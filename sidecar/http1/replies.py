"""A reply's head: how its body ends, and the head that the caller gets. Also the sidecar's own replies."""

import re

from sidecar.core.failure import LONGEST_ECHO_BYTES, Failure
from sidecar.http1.fields import (
    CHUNKED,
    CONTENT_LENGTH,
    TRANSFER_ENCODING,
    UNSTATED,
    UPGRADE,
    BadMessage,
    fault_in,
    members_at,
    split_fields,
    splitter,
    take_out,
    tolerate,
)
from sidecar.http1.requests import RequestHead

STATUS_LINE = re.compile(rb"HTTP/1\.([0-9]) ([1-9][0-9][0-9])[ \r\n]")

_CONTENT_TYPE = b"\r\ncontent-type"
_PATTERN = splitter((), rb"content-type:[ \t]*text/event-stream\b")
_LINE_BREAK = re.compile(rb"\r?\n")
_FOLD = re.compile(rb"\r\n[ \t]+")
_SPACE_BEFORE_COLON = re.compile(rb"(\r\n[^:\s]+)[ \t]+:")


def _ending(keep_alive: bool, http10: bool) -> bytes:
    if not keep_alive:
        return b"\r\nConnection: close\r\n\r\n"
    return b"\r\nConnection: keep-alive\r\n\r\n" if http10 else b"\r\n\r\n"


class ReplyHead:
    __slots__ = ("status", "parts", "length", "reusable", "event_stream", "tunnel", "coded")

    def __init__(self, status: int, parts: list[bytes], length: int, reusable: bool) -> None:
        self.status = status
        self.parts = parts
        self.length = length  # of the body that follows, or CHUNKED, or UNSTATED if a close ends it
        self.reusable = reusable
        self.event_stream = False
        self.tunnel = False
        self.coded = False  # it has a transfer coding other than chunked

    def rechunk(self) -> None:
        self.parts.append(b"\r\nTransfer-Encoding: chunked")

    def interim(self) -> bytes:
        return b"".join(self.parts) + b"\r\n\r\n"

    def final(self, keep_alive: bool, http10: bool) -> bytes:
        if self.tunnel:
            return b"".join(self.parts) + (
                b"\r\nConnection: Upgrade\r\n\r\n" if self.status == 101 else b"\r\n\r\n"
            )
        return b"".join(self.parts) + _ending(keep_alive, http10)


def parse_reply(head: bytes, request: RequestHead) -> ReplyHead:
    line = STATUS_LINE.match(head)
    if line is None:
        raise BadMessage("it does not begin like HTTP/1.1")
    minor, status_digits = line.groups()
    if fault_in(head):
        # A proxy is to mend these in a reply: RFC 9112, 2.2, 5.1 and 5.2.
        head = tolerate(_SPACE_BEFORE_COLON.sub(rb"\1:", _FOLD.sub(b" ", _LINE_BREAK.sub(b"\r\n", head))))
    parts, length, options, found = split_fields(head, _PATTERN)

    status = int(status_digits)
    reply = ReplyHead(status, parts, length, b"close" not in options)
    if minor != b"1":
        parts[0] = b"HTTP/1.1" + parts[0][8:]
        reply.reusable = reply.reusable and b"keep-alive" in options and TRANSFER_ENCODING not in found
    if found:
        _apply_fields(reply, found, request)
    if status < 200 or status == 204 or status == 304 or request.method in (b"HEAD", b"CONNECT"):
        _apply_lack_of_body(reply, request)
    return reply


def _apply_fields(reply: ReplyHead, found: dict[bytes, list[int]], request: RequestHead) -> None:
    parts = reply.parts
    reply.event_stream = _CONTENT_TYPE in found
    if UPGRADE in found and reply.status not in (101, 426):
        take_out(parts, found[UPGRADE])
    if indexes := found.get(TRANSFER_ENCODING):
        codings = [coding for coding in members_at(parts, indexes) if coding != b"identity"]
        if reply.length != UNSTATED or b"chunked" in codings[:-1]:
            raise BadMessage("its Transfer-Encoding leaves the end of its body unknown")
        if codings[-1:] == [b"chunked"]:
            reply.length = CHUNKED
        reply.coded = codings not in ([], [b"chunked"])
        if request.http10 and reply.coded:
            raise BadMessage("its Transfer-Encoding is one that an HTTP/1.0 caller cannot read")
        if request.http10 or not codings:
            take_out(parts, indexes)


def _apply_lack_of_body(reply: ReplyHead, request: RequestHead) -> None:
    """RFC 9112, 6.3."""
    status = reply.status
    if status == 101 and not request.upgrade:
        raise BadMessage("it switched protocols unasked")
    if status == 101 or (request.method == b"CONNECT" and 200 <= status < 300):
        reply.tunnel = True
    elif status < 200 or status in (204, 304) or request.method == b"HEAD":
        if reply.length not in (0, UNSTATED):
            reply.reusable = False  # a careless server sends that body, and the next caller would get it
            if status < 200 or status == 204:
                framing = (CONTENT_LENGTH + b":", TRANSFER_ENCODING + b":")
                reply.parts = [part for part in reply.parts if not part.lower().startswith(framing)]
        reply.length = 0


def render_failure(failure: Failure, request: RequestHead, keep_alive: bool) -> bytes:
    problem, body = failure.problem, failure.body()
    head = (
        b"HTTP/1.1 %d %s\r\nContent-Type: application/problem+json\r\nContent-Length: %d\r\n"
        b"Proxy-Status: %s\r\nX-Request-Id: %s\r\nCache-Control: no-store"
    ) % (
        problem.status,
        problem.title.encode(),
        len(body),
        failure.proxy_status(),
        request.request_id[:LONGEST_ECHO_BYTES],
    )
    return head + _ending(keep_alive, request.http10) + (b"" if request.method == b"HEAD" else body)
