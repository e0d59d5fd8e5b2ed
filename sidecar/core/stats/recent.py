"""What became of the requests that timed out, and of detached ones. It is kept in memory alone."""

from collections import deque
from operator import attrgetter

from msgspec import Struct

MOST_ENDED = 1000  # of each kind, so that a storm of timeouts cannot push out a backfill's result


class Record(Struct, kw_only=True, eq=False, gc=False):
    request_id: str
    parent_id: str | None = None
    trace_id: str | None = None
    direction: str
    upstream: str
    route: str
    method: str
    path: str
    detached: bool
    state: str = "running"  # then answered, finished, late or abandoned
    status: int | None = None  # the upstream's
    grpc_status: int | None = None
    cause: str | None = None  # of the failure that its caller met
    limit_ms: int | None = None
    limit_source: str | None = None
    mode: str | None = None
    culprit: str | None = None
    calls: list[dict[str, object]] | None = None
    started_at: float
    ended_at: float | None = None

    def descends_from(self, request_id: str) -> bool:
        """Or is that request. A trace's id stands for all of its requests."""
        is_named = request_id in (self.request_id, self.parent_id, self.trace_id)
        return is_named or self.request_id.startswith(f"{request_id}.")


class RecentRequests:
    def __init__(self, detached_limit: int) -> None:
        self.detached_limit = detached_limit
        self.running: dict[Record, None] = {}  # the detached ones
        self._ended: deque[Record] = deque(maxlen=MOST_ENDED)
        self._timed_out: deque[Record] = deque(maxlen=MOST_ENDED)

    @property
    def is_full(self) -> bool:
        return len(self.running) >= self.detached_limit

    def add(self, record: Record) -> Record:
        if record.detached:
            self.running[record] = None
        else:
            self._timed_out.append(record)
        return record

    def ended(self, record: Record) -> None:
        if record.detached:
            del self.running[record]
            self._ended.append(record)

    def records(self) -> list[Record]:
        """The newest first."""
        return sorted([*self.running, *self._ended, *self._timed_out], key=attrgetter("started_at"))[::-1]
