import fcntl
import socket
from contextlib import suppress

from sidecar.net.transport import Transport


def test_a_closed_transport_never_touches_the_socket_that_gets_its_descriptor():
    ours, theirs = socket.socketpair()
    original, peer = socket.socketpair()
    descriptor, transport = ours.fileno(), Transport(ours)
    with suppress(NotImplementedError):  # it has no subclass to tell, since a compiled class takes none
        transport.drop()
    heir = socket.socket(fileno=fcntl.fcntl(original, fcntl.F_DUPFD, descriptor))
    with theirs, original, heir, peer:
        assert heir.fileno() == descriptor
        peer.sendall(b"for the heir")
        transport.send(b"for another")
        assert transport.fetch() == b""
        heir.sendall(b"from the heir")
        assert (heir.recv(100), peer.recv(100)) == (b"for the heir", b"from the heir")
