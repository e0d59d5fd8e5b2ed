"""Each kind of trouble, with its target. Times are in limits, so every kind runs at any scale.

A run has 10 limits of ordinary load, 20 of trouble, and 14 more of ordinary load.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from math import exp, inf, log

from sidecar.core.overload.admission import AUTO, NO_LIMIT
from sim.world import Clock, Cores, Request, Sidecar, Workers

BEGINS, ENDS, RECOVERED, OVER = 10, 30, 34, 44
ORDINARY = 0.6  # of capacity
MOST_HARM = 3  # points


@dataclass(frozen=True)
class Scale:
    workers: int = 8
    work_s: float = 0.05
    ratio: float = 10.0  # the limit over the work
    seed: int = 0

    @classmethod
    def drawn(cls, seed: int, most_in_a_limit: float) -> "Scale":
        """Capacity times the limit is bounded, since that is what a run costs."""
        rng = random.Random(seed)

        def between(low: float, high: float) -> float:
            return exp(rng.uniform(log(low), log(high)))

        while True:
            scale = cls(round(between(2, 200)), between(0.002, 2), between(3, 100), seed)
            if scale.workers * scale.ratio <= most_in_a_limit:
                return scale

    def __str__(self) -> str:
        return (
            f"{self.workers} workers, {self.work_s * 1000:.0f} ms, limit {self.ratio:.1f}x, seed {self.seed}"
        )


class Run:
    def __init__(self, scale: Scale, concurrency: int) -> None:
        self.clock, self.scale, self._concurrency = Clock(scale.seed), scale, concurrency
        self.limit_s, self.capacity = scale.ratio * scale.work_s, scale.workers / scale.work_s
        self.requests: list[Request] = []

    def serve(self, service: Workers | Cores | None = None, grace_s: float = 5.0, hops: int = 1) -> "Run":
        self.service = front = service or Workers(self.clock, self.scale.workers)
        for _ in range(hops):
            front = self.sidecar = Sidecar(self.clock, front, self._concurrency, grace_s)
        return self

    def unbounded(self) -> "Run":
        return self.serve(Workers(self.clock, inf))

    def arrive(self, load: float, begins: float, ends: float, **changes: object) -> None:
        """At random, at this share of capacity. A change may be a function, called for each request."""
        now = begins * self.limit_s
        while (now := now + self.clock.rng.expovariate(load * self.capacity)) < ends * self.limit_s:
            self.add(now, **changes)

    def add(self, now: float, slower: float = 1.0, **changes: object) -> None:
        fields = {
            "route": "a",
            "budget_s": self.limit_s,
            "work_s": slower * self.clock.work(self.scale.work_s),
        }
        fields |= {
            name: value() if callable(value) and name != "then" else value for name, value in changes.items()
        }
        self.requests.append(Request(at=now, **fields))
        self.clock.at(now, self._call, self.requests[-1], self.requests[-1].tries)

    def _call(self, request: Request, tries: int) -> None:
        attempt = Request(
            request.route, self.clock.now, request.budget_s, request.work_s, 1, request.upload_s
        )

        def answered(result: str) -> None:
            if result != "ok" and tries > 1:
                self.clock.at(self.clock.now, self._call, request, tries - 1)
                return
            request.result, request.ended_at = result, self.clock.now
            if request.then:
                request.then()

        attempt.on_reply = answered
        self.sidecar.take(attempt)

    def trouble(self, load: float, warm: bool = True, tries: int = 1, **changes: object) -> "Run":
        if warm:
            self.arrive(ORDINARY, 0, BEGINS, tries=tries)
        self.arrive(load, BEGINS, ENDS, tries=tries, **changes)
        self.arrive(ORDINARY, ENDS, OVER, tries=tries)
        return self

    def _between(self, begins: float, ends: float, route: str | None) -> list[Request]:
        self.clock.run()
        times = begins * self.limit_s, ends * self.limit_s
        return [
            each for each in self.requests if times[0] <= each.at < times[1] and route in (None, each.route)
        ]

    def served(self, begins: float = BEGINS, ends: float = ENDS, route: str | None = None) -> float:
        results = [request.result for request in self._between(begins, ends, route)]
        return 100 * results.count("ok") / len(results) if results else 100.0

    def goodput(self, capacity_share: float = 1.0) -> float:
        """Of the requests that came during the trouble, those answered in time, over the capacity."""
        good = sum(request.result == "ok" for request in self._between(BEGINS, ENDS, None))
        return 100 * good / (capacity_share * self.capacity * (ENDS - BEGINS) * self.limit_s)


@dataclass
class Kind:
    name: str
    play: Callable[[Run], float]
    target: float | None  # None: it may lose 3 points against no limit

    def score(self, scale: Scale) -> tuple[float, float]:
        """Its result, and the points that are gained afterwards, against an untroubled service."""
        ours = self._score(scale, AUTO)
        if self.target is not None:
            return ours[0], ours[1] - Kind("", _ordinary, 0)._score(scale, NO_LIMIT)[1]
        theirs = self._score(scale, NO_LIMIT)
        return ours[0] - theirs[0], ours[1] - theirs[1]

    def _score(self, scale: Scale, concurrency: int) -> tuple[float, float]:
        run = Run(scale, concurrency)
        return self.play(run), run.served(RECOVERED, OVER, "a")


KINDS: dict[str, Kind] = {}


def kind(
    name: str, target: float | None = None
) -> Callable[[Callable[[Run], float]], Callable[[Run], float]]:
    return lambda play: KINDS.setdefault(name, Kind(name, play, target)).play


def _ordinary(run: Run) -> float:
    return run.serve().trouble(ORDINARY).served()


# Where it must help

kind("2x", 90)(lambda run: run.serve().trouble(2).goodput())
kind("10x", 80)(lambda run: run.serve().trouble(10).goodput())
kind("1.2x", 90)(lambda run: run.serve().trouble(1.2).goodput())
kind("shared-cores", 85)(lambda run: run.serve(Cores(run.clock, run.scale.workers)).trouble(2).goodput())
kind("retrying", 85)(lambda run: run.serve().trouble(1.5, tries=3).goodput())
kind("cold-start", 80)(lambda run: run.serve().trouble(2, warm=False).goodput())
kind("thrashing", 70)(lambda run: run.serve(Cores(run.clock, run.scale.workers, 0.2)).trouble(2).goodput())
kind("no-grace", 80)(lambda run: run.serve(grace_s=0).trouble(2).goodput())
kind("chain", 85)(lambda run: run.serve(hops=3).trouble(2).goodput())


@kind("stops-on-hang-up", 85)
def _stops(run: Run) -> float:
    return run.serve(Workers(run.clock, run.scale.workers, True), grace_s=0).trouble(2).goodput()


@kind("mixed-work", 80)
def _mixed_work(run: Run) -> float:
    """On one route, a fifth of the requests are six times as much work as the others."""
    run.serve()
    clock, work_s = run.clock, run.scale.work_s
    for load, begins, ends in ((ORDINARY, 0, BEGINS), (2, BEGINS, ENDS), (ORDINARY, ENDS, OVER)):
        run.arrive(
            load, begins, ends, work_s=lambda: clock.work(work_s * (3 if clock.rng.random() < 0.2 else 0.5))
        )
    return run.goodput()


@kind("capacity-halves", 85)
def _halves(run: Run) -> float:
    service, workers = run.serve().service, run.scale.workers
    left = workers // 2
    run.clock.at(BEGINS * run.limit_s, setattr, service, "workers", left)
    run.clock.at(ENDS * run.limit_s, setattr, service, "workers", workers)
    return run.trouble(0.8).goodput(left / workers)


@kind("pause", 95)
def _pause(run: Run) -> float:
    """The share that is served from four limits after a pause of six."""
    run.clock.at(
        BEGINS * run.limit_s, setattr, run.serve().service, "paused_until_at", (BEGINS + 6) * run.limit_s
    )
    return run.trouble(ORDINARY).served(BEGINS + 10)


@kind("slow-route", 95)
def _slow_route(run: Run) -> float:
    """The share of the other route that is served, from 12 limits after one starts taking six."""
    share = 1 / run.scale.ratio  # enough to fill the workers six times over
    run.serve().arrive(share, 0, BEGINS, route="b")
    run.arrive(share, BEGINS, ENDS, route="b", work_s=6 * run.limit_s)
    run.arrive(0.3, 0, OVER)
    return run.served(BEGINS + 12, route="a")


@kind("tight-and-loose", 80)
def _tight_and_loose(run: Run) -> float:
    """The share of the tight route that is served, while the loose one overloads the workers."""
    run.serve().arrive(0.3, 0, OVER)
    for load, begins, ends in ((0.3, 0, BEGINS), (1.7, BEGINS, ENDS)):
        run.arrive(load, begins, ends, route="b", budget_s=10 * run.limit_s)
    return run.served(route="a")


# Where it must do no harm

kind("78%")(lambda run: run.serve().trouble(0.78).served())
kind("slower")(lambda run: run.unbounded().trouble(ORDINARY, slower=0.6 * run.scale.ratio).served())
kind("nearly-too-slow")(lambda run: run.unbounded().trouble(ORDINARY, slower=0.9 * run.scale.ratio).served())
kind("slower-and-busier")(lambda run: run.unbounded().trouble(2, slower=0.5 * run.scale.ratio).served())
kind("busier")(lambda run: run.unbounded().trouble(6).served())


@kind("hangs")
def _hangs(run: Run) -> float:
    clock = run.clock
    run.serve().trouble(
        ORDINARY, work_s=lambda: inf if clock.rng.random() < 0.4 else clock.work(run.scale.work_s)
    )
    return run.served()


@kind("wedged-route")
def _wedged_route(run: Run) -> float:
    run.unbounded().arrive(0.3, 0, OVER)
    run.arrive(0.6, BEGINS, ENDS, route="b", work_s=inf)
    run.arrive(0.6, ENDS, OVER, route="b")
    return run.served(ends=OVER)


@kind("burst")
def _burst(run: Run) -> float:
    run.unbounded().arrive(0.01, 0, BEGINS)
    run.arrive(5, BEGINS, BEGINS + 2)
    return run.served()


@kind("tiny-budgets")
def _tiny_budgets(run: Run) -> float:
    budgets = [0, run.scale.work_s / 10, run.scale.work_s / 2, run.limit_s]
    return run.serve().trouble(ORDINARY, budget_s=lambda: run.clock.rng.choice(budgets)).served()


@kind("slow-uploads")
def _slow_uploads(run: Run) -> float:
    return run.serve().trouble(ORDINARY, upload_s=lambda: run.clock.rng.choice([0, 5 * run.limit_s])).served()


@kind("long-polls")
def _long_polls(run: Run) -> float:
    run.unbounded().arrive(0.3, 0, OVER)
    run.arrive(
        1,
        BEGINS,
        ENDS,
        route="b",
        budget_s=20 * run.limit_s,
        work_s=lambda: run.clock.rng.expovariate(0.2 / run.limit_s),
    )
    return run.served()


@kind("idle-then-long-polls")
def _idle_then_long_polls(run: Run) -> float:
    """The share of a trickle of quick requests that is not held up by bursts of long ones."""
    run.unbounded().arrive(8 / (run.capacity * run.limit_s), 0, OVER)
    for burst in range(BEGINS, ENDS, 4):
        for _ in range(30):
            run.add(burst * run.limit_s, work_s=0.8 * run.limit_s)
    run.clock.run()
    quick = [each for each in run.requests if each.work_s != 0.8 * run.limit_s]
    return 100 * sum(each.ended_at - each.at - each.work_s < run.limit_s / 5 for each in quick) / len(quick)


@kind("closed-loop")
def _closed_loop(run: Run) -> float:
    """So many callers that each waits for about 70% of the limit."""

    def call() -> None:
        if run.clock.now < ENDS * run.limit_s:
            run.add(run.clock.now, then=call)

    run.serve().arrive(ORDINARY, 0, BEGINS)
    for _ in range(round(0.7 * run.capacity * run.limit_s)):
        run.clock.at(BEGINS * run.limit_s, call)
    return run.served()
