"""For each parser: how to make an input, and a check that returns whether the parser accepted it."""

import random
import re
from pathlib import Path

import h11
import hpack

from sidecar.config.errors import ConfigError
from sidecar.core.durations import LONGEST_S
from sidecar.core.message.deadline_headers import KNOWN_FORMATS, DeadlineHeaders
from sidecar.core.message.paths import path_of, segments_of
from sidecar.core.message.syntax import BadMessage
from sidecar.core.routing.keys import Kind, parse_key
from sidecar.core.routing.policy import Policy
from sidecar.core.routing.table import Route, RouteTable
from sidecar.http1.bodies import Chunked
from sidecar.http1.replies import parse_reply, reply_reader
from sidecar.http1.request_shape import PLAIN
from sidecar.http2.compression import Decoder
from sidecar.http2.frames import ConnectionFault
from tests.support.messages import (
    TRICKS,
    Message,
    is_matter_of_taste,
    mutate,
    parse_requests,
    random_reply,
    random_request,
    read_replies,
    read_requests,
    split,
)
from tests.support.settings import make_request, parse
from tests.support.templates import count_replies_recognized, count_requests_recognized

HEAD_END = b"\r\n\r\n"
GET = Message((b"GET", b"/"), [], b"", [])
CONFIGS = [path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("config/*.yaml"))]
PUNCTUATION = [
    *(bytes([byte]) for byte in b"/{}*?:=&%.#<>$ -'\"[]!|\t\n"),
    b"..",
    b"%2e",
    b"%2F",
    b"\xc3\xa9",
]


def _ways_to_split(data: bytes) -> list[list[bytes]]:
    return [[data], *(split(random.Random(len(data) + turn), data) for turn in range(2))]


def check_requests(data: bytes) -> bool:
    """However it is split, the same requests come out, and h11 reads them as we did."""
    (validated, fault), *others = map(parse_requests, _ways_to_split(data))
    for other, other_fault in others:
        assert [request[:3] for request in other] == [request[:3] for request in validated]
        assert bool(other_fault) == bool(fault)
    for method, target, body, forwarded in validated:
        assert not re.search(rb"\r(?!\n)|(?<!\r)\n|\0", forwarded.partition(b"\r\n\r\n")[0])
        seen, complaint = read_requests(forwarded)
        if complaint:
            assert is_matter_of_taste(complaint), complaint
        else:
            assert [(*message.start, message.body) for message in seen] == [(method, target, body)]
    return fault is None


def _relay_reply(pieces: list[bytes]) -> tuple[int, bytes] | None:
    """The status and all that the caller would get, if the reply is whole and valid."""
    heads, body, status, relayed = reply_reader(), None, 0, b""
    try:
        for data in pieces:
            while body is None and data:
                head, data = heads.take(data, 65536)
                if head is not None:
                    shape, head, length = parse_reply(head, PLAIN)
                    relayed += head + b"\r\n\r\n"
                    status, body = shape.status, None if shape.interim else shape.body(length, 65536)
            if body is not None:
                relayed += body.feed(data)[0]
                if body.done:
                    return status, relayed
    except BadMessage:
        return None
    last = None if body is None else body.at_close()
    return None if last is None else (status, relayed + last)


def check_replies(data: bytes) -> bool:
    """However it is split, the caller gets exactly one whole reply, and the same one."""
    results = [_relay_reply(pieces) for pieces in _ways_to_split(data)]
    if results[0] is None:
        assert results == [None] * len(results)
        return False
    try:
        replies = [read_replies(relayed, [GET]) for _, relayed in results]
    except h11.RemoteProtocolError as complaint:
        assert is_matter_of_taste(str(complaint)), complaint
    else:
        assert replies == [replies[0]] * len(replies)
        assert replies[0][0].start == (results[0][0],)
    return True


def check_chunks(data: bytes) -> bool:
    """What is forwarded is a beginning of what came, and nothing is lost after the end."""
    outcomes = []
    for pieces in _ways_to_split(data):
        body, forwarded, rest = Chunked(65536), b"", b""
        try:
            for piece in pieces:
                out, after = (b"", piece) if body.done else body.feed(piece)
                forwarded, rest = forwarded + out, rest + after
        except BadMessage:
            outcomes.append("bad")
        else:
            outcomes.append(body.done and forwarded)
        assert forwarded + rest == data if body.done else data.startswith(forwarded)
    assert outcomes == [outcomes[0]] * len(outcomes), outcomes
    return outcomes[0] != "bad"


def check_deadline(value: bytes) -> bool:
    accepted = False
    for header in KNOWN_FORMATS:
        *budgets_s, _, malformed = DeadlineHeaders().inherit([(header.name.lower(), value)])
        budget_s = min(budgets_s)
        assert 0 <= budget_s <= LONGEST_S or budget_s == float("inf")
        assert malformed or re.fullmatch(rb"[-+]?[0-9.]+[HMSmun]?", value)
        accepted |= not malformed
    return accepted


def check_route_key(key: bytes) -> bool:
    """A key is refused with advice, or matches the path that it describes."""
    try:
        pattern = parse_key(key.decode(errors="surrogateescape"))
    except ValueError as advice:
        assert type(advice) is ValueError
        return False
    request = make_request()
    texts = [
        b"zz" if segment.kind >= Kind.PARAMETER else b"z".join(segment.texts) for segment in pattern.segments
    ]
    path = b"/" + b"/".join(texts)
    request.method, request.target = (
        pattern.method or b"PUT",
        re.sub(rb"[^!-~]", lambda m: b"%%%02X" % m[0][0], path),
    )
    found = RouteTable([(pattern, Route("it", Policy()))], Policy()).match(request)
    assert (
        found.label == "it"
        or pattern.query
        or pattern.headers
        or re.search(rb"%(?![0-9A-F]{2})|%[0-9A-F]{2}", path)
    )
    return True


def check_target(target: bytes) -> bool:
    """The shortcut for paths that are already normal agrees with the long way."""
    segments, path = segments_of(target), path_of(target)
    assert segments == (segments_of(b"/." + path) if path else None)
    assert not {b"", b".", b".."} & set(segments or [])
    return segments is not None


def check_config(data: bytes) -> bool:
    try:
        parse(data)
    except ConfigError as error:
        assert all(re.match(r"s\.yaml:\d+: ", line) and "\n" not in line for line in error.lines), error.lines
        return False
    return True


def _chunks(rng: random.Random) -> bytes:
    return mutate(
        rng, b'5;a="b"\r\nhello\r\n1\r\n\n\r\n' + rng.choice([b"0\r\n\r\n", b"0\r\nT: 1\r\nU: 2\r\n\r\nnext"])
    )


def check_hpack(block: bytes) -> bool:
    """Our decoder never crashes, and reads what the hpack package reads."""
    try:
        expected = hpack.Decoder().decode(block, raw=True)
    except hpack.HPACKError as error:
        expected, complaint = None, str(error)
    try:
        fields = Decoder(65536).decode(block)
    except ConnectionFault:
        assert expected is None or re.search(rb"[\x80-\xff]{4}", block)  # an integer of over 28 bits
        return False
    if expected is None:  # it is stricter about padding, which cannot change a field's meaning
        assert "Huffman" in complaint, complaint
    else:
        assert fields == [(*field, not field.indexable) for field in expected]
    return True


def _head_then_damaged(rng: random.Random) -> bytes:
    ids = b"\r\nX-Request-Id: 1\r\ntraceparent: 00-%032x-%016x-0%d\r\n" % (1, 2, rng.randrange(3))
    request = random_request(rng).wire.replace(b"\r\n", ids, 1)
    head = rng.choice([request, random_reply(rng, GET).wire]).partition(HEAD_END)[0] + HEAD_END
    return head + mutate(rng, head)


def check_templates(data: bytes) -> bool:
    """What is learnt from the first head reads the second as the ordinary way does, or not at all."""
    usual, _, other = data.partition(HEAD_END)
    if data.startswith(b"HTTP/"):
        return count_replies_recognized(usual + HEAD_END, [other]) > 0
    return count_requests_recognized(usual + HEAD_END, [other], traced=len(data) % 2) > 0


def _damaged(samples: list[bytes], tricks: list[bytes]):
    return lambda rng: mutate(rng, rng.choice(samples), tricks)


TARGETS = {
    "requests": (
        lambda rng: mutate(rng, random_request(rng).wire + random_request(rng).wire),
        check_requests,
    ),
    "replies": (lambda rng: mutate(rng, random_reply(rng, GET).wire), check_replies),
    "templates": (_head_then_damaged, check_templates),
    "chunks": (_chunks, check_chunks),
    "hpack": (
        _damaged(
            [
                hpack.Encoder().encode([(":path", "/a"), ("x", "y" * 200), ("x", "")] * 2, huffman=h)
                for h in (0, 1)
            ],
            [bytes([byte]) for byte in b"\x00\x01\x0f\x10\x20\x3f\x40\x7f\x80\x82\xbe\xff"],
        ),
        check_hpack,
    ),
    "deadlines": (
        _damaged([b"250", b"0.5", b"100m", b"9" * 400], [*TRICKS, b".", b"e9", b"S", b"_"]),
        check_deadline,
    ),
    "keys": (
        _damaged([b"GET /orders/{id}.json", b"/a/{b}:c/*", b"POST /?q=1&r X-Op=A", b"/{a}-{b}"], PUNCTUATION),
        check_route_key,
    ),
    "targets": (_damaged([b"/a/b.c/d?e=/f", b"http://h/a/../b", b"/a/%41/"], PUNCTUATION), check_target),
    "configs": (
        _damaged(CONFIGS, [*PUNCTUATION, b"<<: ", b"*bulk", b"&a ", b"null", b"${X}", b"? ", b"- "]),
        check_config,
    ),
}
