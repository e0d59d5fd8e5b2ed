"""A request's fields, and the head that the upstream gets."""

import re
from typing import Final

from sidecar.core.lifecycle.edits import AttemptEdits, HeaderEdits, Positions, edit_on_arrival
from sidecar.core.message.paths import is_visible
from sidecar.core.message.request import RPC_TYPES, Request
from sidecar.core.message.syntax import TOKEN, BadMessage, remember
from sidecar.http2.compression import Field
from sidecar.http2.heads import FieldLayout, FieldList, size_of

_IS_TOKEN: Final = re.compile(TOKEN).fullmatch
_REMOVED: Final[Field] = (b"", b"", False)


class Http2Request(Request):
    """Values that differ in every request are kept out of HPACK's tables, which they would churn."""

    def __init__(self, fields: list[Field], layout: FieldLayout) -> None:
        method = fields[layout.method_at][1] if layout.method_at >= 0 else b""
        super().__init__(method, fields[layout.path_at][1] if layout.is_request else b"")
        if layout.is_request:
            is_path = is_visible(self.target) and (self.target.startswith(b"/") or self.target == b"*")
            if not (is_path and (method == b"POST" or _IS_TOKEN(method))):
                raise BadMessage("its method or its path is not valid")
        elif not (layout.is_tunnel and method == b"CONNECT"):
            raise BadMessage("its pseudo-fields are not those of a request")
        self.is_rpc = layout.type_at >= 0 and fields[layout.type_at][1].lower().startswith(RPC_TYPES)
        self.expects_continue = (
            layout.expect_at >= 0 and b"100-continue" in fields[layout.expect_at][1].lower()
        )
        self.length = layout.length(fields)
        self._fields = fields
        self._layout = layout
        self._removed_at: list[int] = []

    def edit(self, edits: HeaderEdits, peer: bytes, identity: bytes) -> None:
        fields, layout = self._fields, self._layout
        positions = edits.shapes.get(layout)
        if not isinstance(positions, Positions):
            positions = Positions(edits, layout.positions_of)
            remember(edits.shapes, layout, b"".join(layout.names), positions)
        edit_on_arrival(self, edits, positions, peer, identity)
        if layout.request_id_at >= 0 and fields[layout.request_id_at] is not _REMOVED:
            fields[layout.request_id_at] = (b"x-request-id", self.request_id, True)
        if layout.is_request and (edits.over_tls or not edits.inbound):
            self.set_at(layout.scheme_at, b"https" if edits.secure else b"http")

    def values(self, name: bytes) -> list[bytes]:
        return FieldList(self._fields).values(name)

    def http_version(self) -> str:
        return "2"

    def size(self) -> int:
        return size_of(self._fields)

    def value_at(self, position: int) -> bytes:
        return self._fields[position][1]

    def set_at(self, position: int, value: bytes) -> None:
        name, _, secret = self._fields[position]
        self._fields[position] = (name, value, secret)

    def remove_at(self, position: int) -> None:
        if self._fields[position][0]:
            self._fields[position] = _REMOVED
            self._removed_at.append(position)

    def append(self, name: bytes, value: bytes, unique: bool) -> None:
        self._fields.append((name.lower(), value, unique))

    def head(self, edits: AttemptEdits) -> list[Field]:
        fields = self._fields.copy()
        if edits.query:
            fields[self._layout.path_at] = (b":path", self.target + edits.query, True)
        self._removed_at.sort()
        for position in reversed(self._removed_at):
            del fields[position]
        for name, value in edits.fields:
            fields.append((name.lower(), value, True))
        return fields
