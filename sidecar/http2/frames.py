"""The numbers of RFC 9113, and the limits that the sidecar announces."""

import struct
from typing import Final

PREFACE: Final = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Types
DATA: Final = 0
HEADERS: Final = 1
PRIORITY: Final = 2
RST_STREAM: Final = 3
SETTINGS: Final = 4
PUSH_PROMISE: Final = 5
PING: Final = 6
GOAWAY: Final = 7
WINDOW_UPDATE: Final = 8
CONTINUATION: Final = 9

# Flags
END_STREAM: Final = 1
ACK: Final = 1
END_HEADERS: Final = 4
PADDED: Final = 8
HAS_PRIORITY: Final = 32

# Errors
NO_ERROR: Final = 0
PROTOCOL_ERROR: Final = 1
INTERNAL_ERROR: Final = 2
FLOW_CONTROL_ERROR: Final = 3
STREAM_CLOSED: Final = 5
FRAME_SIZE_ERROR: Final = 6
REFUSED_STREAM: Final = 7
CANCEL: Final = 8
COMPRESSION_ERROR: Final = 9
ENHANCE_YOUR_CALM: Final = 11
# In place of an error, when a stream ends with its connection.
LOST: Final = -1
GARBLED: Final = -2
LEFT_OUT: Final = -3  # of a GOAWAY

# Settings
HEADER_TABLE_SIZE: Final = 1
ENABLE_PUSH: Final = 2
MAX_CONCURRENT_STREAMS: Final = 3
INITIAL_WINDOW_SIZE: Final = 4
MAX_FRAME_SIZE: Final = 5
MAX_HEADER_LIST_SIZE: Final = 6

HEADER_BYTES: Final = 9
FRAME_BYTES: Final = 16_384
DEFAULT_WINDOW: Final = 65_535
DEFAULT_TABLE_BYTES: Final = 4096
FIELD_OVERHEAD_BYTES: Final = 32  # as that table and SETTINGS_MAX_HEADER_LIST_SIZE count
LARGEST: Final = 2**31 - 1  # window, and stream id

MOST_STREAMS: Final = 1000
# It bounds what a stream holds. A connection's window is always given back at once, so that a stream
# whose reader has stalled holds up no other.
# It is not round, so that no body of a round size ends on a shut window: Node then resets in place of ending.
STREAM_WINDOW: Final = 256 * 1024 - 1
LEAST_STREAM_WINDOW: Final = 16 * 1024 - 1  # when memory is short
CONNECTION_WINDOW: Final = 16 * 1024 * 1024

WORD: Final = struct.Struct(">I")
SETTING: Final = struct.Struct(">HI")
_pack_header: Final = struct.Struct(">IBI").pack  # length and type, flags, stream


class ConnectionFault(Exception):
    """The peer has broken the protocol. The text is sent to it, and logged, so it never quotes the peer."""

    def __init__(self, code: int, why: str) -> None:
        super().__init__(why)
        self.code = code


def header(kind: int, flags: int, stream_id: int, length: int) -> bytes:
    return _pack_header(length << 8 | kind, flags, stream_id)


def read_header(data: bytes, at: int) -> tuple[int, int, int, int]:
    """Return a frame's length, type, flags and stream. Compiled, this is much faster than a struct."""
    length = data[at] << 16 | data[at + 1] << 8 | data[at + 2]
    stream_id = data[at + 5] << 24 | data[at + 6] << 16 | data[at + 7] << 8 | data[at + 8]
    return length, data[at + 3], data[at + 4], stream_id & LARGEST


def word(payload: bytes) -> int:
    if len(payload) != 4:
        raise ConnectionFault(FRAME_SIZE_ERROR, "a frame has the wrong size")
    return int.from_bytes(payload)


def unpadded(payload: bytes, flags: int, skipped: int = 0) -> bytes:
    start, end = skipped, len(payload)
    if flags & PADDED:
        start, end = start + 1, end - (payload[0] if payload else 0)
    if start > end:
        raise ConnectionFault(PROTOCOL_ERROR, "a frame is shorter than its padding")
    return payload[start:end]
