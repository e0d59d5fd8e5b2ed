"""Starts servers on loopback, and reads what the kernel says that they cost."""

import multiprocessing
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from bench.setup import ROOT, WORK

CORES = sorted(os.sched_getaffinity(0))
PROXY_CORE, OTHER_CORE = CORES[-1], CORES[0]
START_WITHIN_S = 20

_given_ports: set[int] = set()


def free_port() -> int:
    while True:
        with socket.create_server(("127.0.0.1", 0)) as sock:
            port = sock.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


def pinned(core: int, command: Sequence[object]) -> list[str]:
    """It also gets OpenSSL's own defaults, since a machine may prefer a dearer key exchange than Envoy's."""
    return ["env", f"OPENSSL_CONF={os.devnull}", "taskset", "-c", str(core), *map(str, command)]


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """Pins this process."""
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, CORES)


@contextmanager
def minding_the_host() -> Iterator[None]:
    """A virtual machine's host can take a core away for a moment, and that shows as lateness."""

    def stolen_s() -> float:
        return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")

    began_at, before_s = time.monotonic(), stolen_s()
    yield
    share = (stolen_s() - before_s) / (time.monotonic() - began_at)
    print(f"\nThe host took {share:.1%} of a core meanwhile.", flush=True)


def _spin(core: int, parent: int) -> None:
    os.sched_setaffinity(0, {core})
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    while os.getppid() == parent:
        os.sched_yield()


@contextmanager
def cores_awake() -> Iterator[None]:
    """A busy host can take 100 ms to wake an idle virtual core, which would drown any proxy's lateness."""
    fork = multiprocessing.get_context("fork")
    spinners = [fork.Process(target=_spin, args=(core, os.getpid())) for core in {PROXY_CORE, OTHER_CORE}]
    for spinner in spinners:
        spinner.start()
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.join()


class Server:
    def __init__(self, name: str, command: Sequence[object], port: int, core: int) -> None:
        self.name, self.port = name, port
        self.admin_port = self.outbound_port = 0
        self.config_path = WORK
        self.log_path = log_path = WORK / f"{name}.log"
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                pinned(core, command), stdout=log, stderr=log, cwd=ROOT, process_group=0
            )
        self._proc = Path(f"/proc/{self.process.pid}")
        gives_up_at = time.monotonic() + START_WITHIN_S
        while True:
            try:
                socket.create_connection(("127.0.0.1", port), timeout=1).close()
                return
            except OSError:
                if self.process.poll() is not None or time.monotonic() > gives_up_at:
                    self.stop()
                    raise SystemExit(f"{name} did not start:\n{log_path.read_text()[-2000:]}") from None
                time.sleep(0.02)

    def cpu_s(self) -> float:
        """Of every thread, in user space and in the kernel."""
        return sum(int(stat.read_text().split()[0]) for stat in self._proc.glob("task/*/schedstat")) / 1e9

    def resident_bytes(self, field: str = "VmRSS") -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", (self._proc / "status").read_text())[0]) * 1024

    def descriptors(self) -> int:
        return len(os.listdir(self._proc / "fd"))

    def scrape(self) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.admin_port}/metrics", timeout=30) as reply:
            return reply.read().decode()

    def totals(self) -> dict[str, float]:
        """The sidecar's metrics, summed by name, and by name with each `cause`, `code` and `result`."""
        totals: dict[str, float] = defaultdict(float)
        for name, labels, value in re.findall(r"^sidecar_(\w+)(\{.*\})? (\S+)$", self.scrape(), re.MULTILINE):
            totals[name] += float(value)
            for label in re.findall(r'(?:cause|code|result)="(\w+)"', labels):
                totals[f"{name}:{label}"] += float(value)
        return totals

    def stop(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with its workers
        self.process.wait()


@contextmanager
def running(server: Server) -> Iterator[Server]:
    try:
        yield server
    finally:
        server.stop()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
