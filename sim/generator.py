"""Draws a world from a seed. Its service, routes, callers and incident are each drawn by themselves, so the
combinations are ones that nobody chose.
"""

import random
from math import ceil, exp, inf, log

from sim.services import COMMIT_WORKS
from sim.world import Request, Route, World, about, at_random

CALM_BUDGETS, TROUBLE_BUDGETS, AFTER_BUDGETS = 12, 25, 23
LONG_RUN = 6  # times as much trouble
MOST_IN_A_BUDGET = 120  # requests that the service can do, since that is what a run costs

# A choice that stands twice is twice as likely.
CHOICES = {
    "budget": [0.3, 1.0, 1.0, 5.0, 30.0],
    "service": [*["unbounded"] * 3, *["workers"] * 4, "attentive", "cores", "batching", "group commit"],
    "sigma": [0.1, 0.4, 0.4, 0.9],
    "load": [0.03, 0.3, 0.6, 0.8],
    "incident": [
        "none",
        "surge",
        "surge",
        "ramp",
        "cold",
        "bursts",
        "bursts",
        "slower",
        "pause",
        "hog",
        "outage",
    ],
    "beside": [
        "nothing",
        "nothing",
        "probes",
        "long polls",
        "looser route",
        "low priority",
        "stranger",
        "meetings",
    ],
    "routes": [1, 1, 1, 3, 40],
    "quick": [0, 0, 0.2, 0.6],
    "hang": [0, 0, 0, 0.02, 0.25],
    "callers": ["plain", "plain", "plain", "retry", "reset", "headers", "uploads"],
    "is_long": [False] * 11 + [True],
}


class _Drawing:
    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        self.story = story = {name: rng.choice(choices) for name, choices in CHOICES.items()}
        self.budget_s, self.incident = story["budget"], story["incident"]
        self.work_s = self.budget_s * self.between(0.02, 0.65 if story["service"] == "unbounded" else 0.3)
        size = max(2, min(round(self.between(2, 64)), round(MOST_IN_A_BUDGET * self.work_s / self.budget_s)))
        self.capacity, self.times = size / self.work_s, self.between(1.3, 6)
        story |= {
            "size": size,
            "work/budget": round(self.work_s / self.budget_s, 2),
            "times": round(self.times, 1),
        }
        if story["service"] == "group commit":  # its capacity is that of a batch of half a budget
            self.work_s /= COMMIT_WORKS
            self.capacity = min(
                1 / self.work_s - 2 * COMMIT_WORKS / self.budget_s, MOST_IN_A_BUDGET / self.budget_s
            )
        self.begins = 0.0 if self.incident == "cold" else CALM_BUDGETS * self.budget_s
        self.ends = self.begins + TROUBLE_BUDGETS * (LONG_RUN if story["is_long"] else 1) * self.budget_s
        self.over = self.ends + AFTER_BUDGETS * self.budget_s
        self.names = [f"main{number}" for number in range(story["routes"])]
        routes = dict.fromkeys(self.names, Route(self.budget_s))
        calm_at = 0.0 if self.incident == "none" else self.ends
        self.world = World(routes, story["service"], size, calm_at=calm_at, story=story)

    def between(self, low: float, high: float) -> float:
        return exp(self.rng.uniform(log(low), log(high)))

    def _during(self, incident: str, at: float) -> bool:
        return self.incident == incident and self.begins <= at < self.ends

    def _load(self, at: float) -> float:
        load = self.story["load"]
        if self._during("ramp", at):
            return load + (self.times - load) * (at - self.begins) / (self.ends - self.begins)
        return self.times if self._during("surge", at) or self._during("cold", at) else load

    def _work(self, times: float = 1.0) -> float:
        return about(self.rng, times * self.work_s, self.story["sigma"])

    def _add_main(self, at: float) -> None:
        rng, callers = self.rng, self.story["callers"]
        request = Request(
            at, rng.choice(self.names), self._work(self.times if self._during("slower", at) else 1)
        )
        if rng.random() < self.story["hang"] or self._during("outage", at):
            request.work_s, request.wait_s, request.is_scored = 0.0, inf, False
        if callers == "retry":
            request.tries = 3
        elif callers == "reset" and rng.random() < 0.2:
            request.patience_s = self.between(0.05, 1) * self.budget_s
        elif callers == "headers" and rng.random() < 0.5:
            request.budget_s = self.between(0.05, 1) * self.budget_s
        elif callers == "uploads" and rng.random() < 0.2:
            request.upload_s = self.between(0.05, 5) * self.budget_s
        self.world.requests.append(request)

    def main(self) -> None:
        """No proxy can tell a quick request from real work beforehand, so those are not scored."""
        rng, quick = self.rng, self.story["quick"]
        most_per_s = self.times * self.capacity / (1 - quick)
        for at in at_random(rng, most_per_s, 0, self.over, lambda at: self._load(at) / self.times):
            if rng.random() < quick:
                self.world.requests.append(Request(at, rng.choice(self.names), is_scored=False))
            else:
                self._add_main(at)

    def trouble(self) -> None:
        rng, world, budget_s = self.rng, self.world, self.budget_s
        if self.incident == "bursts":
            count = round(self.between(0.3, 3) * self.capacity * budget_s) + 5
            every_s = self.between(2, 12) * budget_s
            for number in range(ceil((self.ends - self.begins) / every_s) * count):
                self._add_main(self.begins + number // count * every_s + rng.random() * budget_s / 50)
        elif self.incident == "pause":
            world.calm_at = self.begins + self.between(0.5, 5) * budget_s
            world.pause = self.begins, world.calm_at
        elif self.incident == "hog":
            world.routes["hog"], slow_s = Route(budget_s), self.between(2, 10) * budget_s
            for at in at_random(rng, max(self.capacity / 10, 2 * world.size / slow_s), 0, self.over):
                slower = slow_s / self.work_s if self._during("hog", at) else 1
                world.requests.append(Request(at, "hog", self._work(slower)))

    def beside(self) -> None:
        rng, world, name, budget_s = self.rng, self.world, self.story["beside"], self.budget_s

        def flow(route: Route, per_s: float, make) -> None:
            world.routes[name] = route
            for at in at_random(rng, per_s, 0, self.over):
                world.requests += make(at)

        def meeting(at: float) -> list[Request]:
            times = [at + rng.random() * budget_s / 4 for _ in range(party)]
            return [Request(each, name, wait_s=budget_s / 20, meeting=(at, party)) for each in times]

        party = rng.choice([2, 2, 5])
        if name == "probes":
            flow(
                Route(budget_s, rng.choice(["high", "normal"])), 1 / budget_s, lambda at: [Request(at, name)]
            )
        elif name == "long polls":
            flow(
                Route(10 * budget_s),
                2 / budget_s,
                lambda at: [Request(at, name, 0, rng.uniform(0, 8 * budget_s))],
            )
        elif name in ("looser route", "low priority"):
            route = Route(5 * budget_s, "low" if name == "low priority" else "normal")
            flow(route, 0.15 * self.capacity, lambda at: [Request(at, name, self._work())])
        elif name == "stranger":  # it shares nothing with the others, and sometimes misses by itself
            flow(Route(2 * budget_s), 8 / budget_s, lambda at: [Request(at, name, 0, about(rng, budget_s))])
        elif name == "meetings":
            flow(Route(budget_s), 3 / budget_s, meeting)


def draw(seed: int) -> World:
    drawing = _Drawing(seed)
    drawing.main()
    drawing.trouble()
    drawing.beside()
    return drawing.world
