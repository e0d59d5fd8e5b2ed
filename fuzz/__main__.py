"""Fuzzes the parsing code: `python -m fuzz [--seconds N] [--seed N] [TARGET...]`.

Each target damages valid input, and checks what must hold of any result. A find prints its seed and input,
and belongs in tests/test_fuzz_finds.py.
"""

import argparse
import random
import sys
import time
import traceback

from fuzz.targets import TARGETS


def fuzz(name: str, seed: int, seconds: float) -> bool:
    make, check = TARGETS[name]
    ends_at, runs, accepted = time.monotonic() + seconds, 0, 0
    while time.monotonic() < ends_at:
        data = make(random.Random(f"{seed} {runs}"))
        runs += 1
        try:
            accepted += check(data)
        except Exception:
            traceback.print_exc()
            print(f"{name}: a find, at seed {seed} and run {runs}:\n{data!r}")
            return False
    print(f"{name}: {runs:,} inputs, {accepted:,} accepted, no find", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument(
        "targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)} (default: all)"
    )
    parser.add_argument("--seconds", type=float, default=30, help="for each target")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    results = [fuzz(name, arguments.seed, arguments.seconds) for name in arguments.targets or TARGETS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
