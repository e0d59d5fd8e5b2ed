"""A request's head: what it asks for, and the head that the upstream gets."""

import re

from sidecar.core.deadline_headers import HeaderFormat
from sidecar.core.request_ids import new_request_id
from sidecar.http1.fields import (
    CHUNKED,
    TOKEN,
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
    value_of,
)

# Any method and any target, such as raw UTF-8: the service decides what it accepts.
REQUEST_LINE = re.compile(rb"(%s) ([!-~\x80-\xff]+) HTTP/1\.([0-9])\r?\n" % TOKEN)

_HOST = b"\r\nhost"
_EXPECT = b"\r\nexpect"
_TE = b"\r\nte"
_AUTHORIZATION = b"\r\nauthorization"
_REQUEST_ID = b"\r\nx-request-id"
_FORWARDED_FOR = b"\r\nx-forwarded-for"


class RequestHead:
    __slots__ = (
        *("method", "target", "request_id", "parts", "length", "http10", "keep_alive"),
        *("expects_continue", "upgrade", "private", "deadline_fields", "_deadline_indexes"),
    )

    def __init__(self, method: bytes, target: bytes, parts: list[bytes]) -> None:
        self.method = method
        self.target = target
        self.parts = parts
        self.request_id = b""
        self.length = 0  # of the body, or CHUNKED
        self.http10 = False
        self.keep_alive = True
        self.expects_continue = False
        self.upgrade = False
        self.private = False  # it authenticates its connection, which no other caller may then use
        self.deadline_fields: list[tuple[bytes, bytes]] | None = None
        self._deadline_indexes: list[int] | None = None

    @classmethod
    def unreadable(cls) -> "RequestHead":
        """Stands for a request that is refused before its head is known."""
        request = cls(b"", b"", [])
        request.request_id = new_request_id()
        return request

    def values(self, name: bytes) -> list[bytes]:
        fields = (line.partition(b":") for line in b"".join(self.parts).split(b"\r\n")[1:])
        return [value.strip(b" \t") for sent_name, _, value in fields if sent_name.lower() == name]

    def note_deadline(self, name: bytes, indexes: list[int]) -> None:
        fields = [(name, value_of(self.parts[index])) for index in indexes]
        self.deadline_fields = (self.deadline_fields or []) + fields
        self._deadline_indexes = (self._deadline_indexes or []) + indexes

    def unchanged(self) -> bytes:
        """The head to forward, with the caller's deadline headers as they came."""
        return b"".join(self.parts) + b"\r\n\r\n"

    def with_budget(self, formats: tuple[HeaderFormat, ...], budget_ms: int) -> bytes:
        """The head to forward, with these deadline headers in place of the caller's."""
        if self._deadline_indexes:
            take_out(self.parts, self._deadline_indexes)
        ending = b"\r\n\r\n"
        for header in formats:
            ending = b"\r\n%s: %s%s" % (header.name, header.write(budget_ms), ending)
        return b"".join(self.parts) + ending


class RequestParser:
    def __init__(self, deadline_names: tuple[bytes, ...], default_host: bytes) -> None:
        """`default_host` is for HTTP/1.0 requests that name none, since they go on as HTTP/1.1."""
        self._default_host = default_host
        self._pattern = splitter(
            (_HOST, _EXPECT, _TE, _REQUEST_ID, _FORWARDED_FOR, *deadline_names),
            rb"authorization:[ \t]*(?:ntlm|negotiate)",
        )

    def parse(self, head: bytes, peer: bytes) -> RequestHead:
        line = REQUEST_LINE.match(head)
        if line is None:
            raise BadMessage("it does not begin like HTTP/1.1")
        method, target, minor = line.groups()
        if fault_in(head):
            # A mixture of line endings is ambiguous: a proxy before us may have seen other fields.
            head = tolerate(head if b"\r" in head else head.replace(b"\n", b"\r\n"))
        parts, length, options, found = split_fields(head, self._pattern)

        request = RequestHead(method, target, parts)
        if length != UNSTATED:
            request.length = length
        if options:
            request.keep_alive = b"close" not in options
        hosts = found.pop(_HOST, ())
        if len(hosts) > 1:
            raise BadMessage("it has more than one Host")
        if minor != b"1":
            parts[0] = parts[0].replace(b" HTTP/1." + minor, b" HTTP/1.1", 1)
            request.http10 = minor == b"0"
            if request.http10 and b"keep-alive" not in options:
                request.keep_alive = False
            if not hosts:
                parts.append(b"\r\nHost: " + self._default_host)
        if _FORWARDED_FOR not in found:
            parts.append(b"\r\nX-Forwarded-For: " + peer)
        if found:
            _apply_fields(request, found, options, peer)
        if not request.request_id:
            request.request_id = request_id = new_request_id()
            parts.append(b"\r\nX-Request-Id: " + request_id)
        return request


def _apply_fields(
    request: RequestHead, found: dict[bytes, list[int]], options: frozenset[bytes], peer: bytes
) -> None:
    parts = request.parts
    for name, indexes in found.items():
        if name == _REQUEST_ID:
            request.request_id = value_of(parts[indexes[0]])
            if not request.request_id:
                take_out(parts, indexes)
        elif name == _FORWARDED_FOR:
            last = parts[indexes[-1]].rstrip(b" \t")
            parts[indexes[-1]] = last + (b", " if value_of(last) else b" ") + peer
        elif name == TRANSFER_ENCODING:
            codings = members_at(parts, indexes)
            if request.http10 or codings[-1:] != [b"chunked"] or b"chunked" in codings[:-1]:
                raise BadMessage("its Transfer-Encoding leaves the end of its body unknown")  # RFC 9112, 6.1
            request.length = CHUNKED
        elif name == _EXPECT:
            request.expects_continue = not request.http10 and b"100-continue" in members_at(parts, indexes)
        elif name == _TE:
            trailers = b"trailers" in members_at(parts, indexes)
            take_out(parts, indexes)
            if trailers:  # they are relayed, so the promise holds for this hop too
                parts.append(b"\r\nTE: trailers")
        elif name == UPGRADE:
            _apply_upgrade(request, indexes, options)
        elif name == _AUTHORIZATION:
            request.private = True
        else:
            request.note_deadline(name[2:], indexes)


def _apply_upgrade(request: RequestHead, indexes: list[int], options: frozenset[bytes]) -> None:
    """After an upgrade to HTTP/2, every later request would pass unseen, with no deadline."""
    parts = request.parts
    offers = members_at(parts, indexes)
    others = [offer for offer in offers if offer not in (b"h2c", b"h2")]
    request.upgrade = bool(others) and b"upgrade" in options and not request.http10
    if not request.upgrade or others != offers:
        take_out(parts, indexes)
        if request.upgrade:
            parts.append(b"\r\nUpgrade: " + b", ".join(others))
    if request.upgrade:
        parts.append(b"\r\nConnection: Upgrade")
