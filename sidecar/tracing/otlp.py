"""Spans in OpenTelemetry's protocol. Importing this takes several megabytes, so only tracing does.

It fills the official messages directly: the SDK's own spans and encoder take four times as long.
"""

from functools import lru_cache
from typing import Final

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from opentelemetry.sdk.resources import OTELResourceDetector

from sidecar import __version__
from sidecar.core.stats.spans import Span
from sidecar.tracing.wall_clock import WallClock

SCOPE: Final = "deadline-sidecar"

_CLOCK: Final = WallClock()
# OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES
_STATED_RESOURCE: Final = {
    name: str(value) for name, value in OTELResourceDetector().detect().attributes.items()
}
# These seldom come twice, or may be long.
_UNIQUE: Final = {
    "url.path",
    "url.full",
    "http.request.method_original",
    "sidecar.request_id",
    "sidecar.culprit",
}


def _add_attribute(message: SpanMessage, name: str, value: str | int | bool) -> None:
    holder = message.attributes.add(key=name).value
    if isinstance(value, str):
        holder.string_value = value
    elif isinstance(value, bool):
        holder.bool_value = value
    else:
        holder.int_value = value


@lru_cache(maxsize=2048)
def _encoded_attribute(name: str, value: str | int | bool) -> bytes:
    """As a span that has nothing else. Protobuf merges such pieces far faster than it sets fields."""
    _add_attribute(message := SpanMessage(), name, value)
    return bytes(message.SerializeToString())


class Batch:
    def __init__(self, service: str) -> None:
        self._request = ExportTraceServiceRequest()
        of_resource = self._request.resource_spans.add()
        for name, value in ({"service.name": service} | _STATED_RESOURCE).items():
            of_resource.resource.attributes.add(key=name).value.string_value = value
        of_scope = of_resource.scope_spans.add()
        of_scope.scope.name, of_scope.scope.version = SCOPE, __version__
        self._spans = of_scope.spans
        self._epoch_ns = _CLOCK.offset_ns()

    def __len__(self) -> int:
        return len(self._spans)

    def add(self, span: Span) -> None:
        context = span.context
        message = self._spans.add(
            trace_id=bytes.fromhex(context.trace_id.decode()),
            span_id=bytes.fromhex(context.span_id.decode()),
            parent_span_id=bytes.fromhex(span.parent_id.decode()),
            trace_state=context.state.decode("ascii", "ignore"),
            flags=context.flags,
            name=span.name,
            kind=span.kind,
            start_time_unix_nano=self._epoch_ns + int(span.began_at * 1e9),
            end_time_unix_nano=self._epoch_ns + int(span.ended_at * 1e9),
        )
        usual = []
        for name, value in span.attributes.items():
            if name in _UNIQUE:
                _add_attribute(message, name, value)
            else:
                usual.append(_encoded_attribute(name, value))
        message.MergeFromString(b"".join(usual))
        if "error.type" in span.attributes:
            message.status.code = Status.STATUS_CODE_ERROR

    def encode(self) -> bytes:
        return bytes(self._request.SerializeToString())


def rejected_spans(answer: bytes) -> int:
    """Of a batch that a collector has answered with success."""
    try:
        return int(ExportTraceServiceResponse.FromString(answer).partial_success.rejected_spans)
    except DecodeError:
        return 0
