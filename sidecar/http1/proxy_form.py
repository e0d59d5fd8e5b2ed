"""Requests as a client sends them to a proxy, which name their destination (RFC 9112, 3.2)."""

import re
from typing import TYPE_CHECKING, Final

from sidecar.core.messages import BadMessage
from sidecar.gateway.directory import NO_HOST

if TYPE_CHECKING:
    from sidecar.gateway.destination import Destination
    from sidecar.gateway.directory import Directory

_ABSOLUTE: Final = re.compile(rb"([^ ]++ )((?i:https?)://[^/?# ]*+)(/?)")
_CONNECT: Final = re.compile(rb"CONNECT ([^ ]++) ")
_HOST: Final = re.compile(rb"\r\nhost:[ \t]*+([^\s]*+)", re.IGNORECASE)


def resolve(head: bytes, directory: "Directory") -> tuple["Destination", bytes]:
    """Return the destination, and the head with a target that an origin server takes."""
    destination: Destination | None
    if tunnel := _CONNECT.match(head):
        destination = directory.for_tunnel(tunnel[1])
    elif absolute := _ABSOLUTE.match(head):
        destination = directory.by_origin(absolute[2])
        head = b"".join((absolute[1], b"/", head[absolute.end() :]))
    else:
        host = _HOST.search(head)
        destination = directory.by_host(host[1]) if host else None
    if destination is None:
        raise BadMessage(NO_HOST)
    return destination, head
