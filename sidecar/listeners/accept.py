"""From an accepted socket to a caller's connection. HTTP/1 hands it over if it sees HTTP/2's preface."""

import socket
from time import monotonic

from sidecar.core.failure.causes import Cause
from sidecar.core.lifecycle.cluster_info import INBOUND
from sidecar.downstream.port import Peer, Port
from sidecar.http1.caller import Http1Caller
from sidecar.http1.replies import render_failure
from sidecar.http1.request_shape import PLAIN
from sidecar.net.footprint import must_start_narrow
from sidecar.net.memory import OUT_OF_MEMORY, memory
from sidecar.net.refusals import Refusals
from sidecar.net.source_address import LOCAL, source_for


def accept(port: Port, refusals: Refusals, sock: socket.socket, address: str) -> None:
    group = port.group
    if len(group.callers) >= group.connection_limit or memory.is_full:
        why = OUT_OF_MEMORY if memory.is_full else "too many callers are connected"
        failure = port.refuse(Cause.OVERLOADED, why, monotonic())
        refusals.refuse(sock, render_failure(failure, PLAIN, keep_alive=False))
        return
    source = source_for(sock, address) if port.cluster.info.direction == INBOUND else LOCAL
    caller = Http1Caller(sock, Peer(port, address.encode(), source), _accept_http2)
    group.callers.add(caller)
    if must_start_narrow(len(group.callers)):
        caller.expect_request()


def _accept_http2(sock: socket.socket, peer: Peer, data: bytes, now: float) -> None:
    """`data` has already been read."""
    from sidecar.http2.caller import (
        Http2Caller,  # only now, so that a pod with no HTTP/2 spends no memory on it
    )

    connection = Http2Caller(sock, peer)
    peer.port.group.callers.add(connection)
    try:
        connection.received(data, now)
    except Exception as error:
        connection.crashed(error)
