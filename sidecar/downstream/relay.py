"""The caller's side of one request. A protocol's subclass moves its bytes.

- The two directions run at once. Each side is read only as fast as the other takes it.
- The request is finished once the caller has the whole reply, and the upstream wants no more of the request.

    the reply:  AWAITED ─► HELD ─► PASSING ─► PASSED
                   └──────────────────┘
"""

from time import monotonic
from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import Failure
from sidecar.core.lifecycle.exchange import ARRIVED, ENDED, LEFT, PRESENT, STREAMING
from sidecar.core.lifecycle.outcome import caller_hung_up, caller_lost
from sidecar.downstream.hold import MOST_HELD_BYTES, Hold
from sidecar.net.memory import OUT_OF_MEMORY, SMALL_BYTES, Charge, memory
from sidecar.upstream.attempt import CONNECTING, Attempt
from sidecar.upstream.dispatch import AWAITS_CONTINUE, UNWANTED, UPLOADED, UPLOADING
from sidecar.upstream.retrier import Retrier

MOST_READ_WHILE_QUEUED_BYTES: Final = 64 * 1024
HEAVY_BYTES: Final = 16 * 1024  # of a head or a declared body

AWAITED: Final = 0
HELD: Final = 1  # with its head, until it is whole
PASSING: Final = 2
PASSED: Final = 3


class Relay(Retrier):
    reply: int = AWAITED
    _hold: Hold | None = None
    _held = b""
    _stalled_bytes = 0  # that wait for one side or the other, once they are worth the account's notice

    # What a protocol does

    def write_head(self, body: bytes) -> None:
        raise NotImplementedError

    def write_body(self, data: bytes) -> None:
        raise NotImplementedError

    def write_failure(self, failure: Failure, now: float) -> None:
        raise NotImplementedError

    def reply_backlog(self) -> int:
        """The bytes that the caller has yet to take."""
        raise NotImplementedError

    def throttle(self, request_backlog: int) -> None:
        """The upstream has yet to take this many bytes. -1: there is nowhere to send any."""
        raise NotImplementedError

    # From the caller

    def take_in(self, body_bytes: int, is_heavy: bool, now: float) -> bool:
        """Return False if that has ended it. `body_bytes` is negative if there is a body of unknown size."""
        if not self.admit(body_bytes != 0, now):
            return False
        request = self.exchange.request
        head_bytes = request.size()
        if head_bytes > SMALL_BYTES:
            request.charge = Charge(2 * head_bytes)  # a search of its fields makes a copy
        if memory.is_crowded and (is_heavy or max(head_bytes, body_bytes) > HEAVY_BYTES or memory.is_full):
            self.fail(Cause.OVERLOADED, now, OUT_OF_MEMORY)
            return False
        return True

    def request_data(self, data: bytes, ended: bool, now: float) -> None:
        exchange = self.exchange
        if ended or self.upload != UNWANTED:
            self.upload = UPLOADED if ended else UPLOADING
        self.send_body(data)
        if exchange.request.is_rpc:
            exchange.message_came(now)
        if ended:
            exchange.upload_ended(now)
        if exchange.phase != ARRIVED or self.queued_for is not None:
            self.watch_deadline()
            self.moved(now)

    def caller_half_closed(self, now: float) -> None:
        """It will send no more. It may or may not be there to read."""
        if self.queued_for is not None:  # with others waiting, no place is spent on the chance
            self.caller_lost(now)
            return
        caller_hung_up(self.exchange, now)
        self.watch_deadline()
        self._pass_half_close(now)

    def _pass_half_close(self, now: float) -> None:
        """The upstream then acts as it would with no sidecar."""
        exchange, winner = self.exchange, self.winner
        if winner is not None and winner.tunnel:
            self.upload = UPLOADED
        if winner is not None and self.reply == PASSED:
            self.finish(winner, now)
        elif exchange.caller == LEFT:  # after a timeout it is not passed on, so that the reply can be counted
            sent = [attempt for attempt in self.attempts if attempt.state != CONNECTING]
            # Many servers close at once, and go on working.
            is_hidden = exchange.detached or (winner is None and exchange.keeps_place)
            passed = [attempt for attempt in sent if not is_hidden and attempt.half_close()]
            if passed == sent:
                return
            if winner is not None and winner.tunnel:
                self.finish(winner, now)
            elif self.upload != UPLOADED:
                self.fail(Cause.CALLER_GONE, now)

    def caller_lost(self, now: float) -> None:
        if self.winner is not None and self.reply == PASSED:
            self.finish(self.winner, now)
        elif self.exchange.phase != ENDED:
            self.end_with(caller_lost(self.exchange, now, self.send_stalled()), now)

    # From the upstream

    def attempts_changed(self, now: float) -> None:
        if self.exchange.caller != PRESENT:
            self._pass_half_close(now)
        if self.has_body:
            self.update_backpressure(now)

    def on_interim(self, attempt: Attempt, status: int, now: float) -> None:
        super().on_interim(attempt, status, now)
        if status == 100 and self.upload == AWAITS_CONTINUE:
            self.upload = UPLOADING

    def reply_head_came(self, status: int, length: int, body: bytes, whole: bool, now: float) -> None:
        """`length` is negative if none is declared. `body` came with the head."""
        exchange = self.exchange
        if (
            whole
            or not 0 < length <= (SMALL_BYTES if memory.is_tight else MOST_HELD_BYTES)
            or exchange.phase == STREAMING
            or exchange.status
        ):
            self._pass_head(status, body)
        else:
            self.reply, self._held, self._hold = HELD, body, Hold(now, length)

    def reply_data_came(self, data: bytes, whole: bool, now: float) -> None:
        if self._hold is None:
            self.write_body(data)
            return
        self._held += data
        if whole:
            self._release()
        else:
            self._hold.more_came(now, self._release)

    def _release(self) -> None:
        body, self._held = self._held, b""
        self._end_hold()
        if self.winner is not None:
            self._pass_head(self.winner.status, body)

    def _end_hold(self) -> None:
        if self._hold is not None:
            self._hold.end()
            self._hold = None

    def _pass_head(self, status: int, body: bytes) -> None:
        self.reply = PASSING
        self.write_head(body)
        self.exchange.status = status

    def finish(self, winner: Attempt, now: float) -> None:
        self._note_stalled(0, now)
        super().finish(winner, now)

    def failed(self, failure: Failure, now: float) -> None:
        self._end_hold()
        self._note_stalled(0, now)
        self.write_failure(failure, now)

    # Both ways

    def moved(self, now: float) -> None:
        winner = self.winner
        if winner is not None and self.reply == PASSED and not self._wants_upload(winner):
            self.finish(winner, now)
        else:
            self.exchange.moved(now)
            self.update_backpressure(now)

    def _wants_upload(self, winner: Attempt) -> bool:
        """After the whole reply."""
        if self.upload != UPLOADING or self.exchange.caller != PRESENT or self.exchange.request.is_rpc:
            return False
        return winner.request_backlog() >= 0

    def update_backpressure(self, now: float) -> None:
        """And note who is holding things up."""
        if self.exchange.phase == ENDED:
            return
        if self.queued_for is not None:  # a small body is taken in, so that a hang-up behind it is seen
            most_bytes = SMALL_BYTES if memory.is_tight else MOST_READ_WHILE_QUEUED_BYTES
            self.throttle(0 if self.queued_for.size < most_bytes else -1)
            self._note_stalled(self.replay_bytes, now)
            return
        reply_backlog, request_backlog = self.reply_backlog(), -1
        for attempt in self.attempts:
            if attempt.state != CONNECTING:
                attempt.throttle(reply_backlog)
                request_backlog = max(request_backlog, attempt.request_backlog())
        self.throttle(request_backlog)
        self._note_stalled(
            reply_backlog + (self.replay_bytes if request_backlog < 0 else request_backlog), now
        )
        owes_body = self.upload == UPLOADING and request_backlog == 0 and not self._is_conversation()
        self.exchange.wait_on_caller(reply_backlog > 0 or owes_body, now)
        for attempt in self.attempts:
            attempt.place.wait_on_caller(reply_backlog > 0 or owes_body, now)

    def _note_stalled(self, size: int, now: float) -> None:
        if size > SMALL_BYTES:
            memory.note_stalled(self.give_way, size < self._stalled_bytes, now)
            self._stalled_bytes = size
        elif self._stalled_bytes:
            memory.forget(self.give_way)
            self._stalled_bytes = 0

    def give_way(self) -> None:
        try:
            self.fail(Cause.OVERLOADED, monotonic(), f"{OUT_OF_MEMORY}, and this request had stalled")
        except Exception as error:
            self.crashed(error)

    def _is_conversation(self) -> bool:
        """Whether the request may stay open for as long as its caller likes."""
        exchange, winner = self.exchange, self.winner
        if exchange.request.is_rpc:
            return exchange.streams or winner is not None
        return exchange.request.method == b"CONNECT" or (winner is not None and winner.tunnel)
