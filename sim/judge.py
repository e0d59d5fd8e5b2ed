"""Judges `concurrency: auto` in one world, against `none` and against the best fixed number."""

from dataclasses import dataclass
from statistics import fmean

from sidecar.core.overload.admission import AUTO, NO_LIMIT
from sim.play import Run
from sim.shapes import MOST_HARM, SHAPES
from sim.world import World, served

FIXED_SIZES = (1, 1.5, 3, 8)  # times the service's own
RECOVERY_BUDGETS = 10
GRAVE = 10  # points of the share that is served


@dataclass(frozen=True)
class Score:
    served: float
    afterwards: float  # from RECOVERY_BUDGETS after the trouble
    shed: float
    timeouts: int  # with those of requests that hang, and of tries that were then repeated

    @classmethod
    def of(cls, world: World, concurrency: int) -> "Score":
        run = Run(world, concurrency)
        results = run.results
        shed = [each.outcome == "shed" for each in results if each.request.is_scored]
        recovered_at = world.calm_at + RECOVERY_BUDGETS * world.budget_s
        return cls(served(results), served(results, recovered_at), 100 * fmean(shed or [0]), run.timeouts)


@dataclass(frozen=True)
class Verdict:
    auto: Score
    none: Score
    best: float  # served under the best fixed number
    had_trouble: bool

    @property
    def harm(self) -> float:
        return self.none.served - self.auto.served

    @property
    def lasting_harm(self) -> float:
        return self.none.afterwards - self.auto.afterwards

    @property
    def sheds_for_nothing(self) -> bool:
        """With no trouble at all, one request is too many."""
        return self.none.served == 100 and self.auto.shed > (1 if self.had_trouble else 0)

    @property
    def gain(self) -> float | None:
        """As a percentage of what the best fixed number gains, where that is much."""
        possible = self.best - self.none.served
        return min(-100 * self.harm / possible, 100) if possible >= GRAVE else None


def best_fixed(world: World, none: Score) -> float:
    if none.served > 100 - GRAVE:
        return none.served
    return max(Score.of(world, round(times * world.size)).served for times in FIXED_SIZES)


def judge(world: World, with_gain: bool = True) -> Verdict:
    none = Score.of(world, NO_LIMIT)
    return Verdict(
        Score.of(world, AUTO), none, best_fixed(world, none) if with_gain else 0, world.calm_at > 0
    )


def judge_shape(name: str, seed: int) -> tuple[float, float]:
    """Its score, and its target."""
    shape = SHAPES[name](seed)

    def score(concurrency: int) -> float:
        return shape.measure(Run(shape.world, concurrency).results)

    return score(AUTO), shape.target or score(NO_LIMIT) - MOST_HARM


def summary(verdicts: list[Verdict]) -> dict[str, str]:
    gains = [each.gain for each in verdicts if each.gain is not None]

    def count(found: list[bool]) -> str:
        return f"{sum(found)} ({100 * fmean(found):.1f}%)"

    return {
        f"Mean gain, in the {len(gains)} worlds that a fixed number helps": f"{fmean(gains or [0]):.0f}%",
        f"Worlds with a harm of over {MOST_HARM} points": count([each.harm > MOST_HARM for each in verdicts]),
        f"Worlds with a harm of over {GRAVE} points": count([each.harm > GRAVE for each in verdicts]),
        "The worst harm": f"{max(each.harm for each in verdicts):.1f}",
        f"Worlds with a lasting harm of over {MOST_HARM} points": count(
            [v.lasting_harm > MOST_HARM for v in verdicts]
        ),
        "Worlds that shed over 1% where `none` misses no deadline": count(
            [each.sheds_for_nothing and not each.none.timeouts for each in verdicts]
        ),
        "The same, where its only misses hang or are retried": count(
            [each.sheds_for_nothing and each.none.timeouts > 0 for each in verdicts]
        ),
    }
