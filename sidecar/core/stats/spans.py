"""Spans, and the queue in which those that have ended wait for the exporter."""

from collections import deque
from collections.abc import Callable
from typing import Final

from sidecar.core.message.request_ids import new_request_id
from sidecar.core.message.trace_context import TraceContext

MOST_QUEUED_SPANS: Final = 4096
BATCH_SPANS: Final = 512

# The kinds, as OTLP numbers them.
INTERNAL: Final = 1
SERVER: Final = 2
CLIENT: Final = 3

Attributes = dict[str, str | int | bool]


class SpanQueue:
    def __init__(self) -> None:
        self.spans: deque[Span] = deque()
        self.exported = self.dropped = 0
        self.on_batch: Callable[[], None] | None = None

    def add(self, span: "Span") -> None:
        if len(self.spans) == MOST_QUEUED_SPANS:
            self.dropped += 1
            return
        self.spans.append(span)
        if len(self.spans) == BATCH_SPANS and self.on_batch is not None:
            self.on_batch()


class Span:
    def __init__(
        self, queue: SpanQueue, parent: TraceContext, kind: int, name: str, attributes: Attributes, now: float
    ) -> None:
        """The `parent` of a trace's first span has no span's id."""
        self.context = TraceContext(parent.trace_id, new_request_id()[:16], parent.flags, parent.state)
        self.parent_id = parent.span_id
        self.kind = kind
        self.name = name
        self.attributes = attributes
        self.began_at = self.ended_at = now
        self._queue: SpanQueue | None = queue

    def end(self, now: float) -> None:
        """It has failed if it has an `error.type`."""
        queue, self._queue = self._queue, None
        if queue is not None:
            self.ended_at = now
            queue.add(self)
