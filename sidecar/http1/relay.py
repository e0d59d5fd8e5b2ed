"""Reads one request's body from its caller, and writes the reply or the failure."""

from typing import TYPE_CHECKING, Final

from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import Failure
from sidecar.core.lifecycle.exchange import ENDED, Exchange
from sidecar.core.message.syntax import BadMessage
from sidecar.core.overload.place import Place
from sidecar.downstream.relay import PASSED
from sidecar.http1.attempt import Http1Attempt, ReplyReceiver
from sidecar.http1.bodies import Body, Chunked, Sized
from sidecar.http1.layout import CHUNKED
from sidecar.http1.replies import render_failure
from sidecar.http1.reply_shape import ReplyShape
from sidecar.http1.requests import Http1Request
from sidecar.net.memory import SMALL_BYTES, Charge, memory
from sidecar.upstream.attempt import Attempt
from sidecar.upstream.dispatch import UNWANTED, UPLOADED
from sidecar.upstream.pool import Pool

if TYPE_CHECKING:
    from sidecar.http1.caller import Http1Caller

# After these, what else the connection holds cannot be trusted, or the caller is told to go.
_CLOSING_CAUSES: Final = (Cause.BAD_REQUEST, Cause.BAD_RESPONSE, Cause.SLOW_CALLER, Cause.INTERNAL_ERROR)


class Http1Relay(ReplyReceiver):
    _request_body: Body | None = None  # while more of it is to come
    _reply_shape: ReplyShape
    _reply_head = b""
    _head_charge: Charge | None = None

    def __init__(
        self, caller: "Http1Caller", exchange: Exchange, request: Http1Request, pool: Pool, our_tunnel: bool
    ) -> None:
        super().__init__(exchange, pool, caller.alarm)
        self.request = request
        self._caller = caller
        self._our_tunnel = our_tunnel
        self._keep_alive = request.shape.keep_alive

    def new_attempt(self, place: Place) -> Attempt:
        return Http1Attempt(self, place, self.request, self._caller.head_limit, self._our_tunnel)

    # The request

    def begin(self, data: bytes, now: float) -> None:
        """`data` came after the head."""
        length = self.request.length
        if not self.take_in(length, False, now):
            return
        if length and length == len(data):
            self.request_data(data, True, now)
        else:
            if length:
                self._request_body = Chunked(self._caller.head_limit) if length == CHUNKED else Sized(length)
            if data:
                self.received(data, now)
        self.start(not self._our_tunnel, now)

    def received(self, data: bytes, now: float) -> None:
        body = self._request_body
        if body is None:
            self._keep(data)
            return
        try:
            data, rest = body.feed(data)
        except BadMessage as fault:
            self.fail(Cause.BAD_REQUEST, now, str(fault))
            return
        if body.done:
            self._request_body = None
            self._keep(rest)
        self.request_data(data, body.done, now)
        if body.done:
            self._open_tunnel(now)

    def _keep(self, data: bytes) -> None:
        """Bytes after the request: the next request's, or a tunnel's. Old clients add a stray line break."""
        traits = self.request.shape.traits
        if data if traits.upgrade or traits.connect else data.strip(b"\r\n"):
            self._caller.keep(data)

    def _open_tunnel(self, now: float) -> None:
        """If the upstream has agreed to one, and the request has ended."""
        winner, caller = self.winner, self._caller
        if winner is not None and winner.tunnel and self._request_body is None and not caller.at_eof:
            self._request_body = Body()
            early, caller.queued = caller.queued, b""
            self.received(early, now)

    def throttle(self, request_backlog: int) -> None:
        self._caller.read(not (self._caller.queued or (request_backlog and self.upload != UPLOADED)))

    def reply_backlog(self) -> int:
        return self._caller.backlog_bytes()

    # The reply

    def pass_interim(self, head: bytes, now: float) -> None:
        if not self.request.shape.traits.http10:
            self._caller.send(head + b"\r\n\r\n")
        self.update_backpressure(now)

    def pass_head_lines(self, lines: bytes, status: int, now: float) -> None:
        self.exchange.status = status
        self._caller.send(lines)
        self.update_backpressure(now)

    def pass_head(
        self, shape: ReplyShape, head: bytes, length: int, body: bytes, whole: bool, now: float
    ) -> None:
        if self.proxy_status:
            head += b"\r\nProxy-Status: " + self.proxy_status
        self._reply_shape, self._reply_head = shape, head
        if len(head) > SMALL_BYTES:
            self._head_charge = Charge(len(head))
        if shape.ends_by_close or self.upload == UNWANTED:
            self._keep_alive = False
        self.reply_head_came(shape.status, length, body, whole, now)
        if shape.tunnel:
            self._open_tunnel(now)
        if whole:
            self.reply = PASSED
        self.moved(now)

    def pass_body(self, data: bytes, whole: bool, now: float) -> None:
        self.reply_data_came(data, whole, now)
        if whole:
            self.reply = PASSED
        self.moved(now)
        if whole and self.winner is not None and self.winner.tunnel:  # the caller may still send
            self._caller.end_writing()

    def write_head(self, body: bytes) -> None:
        shape = self._reply_shape
        if self._caller.is_leaving:
            self._keep_alive = False
        data = b"".join((self._reply_head, shape.staying if self._keep_alive else shape.closing, body))
        if self.exchange.status:  # its first lines have gone ahead
            data = data.partition(b"\r\n")[2]
        self._caller.send(data)

    def write_body(self, data: bytes) -> None:
        self._caller.send(data)

    # The end

    def succeeded(self, now: float) -> None:
        self._caller.relay_ended(self._keep_alive and self.upload == UPLOADED, now)

    def write_failure(self, failure: Failure, now: float) -> None:
        caller = self._caller
        if failure.cut and self.reply != PASSED:
            caller.cut()
        elif failure.cut or failure.cause is Cause.CALLER_GONE or not caller.open:
            caller.relay_ended(False, now)
        else:
            closes = failure.cause in _CLOSING_CAUSES or caller.is_leaving or self.upload != UPLOADED
            stays = self._keep_alive and not (closes or memory.is_crowded)
            caller.send(render_failure(failure, self.request.shape.traits, stays))
            caller.relay_ended(stays, now)

    def crashed(self, error: Exception) -> None:
        self._caller.crashed(error)

    def abort(self, now: float) -> None:
        """Our own code has raised, perhaps half-way through an exit."""
        if self.exchange.phase != ENDED:
            self.fail(Cause.INTERNAL_ERROR, now)
        else:
            self.close_attempts(now)
            self._caller.cut()
