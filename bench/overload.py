"""How much is answered in time when a service is overloaded, and how little is lost when it is not."""

from dataclasses import dataclass, field

from bench import overload_plot
from bench.processes import print_table
from bench.remedies import CONTESTANTS, contest
from bench.setup import install_services
from sim.shapes import Traffic
from sim.world import Result, Route, World, goodput, served

LIMIT_MS = 500
BEGINS_S, ENDS_S, RECOVERED_S, OVER_S = 5, 15, 17, 19
ORDINARY = 0.6  # of capacity
LEAST_SERVED_AFTERWARDS = 97
SWEEP = (0.5, 1, 1.5, 2, 4, 10)

Results = list[Result]


@dataclass(frozen=True)
class Scenario:
    title: str = field(compare=False)
    target: float = field(compare=False)
    load: float = 2  # during the trouble, over the capacity
    service: str = "workers"
    workers: int = 8
    work_s: float = 0.05
    tries: int = 1
    slower_s: float = 0.0  # added to the work during the trouble
    slow_route: bool = False

    @property
    def capacity(self) -> float:
        return self.workers / self.work_s

    @property
    def world(self) -> World:
        routes = {"a": Route(LIMIT_MS / 1000)}
        traffic = Traffic(0).using(routes=routes, service=self.service, size=self.workers)
        work, usual_per_s = traffic.about(self.work_s), ORDINARY * self.capacity
        if self.slow_route:
            traffic.flow(16, 0, BEGINS_S, "b", work_s=work).flow(
                16, BEGINS_S, ENDS_S, "b", work_s=lambda: 3 + work()
            )
            return traffic.flow(self.load * self.capacity, 0, OVER_S, work_s=work).world
        traffic.flow(usual_per_s, 0, BEGINS_S, work_s=work, tries=self.tries)
        trouble = {"work_s": lambda: self.slower_s + work(), "tries": self.tries}
        traffic.flow(self.load * self.capacity, BEGINS_S, ENDS_S, **trouble)
        return traffic.flow(usual_per_s, ENDS_S, OVER_S, work_s=work, tries=self.tries).world

    def goodput(self, results: Results, begins_s: float = BEGINS_S, ends_s: float = ENDS_S) -> float:
        return goodput(results, self.capacity, begins_s, ends_s)

    def score(self, results: Results) -> float:
        if self.load > 1:
            return self.goodput(results)
        return served(results, BEGINS_S + 6 * self.slow_route, ENDS_S, "a")


SCENARIOS = [
    Scenario("Goodput: 8 workers behind a backlog, at 2x", 90),
    Scenario("Goodput: the same at 10x", 80, 10),
    Scenario("Goodput: 8 cores shared by all requests, at 2x", 85, service="cores"),
    Scenario("Goodput: 1.5x, and clients try three times", 85, 1.5, tries=3),
    Scenario("Goodput: gunicorn, 4 sync workers, at 2x", 90, service="gunicorn", workers=4),
    Scenario("Goodput: uvicorn, 20 ms of CPU each, at 2x", 90, service="uvicorn", workers=1, work_s=0.02),
    Scenario("Goodput: grpcio, 8 threads, at 2x", 90, service="grpcio"),
    Scenario("Served: a 30 ms route, beside one that turns slow", 95, 0.3, work_s=0.03, slow_route=True),
    Scenario("Served: no surge, 78% of capacity", 99.5, 0.78),
    Scenario("Served: no queue, and latency steps to 300 ms", 97, ORDINARY, "unbounded", slower_s=0.25),
]


def _contest(scenario: Scenario, names: list[str]) -> dict[str, Results]:
    """They run side by side, unless one could then take CPU time from another."""
    at_once = 1 if scenario.service == "uvicorn" or scenario.load > 4 else len(names)
    return contest(scenario.world, "grpc" if scenario.service == "grpcio" else "http", names, at_once)


def run(proxies: list[str]) -> dict[str, bool]:
    names = [name for name in CONTESTANTS if name.split(",")[0] in proxies]
    install_services()
    sweep = [Scenario("", 0, load) for load in SWEEP]
    results = {scenario: _contest(scenario, names) for scenario in dict.fromkeys([*SCENARIOS, *sweep])}

    def cell(scenario: Scenario, name: str) -> str:
        got = results[scenario][name]
        return f"{scenario.score(got):.0f} ({served(got, RECOVERED_S, OVER_S, 'a'):.0f})"

    rows = [[each.title, *(cell(each, name) for name in names), each.target] for each in SCENARIOS]
    print_table(["% (and % served afterwards)", *names, "Target"], rows)
    for name in names:
        overload_plot.by_load[name] = [(each.load, each.goodput(results[each][name])) for each in sweep]
        surge = results[SCENARIOS[0]][name]
        overload_plot.by_time[name] = [
            (s + 0.5, SCENARIOS[0].goodput(surge, s, s + 1)) for s in range(OVER_S)
        ]
    verdicts = {}
    for scenario in SCENARIOS if "sidecar" in names else ():
        ours = results[scenario]["sidecar"]
        score, afterwards = scenario.score(ours), served(ours, RECOVERED_S, OVER_S, "a")
        said = f"{score:.1f}% of at least {scenario.target}, and {afterwards:.1f}% afterwards"
        verdicts[f"overload: {scenario.title}: {said}"] = (
            score >= scenario.target and afterwards >= LEAST_SERVED_AFTERWARDS
        )
    return verdicts
