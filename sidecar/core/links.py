"""Finds the parent of an outbound call: the inbound request that caused it.

- A parent is listed from its arrival until the service is seen to answer it.
- One that timed out unanswered stays listed for a minute past its deadline, so that its calls are refused.
- When in doubt, a call is not bound. That costs only work; the other mistake would cost a result.
"""

from collections import OrderedDict
from math import inf
from typing import TYPE_CHECKING, Final

from sidecar.core.calls import Call, add_call
from sidecar.core.durations import less_half_margin
from sidecar.core.policy import Policy
from sidecar.core.routes import Request

if TYPE_CHECKING:
    from sidecar.core.exchange import Exchange

UNANSWERED_LIFE_S: Final = 60.0
MOST_UNANSWERED: Final = 10_000
MOST_SHARING_AN_ID: Final = 32
MOST_SPARED_IDS: Final = 10_000
LONGEST_ID: Final = 200

# The kind of id, as `link_by` names it, and its value.
Id = tuple[str, bytes]


class Parent:
    __slots__ = ("links", "token", "ids", "request_id", "calls", "_policy", "_exchange", "_terms")

    def __init__(self, links: "Links", exchange: "Exchange", token: bytes) -> None:
        self.links = links
        self.token = token
        self.ids: tuple[Id, ...] = ()
        self.request_id = exchange.request.request_id[:LONGEST_ID]
        self.calls: list[Call] = []
        self._policy = exchange.policy
        self._exchange: Exchange | None = exchange
        self._terms = (inf, inf, False)  # what is kept of the exchange once it has ended

    def terms(self) -> tuple[float, float, bool]:
        """When time is up for its head and for its whole reply, and whether it binds unasked."""
        exchange, stated = self._exchange, self._policy.propagate
        if exchange is None:
            return self._terms
        deadline = exchange.deadline
        return (
            deadline.head_end_at(),
            deadline.whole_end_at(),
            exchange.idempotent if stated is None else stated,
        )

    def budgets_for(self, call: Policy, asked: bool, now: float) -> tuple[float, float]:
        """As `Deadline.bind` takes them. `asked`: the service put a deadline header on the call."""
        head_end_at, whole_end_at, propagates = self.terms()
        policy = self._policy
        if policy.detached_s or not (propagates or asked) or (policy.observe and not call.observe):
            return inf, inf
        margin_s = policy.margin_s
        return less_half_margin(head_end_at - now, margin_s), less_half_margin(whole_end_at - now, margin_s)

    def answered(self) -> None:
        """A call that is still running is now background work, or feeds a stream."""
        for call in self.calls:
            if call.deadline is not None:
                call.deadline.unbind()
        self.let_go()

    def let_go(self) -> None:
        if self.ids and not self.terms()[2]:
            self.links.spare(self.ids)
        self.links.remove(self, answered=True)
        self._exchange, self.ids = None, ()

    def unanswered(self, now: float) -> None:
        """Its time is up, but the service may still be at work on it."""
        ends_at, _, propagates = self.terms()
        self._terms = min(ends_at, now), min(ends_at, now), propagates
        self._exchange = None
        self.links.linger(self, now)

    def is_stale(self, now: float) -> bool:
        return now >= self._terms[0] + UNANSWERED_LIFE_S


class _Sharers:
    """The parents that have one id."""

    __slots__ = ("parents", "one_was_answered")

    def __init__(self) -> None:
        self.parents: dict[Parent, None] = {}
        self.one_was_answered = False  # so a call with this id may be that one's background work


class Links:
    def __init__(self) -> None:
        self.link_by: tuple[str, ...] = ()
        self._by_token: dict[bytes, Parent] = {}
        self._by_id: dict[Id, _Sharers] = {}
        self._unanswered: OrderedDict[Parent, None] = OrderedDict()
        self._spared: OrderedDict[Id, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_token)

    def enter(self, exchange: "Exchange", token: bytes) -> Parent:
        parent = self._by_token[token] = Parent(self, exchange, token)
        if self.link_by:
            parent.ids = self._ids_of(exchange.request)
            for shared_id in parent.ids:
                self._by_id.setdefault(shared_id, _Sharers()).parents[parent] = None
        return parent

    def join(self, exchange: "Exchange", asked: bool) -> tuple[Call | None, float, float]:
        """Return a call's entry in its parent's list, if that is certain, and the budgets that it is left."""
        now, call = exchange.started_at, None
        parents = self._parents_of(exchange.request, now)
        if len(parents) == 1:
            call = Call(exchange.lane.upstream_name, exchange.route.label, parents[0].request_id, now)
            add_call(parents[0].calls, call)
        budget_s = whole_s = 0.0 if parents else inf
        for parent in parents:
            budgets = parent.budgets_for(exchange.policy, asked, now)
            budget_s, whole_s = max(budget_s, budgets[0]), max(whole_s, budgets[1])
        return call, budget_s, whole_s

    def _parents_of(self, request: Request, now: float) -> list[Parent]:
        """Any of these may have caused the call, so the most generous counts."""
        token = request.link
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
