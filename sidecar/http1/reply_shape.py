"""What a reply's status and fields mean for its framing and forwarding."""

import re
from dataclasses import dataclass
from typing import Final

from sidecar.core.message.syntax import BadMessage
from sidecar.http1.bodies import Body, Chunked, Rechunked, Sized
from sidecar.http1.heads import NOT_HTTP
from sidecar.http1.layout import CHUNKED, UNSTATED, Layout
from sidecar.http1.request_shape import RequestTraits

STATUS_LINE: Final = re.compile(rb"HTTP/1\.([0-9]) ([1-9][0-9][0-9])(?![^ \r\n])")
CLOSING: Final = b"\r\nConnection: close\r\n\r\n"


def staying(traits: RequestTraits) -> bytes:
    return b"\r\nConnection: keep-alive\r\n\r\n" if traits.http10 else b"\r\n\r\n"


@dataclass
class ReplyShape:
    status: int
    interim: bool
    tunnel: bool
    open_ended: bool  # a tunnel, or a type that has no end
    reusable: bool  # whether the upstream's connection can carry another request
    ends_by_close: bool  # for the caller, whose connection then cannot
    # The end of the head, if the caller's connection is to stay open, and if not.
    staying: bytes
    closing: bytes
    length: int  # or CHUNKED or UNSTATED, unless there is a `length_at`
    length_at: int
    dropped: tuple[int, ...]
    # For the few replies that need more than that.
    rewritten: bool
    added: bytes
    named_by_connection: frozenset[bytes]

    def body(self, length: int, trailer_limit: int) -> Body:
        if length >= 0:
            return Sized(length)
        if length == CHUNKED:
            return Chunked(trailer_limit, unwrap=self.ends_by_close)
        return Body() if self.ends_by_close else Rechunked()


def reply_shape(beginning: bytes, marks: bytes, traits: RequestTraits) -> ReplyShape:
    line = STATUS_LINE.match(beginning)
    if line is None:
        raise BadMessage(NOT_HTTP)
    layout, http10, status = Layout(marks), line[1] == b"0", int(line[2])
    if status == 101 and not traits.upgrade:
        raise BadMessage("it switched protocols unasked")
    if status not in (101, 426):
        layout.drop(b"upgrade")
    tunnel = status == 101 or (traits.connect and 200 <= status < 300)
    bodiless = not tunnel and (status < 200 or status in (204, 304) or traits.head_only)  # RFC 9112, 6.3

    codings = [coding for coding in layout.members(b"transfer-encoding") if coding != b"identity"]
    coded = codings not in ([], [b"chunked"])
    if (codings and b"content-length" in layout) or b"chunked" in codings[:-1]:
        raise BadMessage("its Transfer-Encoding leaves the end of its body unknown")
    if coded and traits.http10:
        raise BadMessage("its Transfer-Encoding is one that an HTTP/1.0 caller cannot read")
    if traits.http10 or not codings:
        layout.drop(b"transfer-encoding")

    reusable = b"close" not in layout.options and (
        not http10 or (b"keep-alive" in layout.options and not codings)
    )
    length, length_at, added = 0, layout.last_value_at(b"content-length"), b""
    empty = layout.members(b"content-length") == [b"0"]
    if bodiless and (codings or (length_at and not empty)):
        reusable = False  # a careless server sends that body, and the next caller would get it
        if status < 200 or status == 204:
            layout.drop(b"content-length", b"transfer-encoding")
    if tunnel or bodiless or empty:
        length, length_at = UNSTATED if tunnel else 0, 0
    elif not length_at:
        length = CHUNKED if codings[-1:] == [b"chunked"] else UNSTATED
    ends_by_close = tunnel or (length < 0 and traits.http10) or (length == UNSTATED and coded)
    if length == UNSTATED and not ends_by_close:
        added = b"\r\nTransfer-Encoding: chunked"

    return ReplyShape(
        status=status,
        interim=status < 200 and not tunnel,
        tunnel=tunnel,
        open_ended=tunnel or b"content-type" in layout,
        reusable=reusable and length != UNSTATED,
        ends_by_close=ends_by_close,
        staying=staying(traits),
        closing=b"\r\nConnection: Upgrade\r\n\r\n" if status == 101 else b"\r\n\r\n" if tunnel else CLOSING,
        length=length,
        length_at=length_at,
        dropped=tuple(layout.dropped),
        rewritten=bool(added or layout.named_by_connection or line[1] != b"1"),
        added=added,
        named_by_connection=layout.named_by_connection,
    )
