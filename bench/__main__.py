"""`python -m bench [rate] [shapes] [wedged] [scrape] [soak]`. It exits with 1 if a target is missed."""

import argparse
import os
import platform
import resource
import sys

from bench import rate, scrape, setup, soak, wedged
from bench.proxies import PROXIES

BENCHMARKS = {
    "rate": rate.headline,
    "shapes": rate.shapes,
    "wedged": wedged.run,
    "scrape": scrape.run,
    "soak": soak.run,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--proxies", default=",".join(PROXIES), help="comma-separated (default: %(default)s)")
    arguments = parser.parse_args()
    proxies = arguments.proxies.split(",")
    if unknown := (set(arguments.names) - set(BENCHMARKS)) | (set(proxies) - set(PROXIES)):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")

    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    setup.install()
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(setup.versions())
    verdicts: dict[str, bool] = {}
    for name in arguments.names or BENCHMARKS:
        print(f"\n## {name}\n", flush=True)
        # The two builds differ only in CPU time.
        contestants = [proxy for proxy in proxies if proxy != "uncompiled" or name in ("rate", "shapes")]
        verdicts |= BENCHMARKS[name](contestants)
    print()
    for target, met in verdicts.items():
        print(f"{'met   ' if met else 'MISSED'}  {target}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
