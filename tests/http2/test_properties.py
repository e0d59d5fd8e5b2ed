"""Seeded traffic through the real relay, with the h2 library playing both ends and judging every frame."""

import asyncio
import gc
import random
import socket
from contextlib import suppress

import pytest
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error, StreamClosedError
from h2.settings import SettingCodes

from sidecar.core.lifecycle.exchange import Exchange
from sidecar.http2.connection import Connection
from sidecar.listeners.accept import accept
from sidecar.net.refusals import Refusals
from tests.support.loop import on_our_loop
from tests.support.messages import mutate
from tests.support.settings import make_cluster, make_port

SIZES = [0, 1, 1000, 16384, 70_000, 300_000]


class End:
    """Sends each message as the windows allow, and collects those that come."""

    def __init__(self, rng, sock, client, damage):
        self.rng, self.sock, self.damage = rng, sock, damage
        self.h2 = H2Connection(H2Configuration(client_side=client))
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: rng.choice([70_000, 1 << 20])})
        self.outgoing, self.heads, self.bodies, self.ended = {}, {}, {}, {}

    def on_end(self, stream):
        pass

    def _push(self):
        for stream, (body, trailers) in list(self.outgoing.items()):
            with suppress(StreamClosedError):
                while body and (size := min(self.h2.local_flow_control_window(stream), 16384)) > 0:
                    size = self.rng.choice([size, self.rng.randint(1, size)])
                    self.h2.send_data(stream, body[:size])
                    body = body[size:]
                if body:
                    self.outgoing[stream] = body, trailers
                    continue
                self.h2.send_headers(stream, trailers, True) if trailers else self.h2.end_stream(stream)
            del self.outgoing[stream]

    def _take(self, event):
        stream = getattr(event, "stream_id", 0)
        if isinstance(event, events.RequestReceived | events.ResponseReceived | events.TrailersReceived):
            self.heads.setdefault(stream, {}).update(event.headers)
        elif isinstance(event, events.DataReceived):
            self.bodies[stream] = self.bodies.get(stream, b"") + event.data
            self.h2.acknowledge_received_data(event.flow_controlled_length, stream)
        elif isinstance(event, events.StreamReset):
            self.ended.setdefault(stream, "reset")
        elif isinstance(event, events.StreamEnded):
            self.ended[stream] = "whole"
            self.on_end(stream)

    async def run(self, is_done):
        loop = asyncio.get_running_loop()
        with (
            self.sock,
            suppress(ConnectionError, *([H2Error, TimeoutError, ValueError] if self.damage else [])),
        ):
            while not is_done():
                self._push()
                data = self.h2.data_to_send()
                if data and self.rng.random() < self.damage:
                    data = mutate(self.rng, data[:200], [b"\0", b"\1", b"\4", b"\xff"]) + data[200:]
                await loop.sock_sendall(self.sock, data)
                async with asyncio.timeout(0.3 if self.damage else 60):
                    data = await loop.sock_recv(self.sock, self.rng.choice([50, 1 << 20, 1 << 20]))
                if not data:
                    return
                for event in self.h2.receive_data(data):
                    self._take(event)


class Echo(End):
    def on_end(self, stream):
        head, body = self.heads[stream], self.bodies.get(stream, b"")
        if head[b":path"] != b"/stall":
            length = [("content-length", str(len(body)))] * self.rng.randint(0, 1)
            with suppress(StreamClosedError):
                self.h2.send_headers(
                    stream, [(":status", "200"), ("x-token", head.get(b"x-token", "")), *length]
                )
                self.outgoing[stream] = body, [("x-sum", head[b"x-sum"])] if b"x-sum" in head else None


class Rig:
    def __init__(self, rng, damage=0.0):
        self.rng, self.damage, self.log, self._tasks = rng, damage, [], []
        self.cluster = make_cluster("timeout: 1m\ngrace: 10ms\nroutes: {/stall: 30ms}", self.log)
        self.port = make_port(self.cluster, self.dial_now)
        self.group, self.quota = self.port.group, self.port.cluster.connector.quota

    def _pair(self):
        pair = socket.socketpair()
        for sock in pair:
            sock.setblocking(False)
        return pair

    def dial_now(self):
        ours, theirs = self._pair()
        self._tasks.append(asyncio.create_task(Echo(self.rng, ours, False, self.damage).run(lambda: False)))
        return theirs

    async def converse(self):
        """Return the caller's end, and what it sent on each stream that it did not cancel."""
        rng, (ours, theirs), sent = self.rng, self._pair(), {}
        accept(self.port, Refusals(), theirs, "127.0.0.1")
        caller = End(rng, ours, True, self.damage)
        for stream in range(1, 2 * rng.randint(1, 12), 2):
            path, token, body = (
                rng.choice(["/", "/", "/stall"]),
                rng.randbytes(8).hex(),
                rng.randbytes(rng.choice(SIZES)),
            )
            trailers = rng.choice([None, [("x-sum", token)]])
            head = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": path, "x-token": token}
            caller.h2.send_headers(stream, list(head.items()))
            if rng.random() < 0.15:
                caller.h2.reset_stream(stream)
            else:
                caller.outgoing[stream], sent[stream] = (
                    (body, trailers),
                    (path, token.encode(), body, trailers),
                )
        await caller.run(lambda: sent.keys() <= caller.ended.keys())
        return caller, sent

    async def close(self):
        await asyncio.gather(*self._tasks)
        while self.group.callers or self.quota.taken:
            await asyncio.sleep(0.01)
        assert [line for line in self.log if line["event"] == "error"] == []
        assert {(route.counts.in_flight, route.counts.watching) for route in self.cluster.routes.routes} == {
            (0, 0)
        }
        assert (self.cluster.health.waiting, self.cluster.admission.at_work, self.group.streams) == (0, 0, 0)


@pytest.mark.parametrize("seed", range(15))
@on_our_loop
async def test_each_stream_gets_its_own_reply_whole_and_leaves_nothing_behind(seed):
    gc.collect()
    gc.disable()
    try:
        rig = Rig(random.Random(seed))
        conversations = await asyncio.gather(*(rig.converse() for _ in range(3)))
        await rig.close()
        assert [kept for kept in gc.get_objects() if isinstance(kept, Exchange | Connection)] == []
    finally:
        gc.enable()
    for caller, sent in conversations:
        for stream, (path, token, body, trailers) in sent.items():
            head = caller.heads[stream]
            assert caller.ended[stream] == "whole"
            if path == "/stall":  # on a slow machine, the last may come once the first have timed out
                assert head[b":status"] in (b"504", b"408") or b'"shed after' in head[b"proxy-status"]
            else:
                assert (head[b"x-token"], head.get(b"x-sum")) == (token, trailers and token)
                assert caller.bodies.get(stream, b"") == body


@pytest.mark.parametrize("seed", range(15))
@on_our_loop
async def test_damage_on_either_side_ends_in_no_crash_and_no_leak(seed):
    rig = Rig(random.Random(seed), damage=0.1)
    await asyncio.gather(*(rig.converse() for _ in range(15)))
    await rig.close()
    assert any(line["event"] == "failure" for line in rig.log)
