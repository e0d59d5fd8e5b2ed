"""Finds an upstream's addresses. The last good answer serves while a new lookup is slow or fails."""

import asyncio
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic

from aiohappyeyeballs import AddrInfoType

from sidecar.core.failure.causes import Cause
from sidecar.core.network import Address
from sidecar.net.addresses import AddressHealth
from sidecar.net.listener import OUT_OF_RESOURCES

FRESH_S = 1.0
USABLE_S = 300.0
PATIENCE_S = 0.05  # with a lookup, when there is an older answer
PATIENCE_AFTER_REFUSAL_S = 0.5
MOST_LOOKUPS = 256

_OTHER_NAMES_OF_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"} | dict.fromkeys(
    ["::ffff:7f00:1", "::ffff:127.0.0.1"], "127.0.0.1"
)


class DialError(Exception):
    def __init__(self, cause: Cause, error: OSError, hint: str = "", why: str = "") -> None:
        """The caller is told `why`. The rest is for the log."""
        self.why = why
        text = str(error) or type(error).__name__
        super().__init__(f"{text}; {hint}" if hint else text)
        self.cause = Cause.OVERLOADED if error.errno in OUT_OF_RESOURCES else cause
        error.__traceback__ = None  # its frames refer back to it, and cycles are rarely collected


class _Lookups:
    """Threads start only as they are needed. Each lookup has its own, so a slow name delays no other."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(MOST_LOOKUPS, "lookup")
        self.running: set[asyncio.Task[None]] = set()


# There may be any number of hosts that are not listed, so those that are have threads of their own.
_LISTED, _OTHERS = _Lookups(), _Lookups()


def host_of(address: AddrInfoType) -> str:
    return str(address[4][0])


class Resolver:
    """One lookup at a time for a name, so that a slow one cannot fill the threads that others need."""

    def __init__(self, address: Address, health: AddressHealth, listed: bool) -> None:
        host = _OTHER_NAMES_OF_LOOPBACK.get(address.host, address.host)
        self._look_up = partial(socket.getaddrinfo, host, address.port, type=socket.SOCK_STREAM)
        self._health = health
        self._lookups = _LISTED if listed else _OTHERS
        self._lookup: asyncio.Task[None] | None = None
        self._answer: Sequence[AddrInfoType] = ()
        self._error = OSError()
        self._stale_at = self._patient_until_at = -inf
        self._usable_until_at = inf
        with suppress(socket.gaierror):  # it is a name
            self._answer, self._stale_at = self._look_up(flags=socket.AI_NUMERICHOST), inf

    def fresh_addresses(self) -> Sequence[AddrInfoType]:
        return self._answer if monotonic() < self._stale_at else ()

    async def addresses(self) -> Sequence[AddrInfoType]:
        now = monotonic()
        if now >= self._usable_until_at:
            self._answer = ()
        if now >= self._stale_at and (lookup := self._refresh(now)) is not None:
            if not self._answer:
                await asyncio.shield(lookup)
            elif now < self._patient_until_at:
                await asyncio.wait([lookup], timeout=self._patient_until_at - now)
        if not self._answer:
            raise DialError(Cause.DNS_ERROR, self._error)
        return self._answer

    async def newer_than(self, addresses: Sequence[AddrInfoType]) -> Sequence[AddrInfoType]:
        """Nobody answered at these, so the name may have moved. Return those that a running lookup adds."""
        if self._lookup is not None:
            await asyncio.wait([self._lookup], timeout=PATIENCE_AFTER_REFUSAL_S)
        if self._stale_at != inf:
            self._stale_at = -inf
        return [address for address in self._answer if address not in addresses]

    def _refresh(self, now: float) -> asyncio.Task[None] | None:
        if self._lookup is None:
            if len(self._lookups.running) == MOST_LOOKUPS:
                if self._answer:
                    return None
                raise DialError(Cause.OVERLOADED, OSError(f"{MOST_LOOKUPS} lookups are under way"))
            self._patient_until_at = now + PATIENCE_S
            self._lookup = asyncio.create_task(self._ask())
            self._lookups.running.add(self._lookup)
            self._lookup.add_done_callback(self._lookups.running.discard)
        return self._lookup

    async def _ask(self) -> None:
        try:
            self._answer = await asyncio.get_running_loop().run_in_executor(
                self._lookups.threads, self._look_up
            )
            self._usable_until_at = monotonic() + USABLE_S
            self._health.resolved(frozenset(map(host_of, self._answer)))
        except OSError as error:
            self._error = error.with_traceback(None)
        finally:
            self._lookup = None
        self._stale_at = monotonic() + FRESH_S if self._answer else -inf
