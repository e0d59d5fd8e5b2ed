"""A caller's connection until its TLS handshake is over.

Each step costs as much as ten requests or more, so it waits for its turn among the connections that are dear.
"""

import socket
import ssl
from collections.abc import Callable
from time import monotonic
from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import describe_crash
from sidecar.core.message.syntax import other_protocol
from sidecar.core.network import ListenTls
from sidecar.downstream.port import Peer
from sidecar.http1.replies import render_failure
from sidecar.http1.request_shape import PLAIN
from sidecar.net.alarm import Alarm
from sidecar.net.refusals import LINGER_S, Refusals
from sidecar.net.tls import TLS_BUFFER_BYTES, TLS_SESSION_BYTES, TlsSession, session_for_caller
from sidecar.net.transport import Transport
from sidecar.pki.wording import in_words

HANDSHAKE_RECORD: Final = 0x16
NOT_TLS: Final = "it is plain HTTP, and this port expects TLS: use https://"

# Takes over the connection, with the bytes that have been decrypted.
Serve = Callable[[socket.socket, TlsSession, Peer, bytes, float], None]


class Handshake(Transport):
    def __init__(
        self,
        sock: socket.socket,
        settings: ListenTls,
        peer: Peer,
        refusals: Refusals,
        serve: Serve,
        refusal: bytes,
    ) -> None:
        """A caller with a `refusal` is only told that."""
        super().__init__(sock)
        self._settings = settings
        self._peer = peer
        self._refusals = refusals
        self._serve = serve
        self._refusal = refusal
        self._session: TlsSession | None = None
        self._unread = b""
        limits = peer.port.group.limits
        self._began_at = monotonic()
        self._limit_s = LINGER_S if refusal else limits.handshake_timeout_s or limits.head_timeout_s
        self._alarm = Alarm(self._ring)
        self._alarm.ring_by(self._began_at + self._limit_s)

    def received(self, data: bytes, now: float) -> None:
        if self._session is None and not self._unread and data[0] != HANDSHAKE_RECORD:
            answer = self._refusal_for(other_protocol(data) or NOT_TLS)
            self._refusals.refuse(self.release(), answer)
        else:
            self._unread += data
            self.rest(goes_first=self._session is not None)  # so that few are half done at any time

    def end_rest(self) -> None:
        super().end_rest()
        if self._unread:
            self._take_step()

    def _take_step(self) -> None:
        if self._session is None:
            self._session = session_for_caller(self._settings)
            self._own_bytes += TLS_SESSION_BYTES
        session, data, self._unread = self._session, self._unread, b""
        try:
            if not session.shake(data):
                self.write_to_socket(session.output())
                self.measure()
                return
            if self._settings.client_ca_pem is not None:
                self._peer.identity = session.identity(self._settings.pair.uris)
            early = session.take_decrypted()
        except ssl.SSLError as error:
            why = in_words(error) or str(getattr(error, "reason", error)).lower().replace("_", " ")
            self._refusal_for(f"its TLS handshake failed: {why}")
            self._refusals.refuse(self.release(), session.output())  # which is an alert
        else:
            self._finish(session, early)

    def _refusal_for(self, why: str) -> bytes:
        """Return what would say so in HTTP. One that was refused has been counted already."""
        if self._refusal:
            return self._refusal
        return render_failure(
            self._peer.port.refuse(Cause.BAD_REQUEST, why, self._began_at), PLAIN, keep_alive=False
        )

    def _finish(self, session: TlsSession, early: bytes) -> None:
        if self._refusal:
            self._refusals.refuse(self.release(), session.encrypt(self._refusal) + session.closing_record())
        elif self.blocked:  # it has answered messages that it never read
            self.drop()
        else:
            self._peer.uses_tls = True
            self._serve(self.release(), session, self._peer, early, monotonic())

    def _ring(self) -> None:
        if self.busy and not self._refusal:
            self._peer.port.too_slow("its TLS handshake never finished", self._limit_s, self._began_at)
        self.drop()

    def ended(self, broken: bool) -> None:
        self.drop()

    def flow_changed(self) -> None:
        """Its few messages wait in the backlog."""

    def closed(self) -> None:
        self._alarm.discard()
        self._peer.port.group.callers.discard(self)
        self._refusals.handshakes.discard(self)

    def crashed(self, error: Exception) -> None:
        self._peer.port.emit("error", describe_crash(error))
        self.drop()

    def held_bytes(self) -> int:
        """OpenSSL's buffers count, so a caller that stalls here makes way like any other."""
        return super().held_bytes() + len(self._unread) + TLS_BUFFER_BYTES * (self._session is not None)

    # As a caller

    @property
    def busy(self) -> bool:
        return self._session is not None or bool(self._unread)

    def ask_to_leave(self) -> None:
        """The terms on which it began no longer hold."""
        self.drop()

    def close_if_idle(self) -> None:
        if not self.busy:
            self.drop()

    def shut_down(self) -> None:
        self.drop()
