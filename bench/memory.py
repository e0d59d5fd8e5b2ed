"""How much memory bad neighbours can make a proxy take, and whether others are served meanwhile."""

import re
import socket
import subprocess
import time
from contextlib import suppress

from bench.hogs import Hog, hogging, proxy_for
from bench.load import Wrk
from bench.neighbours import HEADERS, http2_greeting, http2_request
from bench.processes import Server, print_table, running
from bench.proxies import Job, sidecar
from bench.two_sided import MEMORY_LIMIT_MIB, TWO_SIDED
from bench.upstreams import web_server

MIB = 1 << 20
HOGGED_S, SETTLE_S = 5, 2
GIVE_UP_AT_MIB = 1024  # the machine's own limit on socket buffers would then shape the result
LEAST_SERVED = 0.9
MOST_KEPT_MIB, MOST_KEPT_BY_RELOADS_MIB = 25, 15

HOGS = {
    "2 HTTP/2 connections, each with 1,000 stalled downloads": Hog("streams", 2, http2=True),
    "500 downloads that are not read": Hog("downloads", 500),
    "500 of those, from an upstream with TLS": Hog("downloads", 500, tls=True),
    "500 waiting requests with a 60 KB cookie": Hog("cookies", 500),
    "500 uploads that the upstream does not read": Hog("uploads", 500),
    "150 each of downloads, cookies and uploads": Hog("downloads,cookies,uploads", 150),
}


def _kernel_bytes(proxy: Server, upstream_port: int) -> int:
    """In the buffers of the proxy's own ends of the neighbour's connections."""
    ours = f"sport = :{proxy.outbound_port} or dport = :{upstream_port}"
    said = subprocess.run(["ss", "-HtmneO", ours], capture_output=True, text=True, check=True).stdout
    said = re.sub(
        r"(?m)^ESTAB.* ino:0 .*", "", said
    )  # a cgroup is not charged for one that is yet to be accepted
    return sum(int(r) + int(w) for r, w in re.findall(r"skmem:\(r(\d+),rb\d+,t\d+,tb\d+,f\d+,w(\d+)", said))


def _is_served(port: int, http2: bool) -> bool:
    with suppress(OSError, IndexError), socket.create_connection(("127.0.0.1", port), 1) as sock:
        if not http2:
            sock.sendall(b"GET /small HTTP/1.1\r\nHost: h\r\n\r\n")
            return sock.recv(1000)[9:12] == b"200"
        sock.sendall(http2_greeting(65535) + http2_request(1, b"/small"))
        with sock.makefile("rb") as frames:
            while True:
                header = frames.read(9)
                payload = frames.read(int.from_bytes(header[:3]))
                if header[3] == HEADERS:
                    return 0x88 in payload[:4]  # HPACK's own entry for the status 200
    return False


def _play(name: str, hog: Hog, times: int) -> tuple[float, float, float]:
    """Return the peak in MiB, the share of small requests served from the third second, and the MiB kept."""
    with proxy_for(name, hog) as (proxy, far):
        before, peak, served = proxy.resident_bytes(), 0, []
        with hogging(proxy, hog, times):
            began_at = time.monotonic()
            while (now := time.monotonic()) < began_at + HOGGED_S and peak < GIVE_UP_AT_MIB * MIB:
                peak = max(peak, _kernel_bytes(proxy, far.port) + proxy.resident_bytes())
                if now > began_at + 2:
                    served += [_is_served(proxy.outbound_port, hog.http2) for _ in range(2)]
                time.sleep(0.02)
        peak = max(peak, proxy.resident_bytes("VmHWM"))
        far.stop()
        time.sleep(SETTLE_S if proxy.admin_port else 0)
        return peak / MIB, sum(served) / max(len(served), 1), (proxy.resident_bytes() - before) / MIB


def _reloads() -> tuple[float, float]:
    """The MiB of a sidecar with 5,000 routes in use, before and after six reloads."""
    with (
        running(web_server()) as web,
        running(sidecar(web.port, 5000, Job("-reloads", routes=5000))) as proxy,
    ):
        config, sizes = proxy.config_path.read_text(), []
        for turn in range(7):
            Wrk(routes=5000)(proxy, 1)
            sizes.append(proxy.resident_bytes() / MIB)
            proxy.config_path.write_text(f"{config}grace: {turn + 1}s\n")
            while proxy.log_path.read_text().count("config_reloaded") <= turn:
                time.sleep(0.1)
            time.sleep(0.5)
        return sizes[0], sizes[-1]


def run(proxies: list[str]) -> dict[str, bool]:
    names, rows, verdicts = [name for name in TWO_SIDED if name in proxies], [], {}
    for title, hog in HOGS.items():
        for times in (1, 10):
            results = {name: _play(name, hog, times) for name in names}
            cells = [
                f"{peak:.0f} ({served:.0%})" if peak < GIVE_UP_AT_MIB else f"over {GIVE_UP_AT_MIB:,}"
                for peak, served, _ in results.values()
            ]
            if ours := results.get("sidecar"):
                cells.append(f"{ours[2]:.0f}")
                said = "memory: {}, times {}: {:.0f} MiB, {:.0%} served, {:.0f} kept".format(
                    title, times, *ours
                )
                verdicts[said] = (
                    ours[0] <= MEMORY_LIMIT_MIB and ours[1] >= LEAST_SERVED and ours[2] <= MOST_KEPT_MIB
                )
            rows.append([title if times == 1 else "Ten times that", *cells])
    print_table(
        ["Peak MiB (and % of small requests served)", *names, *["MiB that it keeps"] * bool(verdicts)], rows
    )
    if verdicts:
        before, after = _reloads()
        print(f"\nWith 5,000 routes in use it takes {before:.0f} MiB, and {after:.0f} MiB after six reloads.")
        verdicts[f"memory: reloads keep {after - before:.0f} MiB"] = (
            after - before <= MOST_KEPT_BY_RELOADS_MIB
        )
    return verdicts
