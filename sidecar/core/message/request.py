"""A request's head. Each protocol keeps its fields in its own form, and gives each one a position."""

from typing import Final

Fields = list[tuple[bytes, bytes]]

# A request with such a content type may be a stream. Connect's unary calls have plain types.
RPC_TYPES: Final = (b"application/grpc", b"application/connect+")


class Head:
    """Of a request or a reply."""

    def values(self, name: bytes) -> list[bytes]:
        """The values of the header with this lower-case name."""
        raise NotImplementedError


class Request(Head):
    # Most requests never change these, so they do not pay for setting them.
    parent_token: bytes | None = None  # put in its baggage on the way in, and taken out on the way out
    deadline_fields: Fields | None = None
    deadlines_at: tuple[int, ...] = ()
    is_rpc = False  # its content type is one of RPC_TYPES
    expects_continue = False
    request_id = b""
    awaits_id = False  # it came with none, and gets its header once its parent is known
    trace_at: tuple[list[int], list[int]] | None = None  # of `traceparent` and `tracestate`, if it is traced
    over_tls = False  # known only then
    try_token = b""  # from the sidecar of its caller, if that may repeat it
    charge: object = None  # for its memory, if it is large
    came_from = ""  # with that token: what identifies its connection

    def __init__(self, method: bytes, target: bytes) -> None:
        self.method = method
        self.target = target

    def http_version(self) -> str:
        return "1.1"

    def size(self) -> int:
        """In bytes, roughly."""
        raise NotImplementedError

    def value_at(self, position: int) -> bytes:
        raise NotImplementedError

    def set_at(self, position: int, value: bytes) -> None:
        raise NotImplementedError

    def remove_at(self, position: int) -> None:
        """The positions of the others stay as they are."""
        raise NotImplementedError

    def append(self, name: bytes, value: bytes, unique: bool) -> None:
        """`unique`: no other request has this value, so it is not worth compressing."""
        raise NotImplementedError


class SampleRequest(Request):
    """One that will never be sent: it is only matched against routes, or its head could not be read."""

    def __init__(self, method: bytes = b"", target: bytes = b"", fields: Fields | None = None) -> None:
        super().__init__(method, target)
        self._fields = fields or []
        self.is_rpc = any(value.lower().startswith(RPC_TYPES) for value in self.values(b"content-type"))

    def values(self, name: bytes) -> list[bytes]:
        return [value for sent_name, value in self._fields if sent_name == name]
