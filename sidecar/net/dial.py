"""Opens connections to one upstream: lookup, each address in turn, then TLS. The caller sets the limit."""

import asyncio
import errno
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import takewhile
from math import inf
from time import monotonic

from aiohappyeyeballs import AddrInfoType, start_connection

from sidecar.core.failure.causes import Cause
from sidecar.core.network import Address, Upstream
from sidecar.net.addresses import AddressHealth
from sidecar.net.containers import refusal_hint
from sidecar.net.listener import OUT_OF_RESOURCES
from sidecar.net.source_address import LOCAL, SourceAddress, is_loopback
from sidecar.net.tls import TlsSession, client_context

LOOKUP_LIFE_S = 1.0
NEXT_ADDRESS_AFTER_S = 0.25  # RFC 8305
FULL_BACKLOG_PAUSE_S = 0.005
MOST_LOOKUPS = 256

_OTHER_NAMES_OF_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"} | dict.fromkeys(
    ["::ffff:7f00:1", "::ffff:127.0.0.1"], "127.0.0.1"
)

# Threads start only as they are needed. Each lookup has its own, so a slow name delays no other.
_lookup_threads = ThreadPoolExecutor(MOST_LOOKUPS, "lookup")
_lookups: set[asyncio.Task[None]] = set()


class DialError(Exception):
    def __init__(self, cause: Cause, error: OSError, hint: str = "") -> None:
        text = str(error) or type(error).__name__
        super().__init__(f"{text}; {hint}" if hint else text)
        self.cause = Cause.OVERLOADED if error.errno in OUT_OF_RESOURCES else cause
        error.__traceback__ = None  # its frames refer back to it, and cycles are rarely collected


class Resolver:
    """One lookup at a time for a name, so that a slow one cannot fill the threads that others need."""

    def __init__(self, address: Address, health: AddressHealth) -> None:
        self._health = health
        self._address = address = Address(
            _OTHER_NAMES_OF_LOOPBACK.get(address.host, address.host), address.port
        )
        self._lookup: asyncio.Task[None] | None = None
        self._answer: Sequence[AddrInfoType] | OSError = ()
        self._stale_at = -inf
        try:
            self._answer = socket.getaddrinfo(
                address.host, address.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
            )
            self._stale_at = inf
        except socket.gaierror:
            pass  # a name

    def fresh_addresses(self) -> Sequence[AddrInfoType]:
        return () if isinstance(self._answer, OSError) or monotonic() >= self._stale_at else self._answer

    async def addresses(self) -> Sequence[AddrInfoType]:
        if monotonic() >= self._stale_at:
            if self._lookup is None or self._lookup.done():
                if len(_lookups) == MOST_LOOKUPS:
                    raise DialError(Cause.OVERLOADED, OSError(f"{MOST_LOOKUPS} lookups are under way"))
                self._lookup = asyncio.create_task(self._look_up())
                _lookups.add(self._lookup)
                self._lookup.add_done_callback(_lookups.discard)
            await asyncio.shield(self._lookup)
        if isinstance(self._answer, OSError):
            raise DialError(Cause.DNS_ERROR, self._answer)
        return self._answer

    def doubt(self) -> None:
        """Nobody answered at these addresses, so the name may have moved."""
        if self._stale_at != inf:
            self._stale_at = -inf

    async def _look_up(self) -> None:
        look_up = partial(socket.getaddrinfo, self._address.host, self._address.port, type=socket.SOCK_STREAM)
        try:
            self._answer = await asyncio.get_running_loop().run_in_executor(_lookup_threads, look_up)
            self._stale_at = monotonic() + LOOKUP_LIFE_S
            self._health.resolved(frozenset(map(_host_of, self._answer)))
        except OSError as error:
            self._answer = error.with_traceback(None)


class Dialer:
    def __init__(self, upstream: Upstream, source: str = LOCAL) -> None:
        self.upstream = upstream
        self._source = None if source == LOCAL else SourceAddress(source)
        address = upstream.endpoint.address
        self.health = AddressHealth()
        self._resolver = Resolver(address, self.health) if isinstance(address, Address) else None
        self._refusal_hint = refusal_hint(address) if isinstance(address, Address) else ""

    def dial_now(self, avoided: frozenset[str]) -> socket.socket | None:
        """On this machine a connection is usually made within the call, and so needs no task."""
        endpoint = self.upstream.endpoint
        if self._resolver is None:
            return _connect_at_once(socket.AF_UNIX, str(endpoint.address), None)
        addresses = () if endpoint.secure else self._resolver.fresh_addresses()
        for family, _, _, _, address in _in_order(addresses, avoided):
            if not is_loopback(str(address[0])):
                break
            if sock := _connect_at_once(family, address, self._source):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return sock
        return None

    async def dial(self, protocol: str, avoided: frozenset[str]) -> tuple[socket.socket, TlsSession | None]:
        upstream = self.upstream
        address = upstream.endpoint.address
        try:
            if self._resolver is None:
                return await _connect_unix(str(address)), None
            sock = await self._connect_tcp(self._resolver, avoided)
        except OSError as error:
            hint = "" if error.errno in (*OUT_OF_RESOURCES, errno.EADDRNOTAVAIL) else self._refusal_hint
            raise DialError(Cause.CONNECTION_REFUSED, error, hint) from None
        if not upstream.endpoint.secure or isinstance(address, str):
            return sock, None
        try:
            context = await asyncio.to_thread(client_context, upstream.verify, upstream.ca_pem)
            tls = TlsSession(context, upstream.server_name or address.host, protocol)
            await tls.handshake(sock)
        except BaseException as error:
            sock.close()
            if isinstance(error, OSError):
                raise DialError(Cause.TLS_ERROR, error) from None
            raise
        return sock, tls

    async def _connect_tcp(self, resolver: Resolver, avoided: frozenset[str]) -> socket.socket:
        begun: list[tuple[str, socket.socket]] = []

        def new_socket(address: AddrInfoType) -> socket.socket:
            host = _host_of(address)
            begun.append((host, _new_socket(address[0], self._source if is_loopback(host) else None)))
            return begun[-1][1]

        addresses = _in_order(await resolver.addresses(), avoided)
        try:
            sock = await start_connection(
                addresses, happy_eyeballs_delay=NEXT_ADDRESS_AFTER_S, socket_factory=new_socket
            )
        except OSError:
            resolver.doubt()
            raise
        for host, _ in takewhile(lambda each: each[1] is not sock, begun):  # they had a head start
            self.health.failed(host, monotonic())
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def address_of(self, sock: socket.socket) -> str:
        """Empty unless there was a choice."""
        with suppress(OSError):
            return str(sock.getpeername()[0]) if len(self.health.known) > 1 else ""
        return ""


def _host_of(address: AddrInfoType) -> str:
    return str(address[4][0])


def _in_order(addresses: Sequence[AddrInfoType], avoided: frozenset[str]) -> Sequence[AddrInfoType]:
    return sorted(addresses, key=lambda address: _host_of(address) in avoided) if avoided else addresses


def _new_socket(family: int, source: SourceAddress | None) -> socket.socket:
    sock = socket.socket(family)
    if source is not None:
        try:
            source.bind(sock)
        except OSError:
            sock.close()
            raise
    return sock


def _connect_at_once(
    family: int, address: str | tuple[object, ...], source: SourceAddress | None
) -> socket.socket | None:
    """None if it would take time, or failed. `Dialer.dial` then finds out which."""
    try:
        sock = _new_socket(family, source)
    except OSError:
        return None
    sock.setblocking(False)
    error = sock.connect_ex(address)
    if error == errno.EINPROGRESS:
        error = sock.connect_ex(address)
    if not error:
        return sock
    sock.close()
    return None


async def _connect_unix(path: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)
        while True:
            try:
                sock.connect(path)
                return sock
            except BlockingIOError:  # a full backlog: unlike TCP, nothing is in progress to wait for
                await asyncio.sleep(FULL_BACKLOG_PAUSE_S)
    except BaseException:
        sock.close()
        raise
