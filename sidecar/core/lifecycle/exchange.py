"""Where one request stands, and so whom to blame when its running limit passes.

The dispatcher reports each event, with its instant. `outcome.py` ends the request.

    ARRIVED ─► DIALING ◄─► AWAITING ─► BODY or STREAMING ─► ENDED      (any of these may fail: ─► ENDED)
       └──────────────────────┘
"""

from math import inf
from typing import Any, Final

from sidecar.core.deadlines.caller_time import CallerTime
from sidecar.core.deadlines.calls import Call
from sidecar.core.deadlines.deadline import CONNECT, IDLE, Deadline
from sidecar.core.deadlines.parents import Parent
from sidecar.core.failure.causes import UNREACHABLE, Cause
from sidecar.core.failure.proxy_status import TimeoutReport
from sidecar.core.lifecycle.cluster_info import OUTBOUND, ClusterInfo
from sidecar.core.message.request import Request
from sidecar.core.routing.policy import StreamMode
from sidecar.core.routing.table import Route
from sidecar.core.stats.recent import Record
from sidecar.core.stats.spans import Span

IDEMPOTENT_METHODS: Final = frozenset([b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE", b"QUERY"])

# The phases. Numbers, because every event looks at one, and an enum's members cost several times more.
ARRIVED: Final = 0
DIALING: Final = 1
AWAITING: Final = 2  # the request has begun to go, and no final head has come
BODY: Final = 3
STREAMING: Final = 4
ENDED: Final = 5

# The caller.
PRESENT: Final = 0
LEFT: Final = 1  # or half-closed, which looks the same
TIMED_OUT: Final = 2  # it left at its own deadline

_ALWAYS: Final = StreamMode.ALWAYS
_NEVER: Final = StreamMode.NEVER

_CAUSE_OF_EXPIRY: Final = {
    ARRIVED: Cause.DEADLINE_EXPIRED,
    DIALING: Cause.CONNECT_TIMEOUT,
    AWAITING: Cause.RESPONSE_TIMEOUT,
    BODY: Cause.BODY_TIMEOUT,
    STREAMING: Cause.BODY_TIMEOUT,
}


class Exchange:
    # Most requests never change these, so they do not pay for setting them.
    phase: int = ARRIVED
    caller: int = PRESENT
    status = 0  # of the final head, once it has begun to go to the caller
    grpc_status = -1
    detached = False
    queued_s = 0.0
    tries = 0  # whether or not they were sent
    attempts_seen = 0  # those that the upstream may have seen
    try_token = b""  # for the upstream's own sidecar to echo
    gave_up = False  # its failure has been retried as far as it should be, here or further in
    as_parent: Parent | None = None
    as_call: Call | None = None
    record: Record | None = None
    span: Span | None = None
    forwards_trace = False  # each try then has a `traceparent` of its own
    report: TimeoutReport | None = None  # that came with the upstream's failing reply
    overran = False  # a limit has passed that is only observed
    identity: dict[str, Any] | None = None  # as text, once it has been reported
    _queued_at = 0.0
    _sent_at = 0.0
    _answered_before = 0
    _head_at = inf
    _moved_at = -inf
    _share_to_head = 0.0
    _caller_time: CallerTime | None = None

    def __init__(self, cluster: ClusterInfo, route: Route, request: Request, started_at: float) -> None:
        """`started_at` is when the request's first byte came."""
        self.cluster = cluster
        self.request = request
        self.route = route
        self.policy = policy = route.policy
        self.counts = counts = route.counts
        counts.begun += 1
        self.deadline = Deadline(policy, started_at)
        self.formats = cluster.deadline_headers.always_written

    # The request

    def head_was_slow(self, now: float) -> None:
        self.wait_on_caller(True, self.deadline.started_at)
        self.wait_on_caller(False, now)

    def upload_ended(self, now: float) -> None:
        self.wait_on_caller(False, now)
        self.deadline.upload_ended(now)

    def message_came(self, now: float) -> None:
        """In an RPC. A client's stream has no reply until it ends, so the wait for one starts again."""
        if self.streams and self.phase == AWAITING and self.policy.stream_s == inf:
            self.deadline.restart_timeout(now)

    def wait_on_caller(self, waiting: bool, now: float) -> None:
        """Say whether progress now depends on the caller's sending or reading."""
        if self._caller_time is None:
            if not waiting:
                return
            self._caller_time = CallerTime()
        self._caller_time.note(waiting, now, self._head_at)

    # The upstream

    def joined_queue(self, shed_at: float, now: float) -> None:
        self.counts.queued += 1
        self._queued_at = now
        self.deadline.queue_until(shed_at)

    def left_queue(self, now: float) -> None:
        self.queued_s = now - self._queued_at
        self.counts.queued -= 1
        self.counts.waits.add(self.queued_s)
        self.deadline.queue_until(inf)

    def dialing(self, now: float) -> None:
        self.stop_waiting(now)
        self.phase = DIALING
        self.deadline.connecting(self.cluster.connect_s, now)

    def connected(self) -> None:
        if self.phase == DIALING and not self.sent:  # if the time is now up, the upstream is not at fault
            self.phase = ARRIVED
        self.deadline.connected()

    def sending(self, now: float) -> None:
        self.attempts_seen += 1
        self.await_reply(now)

    def await_reply(self, now: float) -> None:
        self.deadline.connected()
        if self.phase != AWAITING:
            self.phase = AWAITING
            health = self.cluster.health
            health.sent += 1
            self._sent_at, self._answered_before = now, health.answered

    def not_processed(self) -> None:
        """It is certain that the upstream did nothing with one of the attempts."""
        self.attempts_seen -= 1

    def between_tries(self, answered: bool, now: float) -> None:
        """The last has failed, with a reply or without, and the next has yet to start."""
        if answered and self.phase == AWAITING:
            self.cluster.health.answered += 1
        else:
            self.stop_waiting(now)
        self.phase = DIALING
        self.deadline.connected()

    def stop_waiting(self, now: float) -> None:
        if self.phase == AWAITING:
            self.cluster.health.give_up(now)

    def give_up(self, now: float) -> None:
        self.gave_up = True
        if self.as_call is not None:
            self.as_call.gave_up = True
        elif self.cluster.direction == OUTBOUND:
            self.cluster.registries.call_gave_up_at = now

    def reply_began(self, open_ended: bool, now: float) -> None:
        """A final head came, of a tunnel or an endless type if `open_ended`."""
        deadline = self.deadline
        self.cluster.health.answered += 1
        self._answered_before += 1
        self._head_at = now
        self.phase = BODY
        deadline.head_came()
        if self.as_parent is not None:
            self.as_parent.answered()
        stream = self.policy.stream
        if stream is _ALWAYS or (open_ended and stream is not _NEVER):
            self._share_to_head = self.share_of_limit(now)
            self.phase = STREAMING
            deadline.stream_began(open_ended, now)

    def moved(self, now: float) -> None:
        """Bytes passed, either way."""
        self._moved_at = now
        if self.phase == STREAMING:
            self.deadline.stream_moved(now)

    # What follows from all that

    @property
    def sent(self) -> bool:
        """Whether the upstream may have seen any of the request."""
        return self.attempts_seen > 0

    @property
    def streams(self) -> bool:
        return self.policy.stream is _ALWAYS

    @property
    def idempotent(self) -> bool:
        stated = self.policy.idempotent
        return self.request.method in IDEMPOTENT_METHODS if stated is None else stated

    @property
    def keeps_place(self) -> bool:
        return self.policy.keeps_place(self.cluster.admission.concurrency)

    @property
    def watch_s(self) -> float:
        return self.policy.watch_s(self.cluster.admission.concurrency)

    @property
    def call_gave_up(self) -> bool:
        """A call whose parent is not known may have been made for any request that was running."""
        if self.as_parent is None:
            return False
        if self.cluster.registries.call_gave_up_at >= self.deadline.started_at:
            return True
        return any(call.gave_up for call in self.as_parent.calls)

    @property
    def waits_on_caller(self) -> bool:
        return self._caller_time is not None and self._caller_time.waiting

    def duration_s(self, now: float) -> float:
        """A stream is timed to its head, as `timeout` is."""
        return (self._head_at if self.phase == STREAMING else now) - self.deadline.started_at

    def share_of_limit(self, now: float) -> float:
        deadline = self.deadline
        return (
            self._share_to_head
            if self.phase == STREAMING
            else (now - deadline.route_from_at) / deadline.route_s
        )

    def reply_is_moving(self, now: float) -> bool:
        return self._moved_at >= (self._head_at + now) / 2

    def upstream_state(self, cause: Cause) -> str:
        if cause in UNREACHABLE:
            return "absent"
        if not self.sent:
            return "unknown"
        still_waits = self.phase == AWAITING
        return self.cluster.health.state(
            self._sent_at, self._answered_before, still_waits, self.policy.grace_s
        )

    def blame(self, now: float, send_stalled: bool) -> Cause:
        """`send_stalled`: the upstream has not taken all that there is to send."""
        deadline, caller_time = self.deadline, self._caller_time
        if deadline.running == IDLE:
            return Cause.SLOW_CALLER if self.waits_on_caller else Cause.IDLE_TIMEOUT
        if deadline.running == CONNECT:
            return Cause.CONNECT_TIMEOUT
        if deadline.ends_at == deadline.started_at:
            return Cause.DEADLINE_EXPIRED
        from_at = deadline.running_since_at
        with_sending = from_at == deadline.started_at
        if caller_time is not None and caller_time.took_most(from_at, with_sending, self._head_at, now):
            return Cause.SLOW_CALLER
        if self.phase == AWAITING and (send_stalled or self.waits_on_caller):
            return Cause.SEND_TIMEOUT
        return _CAUSE_OF_EXPIRY[self.phase]
