"""Passes on a reply's head a line at a time, as ClickHouse sends its progress headers.

The lines that decide framing wait for the end of the head, and are validated together. The others leave
the reader as they are passed on, so they do not count against its limit.
"""

import sys

from sidecar.core.message.syntax import BadMessage, HeadTooLarge
from sidecar.http1.heads import HeadReader
from sidecar.http1.replies import parse_reply, split_reply
from sidecar.http1.request_shape import RequestTraits


class SlowHead:
    def __init__(self, reader: HeadReader, traits: RequestTraits, limit: int) -> None:
        self.status = 0  # once its line has been passed on
        self._reader = reader
        self._traits = traits
        self._limit = limit
        self._kept = 0  # bytes of whole lines that the reader still has

    def take(self, data: bytes) -> tuple[bytes | None, bytes]:
        """As `HeadReader.take`. The head has its status line, and those that were not passed on."""
        if len(self._reader.partial or b"") == self._kept and data.startswith((b" ", b"\t")):
            raise BadMessage("it folded a line that had been passed on")
        return self._reader.take(data, sys.maxsize)

    def whole_lines(self) -> bytes:
        """Those that can be passed on, and have not been."""
        partial = bytes(self._reader.partial or b"")
        end = partial.rfind(b"\n") + 1
        if end <= self._kept or partial.startswith((b" ", b"\t"), end):
            self._check_size(len(partial))
            return b""
        head = self._reader.validated(partial[:end] + b"\r\n")
        reply, forwarded, _ = parse_reply(head, self._traits)
        if reply.interim or reply.tunnel:
            self._check_size(len(partial))
            return b""
        parts = split_reply(head)
        marked = [part for index, part in enumerate(parts) if index % 3]
        kept = b"".join([head.partition(b"\r\n")[0], *marked, b"\r\n"])
        self._reader.partial, self._kept = bytearray(kept + partial[end:]), len(kept)
        self._check_size(len(kept) + len(partial) - end)
        lines = b"".join(split_reply(forwarded)[::3]) + b"\r\n"
        if self.status:
            return lines.partition(b"\r\n")[2]
        self.status = reply.status
        return lines

    def _check_size(self, size: int) -> None:
        if size >= self._limit:
            raise HeadTooLarge(self._limit)
