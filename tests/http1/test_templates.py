"""A head that a template recognizes comes out exactly as it would by the ordinary way."""

import random
import time

import pytest

from sidecar.core.lifecycle.edits import HeaderEdits
from sidecar.core.message.syntax import BadMessage
from sidecar.core.network import Address, Endpoint, Upstream
from sidecar.http1 import templates
from sidecar.http1.replies import forwarded, learn_reply, parse_reply, reply_reader, reply_templates
from sidecar.http1.request_shape import PLAIN, traits_for
from sidecar.http1.requests import RequestParser, request_reader
from tests.support.messages import AS_IT_CAME, OBSERVED
from tests.support.wire import reply, request

LIMIT = 1000
TRACE = b" 00-%s-%s-0" % (b"a" * 32, b"b" * 16)
# For each name, a value to learn from and then others to try.
VALUES = {
    b"Accept": [b" */*", b"", b"\t a ", b" \x01\x7f\xff"],
    b"X.Odd+Name": [b" a", b" " + b"a" * LIMIT],
    b"Authorization": [b" Bearer a", b" NTLM a", b"\tnegotiate"],
    b"Content-Type": [b" text/plain", b" application/grpc", b" TEXT/event-stream", b" a/b; stream=watch"],
    b"content-length": [b" 2", b" 0", b" 00", b"2", b" 2 ", b" +2", b" 2, 2", b"", b" " + b"9" * 20],
    b"Connection": [b" keep-alive", b" keep-alive, accept", b" close", b" keep-alive "],
    b"Keep-Alive": [b" timeout=5", b""],
    b"Transfer-Encoding": [b" chunked", b" chunked, gzip", b" chunkedx"],
    b"X-Deadline-Ms": [b" 100", b"", b" soon"],
    b"X-Forwarded-For": [b"", b" 192.0.2.7"],
    b"traceparent": [TRACE + b"0", TRACE + b"1", b" no"],
    b"Upgrade": [b" websocket", b" h2c"],
}
DAMAGE = [
    b"\r",
    b"\n",
    b"\r\n",
    b"\0",
    b" ",
    b":",
    b"\r\n\r\n",
    b"\n\n",
    b"\r\n ",
    b"\x7f",
    b"\r\nHost: b",
    b"",
]


def heads(seed, first_lines, fixed):
    """One to learn from, and then many like it."""
    chance = random.Random(seed)
    names, first_line = chance.sample(list(VALUES), chance.randint(0, 6)), chance.choice(first_lines)
    usual = {name: chance.choice(VALUES[name][: 1 if seed % 3 else 9]) for name in names}

    def head(values):
        return b"\r\n".join([first_line, *fixed, *(b"%s:%s" % each for each in values.items()), b"", b""])

    yield head(usual)
    for _ in range(300):
        data = head({name: chance.choice([value] * 9 + VALUES[name]) for name, value in usual.items()})
        for _ in range(chance.choice([0, 1, 1, 2])):
            at = chance.randrange(len(data))
            data = data[:at] + chance.choice(DAMAGE) + data[at + chance.randrange(2) :]
        yield data + chance.choice([b"", b"ab", b"\0\n", data])


def learning(step):
    templates.pace.learns_at = 0.0
    for _ in range(templates.MISSES_UNTIMED):
        step()


def described(parsed):
    shape = parsed.shape
    flags = shape.keep_alive, shape.private, shape.traits, parsed.is_rpc, parsed.trace_at
    return (
        parsed.method,
        parsed.target,
        parsed.length,
        parsed.size(),
        parsed.deadline_fields,
        flags,
        parsed.head(AS_IT_CAME),
    )


def count_requests_recognized(seed):
    edits = HeaderEdits(OBSERVED, Upstream(endpoint=Endpoint(Address("h", 80))), False, False)
    if seed % 2:
        edits.traced = edits.ignores_unsampled = True
    first_lines = [b"GET /a?b HTTP/1.1", b"POST /a HTTP/1.0", b"M.X * HTTP/1.1"]
    parser, (usual, *others) = (
        RequestParser(edits),
        heads(seed, first_lines, [b"Host: a", b"X-Request-Id: 1"]),
    )

    def ordinary(data):
        head, rest = request_reader().take(data, LIMIT)
        return described(parser.parse(head, b"peer")), rest

    try:
        learning(lambda: ordinary(usual))
    except BadMessage:
        return 0
    found = [(data, *parser.recognize(data, LIMIT, b"peer", b"")) for data in others]
    found = [
        each for each in found if each[1] and each[1].request_id.strip() and len(each[1].request_id) < 32
    ]
    for data, parsed, rest in found:
        assert (described(parsed), rest) == ordinary(data), data
    return len(found)


def count_replies_recognized(seed):
    known, count = reply_templates(), 0
    usual, *others = heads(seed, [b"HTTP/1.1 200 OK", b"HTTP/1.0 404", b"HTTP/1.1 304 (a) *"], [])

    def ordinary(data):
        head, rest = reply_reader().take(data, LIMIT)
        return head, parse_reply(head, PLAIN), rest

    try:
        head, (shape, _, _), _ = ordinary(usual)
    except BadMessage:
        return 0
    learning(lambda: learn_reply(known, head, shape, PLAIN))
    assert known.recognize(usual, LIMIT, traits_for(True, False, False, False))[0] is None
    for data in others:
        shape, parts, rest = known.recognize(data, LIMIT, PLAIN)
        if shape is not None:
            assert (forwarded(shape, parts), rest) == ordinary(data)[1:], data
            count += 1
    return count


@pytest.mark.parametrize("count_recognized", [count_requests_recognized, count_replies_recognized])
def test_it_accepts_and_yields_only_what_the_ordinary_way_does(count_recognized):
    assert sum(map(count_recognized, range(200))) > 5000


def test_one_that_is_no_longer_used_is_dropped():
    known, shape = reply_templates(), parse_reply(b"HTTP/1.1 200 OK", PLAIN)[0]
    for head in (b"HTTP/1.1 200 OK\r\nA: b", b"HTTP/1.1 200 OK\r\nB: b"):
        learning(lambda head=head: learn_reply(known, head, shape, PLAIN))
        assert known.recognize(head + b"\r\n\r\n", LIMIT, PLAIN)[0] is shape
    assert known.recognize(b"HTTP/1.1 200 OK\r\nA: b\r\n\r\n", LIMIT, PLAIN)[0] is None


@pytest.mark.parametrize("origin", ["", "http://far"])
def test_a_steady_caller_is_served_and_refused_like_a_new_one(start, service, origin):
    sidecar = start(f"outbound: {{listen: 0, dependencies: {{far: {{upstream: '{service.url}'}}}}}}")
    service.answer_always(lambda seen: reply(f"{seen.lines[0]} {seen['X-Note']} ".encode() + seen.body))
    caller, ends_at = sidecar.connect(sidecar.outbound_port if origin else None), time.monotonic() + 1

    def sent(number):
        return request(f"POST {origin}/a/{number}", f"X-Note: n{number}", body=b"%d" % number)

    number = 0
    while number < 400 or time.monotonic() < ends_at:  # by then both templates have been learnt
        caller.send(sent(number) + sent(number + 1))
        for each in (number, number + 1):
            assert caller.read_message().body == b"POST /a/%d HTTP/1.1 n%d %d" % (each, each, each)
        number += 2
    assert caller.send(sent(1).replace(b"n1", b"n1\nX-Smuggled: 1")).read_message().status == 400
