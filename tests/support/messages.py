"""Random HTTP messages, damage for them, and two readers to compare: h11 and ours."""

import re
from typing import NamedTuple

import h11

from sidecar.core.lifecycle.edits import HeaderEdits
from sidecar.core.message.syntax import BadMessage
from sidecar.core.network import Address, Endpoint, Upstream
from sidecar.http1.bodies import Chunked, Sized
from sidecar.http1.layout import CHUNKED
from sidecar.http1.requests import RequestParser, request_reader
from tests.support.lives import Life
from tests.support.settings import make_cluster, make_request

OBSERVED = make_cluster("mode: observe", [])
AS_IT_CAME = Life(OBSERVED, make_request(), 0.0).send(0.0)

# The proxy may add, change or remove these. All others must pass as they came.
NOT_COMPARED = {
    *(b"connection", b"keep-alive", b"te", b"transfer-encoding", b"content-length"),
    *(b"x-request-id", b"x-forwarded-for", b"x-deadline-ms"),
}
FIELDS = [
    *(
        b"Accept: */*",
        b"x_odd.Name:caf\xe9",
        b"Empty:",
        b"Cookie: a=1;  b=2 \t",
        b"Hosting: Content-Length: 9",
    ),
    *(
        b"Connection: keep-alive",
        b"Keep-Alive: timeout=5",
        b"X-Request-Id: mine",
        b"x-forwarded-for: 192.0.2.9",
    ),
    *(b"X-Deadline-Ms: 20000", b"TE: trailers", b"Content-Lengthy: 1", b"Content-Type: text/plain"),
]
TRICKS = [
    *(
        b"\r",
        b"\n",
        b"\r\n",
        b"\r\n\r\n",
        b"\n\n",
        b" ",
        b"\t",
        b"\0",
        b"\x0b",
        b"\xff",
        b":",
        b",",
        b";",
        b'"',
        b"0",
    ),
    *(
        b"\r\nContent-Length: 3",
        b"\r\nTransfer-Encoding: chunked",
        b"\r\nContent-Length: 0",
        b"0\r\n\r\n",
        b"f",
    ),
    *(
        b"\r\nConnection: content-length",
        b"\r\nConnection: close",
        b"HTTP/1.0",
        b"HTTP/1.1 304 \r\n",
        b"-",
        b"+",
    ),
]


class Message(NamedTuple):
    start: tuple  # method and target, or status
    fields: list
    body: bytes
    trailers: list


class Sample(NamedTuple):
    message: Message
    wire: bytes
    closes: bool = False


def compared(fields):
    return [(name, value.strip(b" \t")) for name, value in fields if name.lower() not in NOT_COMPARED]


def _sample(rng, start, start_line, fields, framing, bodiless=False):
    body = b"".join(rng.choices([*TRICKS, b"GET /x HTTP/1.1\r\n", b"x" * 3000], k=rng.choice([0, 1, 20])))
    fields, wire_body, trailers = [*fields, *rng.choices(FIELDS, k=rng.randrange(6))], body, []
    if framing == "sized":
        fields.append(rng.choice([b"Content-Length: %d", b"content-length:0%d "]) % len(body))
    elif framing == "chunked":
        fields.append(rng.choice([b"Transfer-Encoding: chunked", b"TRANSFER-ENCODING:Chunked"]))
        sizes = [b"%x", b"%X", b"00%x", b"%x;name", b'%x;a=b;c="d\\"; e"']
        chunks = [rng.choice(sizes) % len(piece) + b"\r\n" + piece + b"\r\n" for piece in split(rng, body)]
        trailers = rng.choice([[], [(b"X-Sum", b"1")]])
        wire_body = b"".join([*chunks, b"0\r\n", *(b"%s: %s\r\n" % trailer for trailer in trailers), b"\r\n"])
    if bodiless or framing == "none":
        body, wire_body, trailers = b"", b"", []
    rng.shuffle(fields)
    message = Message(start, compared(field.split(b":", 1) for field in fields), body, trailers)
    return Sample(message, b"\r\n".join([start_line, *fields, b"", wire_body]), closes=framing == "close")


def random_request(rng):
    start = rng.choice([b"GET", b"HEAD", b"POST", b"BAN"]), b"/%x//%%2f?q" % rng.getrandbits(64)
    return _sample(
        rng, start, b"%s %s HTTP/1.1" % start, [b"Host: h"], rng.choice(["none", "sized", "chunked"])
    )


def random_reply(rng, request):
    status = rng.choice([200, 200, 200, 404, 204, 304])
    bodiless = status in (204, 304) or request.start[0] == b"HEAD"
    framing = rng.choice(["sized", "chunked", "close"])
    sample = _sample(rng, (status,), b"HTTP/1.1 %d Fine" % status, [], framing, bodiless)
    interim = rng.choice([b"", b"", b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"])
    return sample._replace(wire=interim + sample.wire, closes=sample.closes and not bodiless)


def split(rng, data):
    pieces, most = [], rng.choice([1, 3, 40, 30_000]) if len(data) < 1000 else rng.choice([200, 30_000])
    position = 0
    while position < len(data):
        size = rng.randint(1, most)
        pieces.append(data[position : position + size])
        position += size
    return pieces


def mutate(rng, data, tricks=TRICKS):
    for _ in range(rng.choice([1, 1, 2, 4])):
        edges = [edge.start() for edge in re.finditer(rb"[\r\n: ]", data)]
        at = rng.choice(edges) if edges and rng.random() < 0.7 else rng.randint(0, len(data))
        inserted = rng.choice([b"", rng.choice(tricks), rng.choice(tricks), rng.randbytes(1)])
        data = data[:at] + inserted + data[at + rng.choice([0, 0, 1, 2, 9]) :]
    return data


def _read_one(connection):
    """None if the stream ends first."""
    body = b""
    while (event := connection.next_event()) not in (h11.NEED_DATA, h11.PAUSED, h11.ConnectionClosed()):
        if isinstance(event, h11.Request | h11.Response):
            start = (event.method, event.target) if isinstance(event, h11.Request) else (event.status_code,)
            fields = compared(event.headers.raw_items())
        elif isinstance(event, h11.Data):
            body += event.data
        elif isinstance(event, h11.EndOfMessage):
            return Message(start, fields, body, list(event.headers.raw_items()))
    return None


def read_requests(stream):
    """By h11: the whole requests, and what it found wrong after them."""
    requests = []
    while stream:
        connection = h11.Connection(h11.SERVER, 1 << 20)
        connection.receive_data(stream)
        try:
            message = _read_one(connection)
        except h11.RemoteProtocolError as fault:
            return requests, str(fault)
        if message is None:
            break
        requests.append(message)
        stream = connection.trailing_data[0]
    return requests, None


def read_replies(stream, requests):
    """By h11. There must be exactly one for each request."""
    replies = []
    for request in requests:
        connection = h11.Connection(h11.CLIENT)
        connection.send(h11.Request(method=request.start[0], target="/", headers=[("Host", "h")]))
        connection.receive_data(stream)
        replies.append(_read_one(connection))
        stream = connection.trailing_data[0]
    assert stream == b""
    return replies


def is_matter_of_taste(fault):
    """h11 refuses these, and other services take them. None leaves the end of a message in doubt."""
    return re.search(
        r"Missing mandatory Host|Only Transfer-Encoding: chunked|multiple Transfer-Encoding"
        r"|illegal request line: .*\\x[89a-f]|illegal (header|status) line: .*\\x0[bc]"
        r"|illegal chunk header: .*( |\\t)",
        fault,
    )


def parse_requests(pieces):
    """By our parsers: each whole request as (method, target, body, what is forwarded), and the fault."""
    edits = HeaderEdits(OBSERVED, Upstream(endpoint=Endpoint(Address("h", 80))), False, False)
    parser, heads = RequestParser(edits), request_reader()
    validated, body = [], None
    try:
        for data in pieces:
            while data:
                if body is None:
                    head, data = heads.take(data, 65536)
                    if head is None:
                        break
                    request = parser.parse(head, b"192.0.2.1")
                    forwarded = b""
                    body = Chunked(65536) if request.length == CHUNKED else Sized(request.length)
                out, data = body.feed(data)
                forwarded += out
                if body.done:
                    content = (
                        Chunked(65536, unwrap=True).feed(forwarded)[0]
                        if request.length == CHUNKED
                        else forwarded
                    )
                    validated.append(
                        (request.method, request.target, content, request.head(AS_IT_CAME) + forwarded)
                    )
                    body = None
    except BadMessage as fault:
        return validated, fault
    return validated, None
