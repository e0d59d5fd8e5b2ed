"""Speaks to an egress proxy: a tunnel by CONNECT, or a request that names its whole URL."""

import asyncio
import re
import socket
from contextlib import suppress

from sidecar.core.network import Address, EgressProxy

MOST_ANSWER_BYTES = 16 * 1024
PROXY_AUTHENTICATION_REQUIRED = 407

_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})")
_BLANK_LINE = re.compile(rb"\n\r?\n")


class ProxyRefusal(OSError):
    """Its text is shown to the caller, so it never quotes the proxy."""


def refusal_text(proxy: EgressProxy, status: int) -> str:
    if status != PROXY_AUTHENTICATION_REQUIRED:
        return f"the egress proxy answered CONNECT with {status}"
    return f"the egress proxy {'refused the' if proxy.authorization else 'asks for'} credentials (407)"


def _credentials_line(proxy: EgressProxy) -> bytes:
    return b"Proxy-Authorization: %s\r\n" % proxy.authorization if proxy.authorization else b""


def in_proxy_form(head: bytes, origin: bytes, proxy: EgressProxy) -> bytes:
    """`head` is that of a request whose target is a path."""
    line, _, fields = head.partition(b"\r\n")
    return b"".join((line.replace(b" ", b" " + origin, 1), b"\r\n", _credentials_line(proxy), fields))


async def open_tunnel(sock: socket.socket, proxy: EgressProxy, target: Address) -> None:
    name = str(target).encode()
    request = b"CONNECT %s HTTP/1.1\r\nHost: %s\r\n%s\r\n" % (name, name, _credentials_line(proxy))
    await asyncio.get_running_loop().sock_sendall(sock, request)
    status = _STATUS.match(await _read_head(sock))
    if status is None:
        raise ProxyRefusal("the egress proxy's answer to CONNECT is not HTTP")
    if not status[1].startswith(b"2"):
        raise ProxyRefusal(refusal_text(proxy, int(status[1])))


async def _read_head(sock: socket.socket) -> bytes:
    """And no byte more, since some servers speak first."""
    head = b""
    while not _BLANK_LINE.search(head) and b"HTTP/".startswith(head[:5]):
        if len(head) >= MOST_ANSWER_BYTES:
            raise ProxyRefusal(f"the egress proxy's answer is larger than {MOST_ANSWER_BYTES} bytes")
        if not (first := await asyncio.get_running_loop().sock_recv(sock, 1)):
            raise ProxyRefusal("the egress proxy closed the connection")
        head += first
        with suppress(BlockingIOError):
            seen = head + sock.recv(MOST_ANSWER_BYTES, socket.MSG_PEEK)
            end = _BLANK_LINE.search(seen)
            head += sock.recv((end.end() if end else len(seen)) - len(head))
    return head
