"""From an accepted socket to a caller's connection. HTTP/1 hands it over if it sees HTTP/2's preface."""

import socket
from time import monotonic
from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.lifecycle.cluster_info import INBOUND
from sidecar.downstream.port import Peer, Port
from sidecar.http1.caller import Http1Caller
from sidecar.http1.replies import render_failure
from sidecar.http1.request_shape import PLAIN
from sidecar.listeners.handshake import Handshake
from sidecar.net.footprint import must_start_narrow
from sidecar.net.memory import OUT_OF_MEMORY, memory
from sidecar.net.refusals import Refusals
from sidecar.net.source_address import LOCAL, source_for
from sidecar.net.tls import TlsSession
from sidecar.net.transport import Transport

_INTERNAL_ERROR_ALERT: Final = b"\x15\x03\x03\x00\x02\x02\x50"  # all that can be said with no handshake


def accept(port: Port, refusals: Refusals, sock: socket.socket, address: str) -> None:
    group, tls, refusal = port.group, port.tls, b""
    if len(group.callers) >= group.connection_limit or memory.is_full:
        why = OUT_OF_MEMORY if memory.is_full else "too many callers are connected"
        refusal = render_failure(port.refuse(Cause.OVERLOADED, why, monotonic()), PLAIN, keep_alive=False)
        if tls is None or not refusals.make_room_for_handshake():
            refusals.refuse(sock, refusal if tls is None else _INTERNAL_ERROR_ALERT)
            return
    source = source_for(sock, address) if port.cluster.info.direction == INBOUND else LOCAL
    peer = Peer(port, address.encode(), source)
    caller: Http1Caller | Handshake
    if tls is None:
        caller = Http1Caller(sock, None, peer, _serve_http2)
    else:
        caller = Handshake(sock, tls, peer, refusals, _serve_over_tls, refusal)
    if refusal:
        refusals.handshakes.add(caller)
        return
    group.callers.add(caller)
    if must_start_narrow(len(group.callers)):
        caller.expect_request()


def _serve_over_tls(sock: socket.socket, tls: TlsSession, peer: Peer, data: bytes, now: float) -> None:
    if tls.protocol == "h2":
        _serve_http2(sock, tls, peer, data, now)
    else:
        caller = Http1Caller(sock, tls, peer, _serve_http2)
        peer.port.group.callers.add(caller)
        _take_over(caller, data, now)


def _serve_http2(sock: socket.socket, tls: TlsSession | None, peer: Peer, data: bytes, now: float) -> None:
    # Only now, so that a pod with no HTTP/2 spends no memory on it.
    from sidecar.http2.caller import Http2Caller

    caller = Http2Caller(sock, tls, peer)
    peer.port.group.callers.add(caller)
    _take_over(caller, data, now)


def _take_over(caller: Transport, data: bytes, now: float) -> None:
    """`data` has already been read."""
    try:
        if caller.tls is not None and (last_of_handshake := caller.tls.output()):
            caller.write_to_socket(last_of_handshake)
        if data:
            caller.received(data, now)
        caller.report_end_of_tls()
    except Exception as error:
        caller.crashed(error)
