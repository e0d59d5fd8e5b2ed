"""What a request's fields mean for its framing and forwarding."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Final

from sidecar.core.baggage import CONTEXT_NAME
from sidecar.core.messages import BadMessage
from sidecar.core.request_ids import new_request_id
from sidecar.http1.layout import CHUNKED, Layout


@dataclass(eq=False)
class Asks:
    """What of a request decides how its reply is framed. `asks_for` makes equal ones identical."""

    head_only: bool
    connect: bool
    upgrade: bool
    http10: bool


@cache
def asks_for(head_only: bool, connect: bool, upgrade: bool, http10: bool) -> Asks:
    return Asks(head_only, connect, upgrade, http10)


PLAIN: Final = asks_for(False, False, False, False)


@dataclass
class Rewrites:
    """What a destination does to the heads of its requests."""

    deadline_names: tuple[bytes, ...]
    host: bytes  # for a request that must have one and has none, and for all if it `replaces_host`
    inbound: bool = True
    linked: bool = False
    replaces_host: bool = False
    dropped: tuple[bytes, ...] = ()


@dataclass
class RequestShape:
    asks: Asks
    keep_alive: bool = False
    expects_continue: bool = False
    private: bool = False  # it authenticates its connection, which no other caller may then use
    is_rpc: bool = False
    length: int = 0  # or CHUNKED, unless there is a `length_at`
    # Places among the parts. 0 means none.
    length_at: int = 0
    request_id_at: int = 0
    forwarded_for_at: int = 0
    host_at: int = 0  # if it is to be replaced
    baggage_at: tuple[int, ...] = ()  # if the request is to be linked
    context_at: tuple[int, ...] = ()
    deadlines_at: tuple[tuple[bytes, int], ...] = ()
    dropped: tuple[int, ...] = ()
    # For the few requests that need more than that.
    rewritten: bool = False
    added: bytes = b""
    named_by_connection: frozenset[bytes] = frozenset()


class RequestHead:
    __slots__ = (
        "method",
        "target",
        "request_id",
        "shape",
        "length",
        "head",
        "bare_head",
        "link",
        "deadline_fields",
    )

    def __init__(
        self, method: bytes, target: bytes, request_id: bytes, shape: RequestShape, length: int, head: bytes
    ) -> None:
        self.method = method
        self.target = target
        self.request_id = request_id
        self.shape = shape
        self.length = length  # of the body, or CHUNKED
        # What is forwarded, less the blank line: with the caller's deadline headers, and without them.
        self.head = self.bare_head = head
        self.link: bytes | None = None
        self.deadline_fields: list[tuple[bytes, bytes]] | None = None

    @classmethod
    def unreadable(cls) -> "RequestHead":
        """Stands for a request that is refused before its head is known."""
        return cls(b"", b"", new_request_id(), RequestShape(PLAIN), 0, b"")

    @property
    def is_last(self) -> bool:
        """Whether the caller has promised that nothing follows this head."""
        shape = self.shape
        return not (shape.keep_alive or self.length or shape.asks.upgrade or shape.asks.connect)

    @property
    def is_rpc(self) -> bool:
        return self.shape.is_rpc

    def values(self, name: bytes) -> list[bytes]:
        return [value.strip(b" \t") for value in _finder(name)(self.head)]


@lru_cache(maxsize=256)
def _finder(name: bytes) -> Callable[[bytes], list[bytes]]:
    return re.compile(rb"\r\n(?i:%s):([^\r]*)" % re.escape(name)).findall


def request_shape(method: bytes, minor: bytes, marks: bytes, rewrites: Rewrites) -> RequestShape:
    layout, http10, added = Layout(marks), minor == b"0", b""
    if len(layout.values_at(b"host")) > 1:
        raise BadMessage("it has more than one Host")
    if b"host" not in layout and (http10 or not rewrites.inbound):
        added += b"\r\nHost: " + rewrites.host
    layout.drop(*rewrites.dropped)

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
        added += (b"" if kept == offers else b"\r\nUpgrade: " + b", ".join(kept)) + b"\r\nConnection: Upgrade"

    return RequestShape(
        asks=asks_for(method == b"HEAD", method == b"CONNECT", upgrade, http10),
        keep_alive=b"close" not in layout.options and (not http10 or b"keep-alive" in layout.options),
        expects_continue=not http10 and b"100-continue" in layout.members(b"expect"),
        private=b"authorization" in layout,
        is_rpc=b"content-type" in layout,
        length=CHUNKED if chunked else 0,
        length_at=layout.last_value_at(b"content-length"),
        request_id_at=min(layout.values_at(b"x-request-id"), default=0),
        forwarded_for_at=layout.last_value_at(b"x-forwarded-for"),
        host_at=layout.last_value_at(b"host") if rewrites.replaces_host else 0,
        baggage_at=tuple(layout.values_at(b"baggage")),
        context_at=tuple(layout.values_at(CONTEXT_NAME)),
        deadlines_at=tuple((name, at) for name in rewrites.deadline_names for at in layout.values_at(name)),
        dropped=tuple(layout.dropped),
        rewritten=bool(added or layout.named_by_connection or minor != b"1"),
        added=added,
        named_by_connection=layout.named_by_connection,
    )
