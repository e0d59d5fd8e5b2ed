"""Unary gRPC calls: h2load sends them, and nghttpd answers each with a message and `grpc-status: 0`."""

import re
import subprocess
from statistics import median
from typing import NamedTuple

from bench import plot
from bench.load import Turn, contestants, take_turns, timed
from bench.processes import PROXY_CORE, Server, free_port, pinned, print_table, running
from bench.proxies import ROUTES, Job, prefix
from bench.setup import WORK, program

FOLDER = WORK / "grpc"
_HEADERS = (
    "content-type: application/grpc",
    "te: trailers",
    "grpc-timeout: 4000m",
    "grpc-accept-encoding: identity, deflate, gzip",
    "user-agent: grpc-go/1.70.0",
    f"authorization: Bearer {'t0k3n' * 24}",
    "traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
)


class Calls(NamedTuple):
    connections: int
    streams: int  # on each
    reply_bytes: int = 1024
    target: float = 1  # times Envoy

    def __call__(self, proxy: Server, seconds: int) -> Turn:
        targets = FOLDER / "targets"
        urls = (f"http://127.0.0.1:{proxy.port}{prefix(route)}{self.reply_bytes}" for route in range(ROUTES))
        targets.write_text("\n".join(urls))
        command = [
            program("h2load"),
            "-c",
            self.connections,
            "-m",
            self.streams,
            "-D",
            seconds,
            "-i",
            targets,
        ]
        command += ["-d", FOLDER / "request", *(f"-H{header}" for header in _HEADERS)]

        def work() -> int:
            said = subprocess.run(
                pinned(PROXY_CORE, command), capture_output=True, text=True, check=True
            ).stdout
            done = int(re.findall(r"(\d+) succeeded", said)[0])
            # A failed call is a 200 too, but it has no message.
            if (
                " 0 failed" not in said
                or int(re.findall(r"\((\d+)\) data", said)[0]) < done * self.reply_bytes
            ):
                raise SystemExit(f"{proxy.name} failed some calls:\n{said}")
            return done

        return timed(proxy, work)


ROWS = {
    "gRPC, 4 connections of 16 calls": Calls(4, 16),
    "gRPC, 64 connections of 1 call": Calls(64, 1, target=2),
    "gRPC, reply of 1 MB": Calls(4, 2, 1 << 20),
}


def _message(size: int) -> bytes:
    return b"\0" + (size - 5).to_bytes(4) + b"x" * (size - 5)


def _upstream() -> Server:
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "request").write_bytes(_message(100))
    for size in {calls.reply_bytes for calls in ROWS.values()}:
        (FOLDER / str(size)).write_bytes(_message(size))
        for route in range(ROUTES):
            link = FOLDER / prefix(route).strip("/") / str(size)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.hardlink_to(FOLDER / str(size))
    port = free_port()
    command = [program("nghttpd"), "--no-tls", "-a", "127.0.0.1", "-d", FOLDER, "--no-content-length"]
    return Server("nghttpd", [*command, "--trailer", "grpc-status: 0", port], port, PROXY_CORE)


def run(names: list[str]) -> dict[str, bool]:
    rows, verdicts = [], {}
    with running(_upstream()) as upstream, contestants(names, upstream.port, Job(http2=True)) as proxies:
        for title, calls in ROWS.items():
            cost = {name: median(us) for name, us in take_turns(dict.fromkeys(proxies, calls), 3, 1).items()}
            ratio = plot.note(title, cost, calls.target)
            rows.append([title, *(f"{us:,.1f}" for us in cost.values()), f"{ratio:.2f}" if ratio else ""])
            if ratio:
                target = f"{title}: {ratio:.2f} times Envoy, of at least {calls.target}"
                verdicts[target] = ratio >= calls.target
    print_table(["µs of CPU each", *names, "Times Envoy"], rows)
    return verdicts
