"""Reads the reply to a request whose caller has been let go: its head or, of detached work, all of it."""

import sys
from time import monotonic

from sidecar.core.aftermath import Aftermath
from sidecar.core.messages import BadMessage
from sidecar.http1.bodies import Body
from sidecar.http1.replies import parse_reply
from sidecar.http1.request_shape import Asks
from sidecar.http1.upstream import UpstreamConnection
from sidecar.net.watch import Watch


class ReplyWatch(Watch):
    __slots__ = ("_asks", "_upstream", "_head_limit", "_body")

    def __init__(
        self,
        aftermath: Aftermath,
        asks: Asks,
        upstream: UpstreamConnection,
        head_limit: int,
        body: Body | None,
    ) -> None:
        """`body` is that of a reply whose head has come."""
        super().__init__(aftermath)
        self._asks = asks
        self._upstream = upstream
        self._head_limit = head_limit
        self._body = body

    def take_over(self, now: float) -> None:
        upstream = self._upstream
        upstream.user = self
        upstream.read(True)
        self.begin()
        if upstream.open and upstream.heads.partial is not None:  # it may have been too large for the caller
            begun, upstream.heads.partial = bytes(upstream.heads.partial), None
            self.reply_data(upstream, begun, now)

    def reply_data(self, upstream: UpstreamConnection, data: bytes, now: float) -> None:
        aftermath = self.aftermath
        try:
            while self._body is None:
                # Nobody will read this head, so its size is no fault: ClickHouse reports progress in it.
                head, data = upstream.heads.take(data, sys.maxsize)
                if head is None:
                    upstream.heads.shed(self._head_limit)
                    return
                reply, _, length = parse_reply(head, self._asks)
                if not reply.interim:
                    aftermath.reply_began(reply.status, now)
                    wanted = aftermath.to_the_end and not reply.tunnel
                    self._body = reply.body(length if wanted else 0, self._head_limit)
            self._body.feed(data)
        except BadMessage:
            self.give_up("bad_response")
            return
        if self._body.done:
            self.replied(now)

    def upstream_closed(self, broken: bool) -> None:
        if self._body is None or broken or self._body.at_close() is None:
            self.give_up("connection_lost")
        else:
            self.replied(monotonic())

    def steer(self) -> None:
        """Nothing is written any more, so there is nothing to hold back."""

    def catch_up(self) -> None:
        self._upstream.catch_up()

    def let_go(self) -> None:
        self._upstream.drop()
