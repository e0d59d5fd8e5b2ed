"""What follows a failure while the upstream may still answer: a watch, or detached work.

- It ends once, by `replied` or by `abandon`.
- A watch ends at the reply's head. Detached work is followed to the reply's end.
- Each `response_timeout` is counted again, as exactly one of late and abandoned.
"""

from sidecar.core.durations import whole_ms
from sidecar.core.failure.causes import Cause
from sidecar.core.lifecycle.exchange import Exchange
from sidecar.core.lifecycle.observer import count_tail, end_record, log_event, statuses
from sidecar.core.message.dialects import is_inner_timeout
from sidecar.core.stats.spans import Span


class LateOutcome:
    # Of the reply, as far as it has come.
    status = 0
    grpc_status = -1
    span: Span | None = None  # of the try that is watched

    def __init__(self, exchange: Exchange, cause: Cause, timed: bool, now: float) -> None:
        """`timed`: its latency has already been counted."""
        policy = exchange.policy
        self.to_the_end = exchange.detached
        self.due_at = now + ((policy.detached_s or 0.0) if self.to_the_end else exchange.watch_s)
        self.registries = registries = exchange.cluster.registries
        self.watches = registries.detached_watches if self.to_the_end else registries.watches
        self._exchange: Exchange | None = exchange
        self._timed_out = cause is Cause.RESPONSE_TIMEOUT
        self._timed = timed
        exchange.counts.watching += self._timed_out

    def reply_began(self, status: int, now: float) -> None:
        self.status = status
        if (exchange := self._exchange) is not None:
            exchange.cluster.health.answered_late(now, 2 * now > exchange.deadline.ends_at + self.due_at)
            if exchange.as_parent is not None:
                exchange.as_parent.let_go()
            if exchange.record is not None:
                exchange.record.status = status

    def replied(self, now: float) -> None:
        seen, fields = (
            not is_inner_timeout(self.status, self.grpc_status),
            statuses(self.status, self.grpc_status),
        )
        exchange = self._end("finished" if self.to_the_end else "late", seen, now)
        if exchange is None:
            return
        exchange.counts.late_inner_timeouts += not seen
        if self._timed_out:
            late_s = max(now - exchange.deadline.ends_at, 0.0)  # its caller may have left a little early
            exchange.counts.count_late_reply(self.status, self.grpc_status, late_s)
            exchange.cluster.totals.late += 1
            if self.span is not None:
                self.span.attributes["sidecar.late_ms"] = whole_ms(late_s)
            log_event(exchange, "late_reply", now, fields | {"late_ms": whole_ms(late_s)})
        else:
            log_event(exchange, "finished", now, fields)

    def abandon(self, reason: str, now: float) -> None:
        exchange = self._end("abandoned", False, now)
        if exchange is not None:
            exchange.counts.abandoned += self._timed_out
            if self.span is not None:
                self.span.attributes["sidecar.abandoned"] = reason
            log_event(exchange, "abandoned", now, {"reason": reason})

    def _end(self, state: str, seen: bool, now: float) -> Exchange | None:
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.counts.watching -= self._timed_out
            if not self._timed:
                count_tail(exchange, now - exchange.deadline.started_at, seen, now)
            end_record(exchange, state, self.status, self.grpc_status, now)
        return exchange
