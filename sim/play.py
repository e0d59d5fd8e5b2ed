"""Plays a world through the real controller, with a model of the dispatcher around it."""

from math import inf

from sidecar.core.overload.admission import Admission
from sidecar.core.overload.place import Place
from sidecar.core.overload.queue import tenant_of
from sidecar.core.overload.route_load import RouteLoad
from sidecar.core.routing.policy import PRIORITIES
from sim.clock import Clock
from sim.services import SERVICES, Job, Service
from sim.world import Request, Result, World

TIMERS_LAG_S = 1e-6  # after a pause, the sidecar reads its sockets first
FORWARDED_SHARE = 0.98  # of the time left: the rest is the margin


class _Exchange:
    is_ended = False
    sent: Job | None = None

    def __init__(self, job: Job, place: Place, ends_at: float) -> None:
        self.job, self.place, self.ends_at = job, place, ends_at

    def end(self, outcome: str) -> None:
        if not self.is_ended:
            self.is_ended = True
            self.job.on_reply(outcome)


class Sidecar(Service):
    """It can stand as the service of another."""

    def __init__(self, clock: Clock, world: World, upstream: Service, concurrency: int) -> None:
        super().__init__(clock, world)
        self.admission = admission = Admission(concurrency)
        admission.on_room = lambda: self._open_by(clock.now)
        for name, route in world.routes.items():
            admission.loads[name] = RouteLoad()
            admission.loads[name].rank = PRIORITIES.index(route.priority)
        self._upstream = upstream
        self._opens_at = inf

    def _at(self, when: float, action, *arguments: object) -> None:
        begins, ends = self.world.frozen
        self.clock.at(ends + TIMERS_LAG_S if begins <= when < ends else when, action, *arguments)

    def _now_or_thawed(self, action, *arguments: object) -> None:
        begins, ends = self.world.frozen
        if begins <= self.clock.now < ends:
            self.clock.at(ends, action, *arguments)
        else:
            action(*arguments)

    def take(self, job: Job) -> None:
        self._now_or_thawed(self._admit, job)

    def _admit(self, job: Job) -> None:
        now, admission, request = self.clock.now, self.admission, job.request
        budget_s = min(job.budget_s, self.world.routes[request.route].timeout_s)
        if budget_s <= 0:
            job.on_reply("timeout")
            return
        place = Place(admission, admission.loads[request.route], budget_s)
        place.tenant = tenant_of(request.tenant.encode()) if request.tenant else 0
        exchange = _Exchange(job, place, now + budget_s)
        if request.patience_s < budget_s:
            self._at(now + request.patience_s, self._reset, exchange)
        if admission.may_go_at_once(place.load, now):
            self._send(exchange)
            return
        place.waiter = exchange
        admission.wait(place, exchange.ends_at)
        self._at(place.shed_at, self._time_is_up, place)
        admission.made_room()

    def _open_by(self, due_at: float) -> None:
        if due_at < self._opens_at:
            self._opens_at = due_at
            self._at(due_at, self._open)

    def _open(self) -> None:
        if self.clock.now >= self._opens_at:
            self._opens_at = inf
            self._open_by(self.admission.look_again(self.clock.now))
            while place := self.admission.next_to_go(self.clock.now):
                self._send(place.waiter)

    def _time_is_up(self, place: Place) -> None:
        exchange, place.waiter = place.waiter, None
        if exchange is not None:
            self.admission.shed(place, self.clock.now)
            exchange.end("shed")

    def _send(self, exchange: _Exchange) -> None:
        now, place, request = self.clock.now, exchange.place, exchange.job.request
        exchange.sent = Job(
            request,
            FORWARDED_SHARE * (exchange.ends_at - now),
            lambda outcome: self._now_or_thawed(self._replied, exchange, outcome),
        )
        place.waiter = None
        place.take(now)
        if request.upload_s:
            place.wait_on_caller(True, now)
            self._at(now + request.upload_s, self._uploaded, exchange)
        else:
            self._upstream.take(exchange.sent)
        self._at(exchange.ends_at + request.upload_s, self._expire, exchange)

    def _uploaded(self, exchange: _Exchange) -> None:
        exchange.place.wait_on_caller(False, self.clock.now)
        self._upstream.take(exchange.sent)

    def _replied(self, exchange: _Exchange, outcome: str) -> None:
        status = {"timeout": 504, "shed": 503}.get(outcome, exchange.job.request.status)
        if status == 504:
            exchange.place.missed(self.clock.now)
            exchange.place.release()
        else:
            exchange.place.replied(status < 500, self.clock.now)
        exchange.end(outcome)

    def _expire(self, exchange: _Exchange) -> None:
        if not exchange.is_ended:
            exchange.place.missed(self.clock.now)
            exchange.end("timeout")
            self._at(self.clock.now + self.world.grace_s, self._give_up, exchange)

    def _reset(self, exchange: _Exchange) -> None:
        if exchange.place.waiter is not None:
            exchange.place.waiter = None
            self.admission.queue.remove(exchange.place)
        elif not exchange.is_ended:
            self._give_up(exchange)
        exchange.end("reset")

    def _give_up(self, exchange: _Exchange) -> None:
        exchange.place.release()
        self._upstream.hang_up(exchange.sent)


class Run:
    def __init__(self, world: World, concurrency: int) -> None:
        self.results: list[Result] = []
        self.timeouts = 0
        self._clock = clock = Clock()
        front = SERVICES[world.service](clock, world)
        for _ in range(world.hops):
            front = self.sidecar = Sidecar(clock, world, front, concurrency)
        for request in sorted(world.requests, key=lambda request: request.at):
            clock.run_until(request.at)
            self._call(request, request.at, request.tries)
        clock.run_until(inf)

    def _call(self, request: Request, first_at: float, tries: int) -> None:
        def answered(outcome: str) -> None:
            now = self._clock.now
            self.timeouts += outcome == "timeout"
            if outcome != "ok" and tries > 1:
                self._clock.at(now, self._call, request, first_at, tries - 1)
                return
            self.results.append(Result(request, first_at, now, outcome))
            if now < request.repeats_until:
                self._clock.at(now, self._call, request, now, request.tries)

        self.sidecar.take(Job(request, request.budget_s, answered))
