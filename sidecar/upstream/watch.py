"""Waits for a reply whose caller has been let go: for its status or, if the work is detached, its end."""

from time import monotonic
from typing import Final

from sidecar.core.failure.reply import describe_crash
from sidecar.core.lifecycle.late import LateOutcome
from sidecar.net.alarm import Alarm
from sidecar.net.memory import Charge, memory
from sidecar.upstream.attempt import CLOSED, Attempt, AttemptListener, Break

OWN_BYTES: Final = 3 * 1024  # with its request


class Watch(AttemptListener):
    def __init__(self, late: LateOutcome, attempt: Attempt) -> None:
        self._late = late
        self._attempt = attempt
        self._alarm = Alarm(self._time_is_up)
        self._head_at = 0.0
        self._charge = Charge(OWN_BYTES)

    def begin(self, now: float) -> None:
        late, attempt = self._late, self._attempt
        attempt.listener = self
        if late.due_at <= now:
            self._give_up("grace")
            return
        self._alarm.ring_by(late.due_at)
        if not late.to_the_end:
            memory.note_stalled(self.give_way, True, now)
        late.watches.add(self._give_up)
        if attempt.state != CLOSED:
            attempt.discard_reply(now)

    def on_head(self, attempt: Attempt, open_ended: bool, now: float) -> None:
        self._head_at = now
        self._late.reply_began(attempt.status, now)
        if attempt.tunnel or not (self._late.to_the_end or attempt.status_in_trailers):
            self.on_end(attempt, now)

    def on_end(self, attempt: Attempt, now: float) -> None:
        attempt.give_up_place(now)
        self._late.grpc_status = attempt.grpc_status
        self._late.replied(now)
        self._end(now)

    def on_break(self, attempt: Attempt, kind: Break, why: str, now: float) -> None:
        self._give_up("bad_response" if kind in (Break.GARBLED, Break.OVERSIZED) else "connection_lost")

    def crashed(self, error: Exception) -> None:
        self._late.registries.emit("error", describe_crash(error))
        self._give_up("internal_error")

    def _time_is_up(self) -> None:
        if self._attempt.transport is not None:
            self._attempt.transport.catch_up()
        self._give_up("detached" if self._late.to_the_end else "grace")

    def give_way(self) -> None:
        self._give_up("memory")

    def _give_up(self, reason: str) -> None:
        now = monotonic()
        if self._head_at and not self._late.to_the_end:  # a head is a late reply, whatever follows
            self._late.replied(self._head_at)
        else:
            self._late.abandon(reason, now)
        self._end(now)

    def _end(self, now: float) -> None:
        self._alarm.discard()
        memory.forget(self.give_way)
        self._late.watches.discard(self._give_up)
        self._attempt.close(False, False, now)
