"""What each connection takes of the memory account, and the rounds that keep that true.

The kernel fills a socket's buffers without a word. So a connection that moves bulk or is held up is measured
often, until its buffers are empty. Any other is measured now and then, if it has written anything.
"""

import socket
from time import monotonic
from typing import Final

from sidecar.net import sockets
from sidecar.net.alarm import Alarm
from sidecar.net.memory import SMALL_BYTES, memory

SOCKET_BYTES: Final = 3584  # the kernel's, for one with empty buffers
MOST_RECEIVE_BYTES: Final = 2 * 1024 * 1024  # once its buffer has grown to this, it is held there
PROMISED_SHARE: Final = 0.25  # of the budget, by which all receive buffers together may grow
BUSY_ROUND_S: Final = 0.05
QUIET_ROUND_S: Final = 1.0
MOST_IN_A_ROUND: Final = 500


class Metered:
    """A connection, as the account sees it."""

    __slots__ = (
        *(
            "_socket",
            "_own_bytes",
            "_charged",
            "_kernel_bytes",
            "_promised",
            "_sent_bytes",
            "_measured_at_sent",
        ),
        *("_delivered", "_is_busy", "_is_stalled", "_is_narrow", "_is_held"),
    )

    def __init__(self, sock: socket.socket, own_bytes: int) -> None:
        """`own_bytes` is what it takes while it holds no data."""
        self._socket = sock
        self._own_bytes = self._charged = own_bytes + SOCKET_BYTES
        self._kernel_bytes = self._promised = 0
        self._sent_bytes = self._measured_at_sent = self._delivered = 0
        self._is_busy = self._is_stalled = self._is_held = False
        self._is_narrow: bool | None = None  # until it has been told either
        memory.in_kernel += SOCKET_BYTES
        memory.add(self._charged)
        rounds.add(self)

    # What a subclass says and does

    def held_bytes(self) -> int:
        """Those that wait in our own memory, for this peer to read or to send more."""
        raise NotImplementedError

    def give_way(self) -> None:
        raise NotImplementedError

    def vanished(self) -> None:
        raise NotImplementedError

    # The account

    def note_bulk(self) -> None:
        if not self._is_busy:
            self.measure()

    def measure(self) -> None:
        if not self._charged:
            return
        received, most_received, unsent = sockets.buffers(self._socket)
        self._bound_buffers(most_received)
        held, delivered = self.held_bytes(), self._sent_bytes - unsent
        self._charge(self._own_bytes + held + received + unsent, received + unsent)
        if held + unsent > SMALL_BYTES:
            self._is_stalled = True
            memory.note_stalled(self.give_way, delivered > self._delivered, monotonic())
        else:
            self._stop_stalling()
        self._delivered, self._measured_at_sent = delivered, -1 if unsent else self._sent_bytes
        if not self._is_busy:
            self._is_busy = True
            rounds.busy.add(self)

    def _bound_buffers(self, most_received: int) -> None:
        is_tight, promised = memory.is_tight, max(most_received - sockets.USUAL_RECEIVE_BYTES, 0)
        memory.promised += promised - self._promised
        self._promised = promised
        is_held = (
            is_tight
            or most_received >= MOST_RECEIVE_BYTES
            or memory.promised > PROMISED_SHARE * memory.budget
        )
        if is_held != self._is_held:
            self._is_held = is_held
            sockets.hold_receive_buffer(self._socket, most_received, is_held)
        if is_tight != self._is_narrow:
            self._is_narrow = is_tight
            sockets.limit_unsent(self._socket, is_tight)

    def _charge(self, size: int, kernel_bytes: int) -> None:
        memory.in_kernel += kernel_bytes - self._kernel_bytes
        memory.add(size - self._charged)
        self._charged, self._kernel_bytes = size, kernel_bytes

    def _stop_stalling(self) -> None:
        if self._is_stalled:
            self._is_stalled = False
            memory.forget(self.give_way)

    def leave_account(self) -> None:
        self._stop_stalling()
        self._charge(0, -SOCKET_BYTES)
        memory.promised -= self._promised
        rounds.remove(self)

    # Its turns

    def busy_turn(self) -> None:
        self.measure()
        if self._charged <= self._own_bytes + SMALL_BYTES:
            self._is_busy = False
            rounds.busy.discard(self)

    def quiet_turn(self) -> None:
        if self._measured_at_sent == self._sent_bytes:
            return
        if sockets.has_vanished(self._socket):
            self.vanished()
        elif not self._is_busy:
            self.busy_turn()


class _Round:
    """Gives each of its connections a turn, a few hundred at a time."""

    def __init__(self, every_s: float, is_busy: bool) -> None:
        self._every_s = every_s
        self._is_busy = is_busy
        self._members: set[Metered] = set()
        self._waiting: list[Metered] = []
        self._alarm = Alarm(self._ring)

    def add(self, member: Metered) -> None:
        if not self._members:
            self._alarm.ring_by(monotonic() + self._every_s)
        self._members.add(member)

    def discard(self, member: Metered) -> None:
        self._members.discard(member)

    def _ring(self) -> None:
        if not self._waiting:
            self._waiting = list(self._members)
        turns = self._waiting[-MOST_IN_A_ROUND:]
        del self._waiting[-MOST_IN_A_ROUND:]
        for member in turns:
            if member not in self._members:
                continue
            if self._is_busy:
                member.busy_turn()
            else:
                member.quiet_turn()
        if self._members or self._waiting:
            self._alarm.ring_by(monotonic() + (BUSY_ROUND_S if self._waiting else self._every_s))


class Rounds:
    def __init__(self) -> None:
        self.busy = _Round(BUSY_ROUND_S, True)
        self._quiet = _Round(QUIET_ROUND_S, False)

    def add(self, member: Metered) -> None:
        self._quiet.add(member)

    def remove(self, member: Metered) -> None:
        self._quiet.discard(member)
        self.busy.discard(member)


rounds: Final = Rounds()
