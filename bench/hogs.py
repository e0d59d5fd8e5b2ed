"""Starts a proxy between a bad neighbour and what that calls."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from bench.processes import OTHER_CORE, Server, free_port, pinned, running
from bench.setup import ROOT, WORK, program
from bench.two_sided import TWO_SIDED, Sides
from bench.upstreams import CERTIFICATE, RSA, make_certificate, start_service, tls_web_server

NEIGHBOURS = ["nice", "-n", 19, sys.executable, "-m", "bench.neighbours"]


class Hog(NamedTuple):
    names: str  # in neighbours.py
    count: int  # of each, at the usual size
    http2: bool = False
    tls: bool = False
    calls_with_tls: bool = False


def _its_upstream(hog: Hog, port: int) -> Server:
    if hog.tls:
        return tls_web_server(port)
    if not hog.http2:
        return Server("neighbours", [*NEIGHBOURS, "service", port, 0], port, OTHER_CORE)
    (folder := WORK / "files").mkdir(exist_ok=True)
    (folder / "large").write_bytes(b"x" * (1 << 20))
    (folder / "small").write_bytes(b"ok")
    command = ["nice", program("nghttpd"), "--no-tls", "-m", 1000, "-d", folder, "-a", "127.0.0.1", port]
    return Server("nghttpd", command, port, OTHER_CORE)


@contextmanager
def proxy_for(name: str, hog: Hog) -> Iterator[tuple[Server, Server]]:
    """And the neighbour's upstream."""
    with ExitStack() as stack:
        silent = stack.enter_context(running(start_service("silent", free_port())))
        far = stack.enter_context(running(_its_upstream(hog, free_port())))
        certificate = make_certificate(CERTIFICATE, RSA) if hog.calls_with_tls else None
        sides = Sides(silent.port, far.port, hog.http2, hog.tls, certificate)
        yield stack.enter_context(running(TWO_SIDED[name](sides))), far


@contextmanager
def hogging(proxy: Server, hog: Hog, times: int) -> Iterator[None]:
    command = pinned(OTHER_CORE, [*NEIGHBOURS, hog.names, proxy.outbound_port, hog.count * times])
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        try:
            yield
            if process.poll() is not None:
                raise SystemExit(f"the neighbour {hog.names} has stopped")
        finally:
            process.kill()
