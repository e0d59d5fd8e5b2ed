"""Makes the head that the upstream gets from a request's fields."""

import re
from typing import TYPE_CHECKING, Final

from sidecar.core.baggage import CONTEXT_NAME, relink
from sidecar.core.deadline_headers import Formats, budget_fields
from sidecar.core.dialects import RPC_TYPES
from sidecar.core.messages import TOKEN, BadMessage
from sidecar.core.request_ids import new_request_id
from sidecar.core.server_cap import Fields
from sidecar.http2.compression import Field
from sidecar.http2.heads import Layout

if TYPE_CHECKING:
    from sidecar.gateway.destination import Destination

_IS_VALID: Final = re.compile(rb"%s (?:/[!-~\x80-\xff]*|\*)" % TOKEN).fullmatch


class Request:
    link: bytes | None = None
    deadline_fields: list[tuple[bytes, bytes]] | None = None

    def __init__(self, fields: list[Field], layout: Layout | None) -> None:
        """With no layout, it stands for a request whose head cannot be trusted."""
        self.fields = fields
        self.method = self.target = self.request_id = b""
        self.is_rpc = False
        self.length = -1
        self._deadlines_at: list[int] = []
        self._path_at = -1
        if layout is None:
            self.request_id = new_request_id()
            return
        self.method = fields[layout.method_at][1] if layout.method_at >= 0 else b""
        if layout.is_request:
            self._path_at = layout.path_at
            self.target = fields[layout.path_at][1]
            if not _IS_VALID(self.method + b" " + self.target):
                raise BadMessage("its method or its path is not valid")
        elif not (layout.is_tunnel and self.method == b"CONNECT"):
            raise BadMessage("its pseudo-fields are not those of a request")
        self.is_rpc = layout.type_at >= 0 and fields[layout.type_at][1].lower().startswith(RPC_TYPES)
        self.length = layout.length(fields)

    def values(self, name: bytes) -> list[bytes]:
        names = (name, b":authority") if name == b"host" else (name,)
        return [field[1] for field in self.fields if field[0] in names]

    def address_to(self, destination: "Destination", layout: Layout, peer: bytes) -> None:
        """Values that differ in every request are kept out of HPACK's tables, which they would churn."""
        fields, rewrites = self.fields, destination.rewrites
        inbound: bool = rewrites.inbound
        if not inbound:
            for at in layout.authority_at if rewrites.replaces_host else []:
                fields[at] = (fields[at][0], rewrites.host, False)
            if layout.is_request:
                fields[layout.scheme_at] = (b":scheme", b"https" if destination.secure else b"http", False)
        elif layout.forwarded_for_at < 0:
            fields.append((b"x-forwarded-for", peer, False))
        else:
            name, earlier, secret = fields[layout.forwarded_for_at]
            fields[layout.forwarded_for_at] = (name, earlier + b", " + peer if earlier else peer, secret)

        if layout.request_id_at < 0:
            self.request_id = new_request_id()
            fields.append((b"x-request-id", self.request_id, True))
        else:
            self.request_id = fields[layout.request_id_at][1] or new_request_id()
            fields[layout.request_id_at] = (b"x-request-id", self.request_id, True)

        self._deadlines_at = layout.deadlines_at(rewrites.deadline_names)
        if self._deadlines_at:
            self.deadline_fields = [(fields[at][0], fields[at][1]) for at in self._deadlines_at]
        dropped = [at for name in rewrites.dropped for at in layout.places.get(name, [])]
        if rewrites.linked:
            baggage, context, self.link = relink(
                [fields[at][1] for at in layout.baggage_at],
                [fields[at][1] for at in layout.context_at],
                inbound,
            )
            for name, value in ((b"baggage", baggage), (CONTEXT_NAME, context)):
                if value is not None:
                    dropped += layout.places.get(name, [])
                if value:
                    fields.append((name, value, True))
        if dropped:
            self.fields = [field for at, field in enumerate(fields) if at not in dropped]
            self._deadlines_at = [at - sum([gone < at for gone in dropped]) for at in self._deadlines_at]

    def with_deadline(self, formats: Formats, budget_ms: int, head_budget_ms: int) -> list[Field]:
        fields = self.fields.copy()
        for at in self._deadlines_at:
            del fields[at]
        for name, value in budget_fields(formats, budget_ms, head_budget_ms):
            fields.append((name.lower(), value, True))
        return fields

    def add_cap(self, fields: list[Field], query: bytes, headers: Fields) -> None:
        if query:
            fields[self._path_at] = (b":path", self.target + query, True)
        fields += [(name.lower(), value, True) for name, value in headers]
