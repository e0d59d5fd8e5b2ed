"""Runs each kind of trouble at many scales, and shows the worst results."""

import argparse
from multiprocessing import Pool
from statistics import median

from sim.kinds import KINDS, MOST_HARM, Scale


def _score(job: tuple[str, Scale]) -> tuple[float, float]:
    return KINDS[job[0]].score(job[1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sim", description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(KINDS)}".replace("%", "%%"))
    parser.add_argument("--runs", type=int, default=100, help="scales for each kind")
    parser.add_argument("--seed", type=int, default=0, help="of the first scale")
    parser.add_argument("--most", type=float, default=400, help="requests that the service can do in a limit")
    parser.add_argument("--show", type=int, default=0, help="how many of the worst runs to list")
    arguments = parser.parse_args()
    scales = [Scale.drawn(arguments.seed + number, arguments.most) for number in range(arguments.runs)]
    print("| Kind | Target | Usual scale | Median | Worst | Below the target | Slow to recover |")
    print("|---|---|---|---|---|---|---|")
    with Pool() as pool:
        for name in arguments.kinds or KINDS:
            usual, *scores = pool.map(_score, [(name, scale) for scale in [Scale(), *scales]], 1)
            target = KINDS[name].target or -MOST_HARM
            results = [result for result, _ in scores]
            below, slow = (
                sum(result < target for result in results),
                sum(after < -MOST_HARM for _, after in scores),
            )
            cells = [
                name,
                target,
                *(f"{each:.0f}" for each in (usual[0], median(results), min(results))),
                below,
                slow,
            ]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
            ranked = sorted(
                zip(scores, scales, strict=True),
                key=lambda each: min(each[0][0] - target, each[0][1] + MOST_HARM),
            )
            ranked = [each for each in ranked if each[0][0] < target or each[0][1] < -MOST_HARM]
            for (result, after), scale in ranked[: arguments.show]:
                print(f"    {result:.0f}, then {after:.0f}: {scale}")


if __name__ == "__main__":
    main()
