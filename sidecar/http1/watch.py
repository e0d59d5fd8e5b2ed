"""Listens for the reply to a request that has timed out. It has no caller, so it cannot deliver it."""

from time import monotonic

from sidecar.core.exchange import Exchange
from sidecar.http1.heads import BadMessage
from sidecar.http1.replies import parse_reply
from sidecar.http1.request_shape import Asks
from sidecar.http1.upstream import UpstreamConnection
from sidecar.net.alarm import Alarm
from sidecar.telemetry.log import describe_crash


def watch_for_late_reply(
    exchange: Exchange, asks: Asks, upstream: UpstreamConnection, head_limit: int
) -> None:
    watch = _Watch(exchange, asks, upstream, head_limit)
    if not exchange.policy.grace_s:
        watch.give_up("grace")
        return
    upstream.user = watch
    upstream.read(True)
    watch.alarm.ring_by(exchange.due_at)
    exchange.lane.watches.add(watch.give_up)


class _Watch:
    __slots__ = ("alarm", "_exchange", "_asks", "_upstream", "_head_limit")

    def __init__(self, exchange: Exchange, asks: Asks, upstream: UpstreamConnection, head_limit: int) -> None:
        self.alarm = Alarm(self._grace_is_over)
        self._exchange = exchange
        self._asks = asks
        self._upstream = upstream
        self._head_limit = head_limit

    def reply_data(self, upstream: UpstreamConnection, data: bytes, now: float) -> None:
        try:
            while True:
                head, data = upstream.heads.take(data, self._head_limit)
                if head is None:
                    return
                reply, _, _ = parse_reply(head, self._asks)
                if not reply.interim:
                    break
        except BadMessage:
            self.give_up("bad_response")
            return
        self._exchange.replied_late(reply.status, now)
        self._end()

    def upstream_closed(self, broken: bool) -> None:
        self.give_up("connection_lost")

    def steer(self) -> None:
        """Nothing is written any more, so there is nothing to hold back."""

    def crashed(self, error: Exception) -> None:
        self._exchange.lane.emit("error", describe_crash(error))
        self.give_up("internal_error")

    def _grace_is_over(self) -> None:
        self._upstream.catch_up()
        self.give_up("grace")

    def give_up(self, reason: str) -> None:
        self._exchange.abandon(reason, monotonic())
        self._end()

    def _end(self) -> None:
        self.alarm.discard()
        self._exchange.lane.watches.discard(self.give_up)
        self._upstream.drop()
