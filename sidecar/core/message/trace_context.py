"""W3C Trace Context: the `traceparent` header, and the `tracestate` that goes with it."""

import re
from typing import Final

TRACEPARENT: Final = b"traceparent"
TRACESTATE: Final = b"tracestate"
LONGEST_STATE_BYTES: Final = 512  # what the standard asks everyone to carry

# A later version may add fields after these.
_TRACEPARENT: Final = re.compile(
    rb"(?:00(?=.{53}\Z)|(?!00|ff)[0-9a-f]{2})-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?:-|\Z)"
)
UNSAMPLED: Final = rb"00-[^\r]{49}-0[02]"  # a pattern for most of the values that are
_DIGITS: Final = b"0123456789abcdef"
_ZERO: Final = 0x30
_TWO: Final = 0x32
_SAMPLED: Final = 1
_KNOWN_FLAGS: Final = 3  # the other says that the trace's id is random


class TraceContext:
    """A place in a trace. Its ids are in hexadecimal digits."""

    __slots__ = ("trace_id", "span_id", "flags", "state")

    def __init__(self, trace_id: bytes, span_id: bytes, flags: int = _SAMPLED, state: bytes = b"") -> None:
        self.trace_id = trace_id
        self.span_id = span_id
        self.flags = flags
        self.state = state

    @property
    def is_sampled(self) -> bool:
        return bool(self.flags & _SAMPLED)

    def traceparent(self) -> bytes:
        return b"00-%s-%s-%02x" % (self.trace_id, self.span_id, self.flags)


def read_traceparent(values: list[bytes]) -> TraceContext | None:
    """None unless there is exactly one, and it is valid."""
    found = _TRACEPARENT.match(values[0]) if len(values) == 1 else None
    if found is None:
        return None
    value = values[0]
    return TraceContext(value[3:35], value[36:52], _DIGITS.find(value[54]) & _KNOWN_FLAGS)


def is_plainly_unsampled(value: bytes) -> bool:
    """A quick look, which settles most requests. It does not say that the value is valid."""
    return len(value) == 55 and value[54] in (_ZERO, _TWO)
