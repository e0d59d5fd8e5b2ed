"""The limits of one request. Each is an instant, and the nearest one is the running limit.

- `running` says which that is, and `due_at` when it passes. Every change goes through `_choose`.
- `due_at` is never before the limit that `stated` gives for it.

    limit        starts                        stops
    TIMEOUT      the first byte, or the        the reply's end, or a stream's head
                 end of UPLOAD
    UPLOAD       the first byte                the request's end
    DURATION     a stream's head               its end
    CALLER       the first byte                the reply's end, or an endless reply's head
    CALLER_HEAD  the request's end             the reply's head
    PARENT       the first byte                as CALLER, or when the parent is answered
    QUEUE        it has to wait for a place    it has one
    CONNECT      a connection is needed        there is one
    IDLE         each movement of a stream     the next
"""

from math import inf
from typing import Final

from sidecar.core.durations import LEAST_MARGIN_S, less_half_margin, less_margin, whole_ms
from sidecar.core.routing.policy import Policy, StreamMode

# Numbers, because an enum's members cost several times more to reach.
TIMEOUT: Final = 0
UPLOAD: Final = 1
DURATION: Final = 2
CALLER: Final = 3
CALLER_HEAD: Final = 4
PARENT: Final = 5
CONNECT: Final = 6
IDLE: Final = 7
QUEUE: Final = 8

# A caller's clock starts before ours, and gRPC rounds its header up. So one that leaves at its deadline
# seems to leave early: by a tenth of its budget at most, within these bounds.
LEAST_SKEW_S: Final = 0.05
MOST_SKEW_S: Final = 1.0

_ALWAYS: Final = StreamMode.ALWAYS


def _skew_s(budget_s: float) -> float:
    return min(max(budget_s / 10, LEAST_SKEW_S), MOST_SKEW_S, budget_s / 2)


def _as_header(left_s: float) -> int:
    """0 stands for no limit."""
    return 0 if left_s == inf else max(whole_ms(left_s), 1)


class Deadline:
    # Most requests never change these, so they do not pay for setting them.
    running: int = TIMEOUT
    _ending: int = TIMEOUT  # the limit that `ends_at` stands for
    lifted = False  # it is only observed, and no limit runs any more
    _route_limit: int = TIMEOUT  # or UPLOAD or DURATION
    _caller_s = inf
    _head_s = inf
    _request_ended_at = inf
    _head_came = False
    _parent_s = inf
    _parent_whole_s = inf  # without the limits on the parent's head
    _connect_s = inf
    _connect_at = inf
    _idle_at = inf
    _shed_at = inf

    def __init__(self, policy: Policy, started_at: float) -> None:
        self._policy = policy
        self.route_s = route_s = policy.timeout_s
        self.route_from_at = self.started_at = started_at
        # `ends_at` leaves out QUEUE, CONNECT and IDLE, which stop as soon as there is progress.
        self.due_at = self.ends_at = started_at + route_s

    # What sets a limit

    def inherit(self, budget_s: float, head_budget_s: float, now: float) -> None:
        self._caller_s, self._head_s, self._request_ended_at = budget_s, head_budget_s, now
        self._choose()

    def bind(self, budget_s: float, whole_budget_s: float) -> None:
        self._parent_s, self._parent_whole_s = budget_s, whole_budget_s
        self._choose()

    def unbind(self) -> None:
        self.bind(inf, inf)

    def upload_began(self) -> None:
        self._request_ended_at = inf
        upload_s = self._policy.upload_s
        if upload_s is not None:
            self.run(UPLOAD, upload_s, self.started_at)
        elif self._head_s != inf:
            self._choose()

    def upload_ended(self, now: float) -> None:
        self._request_ended_at = now
        if self._route_limit == UPLOAD:
            self.run(TIMEOUT, self._policy.timeout_s, now)
        elif self._head_s != inf:
            self._choose()

    def restart_timeout(self, now: float) -> None:
        if self._route_limit == TIMEOUT:
            self.run(TIMEOUT, self.route_s, now)

    def queue_until(self, shed_at: float) -> None:
        self._shed_at = shed_at
        self._choose()

    def connecting(self, connect_s: float, now: float) -> None:
        self._connect_s, self._connect_at = connect_s, now + connect_s
        self._choose()

    def connected(self) -> None:
        if self._connect_at != inf:
            self._connect_at = inf
            self._choose()

    def head_came(self) -> None:
        self._head_came = True
        if self._head_s != inf:
            self._choose()

    def stream_began(self, endless: bool, now: float) -> None:
        if endless:  # whoever set these could not know that the reply would have no end
            self._caller_s = self._head_s = self._parent_s = inf
        self._idle_at = now + self._policy.idle_s
        self.run(DURATION, self._policy.stream_s, now)

    def stream_moved(self, now: float) -> None:
        self._idle_at = now + self._policy.idle_s
        self._choose()

    def run(self, route_limit: int, route_s: float, from_at: float) -> None:
        self._route_limit, self.route_s, self.route_from_at = route_limit, route_s, from_at
        self._choose()

    def lift(self, until_at: float) -> None:
        self.lifted = True
        self.due_at = self.ends_at = until_at

    def _choose(self) -> None:
        running, due_at = self._route_limit, self.route_from_at + self.route_s
        if self.started_at + self._caller_s < due_at:
            running, due_at = CALLER, self.started_at + self._caller_s
        if self._head_at() < due_at:
            running, due_at = CALLER_HEAD, self._head_at()
        if self.started_at + self._parent_s < due_at:
            running, due_at = PARENT, self.started_at + self._parent_s
        self._ending, ends_at = running, due_at
        if self._shed_at < due_at:
            running, due_at = QUEUE, self._shed_at
        if self._connect_at < due_at:
            running, due_at = CONNECT, self._connect_at
        if self._idle_at < due_at:
            running, due_at = IDLE, self._idle_at
        self.running = running
        if not self.lifted:
            self.due_at, self.ends_at = due_at, ends_at

    def _head_at(self) -> float:
        return inf if self._head_came else self._request_ended_at + self._head_s

    # What is asked of it

    @property
    def has_callers_budget(self) -> bool:
        return self._caller_s != inf or self._head_s != inf

    def budget_s(self, now: float) -> float:
        """What an attempt that starts now has, apart from its upload. It is finite, and above zero."""
        left_s = self.ends_at - now
        if self._route_limit == UPLOAD or self.lifted:
            left_s = min(left_s, self._policy.timeout_s)
        return max(left_s, LEAST_MARGIN_S)

    def stated(self, passed: bool) -> tuple[float, str]:
        """The limit that has `passed`, or else the one on the whole request, and its source."""
        running, policy = self.running if passed else self._ending, self._policy
        if running in (CALLER, CALLER_HEAD):
            return self._caller_s if running == CALLER else self._head_s, "caller"
        if running == PARENT:
            return self._parent_s, "parent"
        if running == CONNECT:
            return self._connect_s, "default"  # no route can set it
        if running == IDLE:
            return policy.idle_s, policy.idle_source
        if self.route_s == inf:
            return policy.timeout_s, policy.timeout_source
        if self._route_limit == TIMEOUT:
            return self.route_s, policy.timeout_source
        return self.route_s, policy.upload_source if self._route_limit == UPLOAD else policy.stream_source

    @property
    def running_since_at(self) -> float:
        """A stream's time is judged as a whole."""
        if self.running == CALLER_HEAD:
            return self._request_ended_at
        return self.route_from_at if self.running == TIMEOUT else self.started_at

    def caller_left(self, now: float) -> bool:
        """Return whether that was at its own deadline."""
        if self.lifted:
            return False
        if now + _skew_s(self._caller_s) >= self.started_at + self._caller_s:
            return True
        early_s = self._request_ended_at + self._head_s - now
        if early_s > _skew_s(self._head_s) or (self._head_came and -early_s > _skew_s(self._head_s)):
            return False
        self._head_came = False  # so its limit was on the whole reply
        self._choose()
        return True

    def _own_end_at(self) -> float:
        policy, ends_at = self._policy, self.route_from_at + self.route_s
        if self._route_limit == UPLOAD:
            ends_at += policy.timeout_s
        if policy.stream is _ALWAYS and self._route_limit != DURATION:
            ends_at += policy.stream_s
        return min(ends_at, self.started_at + self._caller_s)

    def whole_end_at(self) -> float:
        """When the upstream's work can no longer be of use. It includes the limits that have yet to start."""
        return min(self._own_end_at(), self.started_at + self._parent_whole_s)

    def head_end_at(self) -> float:
        """When a reply that has not begun can no longer be of use."""
        return min(self.whole_end_at(), self._head_at())

    def to_forward(self, now: float) -> tuple[int, int]:
        """The milliseconds that the upstream has for its whole reply, and for its head. 0 is no limit.

        A limit on the head never shortens the first, since the upstream would then cut a long reply.
        """
        margin_s = self._policy.margin_s
        left_s = less_margin(self._own_end_at() - now, margin_s)
        if self._parent_whole_s != inf:  # the parent has taken the other half
            left_s = min(left_s, less_half_margin(self.started_at + self._parent_whole_s - now, margin_s))
        whole_ms_left = _as_header(left_s)
        if self._head_s == inf:
            return whole_ms_left, whole_ms_left
        spent_s = max(now - self._request_ended_at, 0.0)
        return whole_ms_left, _as_header(min(left_s, less_margin(self._head_s - spent_s, margin_s)))
