"""From the monotonic clock, which times spans, to Unix time, in which they are exported."""

from time import monotonic_ns, time_ns

MOST_DRIFT_NS = 1_000_000


class WallClock:
    """The two clocks cannot be read at once, so each reading of their offset differs a little.

    One reading is kept until the system's clock is set. Otherwise a span that is exported after its
    parent could seem to begin before it.
    """

    def __init__(self) -> None:
        self._offset_ns = time_ns() - monotonic_ns()

    def offset_ns(self) -> int:
        before_ns, unix_ns, after_ns = monotonic_ns(), time_ns(), monotonic_ns()
        if not before_ns - MOST_DRIFT_NS <= unix_ns - self._offset_ns <= after_ns + MOST_DRIFT_NS:
            self._offset_ns = unix_ns - after_ns
        return self._offset_ns
