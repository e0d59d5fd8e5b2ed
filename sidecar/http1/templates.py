"""Recognizes a head that has the same fields, in the same order, as one that has been validated.

Most of an upstream's traffic has a few such arrangements. One regular expression for each finds the head's
end, checks it and splits it, in under half the time that those three steps take apart.

- A template accepts only what `HeadReader` would, and gives the parts that the splitter would.
- Whatever it does not accept takes the ordinary way, which alone refuses anything.
- One that is seldom used is dropped, so traffic with no usual arrangement pays for none.
"""

import re
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Final

from sidecar.core.message.syntax import LONGEST_REMEMBERED_MARKS
from sidecar.http1.layout import Splitter

MOST_TEMPLATES: Final = 8
MOST_LINES: Final = 64
MISSES_UNTIMED: Final = 64
MISSES_FOR_A_HIT: Final = 8  # with more, a template costs the other heads as much as it saves
LEARN_EVERY_S: Final = 0.2  # in the whole process, since compiling one can take a millisecond

_ANY_VALUE: Final = rb"[^\r]*+"
_LENGTH: Final = rb" [0-9]{1,18}"
_NO_PARTS: Final[list[bytes]] = []


class _Template:
    hits = 0

    def __init__(
        self, start: bytes, pattern: bytes, parts: list[bytes], shape: object, context: object
    ) -> None:
        """The pattern has a group for each of the parts that is not empty, apart from the marks."""
        self.start = start
        self.match: Callable[[bytes], re.Match[bytes] | None] = re.compile(pattern).match
        re.purge()  # or the module would keep it long after it had been dropped
        self.marks = [part if at % 3 == 1 else b"" for at, part in enumerate(parts)]
        self.groups_at = [at for at, part in enumerate(parts) if part and at % 3 != 1]
        self.line_ends = b"".join(parts).count(b"\n") + 2
        self.shape = shape
        self.context = context


class _Pace:
    learns_at = -inf


pace: Final = _Pace()


class Templates:
    def __init__(self, splitter: Splitter) -> None:
        self.splitter = splitter
        self._templates: list[_Template] = []
        self._misses = 0

    def recognize(self, data: bytes, limit: int, context: object) -> tuple[object, list[bytes], bytes]:
        """Return the shape of the head that begins the data, or None, then its parts and what follows."""
        for template in self._templates:
            if template.context is not context or not data.startswith(template.start):
                continue
            found = template.match(data)
            if found is None:
                continue
            groups: tuple[bytes, ...] = found.groups()
            rest = groups[-1]
            end = len(data) - len(rest)
            # The pattern ends a value at any carriage return. A bare line feed or a NUL is found faster so.
            head = data[:end] if rest else data
            if end > limit or 0 in head or head.count(b"\n") != template.line_ends:
                break
            template.hits += 1
            parts = template.marks.copy()
            for group, at in enumerate(template.groups_at):
                parts[at] = groups[group]
            return template.shape, parts, rest
        return None, _NO_PARTS, data

    def missed(self) -> bool:
        """A valid head has taken the ordinary way. Return whether to learn from it."""
        self._misses += 1
        if self._misses % MISSES_UNTIMED or monotonic() < pace.learns_at:
            return False
        used = [each for each in self._templates if each.hits * MISSES_FOR_A_HIT >= self._misses]
        self._misses, self._templates = 0, sorted(used, key=lambda each: -each.hits)
        for template in used:
            template.hits = 0
        return len(used) < MOST_TEMPLATES

    def learn(self, head: bytes, start: bytes, start_ends: bytes, shape: object, context: object) -> None:
        """Its first line is the text `start`, and then the pattern `start_ends`."""
        parts = self.splitter.split(head)
        pattern = (
            self._pattern(parts, re.escape(start) + start_ends) if head.count(b"\n") < MOST_LINES else b""
        )
        if 0 < len(pattern) <= 2 * LONGEST_REMEMBERED_MARKS:
            pace.learns_at = monotonic() + LEARN_EVERY_S
            self._templates.append(_Template(start, pattern, parts, shape, context))

    def _pattern(self, parts: list[bytes], first_line: bytes) -> bytes:
        """Empty if a mark depends on part of its value."""
        pattern = b""
        for at, part in enumerate(parts):
            if at % 3 == 1:
                pattern += re.escape(part)
            elif part and at % 3 == 2:
                name = parts[at - 1][2:-1].lower()
                if name not in self.splitter.varying:
                    return b""
                pattern += b"%s(%s)" % (self.splitter.not_excepted(name), self._value(name))
            elif part:
                names = [line.partition(b":")[0] for line in part.split(b"\r\n")[1:]]
                lines = [b"\r\n%s:%s" % (re.escape(name), self._plain_value(name.lower())) for name in names]
                pattern += b"(%s%s)" % (b"" if at else first_line, b"".join(lines))
        return pattern + b"\r\n\r\n((?s:.*))"

    def _plain_value(self, name: bytes) -> bytes:
        return self.splitter.exceptions.get(name) or self._value(name)

    def _value(self, name: bytes) -> bytes:
        condition = self.splitter.conditions.get(name)
        value = _LENGTH if name == b"content-length" else _ANY_VALUE
        return value if condition is None else b"(?!(?i:%s))%s" % (condition, value)
