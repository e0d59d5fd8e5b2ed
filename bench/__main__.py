"""Measures the sidecar beside Envoy, nginx and HAProxy. It exits with 1 if a target is missed."""

import argparse
import os
import platform
import resource
import sys
from collections.abc import Callable
from functools import partial

from bench import (
    chain,
    commands,
    fairness,
    grpc,
    harm,
    load,
    memory,
    observing,
    overload,
    overload_plot,
    plot,
    quiet,
    rate,
    retries,
    scrape,
    setup,
    shapes,
    soak,
    wedged,
)
from bench.processes import cores_awake, minding_the_host
from bench.proxies import PROXIES
from bench.shapes import SHAPES

Benchmark = Callable[[list[str]], dict[str, bool]]

BENCHMARKS: dict[str, Benchmark] = {
    "rate": rate.headline,
    "shapes": partial(shapes.run, chosen=list(SHAPES)),
    "grpc": grpc.run,
    "linking": rate.linking,
    "routes": rate.routes,
    "admission": rate.admission,
    "shed": rate.shed,
    "discovery": rate.discovery,
    "overload": overload.run,
    "harm": harm.run,
    "retries": retries.run,
    "repeats": rate.repeats,
    "spans": observing.spans,
    "page": observing.page,
    "latency": quiet.latency,
    "idle": quiet.idle,
    "chain": cores_awake()(chain.run),
    "wedged": cores_awake()(wedged.run),
    "scrape": cores_awake()(scrape.run),
    "memory": memory.run,
    "fairness": cores_awake()(fairness.run),
    "soak": soak.run,
    "commands": commands.run,
}
# Unless told otherwise. The builds differ only in CPU time, and some judge only the sidecar.
USUAL_PROXIES = [name for name in PROXIES if name not in ("uncompiled", "optimised")]
OWN_PROXIES = {
    "rate": list(PROXIES),
    "shed": ["sidecar", "envoy"],
    "soak": ["sidecar"],
    "commands": ["sidecar"],
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    names = f"of {', '.join(BENCHMARKS)} (default: all), or rows of shapes: {', '.join(SHAPES)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=names)
    parser.add_argument("--proxies", help=f"comma-separated, of {', '.join(PROXIES)}")
    parser.add_argument("--rounds", type=int, help="how many turns each proxy takes")
    parser.add_argument("--seconds", type=int, help="how long a turn lasts")
    parser.add_argument("--plot", action="store_true", help="draw the pictures in docs/ anew")
    arguments = parser.parse_args()
    arguments.proxies = arguments.proxies.split(",") if arguments.proxies else []
    if unknown := (set(arguments.names) - {*BENCHMARKS, *SHAPES}) | (set(arguments.proxies) - set(PROXIES)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    return arguments


def main() -> int:
    arguments = _arguments()
    load.overrides |= {key: value for key in ("rounds", "seconds") if (value := vars(arguments)[key])}
    chosen = {name: BENCHMARKS[name] for name in arguments.names or BENCHMARKS if name in BENCHMARKS}
    if rows := [name for name in arguments.names if name in SHAPES]:
        chosen.setdefault("shapes", partial(shapes.run, chosen=rows))
    proxies = {name: arguments.proxies or OWN_PROXIES.get(name, USUAL_PROXIES) for name in chosen}
    needed = {proxy for names in proxies.values() for proxy in names}

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    setup.install(needed)
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(setup.versions(needed))
    verdicts: dict[str, bool] = {}
    for name, benchmark in chosen.items():
        print(f"\n## {name}\n", flush=True)
        try:
            with minding_the_host():
                verdicts |= benchmark(proxies[name])
        except (SystemExit, OSError) as failure:  # the others still count
            verdicts[f"{name}: {str(failure) or repr(failure)}"] = False
    pictures = [
        picture for picture, data in ((plot, plot.bars), (overload_plot, overload_plot.by_load)) if data
    ]
    for picture in pictures if arguments.plot else ():
        picture.PATH.write_text(picture.draw())
    if arguments.plot and not pictures:
        verdicts["--plot: nothing was measured for both the sidecar and Envoy"] = False
    print()
    for target, met in verdicts.items():
        print(f"{'met   ' if met else 'MISSED'}  {target}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
