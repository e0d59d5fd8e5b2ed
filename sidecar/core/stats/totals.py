"""What became of all the requests of one direction. No change of the config takes anything from them."""


class Totals:
    def __init__(self) -> None:
        self.requests = 0  # that have ended. Those in none of the next three were served.
        self.timed_out = 0  # here, or further in
        self.shed = 0
        self.failed = 0
        self.late = 0  # replies after a timeout
        self.observed = 0  # limits that passed, and cut nothing

    def by_fate(self) -> dict[str, int]:
        return {
            "served": self.requests - self.timed_out - self.shed - self.failed,
            "timed_out": self.timed_out,
            "shed": self.shed,
            "failed": self.failed,
            "late": self.late,
            "observed": self.observed,
        }
