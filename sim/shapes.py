"""Kinds of trouble that have names and targets. `bench/` plays some of them on real processes too."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from sim.world import Request, Result, Route, World, about, at_random, goodput, served

MOST_HARM = 3  # points

Results = list[Result]
Measure = Callable[[Results], float]


@dataclass(frozen=True)
class Shape:
    world: World
    measure: Measure  # a percentage
    target: float | None = None  # None: within MOST_HARM of `concurrency: none`


SHAPES: dict[str, Callable[[int], Shape]] = {}  # each takes a seed


class Traffic:
    """Builds a world whose routes, unless it is told otherwise, have a limit of 1 s."""

    def __init__(self, seed: int) -> None:
        self.rng, self.world = random.Random(seed), World({"a": Route(1.0)}, "unbounded")

    def using(self, **fields: object) -> "Traffic":
        vars(self.world).update(fields)
        return self

    def add(self, at: float, route: str = "a", **fields: object) -> None:
        """A field may be a function, which is called for each request."""
        self.world.routes.setdefault(route, Route(self.world.budget_s))
        request = Request(at, route, **{k: v() if callable(v) else v for k, v in fields.items()})
        request.is_scored &= request.wait_s != inf
        self.world.requests.append(request)

    def flow(self, per_s: float, begins: float, ends: float, route: str = "a", **fields: object) -> "Traffic":
        for at in at_random(self.rng, per_s, begins, ends):
            self.add(at, route, **fields)
        return self

    def burst(self, count: int, at: float, **fields: object) -> "Traffic":
        for _ in range(count):
            self.add(at, **fields)
        return self

    def about(self, mean_s: float, sigma: float = 0.4) -> Callable[[], float]:
        return lambda: about(self.rng, mean_s, sigma)

    def sometimes(self, share: float, value: float, otherwise: float) -> Callable[[], float]:
        return lambda: value if self.rng.random() < share else otherwise

    def served(
        self, begins: float = 0, ends: float = inf, route: str = "", target: float | None = None
    ) -> Shape:
        return Shape(self.world, lambda results: served(results, begins, ends, route), target)

    def goodput(self, capacity_per_s: float, begins: float, ends: float, target: float) -> Shape:
        return Shape(self.world, lambda results: goodput(results, capacity_per_s, begins, ends), target)


def shape(name: str) -> Callable[[Callable[[Traffic], Shape]], None]:
    def register(build: Callable[[Traffic], Shape]) -> None:
        SHAPES[name] = lambda seed: build(Traffic(seed))

    return register


# Where a limit can only do harm


@shape("pairs")
def _pairs(traffic: Traffic) -> Shape:
    """Two requests wait for each other at the service. One party is absent for 1.5 s."""
    for number in range(250):
        at = number / 10
        traffic.add(at, meeting=(number, 2), wait_s=0.01)
        if not 4 <= at < 5.5:
            traffic.add(at + 0.02, meeting=(number, 2), wait_s=0.01)
    return traffic.served(5.5 + 10)


@shape("group-commit")
def _group_commit(traffic: Traffic) -> Shape:
    """It takes 50 ms, and 2 ms for each member."""
    traffic.using(service="group commit").flow(150, 0, 4, work_s=0.002).flow(800, 4, 5.5, work_s=0.002)
    return traffic.flow(150, 5.5, 25, work_s=0.002).served(5.5 + 10)


@shape("slow-bursts")
def _slow_bursts(traffic: Traffic) -> Shape:
    for at in range(0, 24, 3):
        traffic.burst(20, at, work_s=0.55)
    return traffic.served()


shape("slow-from-cold")(lambda traffic: traffic.flow(5, 0, 20, work_s=0.7).served())


@shape("burst-after-timeouts")
def _burst_after_timeouts(traffic: Traffic) -> Shape:
    traffic.flow(10, 0, 2, work_s=0.02).burst(3, 2, wait_s=inf)
    return traffic.burst(20, 13, work_s=0.35).served(13)


@shape("most-hang")
def _most_hang(traffic: Traffic) -> Shape:
    traffic.flow(50, 0, 4, wait_s=0.02)
    return traffic.flow(50, 4, 30, wait_s=traffic.sometimes(0.9, inf, 0.02)).served(4 + 10)


@shape("stranger")
def _stranger(traffic: Traffic) -> Shape:
    """A slow route shares nothing with one that is overloaded."""
    traffic.using(service="workers", size=4).world.routes["b"] = Route(5.0)
    traffic.flow(20, 0, 4, work_s=traffic.about(0.1)).flow(80, 4, 25, work_s=traffic.about(0.1))
    return traffic.flow(5, 0, 25, "b", wait_s=2.5).served(route="b")


@shape("long-polls")
def _long_polls(traffic: Traffic) -> Shape:
    traffic.world.routes["b"] = Route(30.0)
    return traffic.flow(5, 0, 40, "b", wait_s=25.0).flow(2, 0, 40, work_s=0.02).served()


def _probes(traffic: Traffic, route: str) -> Shape:
    """The database hangs, and a health probe does not need it."""
    traffic.world.routes["health"] = Route(1.0, "high")
    traffic.flow(30, 0, 4, wait_s=traffic.about(0.05)).flow(30, 4, 60, wait_s=inf)
    for at in range(0, 60, 5):
        traffic.add(at, route, wait_s=0.002)
    return traffic.served(4 + 10)


shape("probes")(lambda traffic: _probes(traffic, "a"))
shape("probes-with-priority")(lambda traffic: _probes(traffic, "health"))


@shape("former-hog")
def _former_hog(traffic: Traffic) -> Shape:
    """A route that once took every worker is well again, at six times its old latency. One caller resets."""
    traffic.using(service="workers").flow(30, 0, 32, work_s=0.02).flow(8, 0, 4, "b", work_s=0.05)
    traffic.flow(8, 4, 9, "b", work_s=3.0).flow(8, 9, 32, "b", work_s=0.3)
    traffic.add(25, "b", work_s=0.3, patience_s=0.1, is_scored=False)
    return traffic.served(25)


@shape("own-504")
def _own_504(traffic: Traffic) -> Shape:
    traffic.flow(30, 0, 4, wait_s=0.02)
    return traffic.flow(30, 4, 15, wait_s=0.04, status=504).served(4)


shape("sidecar-paused")(lambda traffic: traffic.using(frozen=(6, 9)).flow(40, 0, 15, work_s=0.3).served())


# Where it must help


@shape("cache-hits")
def _cache_hits(traffic: Traffic) -> Shape:
    traffic.using(service="workers").flow(20, 0, 25, is_scored=False)
    traffic.flow(24, 0, 5, work_s=traffic.about(0.2)).flow(80, 5, 25, work_s=traffic.about(0.2))
    return traffic.goodput(40, 5, 25, 85)


@shape("priority")
def _priority(traffic: Traffic) -> Shape:
    traffic.using(service="workers", routes={"a": Route(0.5, "high"), "b": Route(30.0, "low")})
    traffic.flow(20, 0, 25, work_s=traffic.about(0.08)).flow(150, 5, 25, "b", work_s=traffic.about(0.08))
    return traffic.served(5, route="a", target=90)


@shape("priority-over-reports")
def _reports(traffic: Traffic) -> Shape:
    """Each request of the lower priority holds a worker for several of the higher one's budgets."""
    traffic.using(service="workers", routes={"a": Route(0.5, "high"), "b": Route(30.0, "low")})
    traffic.flow(20, 0, 120, work_s=traffic.about(0.08)).flow(6, 5, 120, "b", work_s=traffic.about(2.0))
    return traffic.served(5, route="a", target=80)


@shape("priority-in-vain")
def _priority_in_vain(traffic: Traffic) -> Shape:
    """The higher priority turns slow for a reason of its own."""
    traffic.using(routes={"a": Route(1.0, "high"), "b": Route(5.0, "low")}).flow(20, 0, 5, work_s=0.05)
    traffic.flow(20, 5, 90, work_s=traffic.about(1.0)).flow(20, 0, 90, "b", work_s=traffic.about(0.5))
    return traffic.served()


@shape("tenants")
def _tenants(traffic: Traffic) -> Shape:
    """One floods the service, and the share is that of five others."""
    traffic.using(service="workers").flow(400, 5, 25, work_s=traffic.about(0.1), tenant="x", is_scored=False)
    for tenant in "abcde":
        traffic.flow(8, 0, 25, work_s=traffic.about(0.1), tenant=tenant)
    return traffic.served(5, target=90)


# The rest have 8 workers and 100 ms of work, with 10 s at 60% of their capacity, 20 of trouble, and 20 more.

CAPACITY_PER_S, USUAL_LOAD, BEGINS, ENDS, OVER = 80, 0.6, 10, 30, 50


def _surge(
    traffic: Traffic, load: float, service: str = "workers", warm: bool = True, **fields: object
) -> Traffic:
    usual = {"work_s": traffic.about(0.1), "tries": fields.get("tries", 1)}
    traffic.using(service=service, calm_at=ENDS).flow(USUAL_LOAD * CAPACITY_PER_S, 0, BEGINS * warm, **usual)
    traffic.flow(load * CAPACITY_PER_S, BEGINS, ENDS, **usual | fields)
    return traffic.flow(USUAL_LOAD * CAPACITY_PER_S, ENDS, OVER, **usual)


def _helps(name: str, target: float, build: Callable[[Traffic], Traffic], capacity: float = 1.0) -> None:
    shape(name)(lambda traffic: build(traffic).goodput(capacity * CAPACITY_PER_S, BEGINS, ENDS, target))


def _spares(name: str, build: Callable[[Traffic], Traffic]) -> None:
    shape(name)(lambda traffic: build(traffic).served(BEGINS, ENDS))


_helps("2x", 90, lambda t: _surge(t, 2))
_helps("10x", 80, lambda t: _surge(t, 10))
_helps("1.2x", 90, lambda t: _surge(t, 1.2))
_helps("shared-cores", 85, lambda t: _surge(t, 2, "cores"))
_helps("retrying", 85, lambda t: _surge(t, 1.5, tries=3))
_helps("cold-start", 80, lambda t: _surge(t, 2, warm=False))
_helps("thrashing", 70, lambda t: _surge(t, 2, "thrashing"))
_helps("no-grace", 80, lambda t: _surge(t.using(grace_s=0), 2))
_helps("chain", 85, lambda t: _surge(t.using(hops=3), 2))
_helps("stops-on-hang-up", 85, lambda t: _surge(t.using(grace_s=0), 2, "attentive"))
_helps("mixed-work", 80, lambda t: _surge(t, 2, work_s=lambda: t.about(t.sometimes(0.2, 0.3, 0.05)())()))
_helps("capacity-halves", 85, lambda t: _surge(t.using(halved=(BEGINS, ENDS)), 0.8), 0.5)
shape("pause")(
    lambda t: _surge(t.using(pause=(BEGINS, BEGINS + 6)), USUAL_LOAD).served(BEGINS + 10, ENDS, target=95)
)


@shape("long-overload")
def _long_overload(traffic: Traffic) -> Shape:
    """Its last 100 s. What the limit itself makes of the latency must not become the usual one."""
    traffic.using(service="workers", size=4).flow(24, 0, BEGINS, work_s=traffic.about(0.1))
    return traffic.flow(80, BEGINS, 400, work_s=traffic.about(0.1)).goodput(40, 300, 400, 90)


@shape("slow-route")
def _slow_route(traffic: Traffic) -> Shape:
    """The share of the other route, from 12 s after one starts to take six."""
    traffic.using(service="workers", calm_at=ENDS, grace_s=10).flow(24, 0, OVER, work_s=traffic.about(0.1))
    traffic.flow(8, 0, BEGINS, "b", work_s=traffic.about(0.1)).flow(8, BEGINS, ENDS, "b", work_s=6.0)
    return traffic.flow(8, ENDS, OVER, "b", work_s=traffic.about(0.1)).served(BEGINS + 12, ENDS, "a", 95)


@shape("tight-and-loose")
def _tight_and_loose(traffic: Traffic) -> Shape:
    """The share of the tight route, while the loose one overloads the workers."""
    traffic.using(service="workers", calm_at=ENDS).world.routes["b"] = Route(10.0, "low")
    traffic.flow(24, 0, OVER, work_s=traffic.about(0.1)).flow(24, 0, BEGINS, "b", work_s=traffic.about(0.1))
    return traffic.flow(136, BEGINS, ENDS, "b", work_s=traffic.about(0.1)).served(BEGINS, ENDS, "a", 80)


_spares("78%", lambda t: _surge(t, 0.78))
_spares("slower", lambda t: _surge(t, USUAL_LOAD, "unbounded", work_s=t.about(0.6)))
_spares("nearly-too-slow", lambda t: _surge(t, USUAL_LOAD, "unbounded", work_s=t.about(0.9)))
_spares("slower-and-busier", lambda t: _surge(t, 2, "unbounded", work_s=t.about(0.5)))
_spares("busier", lambda t: _surge(t, 6, "unbounded"))
_spares("hangs", lambda t: _surge(t, USUAL_LOAD, wait_s=t.sometimes(0.4, inf, 0)))
_spares(
    "burst", lambda t: t.flow(0.8, 0, BEGINS, work_s=t.about(0.1)).flow(400, BEGINS, 12, work_s=t.about(0.1))
)
_spares("tiny-budgets", lambda t: _surge(t, USUAL_LOAD, budget_s=lambda: t.rng.choice([0, 0.01, 0.05, 1])))
_spares("slow-uploads", lambda t: _surge(t, USUAL_LOAD, upload_s=t.sometimes(0.5, 5, 0)))


@shape("wedged-route")
def _wedged_route(traffic: Traffic) -> Shape:
    traffic.flow(24, 0, OVER, work_s=traffic.about(0.1)).flow(48, BEGINS, ENDS, "b", wait_s=inf)
    return traffic.flow(48, ENDS, OVER, "b", work_s=traffic.about(0.1)).served(BEGINS)


@shape("trickle-and-bursts")
def _trickle_and_bursts(traffic: Traffic) -> Shape:
    """The share of some quick requests that is not held up by bursts of long ones."""
    traffic.flow(8, 0, OVER, work_s=traffic.about(0.1))
    for at in range(BEGINS, ENDS, 4):
        traffic.burst(30, at, work_s=0.8, is_scored=False)

    def measure(results: Results) -> float:
        prompt = [r.ended_at - r.at - r.request.work_s < 0.2 for r in results if r.request.is_scored]
        return 100 * sum(prompt) / len(prompt)

    return Shape(traffic.world, measure)


@shape("closed-loop")
def _closed_loop(traffic: Traffic) -> Shape:
    """So many callers that each waits for about 70% of the limit."""
    traffic.using(service="workers").flow(48, 0, BEGINS, work_s=traffic.about(0.1))
    return traffic.burst(56, BEGINS, work_s=traffic.about(0.1), repeats_until=ENDS).served(BEGINS)
