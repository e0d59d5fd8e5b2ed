"""Requests as a client sends them to a proxy, which name their host (RFC 9112, 3.2)."""

import re
from typing import Final

from sidecar.core.message.syntax import BadMessage
from sidecar.downstream.port import Peer, Port
from sidecar.http1.requests import Http1Request
from sidecar.upstream.cluster import Cluster
from sidecar.upstream.cluster_map import NO_HOST

_ABSOLUTE: Final = re.compile(rb"([^ ]++ )((?i:https?)://[^/?# ]*+)(/?)")
_CONNECT: Final = re.compile(rb"CONNECT ([^ ]++) ")
_HOST: Final = re.compile(rb"\r\nhost:[ \t]*+([^\s]*+)", re.IGNORECASE)


def foresee(data: bytes, peer: Peer) -> tuple[Cluster | None, bytes]:
    """As `resolve`, for bytes that have yet to be validated. None if their beginning does not say."""
    cluster_map = peer.port.cluster_map
    if cluster_map is None:
        return peer.default_cluster(), data
    absolute = _ABSOLUTE.match(data)
    if absolute is None or not absolute[3] or absolute[1] == b"CONNECT ":
        return None, data
    return cluster_map.known_origin(absolute[2]), _in_origin_form(absolute, data)


def _in_origin_form(absolute: re.Match[bytes], head: bytes) -> bytes:
    return b"".join((absolute[1], b"/", head[absolute.end() :]))


def resolve(head: bytes, peer: Peer) -> tuple[Cluster, bytes]:
    """Return the request's cluster, and its head with a target that an origin server takes."""
    cluster_map = peer.port.cluster_map
    if cluster_map is None:
        return peer.default_cluster(), head
    cluster: Cluster | None
    if tunnel := _CONNECT.match(head):
        cluster = cluster_map.for_tunnel(tunnel[1])
    elif absolute := _ABSOLUTE.match(head):
        cluster = cluster_map.by_origin(absolute[2])
        head = _in_origin_form(absolute, head)
    else:
        host = _HOST.search(head)
        cluster = cluster_map.by_host(host[1]) if host else None
    if cluster is None:
        raise BadMessage(NO_HOST)
    return cluster, head


def is_our_tunnel(request: Http1Request, port: Port) -> bool:
    """Whether it is a CONNECT that is ours to answer. On any other port, that is the upstream's."""
    return port.cluster_map is not None and request.shape.traits.connect


def suits_a_proxy(request: Http1Request) -> bool:
    """Whether an egress proxy can pass it on outside a tunnel. TRACE would have our credentials echoed."""
    shape = request.shape
    is_special = shape.traits.upgrade or shape.traits.connect or shape.private or request.method == b"TRACE"
    return request.target.startswith(b"/") and not is_special
