"""The dispatcher's attempts, seen from inside. The sidecar runs in this process, between real sockets."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from time import monotonic

import pytest

from sidecar.core.lifecycle.outcome import caller_hung_up
from sidecar.core.network import Address
from sidecar.listeners.accept import accept
from sidecar.net.listener import Listener
from sidecar.net.refusals import Refusals
from sidecar.upstream.attempt import Break
from tests.support.callers import CALLERS
from tests.support.loop import on_our_loop
from tests.support.settings import make_cluster, make_port
from tests.support.upstreams import Upstream
from tests.support.wire import connect, eventually


class Inside:
    def __init__(self, protocol, config):
        self.log, self.upstream, self.wires = [], Upstream(protocol), []
        self.cluster = make_cluster(config, self.log)
        self.port = make_port(self.cluster, self._dial)
        self.listener = Listener(Address("127.0.0.1", 0), partial(accept, self.port, Refusals()))
        self.caller = CALLERS[protocol](self._connect)

    def _dial(self):
        sock = connect(int(self.upstream.url.rpartition(":")[2])).sock
        sock.setblocking(False)
        return sock

    def _connect(self):
        self.wires.append(connect(self.listener.address.port))
        return self.wires[-1]

    async def send(self, *arguments, **keywords):
        """Return the call, what the upstream received, and the dispatcher."""
        call, received = self.caller.request(*arguments, **keywords), await self.take()
        relays = [
            relay
            for each in self.port.group.callers
            for relay in getattr(each, "relays", None) or [each.relay]
        ]
        (dispatcher,) = filter(None, relays)
        return call, received, dispatcher

    async def take(self):
        return await asyncio.to_thread(self.upstream.take)

    def events(self):
        return [line["event"] for line in self.log]


async def until(probe):
    return await asyncio.to_thread(eventually, probe)


@asynccontextmanager
async def inside(protocol, config=""):
    it = Inside(protocol, config)
    try:
        yield it
    finally:
        it.listener.close()
        for wire in it.wires:
            wire.abort()
        it.upstream.close()
        await until(lambda: not (it.port.group.callers or it.port.cluster.connector.quota.taken))
    assert (it.cluster.admission.at_work, it.cluster.health.waiting, "error" in it.events()) == (0, 0, False)


@pytest.mark.parametrize(
    ("method", "kind", "meanwhile", "resent"),
    [
        ("GET", Break.LOST, "", True),
        ("POST", Break.LOST, "", False),
        ("POST", Break.UNSENT, "", True),
        ("GET", Break.LOST, "time runs out", False),
        ("GET", Break.LOST, "the caller hangs up", False),
    ],
)
@on_our_loop
async def test_when_a_request_may_be_sent_again(protocol, method, kind, meanwhile, resent):
    async with inside(protocol) as it:
        call, received, _ = await it.send()
        received.answer()
        await asyncio.to_thread(call.result)
        _, _, dispatcher = await it.send(f"{method} /")
        if meanwhile == "the caller hangs up":
            caller_hung_up(dispatcher.exchange, monotonic())
        dispatcher.attempts[0].broke(kind, monotonic() + 30 * (meanwhile == "time runs out"))
        assert len(dispatcher.attempts) == resent


@pytest.mark.parametrize("winner", [0, 1])
@on_our_loop
async def test_of_two_attempts_at_once_the_first_head_wins(protocol, winner):
    async with inside(protocol) as it:
        call, first, dispatcher = await it.send("PUT /", body=b"one ", end=False)
        dispatcher.add_attempt(False, monotonic())
        both = [first, await it.take()]
        call.send(b"body", end=True)
        assert [await asyncio.to_thread(each.read_body) for each in both] == [b"one body"] * 2
        assert it.cluster.admission.at_work == 2
        both[winner].head()
        await until(lambda: it.cluster.admission.at_work == 1)
        both[not winner].answer(b"loser")
        both[winner].data(b"winner", end=True)
        assert (await asyncio.to_thread(call.result)).body == b"winner"
        assert (it.cluster.routes.default.counts.requests, it.events()) == ({200: 1}, [])


@on_our_loop
async def test_one_of_two_attempts_may_break_unnoticed(protocol):
    async with inside(protocol) as it:
        call, first, dispatcher = await it.send()
        dispatcher.add_attempt(False, monotonic())
        second = await it.take()
        first.close()
        await until(lambda: it.cluster.admission.at_work == 1)
        second.answer()
        assert ((await asyncio.to_thread(call.result)).body, it.events()) == (b"ok", [])


@on_our_loop
async def test_an_attempt_holds_its_place_until_the_late_reply(protocol):
    async with inside(protocol, "timeout: 300ms\ngrace: 1m") as it:
        call, received, _ = await it.send()
        assert ((await asyncio.to_thread(call.result)).status, it.cluster.admission.at_work) == (504, 1)
        received.answer()
        await until(lambda: not it.cluster.admission.at_work)
        assert it.events() == ["timeout", "late_reply"]
