"""A head that a template recognizes comes out exactly as it would by the ordinary way."""

import random
import time

import pytest

from sidecar.http1.replies import learn_reply, parse_reply, reply_templates
from sidecar.http1.request_shape import PLAIN
from tests.support.templates import LIMIT, count_replies_recognized, count_requests_recognized, learning
from tests.support.wire import reply, request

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
    b"traceparent": [TRACE + b"0", TRACE + b"1", TRACE + b"2", TRACE + b"0 ", b" no"],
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


def test_a_request_is_accepted_and_read_only_as_the_ordinary_way_would():
    first_lines, count = [b"GET /a?b HTTP/1.1", b"POST /a HTTP/1.0", b"M.X * HTTP/1.1"], 0
    for seed in range(200):
        usual, *others = heads(seed, first_lines, [b"Host: a", b"X-Request-Id: 1"])
        count += count_requests_recognized(usual, others, traced=seed % 2)
    assert count > 5000


def test_sampled_requests_have_a_template_of_their_own():
    plain, sampled = (
        b"GET / HTTP/1.1\r\nHost: a\r\nX-Request-Id: 1\r\ntraceparent:%s%d\r\n\r\n" % (TRACE, flag)
        for flag in (0, 1)
    )
    for usual, other in ((plain, sampled), (sampled, plain)):
        assert count_requests_recognized(usual, [usual], traced=True) == 1
        assert count_requests_recognized(usual, [other], traced=True) == 0


def test_a_reply_is_accepted_and_read_only_as_the_ordinary_way_would():
    first_lines, count = [b"HTTP/1.1 200 OK", b"HTTP/1.0 404", b"HTTP/1.1 304 (a) *"], 0
    for seed in range(200):
        usual, *others = heads(seed, first_lines, [])
        count += count_replies_recognized(usual, others)
    assert count > 5000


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
