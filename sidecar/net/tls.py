"""TLS to an upstream, as a filter on the bytes of a transport."""

import asyncio
import socket
import ssl
from functools import lru_cache
from typing import Final

RECORD_BYTES: Final = 16 * 1024


@lru_cache(maxsize=64)  # loading the system's authorities takes tens of milliseconds
def client_context(verify: bool, ca_pem: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=ca_pem)
    # Python 3.13 changed the default. Its strict checks refuse an authority from a plain `openssl req -x509`.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


class TlsSession:
    __slots__ = ("_incoming", "_outgoing", "_session", "_read", "_write", "_protocol", "ended")

    def __init__(self, context: ssl.SSLContext, server_name: str, protocol: str) -> None:
        context.set_alpn_protocols([protocol])  # a session takes a copy, so one context serves both
        self._protocol = protocol
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        self._read, self._write = self._session.read, self._session.write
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

    def encrypt(self, plain: bytes) -> bytes:
        try:  # noqa: SIM105, as `suppress` would cost every write
            self._write(plain)
        except ssl.SSLError:
            pass  # the session has failed, which reading reports
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes | None:
        """Empty at the end of input, and None if no record is whole. A bad record raises an SSLError."""
        incoming = self._incoming
        incoming.write(data)
        records = []
        try:
            while incoming.pending:  # asking the session instead would cost an exception each time
                record = self._read(RECORD_BYTES)
                if not record:
                    self.ended = True
                    break
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        return b"".join(records) or (b"" if self.ended or not data else None)
