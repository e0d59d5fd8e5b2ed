"""Where a body ends.

`feed` takes bytes as they are read, and returns those to forward and those that follow the body.
No byte of framing is forwarded before its whole line has been validated.
"""

import re
from enum import Enum, auto
from typing import Final

from sidecar.core.message.syntax import TOKEN, BadMessage
from sidecar.http1.heads import FRAMING_LINE, fault_in
from sidecar.net.memory import SMALL_BYTES, Charge

LONGEST_CHUNK_LINE: Final = 4096

_QUOTED: Final = rb'"(?:[\t !#-\[\]-~\x80-\xff]|\\[\t -~\x80-\xff])*+"'
_EXTENSION: Final = rb"[ \t]*+;[ \t]*+%s(?:[ \t]*+=[ \t]*+(?:%s|%s))?" % (TOKEN, TOKEN, _QUOTED)
_match_size_line: Final = re.compile(rb"([0-9A-Fa-f]{1,16})(?:%s)*[ \t]*\r\n" % _EXTENSION).match


class Body:
    """One that only the end of its connection ends."""

    __slots__ = ("done",)

    def __init__(self) -> None:
        self.done = False

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        return data, b""

    def at_close(self) -> bytes | None:
        """The last bytes to forward, or None if the close has cut the body short."""
        return b""


class Rechunked(Body):
    """Ended by a close, but forwarded in chunks: the caller keeps its connection, and can see a cut."""

    __slots__ = ()

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        return data and b"%x\r\n%s\r\n" % (len(data), data), b""

    def at_close(self) -> bytes | None:
        return b"0\r\n\r\n"


class Sized(Body):
    __slots__ = ("_left",)

    def __init__(self, length: int) -> None:
        self.done = False
        self._left = length

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        left = self._left
        if len(data) < left:
            self._left = left - len(data)
            return data, b""
        self.done = True
        return data[:left], data[left:]

    def at_close(self) -> bytes | None:
        return None


class _Next(Enum):
    SIZE_LINE = auto()
    DATA = auto()  # and the line break after it
    TRAILERS = auto()


_SIZE_LINE, _DATA, _TRAILERS = _Next


class Chunked(Body):
    """Forwarded as it came, or with `unwrap` as its data alone."""

    __slots__ = ("_next", "_left", "_line", "_trailers", "_trailer_limit", "_unwrap", "_charge")

    def __init__(self, trailer_limit: int, unwrap: bool = False) -> None:
        self.done = False
        self._next = _SIZE_LINE
        self._left = 0
        self._line = b""  # a line of framing that is not yet whole
        self._trailers = bytearray()  # from the last chunk's line on, held back until they are validated
        self._trailer_limit = trailer_limit
        self._unwrap = unwrap
        self._charge: Charge | None = None

    def feed(self, data: bytes) -> tuple[bytes, bytes]:
        if self._next is _TRAILERS:
            return self._feed_trailers(data)
        data = self._line + data
        position, size, left = 0, len(data), self._left
        in_data = self._next is _DATA
        unwrapped: list[bytes] | None = [] if self._unwrap else None
        while True:
            if in_data:
                if unwrapped is not None:
                    unwrapped.append(data[position : position + left])
                position += left
                left = max(position - size, 0)
                position -= left
                if not data.startswith(b"\r\n", position):
                    if data[position : position + 2] not in (b"", b"\r"):
                        raise BadMessage("a chunk is longer than its size")
                    break
                position += 2
                in_data = False
            line = _match_size_line(data, position, position + LONGEST_CHUNK_LINE)
            if line is None:
                if size - position >= LONGEST_CHUNK_LINE or data.find(b"\n", position) >= 0:
                    raise BadMessage("a chunk's size is not valid")
                break
            left = int(line[1], 16)
            if not left:
                self._next = _TRAILERS
                last, rest = self._feed_trailers(data[position:])
                return (data[:position] if unwrapped is None else b"".join(unwrapped)) + last, rest
            position = line.end()
            in_data = True
        self._next = _DATA if in_data else _SIZE_LINE
        self._left = left
        self._line = data[position:]
        return data[:position] if unwrapped is None else b"".join(unwrapped), b""

    def _feed_trailers(self, data: bytes) -> tuple[bytes, bytes]:
        held = self._trailers
        searched = max(len(held) - 3, 0)
        held += data
        if len(held) > SMALL_BYTES:
            self._charge = Charge(len(held))
        end = held.find(b"\r\n\r\n", searched, self._trailer_limit) + 4
        if end < 4:
            if len(held) >= self._trailer_limit:
                raise BadMessage(f"its trailers are larger than {self._trailer_limit} bytes")
            if held.find(b"\n\n", searched) >= 0 or held.find(b"\n\r\n", searched) >= 0:
                raise BadMessage("its trailers are not valid")
            return b"", b""
        ending = bytes(held[:end])
        if ending != b"0\r\n\r\n" and (
            ending.count(b"\n") != ending.count(b"\r\n")
            or FRAMING_LINE.search(ending)
            or fault_in(ending[:-4])
        ):
            raise BadMessage("its trailers are not valid")
        self.done = True
        self._trailers, self._charge = bytearray(), None
        return b"" if self._unwrap else ending, bytes(held[end:])

    def at_close(self) -> bytes | None:
        return None
