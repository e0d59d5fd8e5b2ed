"""What worked without the sidecar works with it."""

import gzip
import re

import pytest

from tests.support.wire import Message, in_background, reply, request

ADDED = ("X-Forwarded-For", "X-Request-Id", "X-Deadline-Ms")
CHUNKED = "Transfer-Encoding: chunked"


def own_lines(message):
    return [line for line in message.lines if not line.startswith(ADDED)]


def round_trip(pair, sent, answer=None):
    """Return the caller's wire, with the answer waiting on it, and the service's."""
    sidecar, service = pair
    caller = sidecar.send(sent)
    return caller, service.take().send(answer or reply())


def assert_served_on_a_new_connection(pair, caller):
    caller.send(request())
    pair[1].take().send(reply(b"fresh"))
    assert caller.read_message().body == b"fresh"


def assert_in_step(caller, upstream):
    caller.send(request("GET /next"))
    assert upstream.read_message().lines[0] == "GET /next HTTP/1.1"
    upstream.send(reply(b"next"))
    assert caller.read_message().body == b"next"


@pytest.mark.parametrize(
    "line",
    [
        *("GET /a/%2F/b", "GET /a//b/../c/.", "GET /?q=a%20b+c", "GET /?", "GET /%zz%", "GET /a;b=c#d"),
        *("GET /?q=\xc3\xa9", "GET /\xff", 'GET /{"a"}|^`<>\\', "GET http://elsewhere.test/a", "OPTIONS *"),
        *("BAN /", "get /", "M-SEARCH *", "GET /" + "x" * 30_000),
    ],
    ids=lambda line: ascii(line[:30]),
)
def test_the_request_line_is_forwarded_byte_for_byte(pair, line):
    caller, upstream = round_trip(pair, request(line))
    assert upstream.request.lines[0] == f"{line} HTTP/1.1"
    assert caller.read_message().status == 200


def test_fields_keep_their_case_order_repeats_and_bytes(pair):
    fields = [
        "Set-Cookie: a=1",
        "X-MyHeader:v",
        "my_header:   caf\xe9 \t",
        "set-cookie: b=2",
        "Empty:",
        "Odd: \x01\x7f",
    ]
    fields += [
        "Content-Encoding: gzip",
        "Connection-Id: 1",
        "TEapot: 2",
        "Proxy-Authorization: x",
        "Big: " + "c" * 9000,
    ]
    body = gzip.compress(b"hello")
    sent, answer = request("POST /", *fields, body=body), reply(body, *fields, status="299 Tr\xe8s Bien")
    caller, upstream = round_trip(pair, sent, answer)
    assert own_lines(upstream.request) == Message(sent[: -len(body)]).lines
    assert [line.partition(":")[0] for line in upstream.request.lines[-3:]] == list(ADDED)
    assert upstream.request.body == body
    assert caller.read(len(answer)) == answer


def test_only_hop_by_hop_fields_are_removed(pair):
    hop = [
        "Connection: X-Hop, keep-alive",
        "x-hop: 1",
        "Keep-Alive: timeout=5",
        "Proxy-Connection: keep-alive",
    ]
    hop += ["connection: Other", "Other: 2", "Upgrade: unasked"]
    caller, upstream = round_trip(
        pair, request("GET /", *hop, "TE: gzip", "Kept: 1"), reply(b"ok", *hop, "Kept: 2")
    )
    assert own_lines(upstream.request) == ["GET / HTTP/1.1", "Host: test", "Kept: 1"]
    assert caller.read_message().lines == ["HTTP/1.1 200 OK", "Kept: 2", "Content-Length: 2"]


def test_connection_cannot_remove_the_framing_or_the_deadline(pair):
    sent = request(
        "POST /", "Connection: Content-Length, Host, X-Deadline-Ms", "X-Deadline-Ms: 9000", body=b"abc"
    )
    _, upstream = round_trip(pair, sent)
    assert (upstream.request.body, upstream.request["Host"]) == (b"abc", "test")
    assert int(upstream.request["X-Deadline-Ms"]) <= 8990


@pytest.mark.parametrize(
    ("fields", "forwarded_for", "request_id"),
    [
        ([], ["127.0.0.1"], "[0-9a-f]{32}"),
        (["x-forwarded-for: a", "x-request-id: mine"], ["a, 127.0.0.1"], "mine"),
        (["X-Forwarded-For: a", "X-Forwarded-For: b "], ["a", "b, 127.0.0.1"], "[0-9a-f]{32}"),
        (["X-Forwarded-For:", "X-Request-Id:"], ["127.0.0.1"], "[0-9a-f]{32}"),
    ],
)
def test_the_peer_is_appended_and_the_id_is_kept_or_made(pair, fields, forwarded_for, request_id):
    _, upstream = round_trip(pair, request("GET /", *fields))
    assert upstream.request.all("X-Forwarded-For") == forwarded_for
    assert re.fullmatch(request_id, upstream.request["X-Request-Id"])


def padded(message, head_bytes):
    return message.replace(b"Pad: ", b"Pad: " + b"p" * (head_bytes - message.index(b"\r\n\r\n") - 4))


def test_heads_pass_up_to_64_kib(pair):
    answer = padded(reply(b"ok", "Pad: "), 65536)
    caller, _ = round_trip(pair, padded(request("GET /", "Pad: "), 65536), answer)
    assert caller.read(len(answer)) == answer


def test_larger_heads_are_refused_with_the_cause(pair):
    assert pair[0].send(padded(request("GET /", "Pad: "), 65537)).read_message().failure == (
        431,
        "bad_request",
    )
    caller, _ = round_trip(pair, request(), padded(reply(b"ok", "Pad: "), 65537))
    refusal = caller.read_message()
    assert refusal.failure == (502, "bad_response")
    assert "larger than 65536 bytes" in refusal.json["detail"]


@pytest.mark.parametrize(
    "answer",
    [
        reply(b"hello"),
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3;x\r\nllo\r\n0\r\nT: 1\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\nhello",
    ],
)
def test_an_http_10_caller_gets_framing_that_it_understands(pair, answer):
    caller, upstream = round_trip(pair, b"GET / HTTP/1.0\r\n\r\n", answer)
    upstream.close()
    head = caller.read_head()
    assert own_lines(upstream.request) == ["GET / HTTP/1.1", f"Host: 127.0.0.1:{pair[1].port}"]
    assert (head.status, head.all("Transfer-Encoding"), head["Connection"]) == (200, [], "close")
    assert caller.read_to_end() == b"hello"


def test_an_http_10_caller_may_keep_its_connection(pair):
    caller, upstream = round_trip(pair, b"GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n")
    assert caller.read_message()["Connection"] == "keep-alive"
    assert_in_step(caller, upstream)


def test_an_http_10_service_does_not_cost_the_caller_its_connection(pair):
    caller, upstream = round_trip(pair, request(), b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok")
    assert caller.read_message().lines == ["HTTP/1.1 200 OK", "Content-Length: 2"]
    assert upstream.is_closed()
    caller.send(request())
    pair[1].take().send(b"HTTP/1.0 200 OK\r\n\r\nto the end").close()
    assert caller.read_message().body == b"to the end"
    assert_served_on_a_new_connection(pair, caller)


@pytest.mark.parametrize(
    "sent",
    [
        b"POST / HTTP/1.1\nHost: test\nContent-Length: 2\n\nhi",
        b"\r\n\r\nPOST / HTTP/1.1\r\nHost: test\r\nContent-Length: 2\r\n\r\nhi\r\n",
        b"POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 2\r\ncontent-length: 2, 2\r\n\r\nhi",
    ],
)
def test_sloppy_requests_that_mean_one_thing_are_served(pair, sent):
    caller, upstream = round_trip(pair, sent)
    assert own_lines(upstream.request) == ["POST / HTTP/1.1", "Host: test", "Content-Length: 2"]
    assert (upstream.request.body, caller.read_message().status) == (b"hi", 200)
    assert_in_step(caller, upstream)


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200\r\nA: b c\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\nA: b c\nContent-Length: 2\n\nok",
        b"HTTP/1.1 200 OK\r\nA : b\r\n\tc\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\nok",
    ],
)
def test_sloppy_replies_are_mended(pair, answer):
    message = round_trip(pair, request(), answer)[0].read_message()
    assert (message.status, message.lines[1:], message.body) == (200, ["A: b c", "Content-Length: 2"], b"ok")


@pytest.mark.parametrize(
    ("method", "status", "framing", "kept"),
    [
        ("HEAD", "200 OK", "Content-Length: 5", True),
        ("HEAD", "200 OK", CHUNKED, True),
        ("GET", "304 Not Modified", "Content-Length: 5", True),
        ("GET", "204 No Content", "Content-Length: 5", False),
        ("GET", "204 No Content", CHUNKED, False),
    ],
)
def test_a_reply_with_no_body_ends_at_its_head_and_a_doubtful_connection_goes(
    pair, method, status, framing, kept
):
    caller, upstream = round_trip(
        pair, request(f"{method} /"), f"HTTP/1.1 {status}\r\n{framing}\r\n\r\n".encode()
    )
    assert caller.read_head().lines == [f"HTTP/1.1 {status}", *[framing] * kept]
    assert upstream.is_closed()
    assert_served_on_a_new_connection(pair, caller)


@pytest.mark.parametrize(
    "answer", [b"HTTP/1.1 204 No Content\r\n\r\n", reply(b""), reply(b"", status="304 Same")]
)
def test_an_honest_empty_reply_keeps_the_connection(pair, answer):
    caller, upstream = round_trip(pair, request(), answer)
    assert caller.read_head().head == answer
    assert_in_step(caller, upstream)


@pytest.mark.parametrize("together", [True, False])
def test_bytes_after_a_reply_reach_nobody(pair, together):
    caller, upstream = round_trip(pair, request(), reply() + reply(b"stray") * together)
    assert caller.read_message().body == b"ok"
    if not together:
        upstream.send(reply(b"stray"))
    assert upstream.is_closed()
    assert_served_on_a_new_connection(pair, caller)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_a_reply_ended_by_close_all_reaches_a_slow_reader(pair, version):
    body = bytes(range(256)) * 48_000
    caller, upstream = round_trip(
        pair, f"GET / HTTP/{version}\r\nHost: t\r\n\r\n".encode(), b"HTTP/1.1 200 OK\r\n\r\n"
    )
    sending = in_background(lambda: upstream.send(body).close())
    assert pair[1].is_left_alone()  # meanwhile, the caller reads nothing
    message = caller.read_message()
    assert (message.body or caller.read_to_end()) == body
    sending.result()


AMBIGUOUS = [
    f"Content-Length: 3\r\n{CHUNKED}\r\n\r\n0\r\n\r\n",
    f"{CHUNKED}\r\nContent-Length: 3\r\n\r\n0\r\n\r\n",
    "Content-Length: 3\r\nContent-Length: 4\r\n\r\nabcd",
    *(
        f"Content-Length: {length}\r\n\r\nabc"
        for length in ["3, 4", "+3", "-1", "0x3", "", "9" * 25, "0" * 5000 + "3"]
    ),
    "Transfer-Encoding: chunked, chunked\r\n\r\n0\r\n\r\n",
    *(
        f"{CHUNKED}\r\n\r\n{size}\r\nabc\r\n0\r\n\r\n"
        for size in ["zz", "-3", "0x3", " 3", "2", "3\n", '3;a="\r\n"']
    ),
    f"{CHUNKED}\r\n\r\n{'f' * 17}\r\n",
    f"{CHUNKED}\r\n\r\n0\r\nContent-Length: 5\r\n\r\n",
    f"{CHUNKED}\r\n\r\n0\r\nno colon\r\n\r\n",
    "A: nul\0\r\n\r\n",
    "A: b\rContent-Length: 3\r\n\r\n",
]
BAD_ONLY_IN_REQUESTS = [
    *(f"Transfer-Encoding: {coding}\r\n\r\n0\r\n\r\n" for coding in ["gzip", "chunked, gzip", "\x0bchunked"]),
    "Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
    "A: b\r\n folded\r\n\r\n",
    "A: b\nContent-Length: 3\r\n\r\n",
    "A: b\r\n\nGET / HTTP/1.1\r\n\r\n",
    "Host: another\r\n\r\n",
]


@pytest.mark.parametrize("rest", AMBIGUOUS + BAD_ONLY_IN_REQUESTS, ids=lambda rest: ascii(rest[:50]))
def test_an_ambiguous_request_is_refused_and_its_connection_closed(pair, rest):
    caller = pair[0].send(f"POST / HTTP/1.1\r\nHost: test\r\n{rest}".encode() + request("GET /smuggled"))
    refusal = caller.read_message()
    assert (*refusal.failure, refusal.json["outcome"]) == (400, "bad_request", "not_sent")
    assert caller.is_closed()


@pytest.mark.parametrize(
    "sent",
    [
        b"\x16\x03\x01\x02",
        b"GET /\r\n",
        b"PRI * HTTP/3.0\r\n\r\nSM\r\n\r\n",
        b"GET /a b HTTP/1.1\r\n\r\n",
        b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    ],
)
def test_what_is_not_http_1_is_told_so_at_once(pair, sent):
    assert pair[0].send(sent).read_message().failure == (400, "bad_request")


def test_a_bad_chunk_after_the_head_has_gone_never_reaches_the_service(pair):
    caller = pair[0].send(request("POST /", CHUNKED) + b"1\r\na\r\n")
    upstream = pair[1].accept()
    upstream.read_until(b"1\r\na\r\n")
    assert caller.send(b"zz\r\n").read_message().failure == (400, "bad_request")
    assert upstream.is_closed()


@pytest.mark.parametrize(
    "answer",
    [f"HTTP/1.1 200 OK\r\n{rest}" for rest in AMBIGUOUS]
    + [
        "SSH-2.0-OpenSSH\r\n",
        "\x15\x03\x01",
        "HTTP/1.1 20 OK\r\n\r\n",
        "HTTP/1.1 101 Unasked\r\nUpgrade: x\r\n\r\n",
    ],
    ids=lambda answer: ascii(answer[:60]),
)
def test_an_ambiguous_reply_is_a_502_and_its_connection_closed(pair, answer):
    caller, upstream = round_trip(pair, request(), answer.encode())
    assert caller.read_message().failure == (502, "bad_response")
    assert upstream.is_closed()


def test_one_byte_at_a_time_with_extensions_and_trailers(pair):
    body = b'3;a="b;\\""\r\nabc\r\nA \r\n0123456789\r\n000\r\nX-Sum: 1\r\n\r\n'
    caller = pair[0].connect()
    caller.drip(request("POST /", CHUNKED, "TE: trailers, gzip") + body)
    upstream = pair[1].accept()
    assert upstream.read_head()["TE"] == "trailers"
    assert upstream.read(len(body)) == body
    answer = f"HTTP/1.1 200 OK\r\nTrailer: X-Sum\r\n{CHUNKED}\r\n\r\n".encode() + body
    upstream.drip(answer)
    assert caller.read(len(answer)) == answer
    assert_in_step(caller, upstream)


def test_a_thousand_pipelined_posts_are_answered_in_order(start, service):
    service.answer_always(lambda asked: reply(asked.body))
    caller = start().connect()
    bodies = [b"%d" % number * 100 for number in range(1000)]
    in_background(caller.send, b"".join(request("POST /", body=body) for body in bodies))
    assert [caller.read_message().body for _ in bodies] == bodies


def test_thousands_of_pipelined_refusals_do_not_recurse(pair):
    caller = pair[0].connect()
    in_background(caller.send, request("GET /", "X-Deadline-Ms: 0") * 3000)
    assert {caller.read_message().failure for _ in range(3000)} == {(504, "deadline_expired")}


def test_interim_replies_are_relayed(pair):
    caller = pair[0].send(request("POST /", "Expect: 100-continue", "Content-Length: 2"))
    upstream = pair[1].accept()
    assert upstream.read_head()["Expect"] == "100-continue"
    assert caller.is_silent()
    upstream.send(b"HTTP/1.1 100 Continue\r\n\r\n")
    assert caller.read_head().status == 100
    caller.send(b"hi")
    assert upstream.read(2) == b"hi"
    upstream.send(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" * 2 + reply())
    assert [caller.read_message().lines[1] for _ in range(3)] == [
        "Link: </a>",
        "Link: </a>",
        "Content-Length: 2",
    ]
    assert_in_step(caller, upstream)


@pytest.mark.parametrize("status", ["307 Elsewhere", "200 Already Have It"])
def test_a_final_answer_to_expect_ends_both_connections(pair, status):
    caller = pair[0].send(request("POST /", "Expect: 100-continue", "Content-Length: 2"))
    upstream = pair[1].accept()
    upstream.read_head()
    upstream.send(reply(b"", status=status))
    assert caller.read_message().lines == [f"HTTP/1.1 {status}", "Content-Length: 0", "Connection: close"]
    assert caller.is_closed()
    assert upstream.is_closed()


@pytest.mark.parametrize("answer", [reply(b"too big", status="413 No"), b"HTTP/1.0 413 No\r\n\r\ntoo big"])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_early_413_reaches_a_caller_that_reads_only_after_writing(start, make_service, scheme, answer):
    service, config = make_service(scheme)
    sidecar = start(config, service.url)

    def refuse():
        upstream = service.accept()
        upstream.read_head()
        upstream.send(answer).close()

    for _ in range(15):
        refusing = in_background(refuse)
        message = sidecar.ask("POST /", body=b"x" * 8_000_000)
        assert (message.status, message.body) == (413, b"too big")
        refusing.result()


def test_an_early_success_does_not_lose_the_rest_of_the_upload(pair):
    caller = pair[0].send(request("POST /", "Content-Length: 4") + b"ab")
    upstream = pair[1].accept()
    upstream.read_head()
    upstream.send(reply(status="202 Accepted"))
    assert caller.read_message().status == 202
    caller.send(b"cd")
    assert upstream.read_to_end() == b"abcd"
    assert_served_on_a_new_connection(pair, caller)


def test_both_bodies_stream_at_once(pair):
    caller = pair[0].send(request("POST /", CHUNKED))
    upstream = pair[1].accept()
    upstream.read_head()
    upstream.send(f"HTTP/1.1 200 OK\r\n{CHUNKED}\r\n\r\n".encode())
    caller.read_head()
    for chunk in [b"1\r\na\r\n", b"1\r\nb\r\n", b"0\r\n\r\n"]:
        caller.send(chunk)
        upstream.send(upstream.read(len(chunk)))
        assert caller.read(len(chunk)) == chunk


def test_an_h2c_offer_is_removed_and_the_body_kept(pair):
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA"]
    caller, upstream = round_trip(pair, request("POST /", *offer, body=b"hi"))
    assert own_lines(upstream.request) == ["POST / HTTP/1.1", "Host: test", "Content-Length: 2"]
    assert (upstream.request.body, len(upstream.request.all("X-Deadline-Ms"))) == (b"hi", 1)
    assert caller.read_message().status == 200
    assert_in_step(caller, upstream)


def test_a_declined_upgrade_opens_no_tunnel(pair):
    offer = request("GET /", "Connection: upgrade", "Upgrade: h2c, websocket")
    caller, upstream = round_trip(
        pair, offer + request("GET /after"), reply(b"", "Upgrade: TLS/1.3", status="426 No")
    )
    assert upstream.request["Upgrade"] == "websocket"
    assert caller.read_message()["Upgrade"] == "TLS/1.3"
    assert upstream.read_message().all("X-Deadline-Ms")
    upstream.send(reply())
    assert caller.read_message().body == b"ok"


def test_a_connection_that_was_authenticated_serves_no_other_caller(pair):
    sidecar, service = pair
    alice, alices = round_trip(pair, request("GET /", "Authorization: NTLM TlRMTVNT"))
    alice.read_message()
    assert_served_on_a_new_connection(pair, sidecar.connect())
    assert_in_step(alice, alices)
    alice.close()
    assert alices.is_closed()
    assert service.is_left_alone()
