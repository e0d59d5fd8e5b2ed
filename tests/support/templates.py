"""Learns a template from a usual head, and holds what it makes of others to the ordinary way."""

from sidecar.core.lifecycle.edits import HeaderEdits
from sidecar.core.message.syntax import BadMessage
from sidecar.core.network import Address, Endpoint, Upstream
from sidecar.http1 import templates
from sidecar.http1.replies import forwarded, learn_reply, parse_reply, reply_reader, reply_templates
from sidecar.http1.request_shape import PLAIN, traits_for
from sidecar.http1.requests import RequestParser, request_reader
from tests.support.messages import AS_IT_CAME, OBSERVED

LIMIT = 1000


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


def count_requests_recognized(usual, others, traced):
    edits = HeaderEdits(OBSERVED, Upstream(endpoint=Endpoint(Address("h", 80))), False, False)
    if traced:
        edits.traced = edits.ignores_unsampled = True
        edits.names += (b"traceparent", b"tracestate")
    parser = RequestParser(edits)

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


def count_replies_recognized(usual, others):
    known, count = reply_templates(), 0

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
