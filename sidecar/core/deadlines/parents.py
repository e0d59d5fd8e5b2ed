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
from sidecar.core.routing.policy import Policy
from sidecar.core.routing.table import Route

UNANSWERED_LIFE_S: Final = 60.0
MOST_UNANSWERED: Final = 10_000
MOST_SHARING_AN_ID: Final = 32
MOST_SPARED_IDS: Final = 10_000
LONGEST_ID: Final = 200

# The kind of id, as `link_by` names it, and its value.
Id = tuple[str, bytes]


class Parent:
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
        if len(parents) == 1:
            call = Call(upstream, route.label, parents[0].request_id, now)
            add_call(parents[0].calls, call)
        budget_s = whole_s = 0.0 if parents else inf
        for parent in parents:
            budgets = parent.budgets_for(route.policy, deadline.has_callers_budget, now)
            budget_s, whole_s = max(budget_s, budgets[0]), max(whole_s, budgets[1])
        if budget_s != inf and route.policy.inherit:
            deadline.bind(budget_s, whole_s)
            if call is not None:
                call.deadline = deadline
        return call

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
        for value in request.values(b"traceparent")[:1] if "trace_id" in self.link_by else ():
            trace_id = value[3:35].lower()
            if value[2:3] == value[35:36] == b"-" and trace_id.strip(b"0"):  # all zeros is no trace
                ids.append(("trace_id", trace_id))
        return tuple(ids)
