"""Opens connections to one upstream: lookup, each address in turn, any tunnel, then TLS. It has no timer."""

import asyncio
import errno
import socket
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from time import monotonic

from aiohappyeyeballs import AddrInfoType, start_connection

from sidecar.core.failure.causes import Cause
from sidecar.core.network import Address, EgressProxy, Upstream
from sidecar.net import sockets
from sidecar.net.addresses import AddressHealth
from sidecar.net.containers import refusal_hint
from sidecar.net.egress import ProxyRefusal, open_tunnel
from sidecar.net.listener import OUT_OF_RESOURCES
from sidecar.net.resolver import DialError, Resolver, host_of
from sidecar.net.source_address import LOCAL, SourceAddress, is_loopback
from sidecar.net.tls import TlsClient, TlsSession, session_to_upstream
from sidecar.net.turnstile import turnstile
from sidecar.pki.contexts import client_context
from sidecar.pki.wording import in_words

NEXT_ADDRESS_AFTER_S = 0.25  # RFC 8305
FULL_BACKLOG_PAUSE_S = 0.005


class Dialer:
    def __init__(self, upstream: Upstream, source: str, listed: bool, ends_at_proxy: bool) -> None:
        """A connection that `ends_at_proxy` is no tunnel, so each request on it must name the upstream."""
        self.upstream = upstream
        self._tunnels_through = None if ends_at_proxy else upstream.proxy
        self.is_narrow = False  # its next connections get small receive buffers
        self._tls: TlsClient | None = None
        self._source = None if source == LOCAL else SourceAddress(source)
        address = upstream.proxy.address if upstream.proxy else upstream.endpoint.address
        self.health = AddressHealth()
        self._resolver = Resolver(address, self.health, listed) if isinstance(address, Address) else None
        self._refusal_hint = refusal_hint(address) if isinstance(address, Address) else ""

    def dial_now(self, avoided: frozenset[str]) -> socket.socket | None:
        """On this machine a connection is usually made within the call, and so needs no task."""
        endpoint = self.upstream.endpoint
        if self._resolver is None:
            return self._connect_at_once(socket.AF_UNIX, str(endpoint.address), None)
        addresses = () if endpoint.secure or self._tunnels_through else self._resolver.fresh_addresses()
        for family, _, _, _, address in _in_order(addresses, avoided):
            if not is_loopback(str(address[0])):
                break
            if sock := self._connect_at_once(family, address, self._source):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return sock
        return None

    async def dial(self, protocol: str, avoided: frozenset[str]) -> tuple[socket.socket, TlsSession | None]:
        address, proxy = self.upstream.endpoint.address, self._tunnels_through
        await turnstile.turn()
        sock = await self._connect(avoided)
        if isinstance(address, str):
            return sock, None
        try:
            if proxy is not None:
                await _tunnel(sock, proxy, address)
            tls = await self._secure(sock, address, protocol) if self.upstream.endpoint.secure else None
        except BaseException:
            sock.close()
            raise
        return sock, tls

    async def _connect(self, avoided: frozenset[str]) -> socket.socket:
        why = "the egress proxy could not be reached" if self.upstream.proxy else ""
        try:
            if self._resolver is None:
                return await _connect_unix(str(self.upstream.endpoint.address))
            return await self._connect_tcp(self._resolver, avoided)
        except DialError as error:
            error.why = why
            raise
        except OSError as error:
            hint = "" if error.errno in (*OUT_OF_RESOURCES, errno.EADDRNOTAVAIL) else self._refusal_hint
            raise DialError(Cause.CONNECTION_REFUSED, error, hint, why) from None

    async def _secure(self, sock: socket.socket, address: Address, protocol: str) -> TlsSession:
        upstream = self.upstream
        try:
            await turnstile.turn(has_begun=True)
            if self._tls is None:
                context = await asyncio.to_thread(
                    client_context, upstream.verify, upstream.ca_pem, upstream.pair
                )
                self._tls = TlsClient(context, upstream.server_name or address.host)
                await turnstile.turn(has_begun=True)
            return await session_to_upstream(sock, self._tls, protocol)
        except OSError as error:
            raise DialError(Cause.TLS_ERROR, error, why=in_words(error)) from None

    async def _connect_tcp(self, resolver: Resolver, avoided: frozenset[str]) -> socket.socket:
        addresses = await resolver.addresses()
        try:
            return await self._connect_to_any(_in_order(addresses, avoided))
        except OSError:
            if newer := await resolver.newer_than(addresses):
                return await self._connect_to_any(newer)
            raise

    async def _connect_to_any(self, addresses: Sequence[AddrInfoType]) -> socket.socket:
        begun: list[tuple[str, socket.socket]] = []

        def new_socket(address: AddrInfoType) -> socket.socket:
            host = host_of(address)
            begun.append((host, self._new_socket(address[0], self._source if is_loopback(host) else None)))
            return begun[-1][1]

        sock = await start_connection(
            addresses, happy_eyeballs_delay=NEXT_ADDRESS_AFTER_S, socket_factory=new_socket
        )
        for host, _ in takewhile(lambda each: each[1] is not sock, begun):  # they had a head start
            self.health.failed(host, monotonic())
        sockets.prepare(sock)
        return sock

    def _new_socket(self, family: int, source: SourceAddress | None) -> socket.socket:
        sock = socket.socket(family)
        try:
            if self.is_narrow:
                sockets.start_receiving(sock, narrow=True)
            if source is not None:
                source.bind(sock)
        except OSError:
            sock.close()
            raise
        return sock

    def _connect_at_once(
        self, family: int, address: str | tuple[object, ...], source: SourceAddress | None
    ) -> socket.socket | None:
        """None if it would take time, or failed. `dial` then finds out which."""
        try:
            sock = self._new_socket(family, source)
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

    def address_of(self, sock: socket.socket) -> str:
        """Empty unless there was a choice."""
        if len(self.health.known) > 1:
            with suppress(OSError):
                return str(sock.getpeername()[0])
        return ""


def _in_order(addresses: Sequence[AddrInfoType], avoided: frozenset[str]) -> Sequence[AddrInfoType]:
    return sorted(addresses, key=lambda address: host_of(address) in avoided) if avoided else addresses


async def _tunnel(sock: socket.socket, proxy: EgressProxy, target: Address) -> None:
    try:
        await open_tunnel(sock, proxy, target)
    except OSError as error:
        why = str(error) if isinstance(error, ProxyRefusal) else "the egress proxy closed the connection"
        raise DialError(Cause.CONNECTION_REFUSED, error, why=why) from None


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
