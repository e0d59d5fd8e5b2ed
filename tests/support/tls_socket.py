"""A TLS socket that two threads may share."""

import ssl
import threading
from contextlib import suppress


class TlsSocket:
    """It is strict: an end with no closing record is an error."""

    def __init__(self, sock, context, session=None, server_side=False):
        self._sock, self._incoming, self._outgoing = sock, ssl.MemoryBIO(), ssl.MemoryBIO()
        name = None if server_side else "127.0.0.1"
        self.session = context.wrap_bio(self._incoming, self._outgoing, server_side, name, session)
        self._lock, self._sending = threading.Lock(), threading.Lock()

    def __getattr__(self, name):
        return getattr(self._sock, name)

    def shake(self):
        """Our last message is sent with the first data, as quick clients do."""
        while True:
            try:
                self.session.do_handshake()
                return self
            except ssl.SSLWantReadError:
                self.sendall(b"")
                self._fill()
            except ssl.SSLError:
                with suppress(OSError):
                    self._sock.sendall(self._outgoing.read())
                raise

    def _fill(self):
        data = self._sock.recv(1 << 20)
        if not data:
            raise ConnectionAbortedError("it closed with no close_notify")
        with self._lock:
            self._incoming.write(data)

    def sendall(self, data, end=False):
        with self._sending:
            with self._lock:
                if data:
                    self.session.write(data)
                if end:
                    with suppress(ssl.SSLWantReadError):
                        self.session.unwrap()
                records = self._outgoing.read()
            self._sock.sendall(records)

    def recv(self, size):
        while True:
            try:
                with self._lock:
                    return self.session.read(size)
            except ssl.SSLZeroReturnError:
                return b""
            except ssl.SSLWantReadError:
                self._fill()
