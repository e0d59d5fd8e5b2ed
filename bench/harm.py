"""The shapes of traffic that a remedy for overload can harm or miss, in HTTP/1.1 and in gRPC."""

from concurrent.futures import ThreadPoolExecutor

from bench.processes import print_table
from bench.remedies import CONTESTANTS, contest
from bench.setup import install_services
from sim.shapes import MOST_HARM, SHAPES

LIGHT = {
    "pairs": "Pairs wait for each other, and one party is absent for 1.5 s",
    "slow-bursts": "Bursts of 20 requests of 550 ms",
    "slow-from-cold": "Requests of 700 ms, from a cold start",
    "burst-after-timeouts": "Three timeouts, a quiet time, and a burst",
    "most-hang": "The healthy requests, while 90% hang",
    "stranger": "A slow route, beside an overloaded one",
    "long-polls": "Long polls beside quick requests",
    "probes": "Probes on a route whose database hangs",
    "probes-with-priority": "The same, on a route of high priority",
    "former-hog": "A former hog that is well again",
    "own-504": "The service's own quick 504s",
    "sidecar-paused": "The proxy is paused for 3 s",
    "cache-hits": "Goodput at 2x, among cache hits",
}
HEAVY = {
    "group-commit": "A group commit, after a spike",
    "priority": "A high priority, while a low one overloads",
    "tenants": "Five tenants, while a sixth floods",
}
NONE = "sidecar, concurrency: none"


def run(proxies: list[str]) -> dict[str, bool]:
    names = [name for name in CONTESTANTS if name.split(",")[0] in proxies and name != "envoy"]
    install_services()

    def scores(shape_name: str, protocol: str) -> dict[str, float]:
        shape = SHAPES[shape_name](0)
        results = contest(shape.world, protocol, names, len(names) if shape_name in LIGHT else 2)
        return {name: shape.measure(results[name]) for name in names}

    found = {}
    for protocol in ("http", "grpc"):
        for group, at_once in ((LIGHT, 3), (HEAVY, 1)):
            with ThreadPoolExecutor(at_once) as pool:
                jobs = {(shape, protocol): pool.submit(scores, shape, protocol) for shape in group}
            found |= {key: job.result() for key, job in jobs.items()}
    rows = [
        [title, *(f"{found[shape, 'http'][name]:.0f}, {found[shape, 'grpc'][name]:.0f}" for name in names)]
        for shape, title in (LIGHT | HEAVY).items()
    ]
    print_table(["% in HTTP/1.1, and in gRPC", *names], rows)
    verdicts = {}
    for (shape, protocol), score in found.items() if "sidecar" in names else ():
        target = SHAPES[shape](0).target or score[NONE] - MOST_HARM
        said = f"harm: {shape} in {protocol}: {score['sidecar']:.1f}% of at least {target:.0f}"
        verdicts[said] = score["sidecar"] >= target
    return verdicts
