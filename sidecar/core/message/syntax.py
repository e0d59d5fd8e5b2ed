"""What the two versions of HTTP have in common: their faults, and the limits on what is kept of a message."""

from collections.abc import Hashable
from typing import Final, TypeVar

TOKEN: Final = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+"

# The content types that have no end by definition. NDJSON is not among them: it is also a file format.
ENDLESS_TYPE: Final = (
    rb'(?:text/event-stream|multipart/x-mixed-replace|(?:[^\r;]*+;[ \t]*+)+stream="?watch)(?![-\w])'
)

MOST_SHAPES: Final = 250  # which keeps each such cache to a few MB, whatever callers send
LONGEST_REMEMBERED_MARKS: Final = 1000

_Shape = TypeVar("_Shape")


class BadMessage(Exception):
    """Its text is shown to the caller, so it never quotes the message."""

    status = 400  # if it is a request


class HeadTooLarge(BadMessage):
    status = 431

    def __init__(self, limit: int) -> None:
        super().__init__(f"its head is larger than {limit} bytes")


def other_protocol(beginning: bytes) -> str:
    """What a peer speaks in place of HTTP, if it is one of the usual mistakes."""
    if beginning.startswith((b"\x16\x03", b"\x15\x03")):
        return "it is TLS, and plain HTTP was expected: check which end says https://"
    if beginning.startswith((b"PROXY TCP", b"PROXY UNKNOWN", b"\x00\r\nQUIT\n")):
        return "it begins with the PROXY protocol, which is not supported: turn that off in the balancer"
    return ""


def remember(shapes: dict[Hashable, _Shape], key: Hashable, marks: bytes, shape: _Shape) -> _Shape:
    """Keep what was worked out for one arrangement of fields, whose names are the `marks`."""
    if len(marks) <= LONGEST_REMEMBERED_MARKS:
        if len(shapes) == MOST_SHAPES:
            shapes.clear()
        shapes[key] = shape
    return shape
