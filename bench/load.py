"""CPU time for each unit of work. Load, proxy and upstream share one core, and the proxies take turns."""

import re
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bench.processes import PROXY_CORE, Server, on_core, pinned, running
from bench.proxies import DEPENDENCY, PLAIN, PROXIES, ROUTES, Job
from bench.setup import program

LIMIT_MS = 5000

# What the command line puts in the place of each benchmark's own `rounds` and `seconds`.
overrides: dict[str, int] = {}


class Turn(NamedTuple):
    cpu_s: float
    units: int


# Works a proxy for about so many seconds.
Load = Callable[[Server, int], Turn]


@dataclass(frozen=True)
class Wrk:
    reply: str = "small"  # see `web_server`
    body_bytes: int = 0
    headers: tuple[str, ...] = ()
    connections: int = 64
    routes: int = ROUTES
    calls: bool = False  # in the form that `http_proxy` gives them
    baggage: Path | None = None  # a value on each line, to take in turn
    tls: bool = False  # a new connection resumes the session of the last
    sampled_every: int = 1
    arrangements: int = 1  # of the headers
    refused: bool = False  # no reply is a 200

    def report(self, server: Server, seconds: int) -> str:
        wrk = [program("wrk"), "-t1", f"-c{self.connections}", f"-d{seconds}", "--latency", "--timeout", 10]
        wrk += ["-s", Path(__file__).with_name("requests.lua")]
        wrk += [f"http{'s' * self.tls}://127.0.0.1:{server.outbound_port or server.port}", "--", self.routes]
        wrk += [f"reply={'read' if self.body_bytes else self.reply}", self.body_bytes]
        wrk += [f"http://{DEPENDENCY}" * self.calls, self.baggage or "", self.sampled_every]
        wrk += [self.arrangements, *self.headers]
        said = subprocess.run(pinned(PROXY_CORE, wrk), capture_output=True, text=True, check=True)
        failed = "Socket errors| 0 requests in" + "|Non-2xx" * (not self.refused)
        if said.stderr or re.search(failed, said.stdout):
            raise SystemExit(f"{server.name} failed some requests:\n{said.stdout}{said.stderr}")
        return said.stdout

    def __call__(self, proxy: Server, seconds: int) -> Turn:
        return timed(proxy, lambda: int(re.findall(r"(\d+) requests in", self.report(proxy, seconds))[0]))


def timed(proxy: Server, work: Callable[[], int]) -> Turn:
    """`work` returns how many units it did."""
    before_s = proxy.cpu_s()
    units = work()
    return Turn(proxy.cpu_s() - before_s, units)


@contextmanager
def contestants(
    names: Iterable[str], upstream: int, job: Job = PLAIN, limit_ms: int = LIMIT_MS
) -> Iterator[list[Server]]:
    with ExitStack() as stack:
        yield [stack.enter_context(running(PROXIES[name](upstream, limit_ms, job))) for name in names]


def take_turns(loads: dict[Server, Load], rounds: int, seconds: int) -> dict[str, list[float]]:
    """Return each proxy's microseconds for a unit, round by round."""
    costs: dict[str, list[float]] = {proxy.name: [] for proxy in loads}
    with on_core(PROXY_CORE):
        for _ in range(overrides.get("rounds", rounds)):
            for proxy, load in loads.items():
                turn = load(proxy, overrides.get("seconds", seconds))
                costs[proxy.name].append(turn.cpu_s / turn.units * 1e6)
    return costs
