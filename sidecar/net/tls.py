"""TLS to an upstream, over a plain transport.

The loop's own TLS would lose a reply (a 413, say) that is in the socket when a write fails.
Here the session outlives the transport, so those bytes can still be decrypted.
"""

import asyncio
import socket
import ssl
from functools import lru_cache

_READ_BYTES = 64 * 1024


@lru_cache(maxsize=8)  # loading the system's authorities takes tens of milliseconds
def client_context(verify: bool, ca_pem: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=ca_pem)
    context.set_alpn_protocols(["http/1.1"])
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


class TlsSession:
    __slots__ = ("_incoming", "_outgoing", "_session", "ended")

    def __init__(self, context: ssl.SSLContext, server_name: str) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        self.ended = False  # the peer has said that it will send no more

    async def handshake(self, sock: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                self._session.do_handshake()
                return  # what is left to send goes with the first request
            except ssl.SSLWantReadError:
                await loop.sock_sendall(sock, self._outgoing.read())
            if data := await loop.sock_recv(sock, _READ_BYTES):
                self._incoming.write(data)
            else:
                self._incoming.write_eof()

    def encrypt(self, plain: bytes) -> bytes:
        if plain:
            self._session.write(plain)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """Raise an SSLError if the records are bad, or are an alert."""
        self._incoming.write(data)
        records = []
        try:
            while record := self._session.read(_READ_BYTES):
                records.append(record)
            self.ended = True
        except ssl.SSLWantReadError:
            pass
        return b"".join(records)
