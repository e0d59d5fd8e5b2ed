"""A world is a service and all that is sent to it. It knows nothing of the sidecar. Times are in seconds."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf

NEVER = (inf, inf)


@dataclass(eq=False)
class Request:
    """It needs the service for `work_s`, and then waits for `wait_s` without it, for ever if it hangs."""

    at: float
    route: str
    work_s: float = 0.0
    wait_s: float = 0.0
    status: int = 200
    meeting: tuple[object, int] | None = None  # its name, and how many must come before any is answered
    budget_s: float = inf  # in its deadline header
    tenant: str = ""
    upload_s: float = 0.0
    patience_s: float = inf  # after which its caller resets
    tries: int = 1
    repeats_until: float = 0.0  # until then, its caller sends it again as soon as it has an answer
    is_scored: bool = True


@dataclass(frozen=True)
class Route:
    timeout_s: float
    priority: str = "normal"


@dataclass
class World:
    routes: dict[str, Route]
    service: str = "workers"  # one of `services.SERVICES`
    size: int = 8
    requests: list[Request] = field(default_factory=list)
    calm_at: float = 0.0  # when the trouble is over
    pause: tuple[float, float] = NEVER  # from, until: the service answers nothing
    halved: tuple[float, float] = NEVER  # it has half of its workers
    frozen: tuple[float, float] = NEVER  # the sidecar does not run
    grace_s: float = 5.0
    hops: int = 1
    story: dict[str, object] = field(default_factory=dict)

    @property
    def budget_s(self) -> float:
        """Of its first route."""
        return next(iter(self.routes.values())).timeout_s


@dataclass(frozen=True)
class Result:
    request: Request
    at: float
    ended_at: float
    outcome: str  # ok (answered by the service in time, with any status), or how it failed


def served(results: list[Result], begins: float = 0.0, ends: float = inf, route: str = "") -> float:
    """The percentage of the scored requests of that time."""
    outcomes = [
        each.outcome
        for each in results
        if each.request.is_scored and begins <= each.at < ends and route in ("", each.request.route)
    ]
    return 100 * outcomes.count("ok") / len(outcomes) if outcomes else 100.0


def goodput(results: list[Result], capacity_per_s: float, begins: float, ends: float) -> float:
    """The scored requests of that time that were served, as a percentage of what the service can do in it."""
    good = sum(
        each.outcome == "ok" and each.request.is_scored and begins <= each.at < ends for each in results
    )
    return 100 * good / (capacity_per_s * (ends - begins))


def at_random(
    rng: random.Random,
    per_s: float,
    begins: float,
    ends: float,
    share: Callable[[float], float] = lambda _: 1,
) -> Iterator[float]:
    """Instants at this rate, or at a share of it that changes with the time."""
    while (begins := begins + rng.expovariate(per_s)) < ends:
        if rng.random() < share(begins):
            yield begins


def about(rng: random.Random, mean: float, sigma: float = 0.4) -> float:
    return mean * rng.lognormvariate(-sigma * sigma / 2, sigma)
