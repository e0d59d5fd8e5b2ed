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
PROMISED_SHARE: Final = 0.25  # of the budget, by which all socket buffers together may grow
BUSY_ROUND_S: Final = 0.05
QUIET_ROUND_S: Final = 1.0
MOST_IN_A_ROUND: Final = 500
UNSEEN_SHARE: Final = 0.05  # of the budget, which all busy connections together may move between two looks


def must_start_narrow(connections: int) -> bool:
    """Each of so many could be sent a full buffer before we had read any."""
    return memory.is_tight or connections * sockets.USUAL_RECEIVE_BYTES > PROMISED_SHARE * memory.budget


class Metered:
    """A connection, as the account sees it."""

    __slots__ = (
        *("_socket", "_own_bytes", "_charged", "_kernel_bytes", "_promised", "_most_unsent"),
        *("_sent_bytes", "_measured_at_sent", "_delivered", "_last_read_bytes", "_unseen_bytes"),
        *("_first_most_received", "_is_busy", "_is_stalled", "_is_held", "_is_unread", "_most_received"),
    )

    def __init__(self, sock: socket.socket, own_bytes: int) -> None:
        """`own_bytes` is what it takes while it holds no data."""
        self._socket = sock
        self._own_bytes = self._charged = own_bytes + SOCKET_BYTES
        self._kernel_bytes = self._promised = self._first_most_received = self._last_read_bytes = 0
        self._sent_bytes = self._measured_at_sent = self._delivered = 0
        self._is_busy = self._is_stalled = self._is_held = self._is_unread = False
        self._unseen_bytes = self._most_received = 0
        self._most_unsent = 0  # until it has been told
        memory.in_kernel += SOCKET_BYTES
        memory.add(self._charged)
        rounds.add(self)

    # What a subclass says and does

    def held_bytes(self) -> int:
        """Those that wait in our own memory, for this peer to read or to send more."""
        raise NotImplementedError

    def is_being_read(self) -> bool:
        raise NotImplementedError

    def is_finished(self) -> bool:
        """It only waits for its peer to close, so it can make way though it holds no data."""
        return False

    def end_stall(self) -> None:
        raise NotImplementedError

    def vanished(self) -> None:
        raise NotImplementedError

    # The account

    def expect_reply(self, is_narrow: bool) -> None:
        """It is charged a full buffer until it is first measured, so a burst cannot outrun the account."""
        size = sockets.NARROW_RECEIVE_BYTES if is_narrow else sockets.USUAL_RECEIVE_BYTES
        self._charge(self._own_bytes + size, size)
        self._first_most_received, self._measured_at_sent = size, -1
        self._hold(is_narrow, size)

    def expect_request(self) -> None:
        """A caller among many is charged a narrow buffer until it is first read, or has stayed silent."""
        size = max(sockets.buffers(self._socket)[0], sockets.NARROW_RECEIVE_BYTES)
        self._charge(self._own_bytes + size, size)
        self._is_unread, self._measured_at_sent = True, -1

    def note_bulk(self, size: int) -> None:
        """What is written may stay in its buffer, and what is read may make that grow."""
        self._unseen_bytes += size
        may_have_grown = not self._is_held and self._last_read_bytes > SMALL_BYTES
        most = self._most_received // 2 if may_have_grown else memory.budget  # it grows after a window
        if not self._is_busy or self._unseen_bytes > min(most, rounds.unseen_bytes_each()):
            self.measure()

    def measure(self) -> None:
        if not self._charged:
            return
        received, most_received, unsent = sockets.buffers(self._socket)
        held, delivered = self.held_bytes(), self._sent_bytes - unsent
        if most_received:  # otherwise this kernel does not say
            self._bound_buffers(most_received, held > 0 and unsent > 0)
        self._unseen_bytes, self._is_unread = 0, False
        self._most_received = most_received
        is_narrow = most_received <= sockets.NARROW_RECEIVE_BYTES
        if self._last_read_bytes > SMALL_BYTES and (is_narrow or not self.is_being_read()):
            received = max(received, most_received)  # its peer may fill it before it is next read
        self._charge(self._own_bytes + held + received + unsent, received + unsent)
        if held + unsent > SMALL_BYTES or self.is_finished():
            self._is_stalled = True
            memory.note_stalled(self.give_way, delivered > self._delivered, monotonic())
        else:
            self._stop_stalling()
        self._delivered, self._measured_at_sent = delivered, -1 if unsent else self._sent_bytes
        if not self._is_busy:
            self._is_busy = True
            rounds.busy.add(self)

    def _bound_buffers(self, most_received: int, is_blocked: bool) -> None:
        self._first_most_received = self._first_most_received or min(
            most_received, sockets.USUAL_RECEIVE_BYTES
        )
        is_tight, room = memory.is_tight, PROMISED_SHARE * memory.budget - memory.promised + self._promised
        # One that began narrow jumps to about the usual size as soon as it is let grow.
        grown = max(most_received, sockets.USUAL_RECEIVE_BYTES) - self._first_most_received
        has_use = self._last_read_bytes > SMALL_BYTES or most_received > sockets.NARROW_RECEIVE_BYTES
        self._hold(
            is_tight or not has_use or grown > room or most_received >= MOST_RECEIVE_BYTES, most_received
        )
        if self._is_held:
            grown = max(most_received - self._first_most_received, 0)
        room -= grown
        is_wide = not is_tight and room >= sockets.WIDE_UNSENT_BYTES and (is_blocked or self._is_wide)
        self._limit_unsent(is_wide, is_tight)
        promised = grown + sockets.WIDE_UNSENT_BYTES * is_wide
        memory.promised += promised - self._promised
        self._promised = promised

    def _hold(self, is_held: bool, size: int) -> None:
        if is_held != self._is_held:
            self._is_held = is_held
            sockets.hold_receive_buffer(self._socket, size, is_held)

    @property
    def _is_wide(self) -> bool:
        return self._most_unsent == sockets.WIDE_UNSENT_BYTES

    def _limit_unsent(self, is_wide: bool, is_tight: bool) -> None:
        most = sockets.NARROW_UNSENT_BYTES if is_tight else sockets.UNSENT_BYTES
        most = sockets.WIDE_UNSENT_BYTES if is_wide else most
        if most != self._most_unsent:
            self._most_unsent = most
            sockets.limit_unsent(self._socket, most)

    def _charge(self, size: int, kernel_bytes: int) -> None:
        memory.in_kernel += kernel_bytes - self._kernel_bytes
        memory.add(size - self._charged)
        self._charged, self._kernel_bytes = size, kernel_bytes

    def give_way(self) -> None:
        """It may have moved since it was last measured."""
        earlier = self._delivered
        self.measure()
        if self._is_stalled and (self._delivered <= earlier or memory.held > memory.budget):
            self.end_stall()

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
        if self._is_wide and self._sent_bytes == self._delivered:  # it has rested for a whole round
            self._limit_unsent(False, False)
        if not self._unseen_bytes and self.is_being_read():
            self._last_read_bytes = 0
        self.measure()
        if self._charged <= self._own_bytes + SMALL_BYTES and not self._is_wide:
            self._is_busy = False
            rounds.busy.discard(self)

    def quiet_turn(self) -> None:
        if self._measured_at_sent == self._sent_bytes:
            return
        if self._is_unread:  # it may have come just before this round
            self._is_unread = False
        elif sockets.has_vanished(self._socket):
            self.vanished()
        elif not self._is_busy:
            self.busy_turn()


class _Round:
    """Gives each of its connections a turn, a few hundred at a time."""

    def __init__(self, every_s: float, is_busy: bool) -> None:
        self._every_s = every_s
        self._is_busy = is_busy
        self.members: set[Metered] = set()
        self._waiting: list[Metered] = []
        self._alarm = Alarm(self._ring)

    def add(self, member: Metered) -> None:
        if not self.members:
            self._alarm.ring_by(monotonic() + self._every_s)
        self.members.add(member)

    def discard(self, member: Metered) -> None:
        self.members.discard(member)

    def _ring(self) -> None:
        if not self._waiting:
            self._waiting = list(self.members)
        turns = self._waiting[-MOST_IN_A_ROUND:]
        del self._waiting[-MOST_IN_A_ROUND:]
        for member in turns:
            if member not in self.members:
                continue
            if self._is_busy:
                member.busy_turn()
            else:
                member.quiet_turn()
        if self.members or self._waiting:
            self._alarm.ring_by(monotonic() + (BUSY_ROUND_S if self._waiting else self._every_s))


class Rounds:
    def __init__(self) -> None:
        self.busy = _Round(BUSY_ROUND_S, True)
        self._quiet = _Round(QUIET_ROUND_S, False)

    def unseen_bytes_each(self) -> int:
        return int(UNSEEN_SHARE * memory.budget) // max(len(self.busy.members), 1)

    def add(self, member: Metered) -> None:
        self._quiet.add(member)

    def remove(self, member: Metered) -> None:
        self._quiet.discard(member)
        self.busy.discard(member)


rounds: Final = Rounds()
