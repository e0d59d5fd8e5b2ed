"""The callers, the sidecar's part and the service, as events on one clock."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import exp, inf

from sidecar.core.overload.admission import Admission
from sidecar.core.overload.place import Place
from sidecar.core.overload.route_load import RouteLoad

SIGMA = 0.4  # of the logarithm of a request's work


@dataclass(eq=False)
class Request:
    route: str
    at: float
    budget_s: float
    work_s: float  # infinite if it hangs, which takes no worker
    tries: int = 1
    upload_s: float = 0.0
    then: Callable[[], None] | None = None  # once its caller has an answer
    result: str = ""  # ok, timeout or shed
    ended_at: float = inf
    on_reply: Callable[[str], None] = field(default=lambda _: None)
    dropped: bool = False


class Clock:
    def __init__(self, seed: object) -> None:
        self.now, self.rng = 0.0, random.Random(str(seed))
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order = count()

    def at(self, when: float, action: Callable[..., None], *arguments: object) -> None:
        heappush(self._events, (max(when, self.now), next(self._order), action, arguments))

    def run(self) -> None:
        while self._events:
            self.now, _, action, arguments = heappop(self._events)
            action(*arguments)

    def work(self, mean_s: float) -> float:
        return mean_s * exp(self.rng.gauss(-(SIGMA**2) / 2, SIGMA))


class Workers:
    """A backlog in arrival order, before a number of workers."""

    def __init__(self, clock: Clock, workers: float, stops_on_hang_up: bool = False) -> None:
        self.clock, self.workers, self.stops_on_hang_up = clock, workers, stops_on_hang_up
        self.paused_until_at = 0.0
        self._backlog: deque[Request] = deque()
        self._running: set[Request] = set()

    def take(self, request: Request) -> None:
        self._backlog.append(request)
        self.fill()

    def hang_up(self, request: Request) -> None:
        if self.stops_on_hang_up:
            request.dropped = True
            self._running.discard(request)
            self.fill()

    def fill(self) -> None:
        while self._backlog and len(self._running) < self.workers:
            if not (request := self._backlog.popleft()).dropped:
                self._running.add(request)
                self.clock.at(self.clock.now + request.work_s, self._finish, request)

    def _finish(self, request: Request) -> None:
        if self.clock.now < self.paused_until_at:
            self.clock.at(self.paused_until_at, self._finish, request)
        elif request in self._running:
            self._running.remove(request)
            self.fill()
            request.on_reply("ok")


class Cores:
    """Every request in progress shares them. `thrash` is the throughput lost for each request to a core."""

    def __init__(self, clock: Clock, cores: int, thrash: float = 0.0) -> None:
        self.clock, self._cores, self._thrash = clock, cores, thrash
        self._jobs: list[tuple[float, int, Request]] = []
        self._progress = self._updated_at = 0.0
        self._version = 0

    def _speed(self) -> float:
        crowding = max(len(self._jobs) / self._cores, 1.0)
        return 1 / crowding / min(1 + self._thrash * (crowding - 1), 3)

    def _update(self) -> None:
        self._progress += (self.clock.now - self._updated_at) * self._speed()
        self._updated_at = self.clock.now
        self._version += 1

    def _plan(self) -> None:
        if self._jobs:
            left_s = (self._jobs[0][0] - self._progress) / self._speed()
            self.clock.at(self.clock.now + left_s, self._finish, self._version)

    def take(self, request: Request) -> None:
        self._update()
        heappush(self._jobs, (self._progress + request.work_s, self._version, request))
        self._plan()

    def hang_up(self, request: Request) -> None:
        pass

    def _finish(self, version: int) -> None:
        if version == self._version:
            self._update()
            request = heappop(self._jobs)[2]
            self._plan()
            request.on_reply("ok")


class Sidecar:
    """It does with the controller what the dispatcher does. One can stand as the service of another."""

    def __init__(
        self, clock: Clock, service: "Workers | Cores | Sidecar", concurrency: int, grace_s: float
    ) -> None:
        self.clock, self.admission = clock, Admission(concurrency)
        self.admission.on_room = lambda: self._open_by(clock.now)
        self._service, self._grace_s = service, grace_s
        self._opens_at = inf

    def take(self, request: Request) -> None:
        now, admission = self.clock.now, self.admission
        left_s = request.at + request.budget_s - now
        if left_s <= 0:
            self._answer(request, "timeout")
            return
        if request.route not in admission.loads:
            admission.loads[request.route] = RouteLoad()
        place = Place(admission, admission.loads[request.route], left_s)
        if admission.may_go_at_once(place, now):
            self._send(request, place)
            return
        place.waiter = request
        admission.wait(place, now + left_s)
        self.clock.at(place.shed_at, self._time_is_up, place)
        admission.made_room()

    def hang_up(self, request: Request) -> None:
        pass

    def _open_by(self, due_at: float) -> None:
        if due_at < self._opens_at:
            self._opens_at = due_at
            self.clock.at(due_at, self._open)

    def _open(self) -> None:
        if self.clock.now < self._opens_at:
            return
        self._opens_at = inf
        self._open_by(self.admission.look_again(self.clock.now))
        while place := self.admission.next_to_go(self.clock.now):
            self._send(place.waiter, place)

    def _time_is_up(self, place: Place) -> None:
        request, place.waiter = place.waiter, None
        if request is None:
            return
        if self.admission.time_is_up(place, self.clock.now):
            self._answer(request, "shed")
        else:
            self._send(request, place)

    def _send(self, request: Request, place: Place) -> None:
        clock, place.waiter = self.clock, None
        ends_at = request.at + request.budget_s + request.upload_s
        sent = Request(request.route, clock.now, 0.98 * (ends_at - clock.now), request.work_s)

        def replied(result: str) -> None:
            if result == "timeout":
                place.missed(clock.now)
                place.release()
            else:
                place.replied(result == "ok", clock.now)
            self._answer(request, result)

        def expire() -> None:
            if not request.result:
                place.missed(clock.now)
                self._answer(request, "timeout")
                clock.at(clock.now + self._grace_s, give_up)

        def give_up() -> None:
            place.abandoned(clock.now)
            sent.on_reply = lambda _: None
            self._service.hang_up(sent)

        def upload_ended() -> None:
            place.wait_on_caller(False, clock.now)
            if request.work_s != inf:
                self._service.take(sent)

        sent.on_reply = replied
        place.take(clock.now)
        place.wait_on_caller(request.upload_s > 0, clock.now)
        clock.at(ends_at, expire)
        clock.at(clock.now + request.upload_s, upload_ended)

    def _answer(self, request: Request, result: str) -> None:
        if not request.result:
            request.result, request.ended_at = result, self.clock.now
            request.on_reply(result)
