"""Gives one upstream's queue its clock: lets requests out when there is room, and logs an overload.

An overload begins when a request is shed. It ends once none has been for a second, or under `auto` for some
budgets.
"""

from collections import Counter
from math import inf
from time import monotonic
from typing import Final

from sidecar.core.durations import whole_ms
from sidecar.core.lifecycle.cluster_info import ClusterInfo
from sidecar.core.overload.place import Place
from sidecar.core.overload.queue import Ticket
from sidecar.core.overload.route_load import RouteLoad
from sidecar.net.alarm import Alarm
from sidecar.upstream.attempt import AttemptListener

REPORT_EVERY_S: Final = 1.0
CALM_BUDGETS: Final = 4.0
MOST_ROUTES_REPORTED: Final = 10


class QueueWaiter(AttemptListener):
    """In both calls, its ticket has already left the queue."""

    def on_turn(self, now: float) -> None:
        raise NotImplementedError

    def on_shed(self, why: str, now: float) -> None:
        raise NotImplementedError


def _tell(ticket: Ticket, is_shed: bool, now: float) -> None:
    waiter = ticket.waiter
    assert isinstance(waiter, QueueWaiter)
    try:
        if is_shed:
            waiter.on_shed("the queue is full", now)
        else:
            waiter.on_turn(now)
    except Exception as error:
        waiter.crashed(error)


class Gate:
    def __init__(self, cluster: ClusterInfo) -> None:
        self._admission = cluster.admission
        self._emit = cluster.registries.emit
        self._names = {"direction": cluster.direction, "upstream": cluster.upstream_name}
        self._opener = Alarm(self._open)
        self._reporter = Alarm(self._report)
        self._is_overloaded = False
        self._began_at = self._last_shed_at = 0.0
        self._shed_in_all = 0
        self._shed_lately: dict[str, int] = {}  # by the route's label
        self._last_load = RouteLoad()
        cluster.admission.on_room = self._open_soon

    def _open_soon(self) -> None:
        self._opener.ring_by(0.0)

    def _open(self) -> None:
        self._opener.ring_by(self._admission.look_again(monotonic()))
        while (ticket := self._admission.next_to_go(now := monotonic())) is not None:
            _tell(ticket, False, now)

    def trim(self, now: float) -> None:
        queue = self._admission.queue
        while (ticket := queue.surplus()) is not None:
            self._admission.shed(ticket, now)
            _tell(ticket, True, now)

    # The log

    def note_shed(self, place: Place, route: str, now: float) -> None:
        self._shed_lately[route] = self._shed_lately.get(route, 0) + 1
        self._last_load, self._last_shed_at = place.load, now
        if not self._is_overloaded:
            self._is_overloaded, self._began_at, self._shed_in_all = True, now, 0
            self._reporter.ring_by(now + REPORT_EVERY_S)
            self._emit("overload_began", {**self._names, "route": route, **self._measures(now)})

    def _report(self) -> None:
        admission, lately, now = self._admission, Counter(self._shed_lately), monotonic()
        admission.auto.review(now)  # so that its limit expires even if no request comes
        has_limit = admission.auto.limit is not None
        if lately:
            self._shed_in_all += lately.total()
            counts = {"count": lately.total(), "routes": dict(lately.most_common(MOST_ROUTES_REPORTED))}
            self._emit("shed", {**self._names, **counts, **self._measures(now)})
            self._shed_lately.clear()
        elif (
            self._is_overloaded
            and now > self._last_shed_at + has_limit * CALM_BUDGETS * self._last_load.budget_s
        ):
            lasted_ms = whole_ms(self._last_shed_at - self._began_at)
            self._emit("overload_ended", {**self._names, "lasted_ms": lasted_ms, "shed": self._shed_in_all})
            self._is_overloaded = False
        if self._is_overloaded or has_limit:
            self._reporter.ring_by(now + REPORT_EVERY_S)

    def _measures(self, now: float) -> dict[str, object]:
        admission, load = self._admission, self._last_load
        per_s = sum(each.rate(now) / each.budget_s for each in admission.loads.values() if each.budget_s)
        return {
            "limit": None if admission.limit == inf else int(admission.limit),
            "at_upstream": admission.at_work,
            "queued": admission.queue.count,
            "replies_per_s": round(float(per_s), 1),
            "usual_ms": whole_ms(load.usual_s),
            "latency_ms": whole_ms(load.recent_s),
        }


def gate_of(cluster: ClusterInfo) -> Gate:
    """An upstream has none until a request has to wait."""
    gate = cluster.admission.gate
    if not isinstance(gate, Gate):
        gate = cluster.admission.gate = Gate(cluster)
    return gate
