"""Splits a head around the few fields that matter here. The rest passes as it came.

A split head is a list of parts: plain lines, a mark, a value, plain lines, a mark, a value, and so on.
For a field whose value differs in every message (a length, an id), the mark is its name. For the others
(Connection, Upgrade) it is the whole line, and the value is empty.

So the marks hold everything that decides how a message is framed and forwarded, and real traffic has
few arrangements of them. Each is thought through once, and the result, its shape, is remembered.
"""

import re
from collections.abc import Callable, Hashable, Iterable
from typing import Final

from sidecar.core.message.request import Head
from sidecar.core.message.syntax import remember
from sidecar.net.memory import SMALL_BYTES

# In place of a body's length.
UNSTATED: Final = -1
CHUNKED: Final = -2

_HOP_BY_HOP: Final = (b"connection", b"keep-alive", b"proxy-connection", b"http2-settings")
_beginnings: Final[dict[Hashable, bytes]] = {}  # of the lines that are added, by name


class Splitter:
    def __init__(
        self,
        varying: Iterable[bytes],
        steady: Iterable[bytes],
        conditions: dict[bytes, bytes],
        exceptions: dict[bytes, bytes] | None = None,
    ) -> None:
        """It marks these names, and the fields of framing and of the hop.

        A name in `conditions` is marked only if its value begins like that pattern. A varying name in
        `exceptions` is marked unless its whole value is like that pattern, which must have no letters.
        """
        self.varying = (b"content-length", b"keep-alive", b"http2-settings", *varying)
        self.conditions, self.exceptions = conditions, exceptions or {}
        steady = (b"connection", b"proxy-connection", b"transfer-encoding", b"upgrade", *steady)
        marks = [b"%s:%s" % each for each in conditions.items()]
        marks += [b"%s:%s" % (re.escape(name), self.not_excepted(name)) for name in self.varying]
        marks += [name + rb":[^\r]*" for name in steady]
        # The engine skips a branch that starts with a plain letter faster than one that ignores case.
        by_initial: dict[bytes, list[bytes]] = {}
        for mark in marks:
            cut = 2 if mark.startswith(b"\\") else 1
            for initial in {mark[:cut], mark[:cut].upper()}:
                by_initial.setdefault(initial, []).append(mark[cut:])
        branches = b"|".join([b"%s(?i:%s)" % (first, b"|".join(rest)) for first, rest in by_initial.items()])
        self.split: Callable[[bytes], list[bytes]] = re.compile(rb"(\r\n(?:%s))([^\r]*)" % branches).split

    def not_excepted(self, name: bytes) -> bytes:
        """A pattern that looks ahead at a value."""
        return rb"(?!%s(?![^\r]))" % self.exceptions[name] if name in self.exceptions else b""


class Layout:
    """The marks of a head, while its shape is worked out."""

    def __init__(self, marks: bytes) -> None:
        self._fields: dict[bytes, list[tuple[int, bytes]]] = {}
        for position, mark in enumerate(marks.split(b"\r\n")[1:]):
            name, _, value = mark.partition(b":")
            self._fields.setdefault(name.lower(), []).append((3 * position + 2, value))
        self.dropped: list[int] = []  # the parts that are not forwarded
        self.options = frozenset(self.members(b"connection"))
        # Connection can name only plain lines: it must not remove the framing or a deadline.
        self.named_by_connection = self.options - {b"close", b"keep-alive", b"upgrade"}
        self.drop(*_HOP_BY_HOP)

    def __contains__(self, name: bytes) -> bool:
        return name in self._fields

    def values_at(self, name: bytes) -> list[int]:
        """Where this field's values are among the parts."""
        return [index for index, _ in self._fields.get(name, ())]

    def last_value_at(self, name: bytes) -> int:
        """0 if there is none."""
        return max(self.values_at(name), default=0)

    def members(self, name: bytes) -> list[bytes]:
        """Of a list such as `keep-alive, Upgrade`, in lower case."""
        members = (member for _, value in self._fields.get(name, ()) for member in value.lower().split(b","))
        return [stripped for member in members if (stripped := member.strip(b" \t"))]

    def drop(self, *names: bytes) -> None:
        self.dropped += [
            part for name in names for index in self.values_at(name) for part in (index - 1, index)
        ]


def remove_plain_lines(parts: list[bytes], names: frozenset[bytes]) -> None:
    for index in range(0, len(parts), 3):
        first, *lines = parts[index].split(b"\r\n")
        parts[index] = b"\r\n".join(
            [first, *(line for line in lines if line.partition(b":")[0].lower() not in names)]
        )


def add_line(parts: list[bytes], name: bytes, value: bytes) -> None:
    """In two parts, since each part adds to the cost of joining them."""
    beginning = _beginnings.get(name, b"")
    if not beginning:
        beginning = remember(_beginnings, name, name, b"\r\n%s: " % name)
    parts.append(beginning)
    parts.append(value)


class WholeHead(Head):
    def __init__(self, head: bytes) -> None:
        self._head = head
        self._lower = head.lower() if len(head) <= SMALL_BYTES else b""  # a large one is charged one copy

    def values(self, name: bytes) -> list[bytes]:
        lower, line, values = self._lower or self._head.lower(), b"".join((b"\r\n", name, b":")), []
        at = lower.find(line)
        while at >= 0:
            at += len(line)
            end = self._head.find(13, at)
            values.append((self._head[at:] if end < 0 else self._head[at:end]).strip(b" \t"))
            at = lower.find(line, at)
        return values
