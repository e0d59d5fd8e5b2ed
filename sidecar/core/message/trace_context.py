"""W3C Trace Context: the `traceparent` header, and the `tracestate` that goes with it."""

from typing import Final

TRACEPARENT: Final = b"traceparent"
TRACESTATE: Final = b"tracestate"
LONGEST_STATE_BYTES: Final = 512  # what the standard asks everyone to carry

UNSAMPLED: Final = rb"00-[^\r]{49}-0[02]"  # a pattern for most of the values that are
_DIGITS: Final = b"0123456789abcdef"
_DIGITS_TO_ZERO: Final = bytes.maketrans(_DIGITS, b"0" * 16)
_NO_TRACE: Final = b"0" * 32
_NO_SPAN: Final = b"0" * 16
_FORM: Final = b"00-%s-%s-00" % (_NO_TRACE, _NO_SPAN)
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
    value = values[0] if len(values) == 1 else b""
    if value[55:56] == b"-" and not value.startswith(b"00"):  # a later version may add fields
        value = value[:55]
    if value.translate(_DIGITS_TO_ZERO) != _FORM or value.startswith(b"ff"):
        return None
    trace_id, span_id = value[3:35], value[36:52]
    if trace_id == _NO_TRACE or span_id == _NO_SPAN:
        return None
    return TraceContext(trace_id, span_id, _DIGITS.find(value[54]) & _KNOWN_FLAGS)


def is_plainly_unsampled(value: bytes) -> bool:
    """A quick look, which settles most requests. It does not say that the value is valid."""
    return len(value) == 55 and value[54] in (_ZERO, _TWO)
