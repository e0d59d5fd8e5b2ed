"""One try at an upstream. A protocol's subclass moves its bytes, and reports what happens to its listener.

- The listener is the request's dispatcher or, once the caller has been let go, a watch.
- It holds its place until the upstream has finished with it, or it is closed.

    CONNECTING ─► SENT ─► REPLYING ─► REPLIED ─► CLOSED      (any of these may be closed)
"""

from collections.abc import Callable
from enum import Enum, auto
from math import inf
from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.lifecycle.edits import AttemptEdits
from sidecar.core.lifecycle.tracing import end_try, note_cause
from sidecar.core.message.dialects import is_inner_timeout, is_server_error
from sidecar.core.message.request import Head
from sidecar.core.overload.place import Place
from sidecar.core.stats.spans import Span
from sidecar.net.transport import Transport
from sidecar.upstream.kept_reply import KeptReply
from sidecar.upstream.pool import Waiter

CONNECTING: Final = 0
SENT: Final = 1
REPLYING: Final = 2  # a final head has come
REPLIED: Final = 3  # but the upstream may still be reading the request
CLOSED: Final = 4


class Break(Enum):
    """How an attempt came to nothing."""

    REFUSED = auto()  # the upstream says that it did not process the request
    LEFT_OUT = auto()  # the same, because it is closing the connection
    UNSENT = auto()  # the connection closed before any of the request was written
    UNTRUSTED = auto()  # the upstream refused our certificate, and so read nothing
    BARRED = auto()  # the egress proxy wants other credentials
    LOST = auto()  # the connection closed
    RESET = auto()  # the upstream ended this request alone
    GARBLED = auto()
    OVERSIZED = auto()  # the head is too large for a caller, but can still be read to its end


class AttemptListener:
    """It ignores what it is told, as befits a closed attempt."""

    def on_dialing(self, attempt: "Attempt", now: float) -> None:
        pass

    def on_connected(self, attempt: "Attempt", connection: Transport, now: float) -> None:
        pass

    def on_unreachable(self, attempt: "Attempt", cause: Cause, why: str, error: str) -> None:
        pass

    def on_interim(self, attempt: "Attempt", status: int, now: float) -> None:
        """An interim reply is to pass, or with the status 0, the beginning of a slow head."""

    def on_head(self, attempt: "Attempt", open_ended: bool, now: float) -> None:
        pass

    def on_end(self, attempt: "Attempt", now: float) -> None:
        pass

    def on_break(self, attempt: "Attempt", kind: Break, why: str, now: float) -> None:
        pass

    def give_way(self) -> None:
        """Its attempt's connection has held memory for too long, and there is too little."""

    def crashed(self, error: Exception) -> None:
        pass


_NOBODY: Final = AttemptListener()


class Attempt(Waiter):
    state: int = CONNECTING
    transport: Transport | None = None
    reused = False  # the upstream had already replied on its connection
    heard = False  # some of a reply has come, if only an interim one
    status = 0
    grpc_status = -1
    status_in_trailers = False
    tunnel = False
    budget_ends_at = inf  # as the upstream was told
    span: Span | None = None
    kept: KeptReply | None = None  # if its reply was set aside. It is then sent no more of the request.

    def __init__(self, listener: AttemptListener, place: Place) -> None:
        self.listener = listener
        self.place = place

    # What a protocol does

    def write_head(
        self, connection: Transport, edits: AttemptEdits, body: bytes, ended: bool, now: float
    ) -> None:
        raise NotImplementedError

    def write_body(self, data: bytes, ended: bool) -> None:
        raise NotImplementedError

    def reply_head(self) -> Head:
        """Once it is REPLYING."""
        raise NotImplementedError

    def half_close(self) -> bool:
        """Return whether it could."""
        return False

    def seems_stuck(self, now: float) -> None:
        """A connection that serves other requests too may now be checked."""

    def request_backlog(self) -> int:
        """The bytes that the upstream has yet to take. -1 if it will take no more."""
        raise NotImplementedError

    def throttle(self, reply_backlog: int) -> None:
        """The caller has yet to take this many bytes."""
        raise NotImplementedError

    def discard_reply(self, now: float) -> None:
        """From now on, read it and pass none of it on."""
        raise NotImplementedError

    def release_connection(self, in_step: bool, request_open: bool, now: float) -> None:
        """`in_step`: the caller has had the whole reply."""
        raise NotImplementedError

    # What a protocol reports

    def got_head(self, status: int, open_ended: bool, now: float) -> None:
        self.heard = True
        if self.transport is not None:
            self.transport.answered = True
        if status < 200 and not self.tunnel:
            self.listener.on_interim(self, status, now)
        else:
            self.state, self.status = REPLYING, status
            self.listener.on_head(self, open_ended, now)

    def got_end(self, now: float) -> None:
        if self.state == REPLYING:
            self.state = REPLIED
            self.give_up_place(now)
            self.listener.on_end(self, now)

    def give_up_place(self, now: float) -> None:
        """The upstream has answered: in full, or as far as it is waited for."""
        if is_inner_timeout(self.status, self.grpc_status):
            self.place.missed(now)
            self.place.release()
        else:
            self.place.replied(not is_server_error(self.status, self.grpc_status), now)

    @property
    def has_failed(self) -> bool:
        """By its status, as far as its reply has come."""
        return self.status >= 400 or self.grpc_status > 0

    @property
    def is_set_aside(self) -> bool:
        return self.kept is not None and not self.kept.is_passed

    def keep(self, delivery: Callable[[float], None], size: int, now: float) -> None:
        """In place of passing on a piece of a reply that is set aside."""
        if self.kept is not None and not self.kept.add(delivery, size):
            self.broke(Break.OVERSIZED, now)

    def broke(self, kind: Break, now: float, why: str = "") -> None:
        self.listener.on_break(self, kind, why, now)

    # What its pool reports

    def dialing(self, now: float) -> None:
        self.listener.on_dialing(self, now)

    def connected(self, connection: Transport, now: float) -> None:
        self.listener.on_connected(self, connection, now)

    def unreachable(self, cause: Cause, why: str, error: str) -> None:
        self.listener.on_unreachable(self, cause, why, error)

    def crashed(self, error: Exception) -> None:
        self.listener.crashed(error)

    # What its listener does

    def send(self, connection: Transport, edits: AttemptEdits, body: bytes, ended: bool, now: float) -> None:
        self.state, self.transport, self.reused = SENT, connection, connection.answered
        if edits.budget_ms:
            self.budget_ends_at = now + edits.budget_ms / 1000
        self.write_head(connection, edits, body, ended, now)

    def blame(self, cause: Cause) -> None:
        """It came to nothing, or came too late, for this cause."""
        if self.span is not None:
            note_cause(self.span, cause.label, "", cause is not Cause.CALLER_GONE)

    def timed_out(self, now: float) -> None:
        self.place.missed(now)
        self.seems_stuck(now)

    def awaited_transport(self) -> Transport | None:
        return self.transport if self.dial is None else self.dial.connection

    def close(self, in_step: bool, request_open: bool, now: float) -> None:
        state, self.state, self.listener, kept = self.state, CLOSED, _NOBODY, self.kept
        if kept is not None:
            kept.discard()
        if self.span is not None:
            end_try(self.span, self.status, self.grpc_status, now if kept is None else kept.since_at)
        self.place.release()
        if self.dial is not None:
            self.dial.leave(self, now)
        elif state != CONNECTING and state != CLOSED:
            if kept is not None:  # its connection has been idle since then
                request_open, now = kept.request_open, kept.since_at
            self.release_connection(in_step, request_open, now)
