"""Carries one request to the upstream and its reply back, and tells the core what happens.

- The two directions run at once. The relay ends when both have, or at the first failure.
- It ends by one of two exits, `_finish` and `_end_with`. Then no connection refers to it.
- An upstream's connection is used again only if both messages ended exactly where they said they would.
"""

import socket
from time import monotonic
from typing import TYPE_CHECKING, Final

from sidecar.core.causes import Cause
from sidecar.core.exchange import ENDED, STREAM, Exchange
from sidecar.core.failure import Failure
from sidecar.core.messages import MOST_HELD_BYTES, MOST_RESENT_BYTES, BadMessage
from sidecar.core.report import revealed_call
from sidecar.http1.bodies import Body, Chunked, Sized
from sidecar.http1.layout import CHUNKED
from sidecar.http1.pool import Pool
from sidecar.http1.replies import parse_reply, render_failure
from sidecar.http1.reply_shape import ReplyShape
from sidecar.http1.request_shape import RequestHead
from sidecar.http1.requests import head_to_send
from sidecar.http1.slow_head import SlowHead
from sidecar.http1.upstream import UpstreamConnection
from sidecar.http1.watch import ReplyWatch
from sidecar.net.attempt import Attempt
from sidecar.net.hold import Hold
from sidecar.net.tls import TlsSession

if TYPE_CHECKING:
    from sidecar.http1.caller import CallerConnection

# After these, what else the connection holds cannot be trusted, or the caller is told to go.
_CLOSING_CAUSES: Final = (Cause.BAD_REQUEST, Cause.BAD_RESPONSE, Cause.SLOW_CALLER, Cause.INTERNAL_ERROR)


class Relay:
    # Most requests never change these, so they do not pay for setting them.
    _attempt: Attempt | None = None
    _continued = False  # a caller that waited for `100 Continue` has been told to go on, or has anyway
    _wants_upload = True  # False once the upstream has answered that it does not
    _tunnel = False
    # For a reply that did not come whole with its head.
    _reply_body: Body
    _reply_head = b""  # until it is passed on
    _hold: Hold | None = None
    _slow_head: SlowHead | None = None
    _held: bytes | None = None  # a small reply's body so far, while its head is kept back
    _reusable = False

    def __init__(
        self, caller: "CallerConnection", exchange: Exchange, request: RequestHead, pool: Pool, tunnels: bool
    ) -> None:
        """`tunnels`: the request is a CONNECT that is ours to answer."""
        self._pool = pool
        self._tunnels = tunnels
        self.caller = caller
        self.exchange = exchange
        self.request = request
        self.upstream: UpstreamConnection | None = None
        self._keep_alive = request.shape.keep_alive
        self._request_body: Body | None = None  # while more of it is to come
        self._body_copy: bytes | None = b""  # the body so far, while it may have to be sent (again)
        self._reply: ReplyShape | None = None

    @property
    def _answered(self) -> bool:
        """The caller has the whole reply, but may still be sending."""
        return self._reply is not None and self._reply_body.done

    # From the caller

    def start(self, data: bytes, now: float) -> None:
        """`data` came after the head."""
        request, exchange = self.request, self.exchange
        if refusal := exchange.admit(request.deadline_fields, now):
            self._keep_alive = False  # its body is unread
            self._end_with(refusal)
            return
        if length := request.length:
            exchange.upload_began()
            if length == len(data):
                self._body_copy, data = data, b""
                exchange.upload_ended(now)
            else:
                self._request_body = Sized(length) if length != CHUNKED else Chunked(self._head_limit)
        if data:
            self.request_data(data, now)
            if exchange.phase == ENDED:
                return
        if now >= exchange.deadline.ends_at and self.expire(now):
            return
        upstream = None if self._tunnels else self._pool.take(now)
        if upstream is None:
            self._connect(now)
        else:
            self._send(upstream, now)

    @property
    def _head_limit(self) -> int:
        return self.caller.gateway.limits.head_bytes

    def request_data(self, data: bytes, now: float) -> None:
        body = self._request_body
        if body is None:
            self._keep(data)
            return
        try:
            data, rest = body.feed(data)
        except BadMessage as fault:
            self._fail(Cause.BAD_REQUEST, str(fault))
            return
        self._continued = True
        self.exchange.moved(now)
        if self._body_copy is not None:
            self._body_copy += data
        if self.upstream is not None:
            self.upstream.send(data)
            self._trim_copy()
        if body.done:
            self._request_ended(rest, now)
        elif self.upstream is not None:
            self.steer()

    def _request_ended(self, rest: bytes, now: float) -> None:
        self._request_body = None
        self.exchange.upload_ended(now)
        self.caller.alarm.ring_by(self.exchange.deadline.due_at)
        self._keep(rest)
        if self._tunnel:
            self._open_tunnel()
        elif self._answered:
            self._finish(False, now)
        elif self.upstream is not None:
            self.steer()

    def _keep(self, data: bytes) -> None:
        """Bytes after the request: the next request's, or a tunnel's. Old clients add a stray line break."""
        asks = self.request.shape.asks
        if data if asks.upgrade or asks.connect else data.strip(b"\r\n"):
            self.caller.keep(data)

    def caller_ended(self) -> None:
        """It will send no more. It may or may not be there to read."""
        now, upstream = monotonic(), self.upstream
        self.exchange.caller_hung_up(now)
        self.caller.alarm.ring_by(self.exchange.deadline.due_at)
        if self._tunnel:
            self._request_body = None
        if upstream is None or (self.exchange.caller_gave_up and not self._answered):
            return
        if self._answered or (self._tunnel and upstream.tls):
            self._finish(False, now)
        elif upstream.tls is None and not self.exchange.detached:
            upstream.end_writing()
        elif self._request_body is not None:
            self._fail(Cause.CALLER_GONE)

    def caller_lost(self) -> None:
        if self._answered:
            self._finish(False, monotonic())
        else:
            self._end_with(self.exchange.caller_lost(monotonic(), self._send_stalled))

    # To the upstream

    def _connect(self, now: float) -> None:
        pool = self._pool
        self.exchange.dialing(now)
        if not pool.room.take():
            self._fail(Cause.OVERLOADED, "too many connections are open")
            return
        if sock := pool.dialer.dial_now():
            self.connected(sock, None)
            return
        self._attempt = Attempt(pool.dialer, pool.room, "http/1.1", self)
        self.caller.alarm.ring_by(self.exchange.deadline.due_at)
        self.steer()

    def connected(self, sock: socket.socket, tls: TlsSession | None) -> None:
        now = monotonic()
        connection = UpstreamConnection(sock, tls, self._pool, now)
        self._attempt = None
        self.exchange.connected()
        if now >= self.exchange.deadline.ends_at and self.expire(now):
            connection.pool.give_back(connection, now)
            return
        self._send(connection, now)
        self._body_copy = None  # only a reused connection earns a resend
        if self.exchange.caller_left and self.exchange.phase != ENDED:
            self.caller_ended()

    def unreachable(self, cause: Cause, error: str) -> None:
        self._attempt = None
        self._end_with(self.exchange.fail(cause, monotonic(), error=error))

    def _send(self, upstream: UpstreamConnection, now: float) -> None:
        exchange, alarm = self.exchange, self.caller.alarm
        self.upstream = upstream
        upstream.user = self
        head = head_to_send(self.request, exchange, now)
        if self._tunnels:
            upstream.written = True
            self.reply_data(upstream, b"HTTP/1.1 200 Connection established\r\n\r\n", now)
            return
        if self._body_copy:
            upstream.send(head + self._body_copy)
            self._trim_copy()
        else:
            upstream.send(head)
        if exchange.deadline.due_at < alarm.rings_at:
            alarm.ring_by(exchange.deadline.due_at)
        if self._request_body is not None:
            self.steer()

    def _trim_copy(self) -> None:
        if self._body_copy is not None and len(self._body_copy) > MOST_RESENT_BYTES:
            self._body_copy = None

    @property
    def _awaits_continue(self) -> bool:
        return self.request.shape.expects_continue and not self._continued

    def steer(self) -> None:
        """Read from each side only as fast as the other takes it, and note who is holding things up."""
        caller, upstream = self.caller, self.upstream
        uploading = self._request_body is not None
        stalled = upstream is None or upstream.blocked
        caller.read(not (caller.queued or (uploading and stalled)))
        if upstream is not None:
            upstream.read(not caller.blocked)
        owes_body = uploading and not (stalled or self._awaits_continue or self._tunnel)
        self.exchange.wait_on_caller(caller.blocked or owes_body, monotonic())

    # From the upstream

    def reply_data(self, upstream: UpstreamConnection, data: bytes, now: float) -> None:
        try:
            if self._reply is not None:
                self._take_body(self._reply, data, now)
                return
            if not upstream.written:  # these bytes were on their way before the request was
                self.upstream_closed(broken=True)
                return
            self._body_copy = None
            while True:
                if self._slow_head is None:
                    head, data = upstream.heads.take(data, self.caller.gateway.limits.head_bytes)
                else:
                    head, data = self._slow_head.take(data)
                if head is None:
                    self._head_is_unfinished(upstream, now)
                    return
                self._end_hold()
                reply, head, length = parse_reply(head, self.request.shape.asks)
                if not reply.interim:
                    break
                self._pass_interim(reply, head)
            self.exchange.reply_began(reply.open_ended, now)
            if reply.status >= 500 and (member := revealed_call(self.exchange, reply.status)):
                head += b"\r\nProxy-Status: " + member
            if length == len(data) and self._request_body is None:
                self._pass_head(reply, head, data)
                self._finish(reply.reusable, now)
            else:
                self._expect_body(reply, head, length, now)
                self._take_body(reply, data, now)
        except BadMessage as fault:
            self._fail(Cause.BAD_RESPONSE, str(fault))

    def _head_is_unfinished(self, upstream: UpstreamConnection, now: float) -> None:
        if self._slow_head is not None:
            self._pass_lines(self._slow_head)
        elif self._hold is not None:
            self._hold.more_came(now, self._release)
        elif upstream.heads.partial is not None:
            self._hold = Hold(now)

    def _end_hold(self) -> None:
        if self._hold is not None:
            self._hold.end()
            self._hold = None

    def _release(self) -> None:
        try:
            self._end_hold()
            if self._reply is not None:
                self._pass_head(self._reply, self._reply_head, self._held or b"")
            elif self.upstream is not None:
                self._slow_head = SlowHead(self.upstream.heads, self.request.shape.asks, self._head_limit)
                self._pass_lines(self._slow_head)
        except BadMessage as fault:
            self._fail(Cause.BAD_RESPONSE, str(fault))
        except Exception as error:
            self.crashed(error)

    def _pass_lines(self, slow_head: SlowHead) -> None:
        lines = slow_head.whole_lines()
        self.exchange.status = slow_head.status
        self.caller.send(lines)
        if self.caller.blocked:
            self.steer()

    def _pass_interim(self, reply: ReplyShape, head: bytes) -> None:
        self._slow_head = None
        if not self.request.shape.asks.http10:
            self.caller.send(head + b"\r\n\r\n")
        self._continued = self._continued or reply.status == 100
        self.steer()

    def _pass_head(self, reply: ReplyShape, head: bytes, body: bytes) -> None:
        caller = self.caller
        if caller.gateway.draining:
            self._keep_alive = False
        data = b"".join((head, reply.staying if self._keep_alive else reply.closing, body))
        if self.exchange.status:  # its first lines have gone ahead
            data = data.partition(b"\r\n")[2]
        self.exchange.status, self._reply_head = reply.status, b""
        caller.send(data)

    def _expect_body(self, reply: ReplyShape, head: bytes, length: int, now: float) -> None:
        exchange = self.exchange
        self._reply, self._reply_head, self._tunnel = reply, head, reply.tunnel
        self._reply_body = reply.body(length, self._head_limit)
        self._reusable = reply.reusable and self._request_body is None
        if reply.ends_by_close:
            self._keep_alive = False
        if exchange.phase == STREAM:
            self.caller.alarm.ring_by(exchange.deadline.due_at)
        elif 0 <= length <= MOST_HELD_BYTES and not exchange.status:
            self._held, self._hold = b"", Hold(now)
        if reply.tunnel:
            if self._request_body is None and not exchange.caller_left:
                self._open_tunnel()
        elif self._request_body is not None and (reply.status >= 300 or self._awaits_continue):
            self._keep_alive = self._wants_upload = False

    def _open_tunnel(self) -> None:
        self._request_body = Body()
        early, self.caller.queued = self.caller.queued, b""
        self.request_data(early, monotonic())

    def _take_body(self, reply: ReplyShape, data: bytes, now: float) -> None:
        exchange, body = self.exchange, self._reply_body
        if self._answered:
            return
        data, surplus = body.feed(data)
        if not self._reply_head:
            self.caller.send(data)
        elif self._held is None or self._hold is None or body.done:
            self._end_hold()
            self._pass_head(reply, self._reply_head, (self._held or b"") + data)
        else:
            self._held += data
            self._hold.more_came(now, self._release)
        if body.done and (self._request_body is None or not self._wants_upload or exchange.caller_left):
            self._finish(self._reusable and not surplus, now)
            return
        exchange.moved(now)
        if self.caller.blocked:
            self.steer()

    def upstream_closed(self, broken: bool) -> None:
        now, reply, upstream = monotonic(), self._reply, self.upstream
        assert upstream is not None
        if reply is None:
            if self._body_copy is None or not self.exchange.may_resend(upstream.written, now):
                self._fail(Cause.CONNECTION_LOST)
                return
            self.upstream = None
            upstream.drop()
            self._connect(now)
            return
        body = self._reply_body
        if not body.done:
            last = body.at_close()
            # A server that refuses a body closes with it unread, and that makes a reset of its close.
            if last is None or (broken and not (self.request.length and reply.status >= 300)):
                self._fail(Cause.CONNECTION_LOST)
                return
            body.done = True
            self.caller.send(last)
        if self._tunnel and not broken and self._request_body is not None:
            self.caller.end_writing()
        else:
            self._finish(False, now)

    # The exits

    @property
    def _send_stalled(self) -> bool:
        return self.upstream is not None and self.upstream.blocked

    def expire(self, now: float) -> bool:
        """The exchange is due. Return whether that ended it."""
        failure = self.exchange.expire(now, self._send_stalled)
        if failure is not None:
            self._end_with(failure)
        return failure is not None

    def shut_down(self) -> None:
        self._fail(Cause.SHUTDOWN)

    def crashed(self, error: Exception) -> None:
        self.caller.crashed(error)

    def abort(self) -> None:
        """Our own code has raised, perhaps half-way through an exit."""
        if self.exchange.phase != ENDED:
            self._fail(Cause.INTERNAL_ERROR)
            return
        if self.exchange.aftermath is not None:
            self.exchange.aftermath.abandon("internal_error", monotonic())
        if self.upstream is not None:
            self.upstream.drop()
        self.caller.cut()

    def _fail(self, cause: Cause, why: str = "") -> None:
        self._end_with(self.exchange.fail(cause, monotonic(), why))

    def _finish(self, reusable: bool, now: float) -> None:
        upstream, exchange = self.upstream, self.exchange
        assert upstream is not None
        exchange.finish(now)
        upstream.user = None
        if self._request_body is not None:
            self._keep_alive = False
            upstream.reset()
        elif reusable and not (exchange.caller_left or (self.request.length and upstream.unsent_bytes())):
            upstream.pool.give_back(upstream, now)
        else:
            upstream.close()
        self.caller.relay_ended(self._keep_alive, now)

    def _watch(self, upstream: UpstreamConnection, cause: Cause) -> bool:
        """Hand over a connection on which the upstream may still answer. Return whether it was taken."""
        aftermath, reply, now = self.exchange.aftermath, self._reply, monotonic()
        if aftermath is None:
            return False
        garbled = cause is Cause.BAD_RESPONSE and upstream.heads.partial is None
        if garbled or self._tunnel or (aftermath.to_the_end and self._request_body is not None):
            aftermath.abandon(cause.label, now)
            return False
        body = None
        if reply is not None:
            aftermath.status, body = reply.status, self._reply_body
        ReplyWatch(aftermath, self.request.shape.asks, upstream, self._head_limit, body).take_over(now)
        return True

    def _end_with(self, failure: Failure) -> None:
        caller, upstream, whole = self.caller, self.upstream, self._request_body is None
        self._end_hold()
        if self._attempt is not None:
            self._attempt.cancel()
            self._attempt = None
        if upstream is not None:
            upstream.user = None
            if not self._watch(upstream, failure.cause):
                (upstream.drop if whole and not upstream.unsent_bytes() else upstream.reset)()
            self.upstream = None

        if failure.cut and not self._answered:
            caller.cut()
        elif failure.cut or failure.cause is Cause.CALLER_GONE or not caller.open:
            caller.relay_ended(False, monotonic())
        else:
            stay = (
                self._keep_alive
                and whole
                and not (failure.cause in _CLOSING_CAUSES or caller.gateway.draining)
            )
            caller.send(render_failure(failure, self.request, stay))
            caller.relay_ended(stay, monotonic())
