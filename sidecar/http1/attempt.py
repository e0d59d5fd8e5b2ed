"""Writes one request on an upstream's connection, and reads its reply.

The connection is used again only if both messages ended exactly where they said they would.
"""

import sys
from functools import partial
from time import monotonic
from typing import Final

from sidecar.core.lifecycle.edits import AttemptEdits
from sidecar.core.message.request import Head
from sidecar.core.message.syntax import BadMessage, HeadTooLarge
from sidecar.core.overload.place import Place
from sidecar.downstream.hold import Hold
from sidecar.downstream.relay import Relay
from sidecar.http1.bodies import Body
from sidecar.http1.layout import WholeHead
from sidecar.http1.pool import ConnectionUser, Http1Connection
from sidecar.http1.replies import forwarded, learn_reply, parse_reply
from sidecar.http1.reply_shape import ReplyShape
from sidecar.http1.requests import Http1Request
from sidecar.http1.slow_head import SlowHead
from sidecar.net.egress import PROXY_AUTHENTICATION_REQUIRED, in_proxy_form, refusal_text
from sidecar.net.transport import Transport
from sidecar.pki.wording import in_words
from sidecar.upstream.attempt import REPLIED, REPLYING, SENT, Break

TUNNEL_IS_OPEN: Final = b"HTTP/1.1 200 Connection established\r\n\r\n"


class ReplyReceiver(Relay):
    """Where the bytes of a reply go."""

    def pass_interim(self, head: bytes, now: float) -> None:
        raise NotImplementedError

    def pass_head_lines(self, lines: bytes, status: int, now: float) -> None:
        raise NotImplementedError

    def pass_head(
        self, shape: ReplyShape, head: bytes, length: int, body: bytes, whole: bool, now: float
    ) -> None:
        raise NotImplementedError

    def pass_body(self, data: bytes, whole: bool, now: float) -> None:
        raise NotImplementedError


class Http1Attempt(ConnectionUser):
    # Most attempts never change these, so they do not pay for setting them.
    _body: Body | None = None  # of a reply that did not come whole with its head
    _hold: Hold | None = None  # of a head that has come only in part
    _slow_head: SlowHead | None = None
    _request_ended = False
    _reusable = True
    _takes_more = True
    _reply_head = b""

    def __init__(
        self, relay: ReplyReceiver, place: Place, request: Http1Request, head_limit: int, our_tunnel: bool
    ) -> None:
        super().__init__(relay, place)
        self._relay: ReplyReceiver | None = relay
        self._request = request
        self._head_limit = head_limit
        self._our_tunnel = our_tunnel

    # The request

    def write_head(
        self, connection: Transport, edits: AttemptEdits, body: bytes, ended: bool, now: float
    ) -> None:
        assert isinstance(connection, Http1Connection)
        self._connection, self._request_ended = connection, ended
        connection.user = self
        if self._our_tunnel:
            connection.written = True
            self.received(TUNNEL_IS_OPEN, now)
        else:
            head, pool = self._request.head(edits), connection.pool
            if pool.proxy is not None:
                head = in_proxy_form(head, pool.origin, pool.proxy)
            connection.send(head + body if body else head)

    def write_body(self, data: bytes, ended: bool) -> None:
        self._request_ended = ended
        self._connection.send(data)

    def half_close(self) -> bool:
        self._reusable = False
        if self._connection.tls is None:
            self._connection.end_writing()
        return self._connection.tls is None

    def request_backlog(self) -> int:
        return self._connection.backlog_bytes() if self._takes_more else -1

    def throttle(self, reply_backlog: int) -> None:
        self._connection.read(not reply_backlog)

    def flow_changed(self) -> None:
        if self._relay is not None:
            self._relay.update_backpressure(monotonic())

    # The reply

    def reply_head(self) -> Head:
        return WholeHead(self._reply_head)

    def received(self, data: bytes, now: float) -> None:
        listener = self.listener  # by the time that it raises, this attempt may have been closed
        try:
            self._take(data, now)
        except Exception as error:
            listener.crashed(error)

    def _take(self, data: bytes, now: float) -> None:
        try:
            if self.state == SENT:
                self._take_heads(data, now)
            elif self.state == REPLYING and self._body is not None:
                data, surplus = self._body.feed(data)
                self._reusable = self._reusable and not surplus
                self._pass_body(data, self._body.done, now)
        except BadMessage as fault:
            self.broke(Break.OVERSIZED if isinstance(fault, HeadTooLarge) else Break.GARBLED, now, str(fault))

    def _take_heads(self, data: bytes, now: float) -> None:
        if not self._connection.written:  # these bytes were on their way before the request was
            self.broke(Break.UNSENT, now)
            return
        self.heard = True
        templates, traits = self._connection.pool.templates, self._request.shape.traits
        while self.state == SENT:
            known, parts, rest = templates.recognize(data, self._head_limit, traits)
            if isinstance(known, ReplyShape) and self._connection.heads.partial is None:
                data = rest
                shape, head, length = forwarded(known, parts)
            else:
                sent, data = self._next_head(data, now)
                if sent is None:
                    return
                shape, head, length = parse_reply(sent, traits)
                learn_reply(templates, sent, shape, traits)
            proxy = self._connection.pool.proxy
            if proxy is not None and shape.status == PROXY_AUTHENTICATION_REQUIRED:  # its challenge is for us
                self.broke(Break.BARRED, now, refusal_text(proxy, shape.status))
                return
            self.tunnel, self._reply_head = shape.tunnel, head
            self.got_head(shape.status, shape.open_ended, now)
            if not shape.interim:
                self._begin_body(shape, head, length, data, now)
            elif self._relay is not None:
                self._relay.pass_interim(head, now)

    def _next_head(self, data: bytes, now: float) -> tuple[bytes | None, bytes]:
        heads = self._connection.heads
        if self._relay is None:
            # Nobody will read this head, so its size is no fault: ClickHouse reports progress in it.
            head, data = heads.take(data, sys.maxsize)
            heads.shrink(self._head_limit)
            return head, data
        if self._slow_head is None:
            head, data = heads.take(data, self._head_limit)
        else:
            head, data = self._slow_head.take(data)
        if head is not None:
            self._end_hold()
        elif self._slow_head is not None:
            self._relay.pass_head_lines(self._slow_head.whole_lines(), self._slow_head.status, now)
        elif self._hold is not None:
            self._hold.more_came(now, self._release_head)
        elif heads.partial is not None:
            self._hold = Hold(now)
        return head, data

    def _release_head(self) -> None:
        self.listener.on_interim(self, 0, monotonic())
        self._slow_head = SlowHead(self._connection.heads, self._request.shape.traits, self._head_limit)
        self.received(b"", monotonic())

    def _end_hold(self) -> None:
        if self._hold is not None:
            self._hold.end()
            self._hold = self._slow_head = None

    def _begin_body(self, shape: ReplyShape, head: bytes, length: int, data: bytes, now: float) -> None:
        self._reusable = self._reusable and shape.reusable and self._request_ended
        whole = length == len(data)
        if not whole and self.state == REPLYING:
            self._body = body = shape.body(length, self._head_limit)
            data, surplus = body.feed(data)
            self._reusable, whole = self._reusable and not surplus, body.done
        if whole:
            self.got_end(now)
        if self._relay is None:
            return
        if self.is_set_aside:
            self.keep(partial(self._relay.pass_head, shape, head, length, data, whole), len(data), now)
        else:
            self._relay.pass_head(shape, head, length, data, whole, now)

    def _pass_body(self, data: bytes, whole: bool, now: float) -> None:
        if whole:
            self.got_end(now)
        if self._relay is None:
            return
        if self.is_set_aside:
            self.keep(partial(self._relay.pass_body, data, whole), len(data), now)
        else:
            self._relay.pass_body(data, whole, now)

    def ended(self, broken: bool) -> None:
        listener, now = self.listener, monotonic()
        try:
            self._reusable, self._takes_more = False, self.tunnel and not broken
            last = b"" if self.state == REPLIED else None if self._body is None else self._body.at_close()
            # A server that refuses a body closes with it unread, and that makes a reset of its close.
            is_refusal = self._request.length and self.status >= 300
            tls = self._connection.tls
            if broken and tls is not None and tls.was_refused:
                self.broke(Break.UNTRUSTED, now, in_words(tls.failure))
            elif last is None or (broken and self.state != REPLIED and not is_refusal):
                self.broke(Break.LOST if self._connection.written else Break.UNSENT, now)
            else:
                self._pass_body(last, True, now)
        except Exception as error:
            listener.crashed(error)

    # Letting go

    def discard_reply(self, now: float) -> None:
        connection, self._relay = self._connection, None
        self._end_hold()
        connection.read(True)
        if connection.heads.partial is not None:  # it may have been too large for the caller
            begun, connection.heads.partial = bytes(connection.heads.partial), None
            self.received(begun, now)

    def release_connection(self, in_step: bool, request_open: bool, now: float) -> None:
        connection, self._relay = self._connection, None
        connection.user = None
        self._end_hold()
        if connection.written and (request_open or (not in_step and connection.unsent_bytes())):
            connection.reset()
        elif not in_step:
            connection.drop()
        elif self._reusable and not (self._request.length and connection.unsent_bytes()):
            connection.pool.give_back(connection, now)
        else:
            connection.close()
