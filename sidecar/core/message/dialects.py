"""The RPC protocols that ride on HTTP. Each has a form of its own for failures."""

from enum import Enum, auto
from typing import Final

from sidecar.core.message.paths import query_of
from sidecar.core.message.request import RPC_TYPES, Request

GRPC_UNKNOWN: Final = 2
GRPC_DEADLINE_EXCEEDED: Final = 4
GRPC_UNIMPLEMENTED: Final = 12
GRPC_UNAVAILABLE: Final = 14
GRPC_STATUS_NAMES: Final = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS"),
    *("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE"),
    *("UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"),
)
_GRPC_STATUSES: Final = {b"%d" % code: code for code in range(len(GRPC_STATUS_NAMES))}
_GRPC_SERVER_ERRORS: Final = (
    GRPC_UNKNOWN,
    GRPC_DEADLINE_EXCEEDED,
    GRPC_UNIMPLEMENTED,
    13,
    GRPC_UNAVAILABLE,
    15,
)


class Dialect(Enum):
    HTTP = auto()
    GRPC = auto()
    GRPC_WEB = auto()
    CONNECT = auto()
    CONNECT_STREAM = auto()


def dialect_of(request: Request) -> tuple[Dialect, bytes]:
    """And the content type of its replies, if that follows the request's."""
    if request.is_rpc and (types := request.values(b"content-type")):
        kind = types[0].partition(b";")[0].strip().lower()
        if kind.startswith(RPC_TYPES) and len(kind) < 100 and kind.isascii() and kind.decode().isprintable():
            if b"/connect+" in kind:
                return Dialect.CONNECT_STREAM, kind
            return Dialect.GRPC_WEB if b"/grpc-web" in kind else Dialect.GRPC, kind
    by_query = b"connect=" in request.target and (b"connect", b"v1") in query_of(request.target)
    return Dialect.CONNECT if by_query or request.values(b"connect-protocol-version") else Dialect.HTTP, b""


def read_grpc_status(value: bytes) -> int:
    return _GRPC_STATUSES.get(value, GRPC_UNKNOWN)


def is_inner_timeout(status: int, grpc_status: int) -> bool:
    return status == 504 or grpc_status == GRPC_DEADLINE_EXCEEDED


def is_server_error(status: int, grpc_status: int) -> bool:
    """Of gRPC's statuses, those that OpenTelemetry lays at the server's door."""
    return status >= 500 or (grpc_status > 0 and grpc_status in _GRPC_SERVER_ERRORS)


def name_of_status(status: int, grpc_status: int) -> str:
    return f"grpc {grpc_status}" if grpc_status > 0 else str(status)
