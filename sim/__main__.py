"""Judges the controller on named shapes or on generated worlds."""

import argparse
from functools import partial
from multiprocessing import Pool
from statistics import median

from sidecar.core.overload.admission import AUTO, NO_LIMIT
from sim.generator import draw
from sim.judge import Verdict, judge, judge_shape, summary
from sim.play import Run
from sim.shapes import SHAPES
from sim.world import served

STEP_BUDGETS = 2


def _row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _judge(with_gain: bool, seed: int) -> Verdict:
    return judge(draw(seed), with_gain)


def _worlds(seeds: range, with_gain: bool, most_shown: int) -> None:
    with Pool() as pool:
        verdicts = pool.map(partial(_judge, with_gain), seeds, 4)
    for name, figure in summary(verdicts).items():
        _row(name, figure)
    by_harm = sorted(
        zip(seeds, verdicts, strict=True), key=lambda each: -max(each[1].harm, each[1].lasting_harm)
    )
    for seed, verdict in by_harm[:most_shown]:
        print(f"seed {seed}: harm {verdict.harm:.1f}, lasting {verdict.lasting_harm:.1f}: {draw(seed).story}")


def _shapes(seeds: range) -> None:
    _row("Shape", "Target", "Median", "Worst", "Runs below the target")
    with Pool() as pool:
        for name in SHAPES:
            scores, targets = zip(*pool.map(partial(judge_shape, name), seeds), strict=True)
            below = sum(score < target for score, target in zip(scores, targets, strict=True))
            _row(name, *(f"{each:.0f}" for each in (median(targets), median(scores), min(scores))), below)


def _timeline(seed: int) -> None:
    world = draw(seed)
    step_s = STEP_BUDGETS * world.budget_s
    print(f"{world.story}\n% served in each {step_s:g} s. It is calm from {world.calm_at:g} s.")
    for title, concurrency in (("auto", AUTO), ("none", NO_LIMIT)):
        results = Run(world, concurrency).results
        steps = range(int(max(each.at for each in results) / step_s) + 1)
        print(title, *(f"{served(results, step * step_s, (step + 1) * step_s):3.0f}" for step in steps))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m sim", description=__doc__)
    parser.add_argument("what", choices=["worlds", "shapes", "timeline"], help="timeline shows one world")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--runs", type=int, help="how many seeds (400 worlds, or 20 for each shape)")
    parser.add_argument("--harm-only", action="store_true", help="do not seek the best fixed limit")
    parser.add_argument("--show", type=int, default=5, help="how many of the worst worlds to list")
    given = parser.parse_args()
    if given.what == "timeline":
        _timeline(given.seed)
    elif given.what == "shapes":
        _shapes(range(given.seed, given.seed + (given.runs or 20)))
    else:
        _worlds(range(given.seed, given.seed + (given.runs or 400)), not given.harm_only, given.show)


if __name__ == "__main__":
    main()
