"""Carries one request to the upstream and its reply back, and tells the core what happens.

- The two directions run at once. The relay ends when both have, or at the first failure.
- It ends by one of two exits, `_finish` and `_end_with`. Then no connection refers to it.
- An upstream's connection is used again only if both messages ended exactly where they said they would.
"""

from time import monotonic
from typing import TYPE_CHECKING

from sidecar.core.causes import Cause
from sidecar.core.exchange import ENDED, WATCHED, Exchange
from sidecar.core.failure import Failure
from sidecar.http1.bodies import Body, Chunked, Rechunked, Sized
from sidecar.http1.fields import CHUNKED, BadMessage
from sidecar.http1.pool import Dial
from sidecar.http1.replies import ReplyHead, parse_reply, render_failure
from sidecar.http1.requests import RequestHead
from sidecar.http1.upstream import UpstreamConnection
from sidecar.http1.watch import watch_for_late_reply

if TYPE_CHECKING:
    from sidecar.http1.caller import CallerConnection

MOST_HELD_BYTES = 64 * 1024
MOST_RESENT_BYTES = 64 * 1024
UPSTREAM_CLOSE_S = 30.0
# After these, what else the connection holds cannot be trusted, or the caller is told to go.
_CLOSING_CAUSES = (Cause.BAD_REQUEST, Cause.BAD_RESPONSE, Cause.SLOW_CALLER, Cause.INTERNAL_ERROR)


class Relay:
    __slots__ = (
        *("caller", "exchange", "request", "upstream", "_dial", "_keep_alive"),
        *("_request_body", "_body_copy", "_reply", "_reply_body", "_held", "_wants_upload"),
    )

    _reply_body: Body  # from the final head on

    def __init__(self, caller: "CallerConnection", exchange: Exchange, request: RequestHead) -> None:
        self.caller = caller
        self.exchange = exchange
        self.request = request
        self.upstream: UpstreamConnection | None = None
        self._dial: Dial | None = None
        self._keep_alive = request.keep_alive
        self._request_body: Body | None = None  # while more of it is to come
        self._body_copy: bytes | None = b""  # the body so far, while it may have to be sent (again)
        self._reply: ReplyHead | None = None
        self._held: bytes | None = None  # a small reply's body so far, while its head is kept back
        self._wants_upload = True  # False once the upstream has answered that it does not

    # From the caller

    def start(self, data: bytes, now: float) -> None:
        """`data` came after the head."""
        request, exchange = self.request, self.exchange
        if request.deadline_fields and not exchange.inherit(request.deadline_fields):
            self._fail(Cause.BAD_REQUEST, "X-Deadline-Ms must be a number of milliseconds, like 250")
            return
        if request.length:
            exchange.upload_began()
            limit = self.caller.gateway.limits.head_bytes
            self._request_body = Chunked(limit) if request.length == CHUNKED else Sized(request.length)
        if data:
            self.request_data(data)
            if exchange.phase is ENDED:
                return
        if now >= exchange.deadline_at and self.expire(now):
            return
        upstream = self.caller.pool_for(request).take(now)
        if upstream is None:
            self._connect(now)
        else:
            self._send(upstream, now)

    def request_data(self, data: bytes) -> None:
        body = self._request_body
        if body is None:
            self._keep(data)
            return
        try:
            data, rest = body.feed(data)
        except BadMessage as fault:
            self._fail(Cause.BAD_REQUEST, str(fault))
            return
        now = monotonic()
        self.request.expects_continue = False
        self.exchange.moved(now)
        if self._body_copy is not None:
            self._body_copy += data
        if self.upstream is not None:
            self.upstream.send(data)
            self._trim_copy()
        if body.done:
            self._request_ended(rest, now)
        else:
            self.steer()

    def _request_ended(self, rest: bytes, now: float) -> None:
        self._request_body = None
        self.exchange.upload_ended(now)
        self.caller.alarm.ring_by(self.exchange.due_at)
        if rest:
            self._keep(rest)
        reply = self._reply
        if reply is not None and reply.tunnel:
            self._open_tunnel()
        elif reply is not None and self._reply_body.done:
            self._finish(reply, now)
        elif self.upstream is not None:
            self.steer()

    def _keep(self, data: bytes) -> None:
        """Bytes after the request: the next request's, or a tunnel's. Old clients add a stray line break."""
        if self.request.upgrade or self.request.method == b"CONNECT" or data.strip(b"\r\n"):
            self.caller.keep(data)

    def caller_ended(self) -> None:
        """It will send no more. It may or may not be there to read."""
        now = monotonic()
        self.exchange.caller_hung_up(now)
        self.caller.alarm.ring_by(self.exchange.due_at)
        reply, upstream = self._reply, self.upstream
        if reply is not None and reply.tunnel:
            self._request_body = None
        if upstream is None:
            return
        if reply is not None and (self._reply_body.done or (reply.tunnel and upstream.tls)):
            self._finish(reply, now)
        elif upstream.tls is None:
            upstream.end_writing()
        elif self._request_body is not None:
            self._fail(Cause.CALLER_GONE)

    def caller_lost(self) -> None:
        if self._reply is not None and self._reply_body.done:
            self._finish(self._reply, monotonic())
        else:
            self._fail(Cause.CALLER_GONE)

    # To the upstream

    def _connect(self, now: float) -> None:
        pool = self.caller.pool_for(self.request)
        self.exchange.dialing(now)
        if not pool.room.take():
            self._fail(Cause.OVERLOADED)
            return
        self._dial = Dial(pool, self)
        self.caller.alarm.ring_by(self.exchange.due_at)
        self.steer()

    def connected(self, connection: UpstreamConnection) -> None:
        now = monotonic()
        self._dial = None
        if now >= self.exchange.deadline_at and self.expire(now):
            connection.pool.give_back(connection, now)
            return
        self.exchange.connected()
        self._send(connection, now)
        self._body_copy = None  # only a reused connection earns a resend
        connection.flush()
        if self.exchange.caller_left:
            self.caller_ended()

    def unreachable(self, cause: Cause, error: str) -> None:
        self._dial = None
        self._end_with(self.exchange.fail(cause, monotonic(), error=error))

    def _send(self, upstream: UpstreamConnection, now: float) -> None:
        exchange, caller = self.exchange, self.caller
        self.upstream = upstream
        upstream.user = self
        formats, budget_ms = exchange.sending(now)
        head = (
            self.request.unchanged()
            if exchange.policy.observe
            else self.request.with_budget(formats, budget_ms)
        )
        if self._body_copy:
            upstream.send(head + self._body_copy)
            self._trim_copy()
        else:
            upstream.send(head)
        if exchange.due_at < caller.alarm.rings_at:
            caller.alarm.ring_by(exchange.due_at)
        if self._request_body is not None:
            self.steer()

    def _trim_copy(self) -> None:
        if self._body_copy is not None and len(self._body_copy) > MOST_RESENT_BYTES:
            self._body_copy = None

    def steer(self) -> None:
        """Read from each side only as fast as the other takes it, and note who is holding things up."""
        caller, upstream = self.caller, self.upstream
        uploading = self._request_body is not None
        stalled = upstream is None or upstream.blocked
        caller.read(not (caller.queued or (uploading and stalled)))
        if upstream is not None:
            upstream.read(not caller.blocked)
        in_tunnel = self._reply is not None and self._reply.tunnel
        owes_body = uploading and not (stalled or self.request.expects_continue or in_tunnel)
        self.exchange.wait_on_caller(caller.blocked or owes_body, monotonic())

    # From the upstream

    def reply_data(self, data: bytes) -> None:
        now = monotonic()
        reply = self._reply
        try:
            if reply is None:
                reply, data = self._take_head(data)
                if reply is None:
                    return
                self._reply_began(reply, now)
            elif self._reply_body.done:
                return
            data, surplus = self._reply_body.feed(data)
        except BadMessage as fault:
            self._fail(Cause.BAD_RESPONSE, str(fault))
            return
        if surplus:
            reply.reusable = False
        self._pass_on(reply, data, now)

    def _take_head(self, data: bytes) -> tuple[ReplyHead | None, bytes]:
        """Relay interim replies. Return the final one, if it is there, and the bytes after it."""
        upstream, request = self.upstream, self.request
        assert upstream is not None
        if not upstream.written:  # these bytes were on their way before the request was
            self.upstream_closed(broken=True)
            return None, b""
        self._body_copy = None
        while True:
            head, data = upstream.heads.take(data, self.caller.gateway.limits.head_bytes)
            if head is None:
                return None, b""
            reply = parse_reply(head, request)
            if reply.status >= 200 or reply.tunnel:
                return reply, data
            if not request.http10:
                self.caller.send(reply.interim())
            if reply.status == 100:
                request.expects_continue = False
            self.steer()

    def _reply_began(self, reply: ReplyHead, now: float) -> None:
        self._reply = reply
        length, request = reply.length, self.request
        if self.exchange.reply_began(reply.event_stream or reply.tunnel, now):
            self.caller.alarm.ring_by(self.exchange.due_at)
        elif 0 <= length <= MOST_HELD_BYTES and not reply.tunnel:
            self._held = b""

        if length >= 0 and not reply.tunnel:
            self._reply_body = Sized(length)
        elif length == CHUNKED and not reply.tunnel:
            self._reply_body = Chunked(self.caller.gateway.limits.head_bytes, unwrap=request.http10)
            self._keep_alive = self._keep_alive and not request.http10
        elif reply.tunnel or reply.coded or request.http10:
            self._reply_body = Body()
            self._keep_alive = reply.reusable = False
        else:
            self._reply_body = Rechunked()
            reply.rechunk()

        if self._request_body is not None:
            reply.reusable = False
            if not reply.tunnel and (reply.status >= 300 or request.expects_continue):
                self._keep_alive = self._wants_upload = False
        elif reply.tunnel and not self.exchange.caller_left:
            self._open_tunnel()

    def _open_tunnel(self) -> None:
        self._request_body = Body()
        early, self.caller.queued = self.caller.queued, b""
        self.request_data(early)

    def _pass_on(self, reply: ReplyHead, data: bytes, now: float) -> None:
        exchange, caller, done = self.exchange, self.caller, self._reply_body.done
        if not exchange.status:
            if self._held is not None:
                self._held = data = self._held + data
                if not done:
                    return
            if caller.gateway.draining:
                self._keep_alive = False
            exchange.status = reply.status
            data = reply.final(self._keep_alive, self.request.http10) + data
        caller.send(data)
        if done and (self._request_body is None or not self._wants_upload or exchange.caller_left):
            self._finish(reply, now)
            return
        exchange.moved(now)
        if caller.blocked:
            self.steer()

    def upstream_closed(self, broken: bool) -> None:
        now = monotonic()
        reply, upstream = self._reply, self.upstream
        assert upstream is not None
        if reply is None:
            if self._body_copy is None or not self.exchange.may_resend(upstream.written, now):
                self._fail(Cause.CONNECTION_LOST)
                return
            upstream.user = self.upstream = None
            upstream.drop()
            self._connect(now)
            return
        reply.reusable = False
        body = self._reply_body
        if not body.done:
            last = body.at_close()
            # A server that refuses a body closes with it unread, and that makes a reset of its close.
            if last is None or (broken and not (self.request.length and reply.status >= 300)):
                self._fail(Cause.CONNECTION_LOST)
                return
            body.done = True
            self.caller.send(last)
        if reply.tunnel and not broken and self._request_body is not None:
            self.caller.end_writing()
        else:
            self._finish(reply, now)

    # The exits

    def expire(self, now: float) -> bool:
        """The exchange is due. Return whether that ended it."""
        upstream = self.upstream
        stalled = upstream is not None and upstream.unsent_bytes() > 0
        failure = self.exchange.expire(now, stalled)
        if failure is not None:
            self._end_with(failure)
        return failure is not None

    def shut_down(self) -> None:
        self._fail(Cause.SHUTDOWN)

    def crashed(self, error: Exception) -> None:
        self.caller.crashed(error)

    def abort(self) -> None:
        """Our own code has raised, perhaps half-way through an exit."""
        if self.exchange.phase not in (ENDED, WATCHED):
            self._fail(Cause.INTERNAL_ERROR)
            return
        self.exchange.abandon("internal_error", monotonic())
        if self.upstream is not None and self.upstream.user is self:
            self.upstream.user = None
            self.upstream.drop()
        self.caller.cut()

    def _fail(self, cause: Cause, why: str = "") -> None:
        self._end_with(self.exchange.fail(cause, monotonic(), why))

    def _finish(self, reply: ReplyHead, now: float) -> None:
        upstream, exchange = self.upstream, self.exchange
        assert upstream is not None
        exchange.finish(now)
        upstream.user = None
        whole = self._request_body is None
        if not whole:
            upstream.reset()
        elif (
            reply.reusable
            and not exchange.caller_left
            and not (self.request.length and upstream.unsent_bytes())
        ):
            if not upstream.reading:
                upstream.read(True)
            upstream.pool.give_back(upstream, now)
        else:
            upstream.close(UPSTREAM_CLOSE_S)
        self.caller.relay_ended(whole and self._keep_alive, now)

    def _end_with(self, failure: Failure) -> None:
        caller, upstream = self.caller, self.upstream
        whole = self._request_body is None
        if self._dial is not None:
            self._dial.cancel()
            self._dial = None
        if upstream is not None:
            upstream.user = None
            if self.exchange.phase is WATCHED:
                watch_for_late_reply(self.exchange, self.request, upstream, caller.gateway.limits.head_bytes)
            elif whole and not upstream.unsent_bytes():
                upstream.drop()
            else:
                upstream.reset()

        now = monotonic()
        if self._reply is not None and self._reply_body.done:  # only the upload was left
            caller.relay_ended(False, now)
        elif failure.cut:
            caller.cut()
        elif failure.cause is Cause.CALLER_GONE:
            caller.relay_ended(False, now)
        else:
            keep_alive = (
                self._keep_alive
                and whole
                and failure.cause not in _CLOSING_CAUSES
                and not caller.gateway.draining
            )
            caller.send(render_failure(failure, self.request, keep_alive))
            caller.relay_ended(keep_alive, now)
