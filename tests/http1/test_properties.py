"""For any messages and any split into reads, h11 sees the same on both sides of the proxy.

The sockets keep the boundaries of writes, so each piece is exactly one read.
"""

import asyncio
import random
import socket
import sys
from contextlib import suppress

import pytest

from sidecar.listeners.accept import accept
from sidecar.net.refusals import Refusals
from sidecar.net.transport import LEAST_READ_BYTES
from tests.support.loop import on_our_loop
from tests.support.messages import (
    is_matter_of_taste,
    mutate,
    parse_requests,
    random_reply,
    random_request,
    read_replies,
    read_requests,
    split,
)
from tests.support.settings import make_cluster, make_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs SOCK_SEQPACKET")


def socket_pair():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    theirs.setblocking(False)
    return ours, theirs


class Rig:
    """The real relay, between callers and a service that h11 plays."""

    def __init__(self, rng):
        self.rng, self.loop, self.log = rng, asyncio.get_running_loop(), []
        self.seen, self.answers, self.misread, self._tasks = [], {}, [], []
        self.port = make_port(make_cluster("", self.log), self.dial_now)

    def dial_now(self):
        ours, theirs = socket_pair()
        self._tasks.append(asyncio.create_task(self._serve(ours)))
        return theirs

    async def _send(self, sock, data):
        with suppress(ConnectionError):
            for piece in split(self.rng, data):
                for at in range(0, len(piece), LEAST_READ_BYTES):  # a packet that is read in part is lost
                    await self.loop.sock_sendall(sock, piece[at : at + LEAST_READ_BYTES])

    async def _receive(self, sock):
        try:
            return await self.loop.sock_recv(sock, 1 << 20)
        except ConnectionError:
            return b""

    async def _serve(self, sock):
        with sock:
            stream, answered = b"", 0
            while data := await self._receive(sock):
                stream += data
                requests, fault = read_requests(stream)
                if fault:
                    self.misread.append((fault, stream))
                    return
                for message in requests[answered:]:
                    answered += 1
                    self.seen.append(message)
                    answer = self.answers[message.start[1]] = random_reply(self.rng, message)
                    await self._send(sock, answer.wire)
                    if answer.closes:
                        return

    async def call(self, data):
        """Send it all, half-close, and return all that comes back."""
        ours, theirs = socket_pair()
        accept(self.port, Refusals(), theirs, "127.0.0.1")

        async def send():
            await self._send(ours, data)
            ours.shutdown(socket.SHUT_WR)

        with ours:
            sending, received = asyncio.create_task(send()), b""
            while piece := await self._receive(ours):
                received += piece
            await sending
        return received

    async def close(self):
        self.port.cluster.connector.close()
        await asyncio.gather(*self._tasks)
        assert [line for line in self.log if line["event"] == "error"] == []
        assert self.port.cluster.connector.quota.taken == 0


@pytest.mark.parametrize("seed", range(30))
@on_our_loop
async def test_each_side_gets_what_the_other_sent_and_each_caller_its_own_replies(seed):
    rig = Rig(random.Random(seed))
    pipelines = [[random_request(rig.rng) for _ in range(rig.rng.randint(1, 8))] for _ in range(5)]
    streams = await asyncio.gather(*(rig.call(b"".join(sent.wire for sent in line)) for line in pipelines))
    await rig.close()
    assert rig.misread == []
    assert sorted(rig.seen) == sorted(sent.message for line in pipelines for sent in line)
    for line, stream in zip(pipelines, streams, strict=True):
        requests = [sent.message for sent in line]
        assert read_replies(stream, requests) == [rig.answers[sent.start[1]].message for sent in requests]


@pytest.mark.parametrize("seed", range(30))
@on_our_loop
async def test_a_damaged_stream_is_refused_or_forwarded_as_what_was_judged(seed):
    rig = Rig(random.Random(seed))
    for _ in range(15):
        stream = mutate(rig.rng, b"".join(random_request(rig.rng).wire for _ in range(3)))
        rig.seen.clear()
        await rig.call(stream)
        validated = [request[:3] for request in parse_requests([stream])[0]]
        seen = [(*message.start, message.body) for message in rig.seen]
        assert seen == [request for request in validated if request in seen], stream
    await rig.close()
    assert [(fault, stream) for fault, stream in rig.misread if not is_matter_of_taste(fault)] == []
