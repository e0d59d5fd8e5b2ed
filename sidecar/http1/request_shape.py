"""What a request's fields mean for its framing and forwarding."""

from dataclasses import dataclass
from functools import cache
from typing import Final

from sidecar.core.lifecycle.edits import HeaderEdits, Positions
from sidecar.core.message.syntax import BadMessage
from sidecar.http1.layout import CHUNKED, Layout


@dataclass(eq=False)
class RequestTraits:
    """What of a request decides how its reply is framed. `traits_for` makes equal ones identical."""

    head_only: bool
    connect: bool
    upgrade: bool
    http10: bool


@cache
def traits_for(head_only: bool, connect: bool, upgrade: bool, http10: bool) -> RequestTraits:
    return RequestTraits(head_only, connect, upgrade, http10)


PLAIN: Final = traits_for(False, False, False, False)


@dataclass
class RequestShape:
    method: bytes
    traits: RequestTraits
    keep_alive: bool
    expects_continue: bool
    private: bool  # it authenticates its connection, which no other caller may then use
    is_rpc: bool
    length: int  # or CHUNKED, unless there is a `length_at`
    length_at: int
    positions: Positions
    dropped: tuple[int, ...]
    # For the few requests that need more than that.
    rewritten: bool
    added: bytes
    named_by_connection: frozenset[bytes]


def request_shape(method: bytes, minor: bytes, marks: bytes, edits: HeaderEdits) -> RequestShape:
    layout, http10, added = Layout(marks), minor == b"0", b""
    if len(layout.values_at(b"host")) > 1:
        raise BadMessage("it has more than one Host")
    if b"host" not in layout and (http10 or not edits.inbound):
        added += b"\r\nHost: " + edits.host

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
        method=method,
        traits=traits_for(method == b"HEAD", method == b"CONNECT", upgrade, http10),
        keep_alive=b"close" not in layout.options and (not http10 or b"keep-alive" in layout.options),
        expects_continue=not http10 and b"100-continue" in layout.members(b"expect"),
        private=b"authorization" in layout,
        is_rpc=b"content-type" in layout,
        length=CHUNKED if chunked else 0,
        length_at=layout.last_value_at(b"content-length"),
        positions=Positions(edits, layout.values_at),
        dropped=tuple(layout.dropped),
        rewritten=bool(added or layout.named_by_connection or minor != b"1"),
        added=added,
        named_by_connection=layout.named_by_connection,
    )
