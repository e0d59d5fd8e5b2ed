"""Finds the parent of an outbound call: the inbound request that caused it.

- A parent is listed from its arrival until the service is seen to answer it.
- One that timed out unanswered stays listed for a minute past its deadline, so that its calls are refused.
- When in doubt, a call is not bound. That costs only work; the other mistake would cost a result.
"""

from collections import OrderedDict
from math import inf
from typing import Final

from sidecar.core.deadlines.calls import Call, add_call
from sidecar.core.deadlines.deadline import Deadline
from sidecar.core.durations import less_half_margin
from sidecar.core.message.request import Request
from sidecar.core.message.request_ids import LONGEST_ID, CallNumbers, child_id
from sidecar.core.message.trace_context import TRACEPARENT, TraceContext, read_traceparent
from sidecar.core.routing.policy import Policy
from sidecar.core.routing.table import Route

UNANSWERED_LIFE_S: Final = 60.0
MOST_UNANSWERED: Final = 10_000
MOST_SHARING_AN_ID: Final = 32
MOST_SPARED_IDS: Final = 10_000

# The kind of id, as `link_by` names it, and its value.
Id = tuple[str, bytes]


class Parent:
    span: TraceContext | None = None  # if it is traced
    _last_number = 0  # of a call whose id extends its own

    def __init__(
        self,
        registry: "ParentRegistry",
        request: Request,
        policy: Policy,
        deadline: Deadline,
        idempotent: bool,
    ) -> None:
        self.token = request.parent_token or b""
        self.ids: tuple[Id, ...] = ()
        self.request_id = request.request_id[:LONGEST_ID]
        self.calls: list[Call] = []
        self._registry = registry
        self._policy = policy
        self._propagates = idempotent if policy.propagate is None else policy.propagate
        self._deadline = deadline
        self._expired_at = inf  # set if its time ran out before it was answered

    def budgets_for(self, call: Policy, asked: bool, now: float) -> tuple[float, float]:
        """As `Deadline.bind` takes them. `asked`: the service put a deadline header on the call."""
        policy, deadline = self._policy, self._deadline
        if policy.detached_s or not (self._propagates or asked) or (policy.observe and not call.observe):
            return inf, inf
        if self._expired_at != inf:
            return 0.0, 0.0
        return (
            less_half_margin(deadline.head_end_at() - now, policy.margin_s),
            less_half_margin(deadline.whole_end_at() - now, policy.margin_s),
        )

    def next_child_id(self) -> bytes:
        self._last_number = self._registry.numbers.next_for(self.request_id, self._last_number)
        return child_id(self.request_id, self._last_number)

    def answered(self) -> None:
        """A call that is still running is now background work, or feeds a stream."""
        for call in self.calls:
            if call.deadline is not None:
                call.deadline.unbind()
        self.let_go()

    def let_go(self) -> None:
        if self.ids and not self._propagates:
            self._registry.spare(self.ids)
        self._registry.remove(self, answered=True)
        self.ids = ()

    def unanswered(self, now: float) -> None:
        """Its time is up, but the service may still be at work on it."""
        self._expired_at = min(self._deadline.head_end_at(), now)
        self._registry.linger(self, now)

    def is_stale(self, now: float) -> bool:
        return now >= self._expired_at + UNANSWERED_LIFE_S


class _Sharers:
    """The parents that have one id."""

    __slots__ = ("parents", "one_was_answered")

    def __init__(self) -> None:
        self.parents: dict[Parent, None] = {}
        self.one_was_answered = False  # so a call with this id may be that one's background work


class ParentRegistry:
    def __init__(self) -> None:
        self.link_by: tuple[str, ...] = ()
        self.numbers = CallNumbers()
        self.calls = self.linked_calls = 0
        # Calls with no sign of a link, made while a request was running. It stops at the first such sign.
        self.calls_before_a_link = 0
        self._has_seen_a_link = False
        self._by_token: dict[bytes, Parent] = {}
        self._by_id: dict[Id, _Sharers] = {}
        self._unanswered: OrderedDict[Parent, None] = OrderedDict()
        self._spared: OrderedDict[Id, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_token)

    def enter(self, request: Request, policy: Policy, deadline: Deadline, idempotent: bool) -> Parent:
        parent = Parent(self, request, policy, deadline, idempotent)
        self._by_token[parent.token] = parent
        if self.link_by:
            parent.ids = self._ids_of(request)
            for shared_id in parent.ids:
                self._by_id.setdefault(shared_id, _Sharers()).parents[parent] = None
        return parent

    def join(self, request: Request, upstream: str, route: Route, deadline: Deadline) -> Call | None:
        """Bind a call's deadline. Return its entry in its parent's list, if its parent is certain."""
        now, call = deadline.started_at, None
        parents = self._parents_of(request, now)
        self._count(request, route, len(parents) > 0)
        if len(parents) == 1:
            parent = parents[0]
            call = Call(upstream, route.label, parent.request_id, now)
            call.parents_span = parent.span
            add_call(parent.calls, call)
            if request.awaits_id:
                request.request_id = parent.next_child_id()
        budget_s = whole_s = 0.0 if parents else inf
        for parent in parents:
            budgets = parent.budgets_for(route.policy, deadline.has_callers_budget, now)
            budget_s, whole_s = max(budget_s, budgets[0]), max(whole_s, budgets[1])
        if budget_s != inf and route.policy.inherit:
            deadline.bind(budget_s, whole_s)
            if call is not None:
                call.deadline = deadline
        return call

    def _count(self, request: Request, route: Route, is_linked: bool) -> None:
        self.calls += 1
        if is_linked:
            self.linked_calls += 1
            route.counts.linked += 1
        if is_linked or request.parent_token is not None:
            self._has_seen_a_link = True
        elif not self._has_seen_a_link and self._by_token and request.method != b"CONNECT":
            self.calls_before_a_link += 1

    def _parents_of(self, request: Request, now: float) -> list[Parent]:
        """Any of these may have caused the call, so the most generous counts."""
        token = request.parent_token
        if token is not None:  # even one that is not listed overrides the ids
            parent = self._by_token.get(token)
            return [] if parent is None or parent.is_stale(now) else [parent]
        found: dict[Parent, None] = {}
        for shared_id in self._ids_of(request) if self.link_by else ():
            if shared_id in self._spared:
                return []
            if sharers := self._by_id.get(shared_id):
                if sharers.one_was_answered or len(sharers.parents) > MOST_SHARING_AN_ID:
                    return []
                found |= sharers.parents
        return [parent for parent in found if not parent.is_stale(now)]

    def spare(self, ids: tuple[Id, ...]) -> None:
        """Their request's calls were never to be stopped, so no later one with these ids may stop them."""
        for shared_id in ids:
            self._spared[shared_id] = None
            if len(self._spared) > MOST_SPARED_IDS:
                self._spared.popitem(last=False)

    def linger(self, parent: Parent, now: float) -> None:
        unanswered = self._unanswered
        unanswered[parent] = None
        while unanswered:
            oldest = next(iter(unanswered))
            if len(unanswered) <= MOST_UNANSWERED and not oldest.is_stale(now):
                break
            self.remove(oldest, answered=not oldest.is_stale(now))

    def remove(self, parent: Parent, answered: bool) -> None:
        if self._by_token.pop(parent.token, None) is None:
            return
        if self._unanswered:
            self._unanswered.pop(parent, None)
        for shared_id in parent.ids:
            sharers = self._by_id[shared_id]
            del sharers.parents[parent]
            sharers.one_was_answered |= answered
            if not sharers.parents:
                del self._by_id[shared_id]

    def _ids_of(self, request: Request) -> tuple[Id, ...]:
        ids: list[Id] = []
        if "request_id" in self.link_by and len(request.request_id) <= LONGEST_ID:
            ids.append(("request_id", request.request_id))
        if "trace_id" in self.link_by and (trace := read_traceparent(request.values(TRACEPARENT))):
            ids.append(("trace_id", trace.trace_id))
        return tuple(ids)
