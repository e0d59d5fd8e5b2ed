"""One route's last few minutes, and its whole life, for the status page.

Unlike `RouteCounts` it belongs to the route's key, since routes with one name may have different limits.
Only the running minute is kept as objects. The others are packed, so that thousands of routes stay small.
"""

from bisect import bisect_left
from typing import Final

from msgspec import msgpack

from sidecar.core.stats.counts import FINE_BOUNDS
from sidecar.core.stats.incident import Incident, Trouble

MINUTE_S: Final = 60.0
KEPT_MINUTES: Final = 5  # besides the one that is running

# What a duration stands for. That is settled when it ends, so a later change of the limit cannot alter it.
IN_TIME: Final = 0
LATE: Final = 1
HIDDEN: Final = 2  # it took at least this long
KINDS: Final = 3
UNTIMED: Final = -1  # it says nothing of how long an answer takes

_encode: Final = msgpack.Encoder().encode
_decode: Final = msgpack.Decoder(tuple[list[tuple[int, int, int]], list[tuple[Trouble, int]]]).decode


class Bucket:
    """Its mean lies among its durations, which its middle may not."""

    __slots__ = ("count", "total_s")

    def __init__(self) -> None:
        self.count = 0
        self.total_s = 0.0


class Gist:
    """Enough of a tally to rank its route by."""

    def __init__(self, requests: int, failed: int, slowest: int) -> None:
        self.requests = requests
        self.failed = failed
        self.slowest = slowest  # an index into FINE_BOUNDS, or -1

    def add(self, other: "Gist") -> None:
        self.requests += other.requests
        self.failed += other.failed
        self.slowest = max(self.slowest, other.slowest)


class Packed(Gist):
    def __init__(self, gist: Gist, data: bytes, ended_at: float) -> None:
        super().__init__(gist.requests, gist.failed, gist.slowest)
        self.data = data
        self.ended_at = ended_at


class Tally:
    _last_key = 0
    _last_bucket: Bucket | None = None

    def __init__(self) -> None:
        self.requests = 0
        self.buckets: dict[int, Bucket] = {}  # by the index into FINE_BOUNDS times KINDS, plus the kind
        self.troubles: dict[Trouble, int] = {}

    def time(self, key: int, count: int, total_s: float) -> None:
        bucket = self._last_bucket  # which is usually right again, and spares the CPU's cache a table
        if bucket is None or key != self._last_key:
            bucket = self.buckets.get(key)
            if bucket is None:
                bucket = self.buckets[key] = Bucket()
            self._last_key, self._last_bucket = key, bucket
        bucket.count += count
        bucket.total_s += total_s

    def count_trouble(self, trouble: Trouble, count: int) -> None:
        self.troubles[trouble] = self.troubles.get(trouble, 0) + count

    def own_gist(self) -> Gist:
        slowest = max(self.buckets) // KINDS if self.buckets else -1
        return Gist(self.requests, sum(self.troubles.values()), slowest)

    def pack(self, ended_at: float) -> Packed:
        buckets = [(key, each.count, round(each.total_s * 1e6)) for key, each in self.buckets.items()]
        data = _encode((buckets, list(self.troubles.items())))
        return Packed(self.own_gist(), bytes(memoryview(data)), ended_at)  # the copy has no spare room

    def add(self, packed: Packed) -> None:
        buckets, troubles = _decode(packed.data)
        self.requests += packed.requests
        for key, count, total_us in buckets:
            self.time(key, count, total_us / 1e6)
        for trouble, count in troubles:
            self.count_trouble(trouble, count)


class Activity(Tally):
    """As a tally, it is the running minute."""

    _ends_at = 0.0
    _minutes: tuple[Packed, ...] = ()
    _life: Packed | None = None
    _incident: Incident | None = None

    def count_request(self, bucket: int, kind: int, duration_s: float, now: float) -> None:
        if now >= self._ends_at:
            self._turn(now)
        self.requests += 1
        if kind != UNTIMED:
            self.time(bucket * KINDS + kind, 1, duration_s)

    def count_tail(self, kind: int, duration_s: float, now: float) -> None:
        """Of a request that has been counted as UNTIMED."""
        if now >= self._ends_at:
            self._turn(now)
        self.time(bisect_left(FINE_BOUNDS, duration_s) * KINDS + kind, 1, duration_s)

    def note(self, trouble: Trouble, limit_ms: int, culprit: str, now: float) -> None:
        """Before its request is counted."""
        if now >= self._ends_at:
            self._turn(now)
        self.count_trouble(trouble, 1)
        incident, requests = self.incident(now), self.all_requests + 1
        if incident is None:
            incident = self._incident = Incident(requests, now)
        incident.add(trouble, limit_ms, culprit, requests, now)

    def _turn(self, now: float) -> None:
        if self.requests or self.buckets or self.troubles:
            minute = self.pack(self._ends_at)
            self._minutes = (*self._recent_minutes(now)[1 - KEPT_MINUTES :], minute)
            if self._life is not None:
                self.add(self._life)
            self._life = minute if self._life is None else self.pack(0.0)
            self.requests, self.buckets, self.troubles, self._last_bucket = 0, {}, {}, None
        self._ends_at = now + MINUTE_S  # from its own first request, so that routes do not all turn at once

    def _recent_minutes(self, now: float) -> list[Packed]:
        return [minute for minute in self._minutes if minute.ended_at > now - KEPT_MINUTES * MINUTE_S]

    # What the page asks

    @property
    def all_requests(self) -> int:
        return self.requests + (0 if self._life is None else self._life.requests)

    def incident(self, now: float) -> Incident | None:
        if self._incident is not None and self._incident.is_over(self.all_requests, now):
            self._incident = None
        return self._incident

    def _packed(self, whole_life: bool, now: float) -> list[Packed]:
        if now >= self._ends_at:
            self._turn(now)
        if self._life is None:
            return []
        return [self._life] if whole_life else self._recent_minutes(now)

    def gist(self, whole_life: bool, now: float) -> Gist:
        packed = self._packed(whole_life, now)
        gist = self.own_gist()
        for each in packed:
            gist.add(each)
        return gist

    def tally(self, whole_life: bool, now: float) -> Tally:
        tally = Tally()
        for each in [*self._packed(whole_life, now), self.pack(0.0)]:
            tally.add(each)
        return tally
