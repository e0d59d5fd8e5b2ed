"""Validates the fields of a head or of trailers (RFC 9113, 8.2 and 8.3), and finds the few that matter here.

Real traffic has few arrangements of names. Each is thought through once, and its layout is remembered.
"""

import re
from collections.abc import Hashable
from typing import Final

from sidecar.core.message.dialects import read_grpc_status
from sidecar.core.message.request import Head
from sidecar.core.message.syntax import BadMessage, HeadTooLarge, remember
from sidecar.http2.compression import Field
from sidecar.http2.frames import FIELD_OVERHEAD_BYTES

_NAME: Final = re.compile(rb":?[!-9;-@\[-~]+")
_OF_THE_HOP: Final = (b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade")


class FieldLayout:
    """Where each name stands. -1 means nowhere."""

    def __init__(self, names: tuple[bytes, ...]) -> None:
        self.names = names
        self.positions: dict[bytes, list[int]] = {}
        for position, name in enumerate(names):
            if not _NAME.fullmatch(name) or name in _OF_THE_HOP:
                raise BadMessage("a field's name is not allowed in HTTP/2")
            self.positions.setdefault(name, []).append(position)
        pseudo = [name for name in names if name.startswith(b":")]
        if tuple(pseudo) != names[: len(pseudo)] or len(set(pseudo)) < len(pseudo):
            raise BadMessage("a pseudo-field is repeated, or follows a field")
        self.names_bytes = sum([len(name) + FIELD_OVERHEAD_BYTES for name in names])
        self.is_trailers = not pseudo
        self.is_reply = pseudo == [b":status"]
        self.is_tunnel = set(pseudo) == {b":method", b":authority"}
        self.is_request = set(pseudo) - {b":authority"} == {b":method", b":scheme", b":path"}
        self.method_at = self._first(b":method")
        self.scheme_at = self._first(b":scheme")
        self.path_at = self._first(b":path")
        self.authority_at = self.positions.get(b":authority", []) + self.positions.get(b"host", [])
        self.type_at = self._first(b"content-type")
        self.lengths_at = self.positions.get(b"content-length", [])
        self.request_id_at = self._first(b"x-request-id")
        self.expect_at = self._first(b"expect")
        self.grpc_status_at = self._first(b"grpc-status")

    def _first(self, name: bytes) -> int:
        return self.positions.get(name, [-1])[0]

    def positions_of(self, name: bytes) -> list[int]:
        return self.positions.get(name, [])

    def length(self, fields: list[Field]) -> int:
        """As declared, or -1."""
        if not self.lengths_at:
            return -1
        stated = fields[self.lengths_at[0]][1]
        if not (stated.isdigit() and len(stated) < 19) or any(
            fields[at][1] != stated for at in self.lengths_at
        ):
            raise BadMessage("its content-length is not one plain number")
        return int(stated)


class FieldList(Head):
    def __init__(self, fields: list[Field]) -> None:
        self._fields = fields

    def values(self, name: bytes) -> list[bytes]:
        names = (name, b":authority") if name == b"host" else (name,)
        return [field[1] for field in self._fields if field[0] in names]


_layouts: Final[dict[Hashable, FieldLayout]] = {}


def validate(fields: list[Field], limit: int) -> FieldLayout:
    names = tuple([field[0] for field in fields])
    layout = _layouts.get(names)
    if layout is None:
        layout = remember(_layouts, names, b", ".join(names), FieldLayout(names))
    values = b"".join([field[1] for field in fields])
    if layout.names_bytes + len(values) > limit:
        raise HeadTooLarge(limit)
    if 0 in values or 10 in values or 13 in values:
        raise BadMessage("a field's value has a NUL or a line break")
    return layout


def validate_trailers(fields: list[Field], limit: int, ends: bool) -> FieldLayout:
    layout = validate(fields, limit)
    if not (ends and layout.is_trailers):
        raise BadMessage("its trailers are not valid")
    return layout


def validate_reply(fields: list[Field], limit: int, ends: bool) -> tuple[FieldLayout, int]:
    """Return its layout and its status."""
    layout = validate(fields, limit)
    stated = fields[0][1] if layout.is_reply else b""
    status = int(stated) if len(stated) == 3 and stated.isdigit() else 0
    if status < 100 or status == 101 or (ends and status < 200):
        raise BadMessage("its status is not valid")
    return layout, status


def size_of(fields: list[Field]) -> int:
    """In memory, roughly."""
    size = 0
    for field in fields:
        size += len(field[0]) + len(field[1]) + 2 * FIELD_OVERHEAD_BYTES
    return size


def grpc_status_in(fields: list[Field], layout: FieldLayout) -> int:
    return -1 if layout.grpc_status_at < 0 else read_grpc_status(fields[layout.grpc_status_at][1])


def left_after(left: int, size: int, ends: bool) -> int:
    """Of a body's declared length, once this many more bytes have come."""
    if left >= 0 and (size > left or (ends and size < left)):
        raise BadMessage("its body is not as long as it declared")
    return left - size if left >= 0 else left
