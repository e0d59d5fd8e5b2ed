"""A sample of the requests that matched no route, from which `suggest --discover` proposes routes.

Paths can be private, and anyone can make them up. So ids are masked before a path is kept, the table is
bounded, and nothing here is ever logged or made a label.
"""

import re
from math import inf
from typing import Final

from sidecar.core.message.dialects import GRPC_UNIMPLEMENTED
from sidecar.core.message.paths import segments_of

MOST_KINDS: Final = 2000
MOST_SEGMENTS: Final = 16
LONGEST_PATH: Final = 256
SAMPLES_A_SECOND: Final = 200
BURST_S: Final = 10.0

ID: Final = "{id}"

_METHOD: Final = re.compile(rb"(?!ALL$|ANY$)[A-Z][-_A-Z]{0,23}")
_NAME: Final = re.compile(rb"[\w.~-][\w.~:-]{0,127}")
# `v2`, `oauth2` and `sha256` are names. Numbers, dates, hashes, `42.json` and `SKU-7` are not.
_VARYING: Final = re.compile(rb"[-.:]*[0-9]+(?:[-.:_].*)?|(?:[^0-9]*[0-9]){4}.*|.*[-_:][0-9]+|.{48,}")

# Direction, upstream, the address of a host that is not listed, method, path, and whether it is an RPC.
Kind = tuple[str, str, str, str, str, bool]


def is_sign_of_a_route(status: int, grpc_status: int) -> bool:
    """Not what a scanner gets, nor a reply that is given whatever the path."""
    return (0 < status < 400 or status == 500 or status == 504) and grpc_status != GRPC_UNIMPLEMENTED


def masked_path(method: bytes, target: bytes, is_rpc: bool) -> str:
    """As a route's key would have it. Empty if no route could name the request."""
    segments = segments_of(target) if _METHOD.fullmatch(method) else None
    if segments is None:
        return ""
    path = ""
    for depth, segment in enumerate(segments):
        is_name = _NAME.fullmatch(segment) and (is_rpc or not _VARYING.fullmatch(segment))
        text = segment.decode() if is_name else ID
        if depth == MOST_SEGMENTS or len(path) + len(text) + 3 > LONGEST_PATH:
            return path + "/*"
        path += "/" + text
    return path or "/"


class UnroutedSample:
    def __init__(self) -> None:
        self.seen: dict[Kind, int] = {}
        self.next_at = -inf  # until then no request is looked at, so the cost does not grow with traffic

    def add(self, kind: Kind, now: float) -> None:
        self.next_at = max(self.next_at, now - BURST_S) + 1 / SAMPLES_A_SECOND
        if kind not in self.seen and len(self.seen) == MOST_KINDS:
            self._forget_the_rarer_half()
        self.seen[kind] = self.seen.get(kind, 0) + 1

    def _forget_the_rarer_half(self) -> None:
        """The rest lose a tenth of their counts, so that what is no longer called makes way in the end."""
        seen = self.seen
        kept = sorted(seen, key=seen.__getitem__, reverse=True)[: MOST_KINDS // 2]
        self.seen = {kind: seen[kind] - seen[kind] // 10 for kind in kept}
