"""TLS to an upstream, as a filter on the bytes of a transport."""

import asyncio
import socket
import ssl
from functools import lru_cache
from math import inf
from time import monotonic
from typing import Final

from sidecar.net.turnstile import turnstile

RECORD_BYTES: Final = 16 * 1024
TLS_SESSION_BYTES: Final = 32 * 1024
TLS_BUFFER_BYTES: Final = 44 * 1024  # more, once its two buffers have grown to a record each
RENEW_TICKET_S: Final = 1.0


@lru_cache(maxsize=64)  # loading the system's authorities takes tens of milliseconds
def client_context(verify: bool, ca_pem: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=ca_pem)
    # Python 3.13 changed the default. Its strict checks refuse an authority from a plain `openssl req -x509`.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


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
        "_client",
        "_incoming",
        "_outgoing",
        "_session",
        "_read",
        "_write",
        "_protocol",
        "ended",
        "has_carried_bulk",
    )

    def __init__(self, client: TlsClient, protocol: str) -> None:
        self._client: TlsClient | None = client  # until it has been offered this session's ticket
        client.context.set_alpn_protocols([protocol])  # a session takes a copy, so one context serves both
        self._protocol = protocol
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._session = client.context.wrap_bio(
            self._incoming, self._outgoing, server_hostname=client.server_name, session=client.ticket
        )
        self._read, self._write = self._session.read, self._session.write
        self.has_carried_bulk = False
        self.ended = False  # the peer has said that it will send no more

    async def handshake(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                self._session.do_handshake()
                if (self._session.selected_alpn_protocol() or "http/1.1") != self._protocol:
                    raise ssl.SSLError(f"it does not offer {self._protocol}, which the caller used")
                await loop.sock_sendall(sock, self._outgoing.read())
                return
            except ssl.SSLWantReadError:
                await loop.sock_sendall(sock, self._outgoing.read())
            if data := await loop.sock_recv(sock, RECORD_BYTES):
                self._incoming.write(data)
            else:
                self._incoming.write_eof()
            await turnstile.turn(has_begun=True)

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
        incoming = self._incoming
        records: list[bytes] = []
        for at in range(0, len(data), RECORD_BYTES):
            incoming.write(data[at : at + RECORD_BYTES])
            try:
                while incoming.pending and not self.ended:  # asking the session would cost an exception
                    records.append(self._read(RECORD_BYTES))
                    self.ended = not records[-1]
            except ssl.SSLWantReadError:
                pass
        if records and self._client is not None:
            self._client.renew_ticket(self._session)
            self._client = None
        return b"".join(records) or (b"" if self.ended or not data else None)
