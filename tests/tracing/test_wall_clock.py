import pytest

from sidecar.tracing import wall_clock
from sidecar.tracing.wall_clock import WallClock

OFFSET_NS = 1_800_000_000 * 10**9


class Clocks:
    """Each reading takes `pause_ns`, as when the process is preempted."""

    now_ns, offset_ns, pause_ns = 0, OFFSET_NS, 0

    def monotonic_ns(self):
        self.now_ns += self.pause_ns
        return self.now_ns

    def time_ns(self):
        return self.monotonic_ns() + self.offset_ns


@pytest.fixture
def clocks(monkeypatch):
    clocks = Clocks()
    monkeypatch.setattr(wall_clock, "monotonic_ns", clocks.monotonic_ns)
    monkeypatch.setattr(wall_clock, "time_ns", clocks.time_ns)
    return clocks


def test_an_instant_keeps_its_time_however_long_a_reading_takes(clocks):
    clock = WallClock()
    for clocks.pause_ns in (0, 40, 10**6, 10**9):
        assert clock.offset_ns() == OFFSET_NS


@pytest.mark.parametrize("step_ns", [-(10**12), -2 * 10**6, 2 * 10**6, 10**12])
def test_it_follows_a_clock_that_is_set(clocks, step_ns):
    clock = WallClock()
    clocks.offset_ns += step_ns
    assert clock.offset_ns() == OFFSET_NS + step_ns
