"""A request's head: what it asks for, and the head that the upstream gets."""

import re
from collections.abc import Hashable
from functools import lru_cache

from msgspec import Struct

from sidecar.core.deadline_headers import Formats
from sidecar.core.request_ids import new_request_id
from sidecar.http1.heads import NOT_HTTP, TOKEN, TOO_MANY_ZEROS, BadMessage, HeadReader
from sidecar.http1.layout import CHUNKED, Layout, remember, remove_plain_lines, splitter

# Any method and any target, such as raw UTF-8: the service decides what it accepts.
_REQUEST_LINE = re.compile(rb"(%s) ([!-~\x80-\xff]++) HTTP/1\.([0-9])(?![^\r\n])" % TOKEN)


def _mend(head: bytes) -> bytes:
    """Bare line feeds throughout are fine. A mixture is not: a proxy before us may have seen other fields."""
    return head if b"\r" in head else head.replace(b"\n", b"\r\n")


def request_reader() -> HeadReader:
    return HeadReader(_REQUEST_LINE, _mend)


class Asks(Struct, frozen=True, cache_hash=True):
    """What of a request decides how its reply is framed."""

    head_only: bool = False
    connect: bool = False
    upgrade: bool = False
    http10: bool = False


class RequestShape(Struct, frozen=True, kw_only=True):
    asks: Asks = Asks()
    keep_alive: bool = False
    expects_continue: bool = False
    private: bool = False  # it authenticates its connection, which no other caller may then use
    length: int = 0  # or CHUNKED, unless there is a `length_at`
    # Places among the parts. 0 means none.
    length_at: int = 0
    request_id_at: int = 0
    forwarded_for_at: int = 0
    deadlines_at: tuple[tuple[bytes, int], ...] = ()
    dropped: tuple[int, ...] = ()
    # For the few requests that need more than that.
    rewritten: bool = False
    added: bytes = b""
    named_by_connection: frozenset[bytes] = frozenset()


class RequestHead(Struct, gc=False):
    method: bytes
    target: bytes
    request_id: bytes
    shape: RequestShape
    length: int  # of the body, or CHUNKED
    # What is forwarded, less the blank line: with the caller's deadline headers, and without them.
    head: bytes
    bare_head: bytes
    deadline_fields: list[tuple[bytes, bytes]] | None = None

    @classmethod
    def unreadable(cls) -> "RequestHead":
        """Stands for a request that is refused before its head is known."""
        return cls(b"", b"", new_request_id(), RequestShape(), 0, b"", b"")

    @property
    def is_last(self) -> bool:
        """Whether the caller has promised that nothing follows this head."""
        shape = self.shape
        return not (shape.keep_alive or self.length or shape.asks.upgrade or shape.asks.connect)

    def values(self, name: bytes) -> list[bytes]:
        fields = (line.partition(b":") for line in self.head.split(b"\r\n")[1:])
        return [value.strip(b" \t") for sent_name, _, value in fields if sent_name.lower() == name]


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
        shape = self._shapes.get(key) or remember(self._shapes, key, method + marks, self._shape_of(*key))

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

    def _shape_of(self, method: bytes, minor: bytes, marks: bytes) -> RequestShape:
        layout, http10, added = Layout(marks), minor == b"0", b""
        if len(layout.values_at(b"host")) > 1:
            raise BadMessage("it has more than one Host")
        if http10 and b"host" not in layout:
            added += b"\r\nHost: " + self._default_host

        chunked, codings = b"transfer-encoding" in layout, layout.members(b"transfer-encoding")
        if chunked and (http10 or codings[-1:] != [b"chunked"] or b"chunked" in codings[:-1]):
            raise BadMessage("its Transfer-Encoding leaves the end of its body unknown")  # RFC 9112, 6.1
        layout.drop(b"te")
        if b"trailers" in layout.members(b"te"):  # they are relayed, so the promise holds for this hop too
            added += b"\r\nTE: trailers"

        # After an upgrade to HTTP/2, every later request would pass unseen, with no deadline.
        offers = layout.members(b"upgrade")
        kept = [offer for offer in offers if offer not in (b"h2c", b"h2")]
        upgrade = bool(kept) and b"upgrade" in layout.options and not http10
        if not upgrade or kept != offers:
            layout.drop(b"upgrade")
        if upgrade:
            added += (
                b"" if kept == offers else b"\r\nUpgrade: " + b", ".join(kept)
            ) + b"\r\nConnection: Upgrade"

        return RequestShape(
            asks=Asks(method == b"HEAD", method == b"CONNECT", upgrade, http10),
            keep_alive=b"close" not in layout.options and (not http10 or b"keep-alive" in layout.options),
            expects_continue=not http10 and b"100-continue" in layout.members(b"expect"),
            private=b"authorization" in layout,
            length=CHUNKED if chunked else 0,
            length_at=layout.last_value_at(b"content-length"),
            request_id_at=min(layout.values_at(b"x-request-id"), default=0),
            forwarded_for_at=layout.last_value_at(b"x-forwarded-for"),
            deadlines_at=tuple((name, at) for name in self._deadline_names for at in layout.values_at(name)),
            dropped=tuple(layout.dropped),
            rewritten=bool(added or layout.named_by_connection or minor != b"1"),
            added=added,
            named_by_connection=layout.named_by_connection,
        )
