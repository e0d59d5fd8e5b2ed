"""Waits for a reply that no caller will get."""

from time import monotonic
from typing import Final

from sidecar.core.failure.reply import describe_crash
from sidecar.core.lifecycle.cluster_info import Registries
from sidecar.core.lifecycle.exchange import Exchange
from sidecar.core.lifecycle.late import LateOutcome
from sidecar.core.lifecycle.watch_list import WatchList
from sidecar.net.alarm import Alarm
from sidecar.net.memory import Charge, memory
from sidecar.upstream.attempt import CLOSED, Attempt, AttemptListener, Break

OWN_BYTES: Final = 3 * 1024  # with its request


class _Wait(AttemptListener):
    """It ends at `due_at`, or sooner if the sidecar needs the room. `to_the_end`: it never makes way."""

    def __init__(
        self, attempt: Attempt, registries: Registries, watches: WatchList, due_at: float, to_the_end: bool
    ) -> None:
        self._attempt = attempt
        self._emit = registries.emit
        self._watches = watches
        self._due_at = due_at
        self._to_the_end = to_the_end
        self._alarm = Alarm(self._time_is_up)
        self._charge = Charge(OWN_BYTES)

    def begin(self, now: float) -> None:
        attempt = self._attempt
        attempt.listener = self
        if self._due_at <= now:
            self.give_up("grace")
            return
        self._alarm.ring_by(self._due_at)
        if not self._to_the_end:
            memory.note_stalled(self.give_way, True, now)
        self._watches.add(self.give_up)
        if attempt.state != CLOSED:
            attempt.discard_reply(now)

    def on_break(self, attempt: Attempt, kind: Break, why: str, now: float) -> None:
        self.give_up("bad_response" if kind in (Break.GARBLED, Break.OVERSIZED) else "connection_lost")

    def crashed(self, error: Exception) -> None:
        self._emit("error", describe_crash(error))
        self.give_up("internal_error")

    def _time_is_up(self) -> None:
        if self._attempt.transport is not None:
            self._attempt.transport.catch_up()
        self.give_up("detached" if self._to_the_end else "grace")

    def give_way(self) -> None:
        self.give_up("memory")

    def give_up(self, reason: str) -> None:
        self.end(monotonic())

    def end(self, now: float) -> None:
        self._alarm.discard()
        memory.forget(self.give_way)
        self._watches.discard(self.give_up)
        self._attempt.close(False, False, now)


class PlaceKeeper(_Wait):
    """Holds the place of a try whose caller has left, or that another has beaten, until it is answered."""

    def __init__(self, exchange: Exchange, attempt: Attempt) -> None:
        registries, due_at = exchange.cluster.registries, exchange.deadline.ends_at + exchange.watch_s
        super().__init__(attempt, registries, registries.watches, due_at, False)
        attempt.place.let_go()

    def on_head(self, attempt: Attempt, open_ended: bool, now: float) -> None:
        if open_ended or not attempt.status_in_trailers:
            self.end(now)

    def on_end(self, attempt: Attempt, now: float) -> None:
        self.end(now)


class Watch(_Wait):
    """After a failure, it waits for the reply's status or, if the work is detached, its end."""

    def __init__(self, late: LateOutcome, attempt: Attempt) -> None:
        super().__init__(attempt, late.registries, late.watches, late.due_at, late.to_the_end)
        self._late = late
        self._head_at = 0.0

    def on_head(self, attempt: Attempt, open_ended: bool, now: float) -> None:
        self._head_at = now
        self._late.reply_began(attempt.status, now)
        if attempt.tunnel or not (self._to_the_end or attempt.status_in_trailers):
            self.on_end(attempt, now)

    def on_end(self, attempt: Attempt, now: float) -> None:
        attempt.give_up_place(now)
        self._late.grpc_status = attempt.grpc_status
        self._late.replied(now)
        self.end(now)

    def give_up(self, reason: str) -> None:
        now = monotonic()
        if self._head_at and not self._to_the_end:  # a head is a late reply, whatever follows
            self._late.replied(self._head_at)
        else:
            self._late.abandon(reason, now)
        self.end(now)
