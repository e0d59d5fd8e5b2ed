"""Carries one stream to the upstream and its reply back, and tells the core what happens.

- The two directions run at once. Each side gets its window back only as the other takes its data.
- It ends by one of two exits, `_finish` and `_end_with`. Then no stream refers to it.
"""

import re
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Final

from sidecar.core.causes import Cause
from sidecar.core.dialects import Dialect
from sidecar.core.exchange import ENDED, STREAM, Exchange
from sidecar.core.failure import Failure
from sidecar.core.messages import ENDLESS_TYPE, MOST_HELD_BYTES, MOST_RESENT_BYTES, BadMessage
from sidecar.core.report import revealed_call
from sidecar.http2.compression import Field
from sidecar.http2.frames import CANCEL, GARBLED, INTERNAL_ERROR, LEFT_OUT, LOST, NO_ERROR, REFUSED_STREAM
from sidecar.http2.heads import grpc_status_in, judge_reply, judge_trailers, left_after
from sidecar.http2.requests import Request
from sidecar.http2.stream import Stream, User
from sidecar.http2.watch import follow
from sidecar.net.hold import Hold

if TYPE_CHECKING:
    from sidecar.http2.caller import CallerConnection
    from sidecar.http2.upstream import Line, UpstreamConnection

# A server's timer may be this much ahead of the budget that it was sent.
TIMER_SLACK_S: Final = 0.002
# Under load, a server that ends each connection after so many requests leaves a stream out more than once.
MOST_RESENDS_AFTER_GOAWAY: Final = 10

_is_endless: Final = re.compile(ENDLESS_TYPE, re.IGNORECASE).match


class Relay(User):
    # Most requests never change these, so they do not pay for setting them.
    line: "Line | None" = None
    _request_trailers: list[Field] | None = None
    _resends = 0
    _budget_ends_at = inf  # as the upstream was told
    _held_head: list[Field] | None = None  # of a small reply, until its body is whole
    _held_body = b""
    _hold: Hold | None = None
    _heard = False  # a head has come, if only an interim one
    _reply_left = -1
    _steered = False
    _stopped = False  # the upstream has reset it with no error, which passes after the data before it

    def __init__(
        self, owner: "CallerConnection", caller: Stream, exchange: Exchange, request: Request
    ) -> None:
        self.owner = owner
        self.caller = caller
        self.upstream: Stream | None = None
        self.exchange = exchange
        self._request = request
        self._request_left = request.length
        self._body_copy: bytearray | None = bytearray()  # while it may have to be sent (again)
        self._status = 0  # of the upstream's final head
        self._reply_ended = False
        caller.user = self
        owner.relays[self] = None
        owner.gateway.streams += 1

    def got_fields(self, stream: Stream, fields: list[Field], now: float) -> None:
        try:
            if stream is self.caller:
                judge_trailers(fields, self.owner.head_limit, stream.got_end)
                self._request_trailers = fields
                self._request_data(b"", now)
            elif self._status:
                layout = judge_trailers(fields, self.owner.head_limit, stream.got_end)
                self.exchange.grpc_status = grpc_status_in(fields, layout)
                self._reply_data(stream, b"", fields, now)
            else:
                self._reply_head(stream, fields, now)
        except BadMessage as fault:
            self._refuse(stream, fault)

    def got_data(self, stream: Stream, data: bytes, now: float) -> None:
        try:
            if stream is self.caller:
                self._request_data(data, now)
            elif self._status:
                self._reply_data(stream, data, None, now)
            else:
                raise BadMessage("its body came before its head")
        except BadMessage as fault:
            self._refuse(stream, fault)

    def made_progress(self, stream: Stream, now: float) -> None:
        if self._stopped and not self.caller.queued:
            self._pass_reset(NO_ERROR, now)
        else:
            self._moved(now)

    def _moved(self, now: float) -> None:
        if self.caller.sent_end and not self._wants_upload():
            self._finish(now)
        else:
            self.exchange.moved(now)
            self.steer(now)

    def steer(self, now: float) -> None:
        """Let each side send as much as the other has taken, and note who is holding things up."""
        caller, upstream, exchange = self.caller, self.upstream, self.exchange
        if exchange.phase == ENDED:
            return
        owes_body = False
        if upstream is not None:
            caller.acknowledge(upstream.queued)
            upstream.acknowledge(caller.queued + len(self._held_body))
            owes_body = not (caller.got_end or upstream.queued or self._is_conversation())
        waiting = owes_body or caller.queued > 0
        if waiting or self._steered:
            self._steered = True
            exchange.wait_on_caller(waiting, now)

    def _is_conversation(self) -> bool:
        """Whether the request may stay open for as long as its caller likes."""
        if self._request.is_rpc:
            return self.exchange.streams or self._status > 0
        return self._request.method == b"CONNECT"

    def _wants_upload(self) -> bool:
        """After the whole reply."""
        upstream = self.upstream
        return upstream is not None and not (upstream.closed or self._status >= 300 or self._request.is_rpc)

    # The request

    def start(self, line: "Line", now: float) -> None:
        exchange = self.exchange
        self.line = line
        if refusal := exchange.admit(self._request.deadline_fields, now):
            self._end_with(refusal)
            return
        if not self.caller.got_end:
            exchange.upload_began()
        elif self._request_left > 0:
            self.fail(Cause.BAD_REQUEST, "its body is not as long as it declared")
            return
        if not (now >= exchange.deadline.ends_at and self.expire(now)):
            self._connect(line, now)

    def _connect(self, line: "Line", now: float) -> None:
        connection = line.with_room()
        if connection is not None:
            self._send(connection, now)
            return
        self.exchange.dialing(now)
        self.owner.alarm.ring_by(self.exchange.deadline.due_at)
        line.wait(self)

    def connected(self, connection: "UpstreamConnection") -> None:
        now = monotonic()
        self.exchange.connected()
        if not (now >= self.exchange.deadline.ends_at and self.expire(now)):
            self._send(connection, now)
            self.steer(now)

    def _send(self, connection: "UpstreamConnection", now: float) -> None:
        exchange, request, ended = self.exchange, self._request, self.caller.got_end
        upstream = self.upstream = connection.open_stream()
        upstream.user = self
        formats, budget_ms, head_budget_ms = exchange.sending(now)
        fields = request.fields
        if formats is not None:
            fields = request.with_deadline(formats, budget_ms, head_budget_ms)
            if formats and budget_ms:
                self._budget_ends_at = now + budget_ms / 1000
            if exchange.policy.server_cap is not None:
                request.add_cap(fields, *exchange.server_cap(now))
        head_only = ended and not self._body_copy and self._request_trailers is None
        upstream.send_fields(fields, head_only)
        if self._body_copy is not None and not head_only and (self._body_copy or ended):
            self._forward(upstream, bytes(self._body_copy))
        self.owner.alarm.ring_by(exchange.deadline.due_at)

    def _request_data(self, data: bytes, now: float) -> None:
        exchange, upstream, ended = self.exchange, self.upstream, self.caller.got_end
        self._request_left = left_after(self._request_left, len(data), ended)
        if self._body_copy is not None:
            self._body_copy += data
        if upstream is not None:
            self._forward(upstream, data)
        if self._request.is_rpc:
            exchange.message_came(now)
        if ended:
            exchange.upload_ended(now)
            self.owner.alarm.ring_by(exchange.deadline.due_at)
        self._moved(now)

    def _forward(self, upstream: Stream, data: bytes) -> None:
        trailers = self._request_trailers
        upstream.send_data(data, self.caller.got_end and trailers is None)
        if trailers is not None:
            upstream.send_fields(trailers, True)
        if self._body_copy is not None and len(self._body_copy) > MOST_RESENT_BYTES:
            self._body_copy = None

    # The reply

    def _reply_head(self, upstream: Stream, fields: list[Field], now: float) -> None:
        exchange, method, ended = self.exchange, self._request.method, upstream.got_end
        layout, status = judge_reply(fields, self.owner.head_limit, ended)
        self._body_copy, self._heard = None, True
        if status < 200:
            if self.caller.connection.is_clogged:  # heads have no flow control, and these have no number
                raise BadMessage("its interim replies are more than the caller reads")
            self.caller.send_fields(fields, False)
            return
        tunnel = method == b"CONNECT" and status < 300
        if not (tunnel or method == b"HEAD" or status == 204 or status == 304):
            self._reply_left = left_after(layout.length(fields), 0, ended)
        endless = layout.type_at >= 0 and _is_endless(fields[layout.type_at][1]) is not None
        self._status = status
        exchange.reply_began(tunnel or endless, now)
        if ended:
            exchange.grpc_status = grpc_status_in(fields, layout)
        if status >= 500 and (member := revealed_call(exchange, status)):
            fields.append((b"proxy-status", member, True))
        if exchange.phase == STREAM:
            self.owner.alarm.ring_by(exchange.deadline.due_at)
        elif 0 < self._reply_left <= MOST_HELD_BYTES:
            self._held_head, self._hold = fields, Hold(now)
            return
        exchange.status = status
        self.caller.send_fields(fields, ended)
        if ended:
            self._reply_ended = True
            self._moved(now)

    def _reply_data(self, upstream: Stream, data: bytes, trailers: list[Field] | None, now: float) -> None:
        caller, ended = self.caller, upstream.got_end
        self._reply_left = left_after(self._reply_left, len(data), ended)
        if self._hold is not None:
            self._held_body += data
            if self._reply_left:
                upstream.acknowledge(len(self._held_body))
                self.exchange.moved(now)
                self._hold.more_came(now, self._release)
                return
            data = self._pass_held_head()
        caller.send_data(data, ended and trailers is None)
        if trailers is not None:
            caller.send_fields(trailers, True)
        self._reply_ended = ended
        self._moved(now)

    def _pass_held_head(self) -> bytes:
        """Return the body that was held with it."""
        self._end_hold()
        self.exchange.status = self._status
        self.caller.send_fields(self._held_head or [], False)
        body, self._held_head, self._held_body = self._held_body, None, b""
        return body

    def _release(self) -> None:
        self.caller.send_data(self._pass_held_head(), False)

    def _end_hold(self) -> None:
        if self._hold is not None:
            self._hold.end()
            self._hold = None

    def got_reset(self, stream: Stream, code: int, now: float) -> None:
        exchange = self.exchange
        if stream is self.caller:
            if stream.sent_end:
                self._finish(now)
                return
            self._end_with(exchange.caller_lost(now, self._send_stalled))
            if code >= 0 and not exchange.caller_gave_up:
                self.owner.count_waste(now)
            return
        self.upstream = None
        if self._reply_ended:  # it wants no more of the request
            self._moved(now)
        elif code == GARBLED:
            self.fail(Cause.BAD_RESPONSE, stream.connection.fault)
        elif code in (REFUSED_STREAM, LEFT_OUT) and not self._heard:
            most = MOST_RESENDS_AFTER_GOAWAY if code == LEFT_OUT else 1
            if not (exchange.may_resend(False, now) and self._resend(most, now)):
                self.fail(Cause.CONNECTION_REFUSED, "it refused the stream")
        elif code in (LOST, LEFT_OUT, REFUSED_STREAM):
            if not (stream.id > 1 and exchange.may_resend(True, now) and self._resend(1, now)):
                self.fail(Cause.CONNECTION_LOST)
        elif not self._budget_is_spent(now):
            self._stopped = code == NO_ERROR and self.caller.queued > 0
            if not self._stopped:
                self._pass_reset(code, now)
        # Otherwise it gave up at the budget that we sent. Our limit is a margin away, and names the cause.

    def _pass_reset(self, code: int, now: float) -> None:
        self._end_with(
            self.exchange.fail(Cause.CONNECTION_LOST, now, f"it reset the stream (error {code})"), code
        )

    def _budget_is_spent(self, now: float) -> bool:
        """And still stands for our limit, which an event stream or a parent's answer may have lifted."""
        last_at = self.exchange.deadline.ends_at - self.exchange.policy.margin_s
        return now + TIMER_SLACK_S >= max(self._budget_ends_at, last_at)

    def _resend(self, most: int, now: float) -> bool:
        if self._resends >= most or self._body_copy is None or self.line is None:
            return False
        self._resends += 1
        self.exchange.dialing(now)
        self._connect(self.line, now)
        return True

    # The exits

    @property
    def _send_stalled(self) -> bool:
        return self.upstream is not None and self.upstream.queued > 0

    def expire(self, now: float) -> bool:
        """The exchange is due. Return whether that ended it."""
        failure = self.exchange.expire(now, self._send_stalled)
        if failure is not None:
            self._end_with(failure)
        return failure is not None

    def fail(self, cause: Cause, why: str = "", error: str = "", status: int = 0) -> None:
        if self.exchange.phase != ENDED:
            self._end_with(self.exchange.fail(cause, monotonic(), why, error, status))

    def _refuse(self, stream: Stream, fault: BadMessage) -> None:
        if stream is self.caller:
            self.fail(Cause.BAD_REQUEST, str(fault), status=fault.status)
        else:
            self.fail(Cause.BAD_RESPONSE, str(fault))

    def _finish(self, now: float) -> None:
        self.exchange.finish(now)
        self.caller.close_once_sent()
        if self.upstream is not None:
            self.upstream.reset(CANCEL)
        self.owner.relay_ended(self, True, now)

    def _end_with(self, failure: Failure, passed_code: int = -1) -> None:
        """`passed_code` is that of the upstream's own reset, which passes unchanged."""
        caller, upstream, aftermath, now = self.caller, self.upstream, self.exchange.aftermath, monotonic()
        self._end_hold()
        self.owner.relay_ended(self, False, now)
        if self.line is not None:
            self.line.stop_waiting(self)
        if aftermath is not None:
            aftermath.status = self._status
            if self._reply_ended:
                aftermath.replied(now)
            elif upstream is None:
                aftermath.abandon("connection_lost", now)
            elif failure.cause is Cause.BAD_RESPONSE or (aftermath.to_the_end and not caller.got_end):
                aftermath.abandon(failure.cause.label, now)
            else:
                follow(aftermath, upstream, self._request.is_rpc)
                upstream = None
        if upstream is not None:
            upstream.reset(CANCEL)

        caller.user = None
        caller.discard_queue()
        if caller.closed or caller.sent_end or passed_code >= 0:
            caller.reset(passed_code if passed_code >= 0 else NO_ERROR if caller.sent_end else INTERNAL_ERROR)
        elif not failure.cut:
            self._answer(failure)
        elif failure.dialect is Dialect.GRPC and self._reply_left < 0:
            caller.send_fields(_as_fields(failure.grpc_fields()), True)
            caller.close_once_sent()
        else:
            caller.reset(CANCEL if failure.cause.is_timeout else INTERNAL_ERROR)

    def _answer(self, failure: Failure) -> None:
        caller = self.caller
        headers, body = failure.render(self._request.request_id)
        fields = [(b":status", b"%d" % failure.status, False), *_as_fields(headers)]
        if body:
            fields.append((b"content-length", b"%d" % len(body), True))
        if self._request.method == b"HEAD":
            body = b""
        caller.send_fields(fields, not body)
        if body:
            caller.send_data(body, True)
        caller.close_once_sent()


def _as_fields(headers: list[tuple[bytes, bytes]]) -> list[Field]:
    return [(name.lower(), value, True) for name, value in headers]
