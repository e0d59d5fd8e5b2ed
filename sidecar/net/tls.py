"""TLS over memory buffers, so that a transport moves its bytes as it does plain ones."""

import asyncio
import re
import socket
import ssl
from contextlib import suppress
from math import inf
from time import monotonic, time
from typing import Final

from sidecar.core.network import ListenTls
from sidecar.net.turnstile import turnstile
from sidecar.pki.contexts import server_context
from sidecar.pki.identity import identity_of

RECORD_BYTES: Final = 16 * 1024
TLS_SESSION_BYTES: Final = 32 * 1024
TLS_BUFFER_BYTES: Final = 44 * 1024  # more, once its two buffers have grown to a record each
RENEW_TICKET_S: Final = 1.0
MOST_KEPT_SESSIONS: Final = 1000  # of TLS 1.2 callers that take no ticket


class TlsClient:
    """Opens sessions to one upstream. Each resumes a recent one if it can, which spares a signature."""

    def __init__(self, context: ssl.SSLContext, server_name: str) -> None:
        self.context = context
        self.server_name = server_name
        self.ticket: ssl.SSLSession | None = None
        self._renewed_at = -inf

    def renew_ticket(self, session: ssl.SSLObject) -> None:
        """Once data has come, since TLS 1.3 sends its tickets after the handshake."""
        if monotonic() > self._renewed_at + RENEW_TICKET_S:  # it is copied, which is dear
            self.ticket, self._renewed_at = session.session, monotonic()


class TlsSession:
    __slots__ = (
        *("_incoming", "_outgoing", "_session", "_read", "_write", "_ticket_goes_to", "_is_mid_record"),
        *("ended", "failure", "has_carried_bulk", "_is_tls13", "_has_closed"),
    )

    def __init__(self, context: ssl.SSLContext, client: TlsClient | None) -> None:
        """With no `client`, ours is the server's end."""
        self._ticket_goes_to = client  # until data has come
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        name, ticket = (None, None) if client is None else (client.server_name, client.ticket)
        self._session = context.wrap_bio(self._incoming, self._outgoing, client is None, name, ticket)
        self._read, self._write = self._session.read, self._session.write
        self._is_mid_record = self.has_carried_bulk = self._is_tls13 = self._has_closed = False
        self.ended = False  # the peer has said that it will send no more
        self.failure = ""  # OpenSSL's reason, if a read has failed and given nothing

    # The handshake

    def shake(self, data: bytes) -> bool:
        """Take what the peer has sent, and return whether the handshake is over. It may raise an SSLError."""
        self._incoming.write(data)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        self._is_tls13 = self._session.version() == "TLSv1.3"
        return True

    def output(self) -> bytes:
        """What the handshake has to send."""
        return self._outgoing.read()

    @property
    def protocol(self) -> str:
        return self._session.selected_alpn_protocol() or "http/1.1"

    def identity(self, own_uris: tuple[str, ...]) -> bytes:
        """Of a caller whose certificate has been verified."""
        der, certificate = self._session.getpeercert(True), self._session.getpeercert()
        assert der and certificate
        if ssl.cert_time_to_seconds(str(certificate["notAfter"])) < time():  # a resumed one is not checked
            raise ssl.SSLCertVerificationError("certificate has expired")
        return identity_of(der, certificate, own_uris)

    @property
    def was_refused(self) -> bool:
        """In TLS 1.3 a server judges our certificate after our part of the handshake, before any request."""
        is_about_certificate = re.search(r"ALERT_(\w*CERTIFICATE|UNKNOWN_CA$)", self.failure) is not None
        return is_about_certificate and self._is_tls13 and self._ticket_goes_to is not None

    # Data

    # OpenSSL's buffers never shrink, so they are given a record at a time.

    def encrypt(self, plain: bytes) -> bytes:
        if len(plain) > RECORD_BYTES:
            starts = range(0, len(plain), RECORD_BYTES)
            return b"".join([self.encrypt(plain[at : at + RECORD_BYTES]) for at in starts])
        try:  # noqa: SIM105, as `suppress` would cost every write
            self._write(plain)
        except ssl.SSLError:
            pass  # the session has failed, which reading reports
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes | None:
        """Empty at the end of input, and None if no record is whole. A bad record raises an SSLError."""
        if not data and self._is_mid_record:
            raise ssl.SSLEOFError("the connection ended inside a record")
        if len(data) <= RECORD_BYTES:
            self._incoming.write(data)
            plain = self.take_decrypted()
        else:
            pieces = []
            for at in range(0, len(data), RECORD_BYTES):
                self._incoming.write(data[at : at + RECORD_BYTES])
                pieces.append(self.take_decrypted())
            plain = b"".join(pieces)
        return plain or (b"" if self.ended or not data else None)

    def take_decrypted(self) -> bytes:
        plain = b""
        try:
            while self._incoming.pending and not self.ended:  # asking the session would cost an exception
                self._is_mid_record = True
                record: bytes = self._read(RECORD_BYTES)
                self._is_mid_record, self.ended = False, not record
                plain = plain + record if plain else record
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:  # the same end, once we have sent ours
            self._is_mid_record, self.ended = False, True
        except ssl.SSLError as error:
            self.failure = "" if plain else error.reason or ""
            raise
        if self._outgoing.pending > RECORD_BYTES:  # of answers to a peer that keeps asking to renegotiate
            raise ssl.SSLError("too many alerts")
        if plain and self._ticket_goes_to is not None:
            self._ticket_goes_to.renew_ticket(self._session)
            self._ticket_goes_to = None
        return plain

    def closing_record(self) -> bytes:
        """It tells the peer that nothing was cut off."""
        if not self._has_closed:
            self._has_closed = True
            with suppress(ssl.SSLError):  # it would wait for the peer's
                self._session.unwrap()
        return self._outgoing.read()


def session_for_caller(settings: ListenTls) -> TlsSession:
    if server_context(settings).session_stats()["number"] > MOST_KEPT_SESSIONS:
        server_context.cache_clear()  # `ssl` has no other way to bound them
    return TlsSession(server_context(settings), None)


async def session_to_upstream(sock: socket.socket, client: TlsClient, protocol: str) -> TlsSession:
    loop, data = asyncio.get_running_loop(), b""
    client.context.set_alpn_protocols([protocol])  # a session takes a copy, so one context serves both
    session = TlsSession(client.context, client)
    while not session.shake(data):
        await loop.sock_sendall(sock, session.output())
        if not (data := await loop.sock_recv(sock, RECORD_BYTES)):
            raise ssl.SSLEOFError("it closed the connection during the handshake")
        await turnstile.turn(has_begun=True)
    if session.protocol != protocol:
        raise ssl.SSLError(f"it does not offer {protocol}, which the caller used")
    await loop.sock_sendall(sock, session.output())
    return session
