"""Lets a page on another origin read the sidecar's own replies. The service's replies are left alone."""

from sidecar.core.message.request import Fields, Request

ANY_ORIGIN = b"*"

_EXPOSED = (b"Access-Control-Expose-Headers", b"Proxy-Status, X-Request-Id, grpc-status, grpc-message")


def cors_fields(allowed: tuple[bytes, ...], request: Request) -> Fields:
    """These replies are never cached, so they need no `Vary`."""
    origins = request.values(b"origin")
    if not request.method and len(allowed) == 1:  # its head was not read, but only one origin can matter
        origins = [*allowed]
    if origins and origins[0] != ANY_ORIGIN and origins[0] in allowed:
        credentials = (b"Access-Control-Allow-Credentials", b"true")
        return [(b"Access-Control-Allow-Origin", origins[0]), credentials, _EXPOSED]
    return [(b"Access-Control-Allow-Origin", ANY_ORIGIN), _EXPOSED] if ANY_ORIGIN in allowed else []
