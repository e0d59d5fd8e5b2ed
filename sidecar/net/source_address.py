"""The address from which the service is called.

Services trust 127.0.0.1, so only a caller that came from there is passed on from there. For any other, the
socket is bound to the address that the caller reached. Linux lets such a socket connect to loopback.
"""

import errno
import fcntl
import ipaddress
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

LOCAL = ""
ANY_OWN = "*"  # the caller reached no address that would do, so any of this machine's will
STAND_IN = "127.0.0.6"  # Istio's choice for the same purpose

_IP_BIND_ADDRESS_NO_PORT = 24
_SIOCGIFADDR = 0x8915


def is_loopback(host: str) -> bool:
    return host == "::1" or host.startswith("127.")


def source_for(caller: socket.socket, peer: str) -> str:
    if peer in ("127.0.0.1", "::1"):
        return LOCAL
    reached: str = caller.getsockname()[0].removeprefix("::ffff:")
    if not (is_loopback(reached) or reached.startswith("fe80:")):
        return reached
    return STAND_IN if is_loopback(peer) else ANY_OWN


def _own_ipv4() -> str:
    with socket.socket() as sock:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(sock, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if not is_loopback(address := socket.inet_ntoa(answer[20:24])):
                    return address
    return STAND_IN


def _own_ipv6() -> str:
    for line in Path("/proc/net/if_inet6").read_text().splitlines():
        digits, _, _, scope, *_ = line.split()
        if scope == "00":  # global
            return str(ipaddress.IPv6Address(int(digits, 16)))
    raise OSError(
        errno.EADDRNOTAVAIL,
        "there is no IPv6 address but ::1 to call from, and the caller is not local: "
        "have the service listen on 127.0.0.1, or write `connect_from: loopback`",
    )


class SourceAddress:
    def __init__(self, source: str) -> None:
        self._by_family: dict[int, str] = {}
        if source != ANY_OWN:
            self._by_family[socket.AF_INET6 if ":" in source else socket.AF_INET] = source

    def bind(self, sock: socket.socket) -> None:
        family = sock.family
        if family not in self._by_family:
            self._by_family[family] = _own_ipv6() if family == socket.AF_INET6 else _own_ipv4()
        if sys.platform == "linux":  # or each connection would take a port from all others, until TIME_WAIT
            sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
        sock.bind((self._by_family[family], 0))
