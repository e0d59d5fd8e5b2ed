"""Reads one request's body from its caller's stream, and writes the reply or the failure."""

from typing import TYPE_CHECKING, Final

from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import Failure
from sidecar.core.lifecycle.exchange import TIMED_OUT, Exchange
from sidecar.core.message.dialects import Dialect
from sidecar.core.message.request import Fields
from sidecar.core.message.syntax import BadMessage
from sidecar.core.overload.place import Place
from sidecar.downstream.relay import PASSED
from sidecar.http2.attempt import Http2Attempt, StreamReceiver
from sidecar.http2.compression import Field
from sidecar.http2.frames import CANCEL, INTERNAL_ERROR, NO_ERROR, PROTOCOL_ERROR, RST_STREAM, WORD
from sidecar.http2.heads import left_after, size_of, validate_trailers
from sidecar.http2.requests import Http2Request
from sidecar.http2.stream import Stream
from sidecar.net.memory import Charge
from sidecar.upstream.attempt import Attempt, Break
from sidecar.upstream.dispatch import UPLOADED
from sidecar.upstream.pool import Pool

if TYPE_CHECKING:
    from sidecar.http2.caller import Http2Caller

HOPELESS_MS: Final = 10  # as a caller's budget


class Http2Relay(StreamReceiver):
    # Most requests never change these, so they do not pay for setting them.
    _reply_head: list[Field] | None = None
    _reply_trailers: list[Field] | None = None
    _trailers_charge: Charge | None = None
    _is_malformed = False
    _reply_ended = False
    _reply_is_sized = False
    _reset_code = -1  # of the upstream's own reset, which passes unchanged
    _stopped: Attempt | None = None  # it was reset with no error, which passes after the data before it

    def __init__(
        self, caller: "Http2Caller", stream: Stream, exchange: Exchange, request: Http2Request, pool: Pool
    ) -> None:
        super().__init__(exchange, pool, caller.alarm)
        self._caller = caller
        self._stream = stream
        self._request = request
        self._request_left = request.length
        stream.user = self

    def new_attempt(self, place: Place) -> Attempt:
        self._reset_code = -1
        return Http2Attempt(self, place, self._request)

    # The request

    def begin(self, now: float) -> None:
        body_bytes = 0 if self._stream.got_end else self._request_left or -1
        is_heavy = len(self._caller.waiting) > 0  # its connection already has replies that are held up
        if self.take_in(body_bytes, is_heavy, now) and self._stream.got_end and self._request_left > 0:
            self._refuse(BadMessage("its body is not as long as it declared"), now)

    def _refuse(self, fault: BadMessage, now: float) -> None:
        self._is_malformed = fault.status == 400
        self.fail(Cause.BAD_REQUEST, now, str(fault), status=fault.status)

    def got_fields(self, fields: list[Field], now: float) -> None:
        try:
            validate_trailers(fields, self._caller.head_limit, self._stream.got_end)
        except BadMessage as fault:
            self._refuse(fault, now)
            return
        self.request_trailers, self._trailers_charge = fields, Charge(size_of(fields))
        self.got_data(b"", now)

    def got_data(self, data: bytes, now: float) -> None:
        ended = self._stream.got_end
        try:
            self._request_left = left_after(self._request_left, len(data), ended)
        except BadMessage as fault:
            self._refuse(fault, now)
            return
        self.request_data(data, ended, now)

    def got_reset(self, code: int, now: float) -> None:
        answered = self.reply == PASSED
        self.caller_lost(now)
        if code >= 0 and not answered and self.exchange.caller != TIMED_OUT:
            self._caller.count_waste(now)

    def throttle(self, request_backlog: int) -> None:
        if request_backlog >= 0:
            self._stream.acknowledge(request_backlog)

    def reply_backlog(self) -> int:
        return self._stream.queued

    # The reply

    def pass_interim(self, fields: list[Field], now: float) -> None:
        if self._caller.is_clogged:  # heads have no flow control, and these have no number
            raise BadMessage("its interim replies are more than the caller reads")
        self._stream.send_fields(fields, False)
        self.update_backpressure(now)

    def pass_head(self, fields: list[Field], status: int, length: int, ended: bool, now: float) -> None:
        if self.proxy_status:
            fields.append((b"proxy-status", self.proxy_status, True))
        self._reset_code = -1  # that was another try's
        self._reply_head, self._reply_ended, self._reply_is_sized = fields, ended, length >= 0
        self.reply_head_came(status, length, b"", ended, now)
        if ended or self.upload != UPLOADED:
            self.made_progress(now)

    def pass_body(
        self, data: bytes, trailers: list[Field] | None, whole: bool, ended: bool, now: float
    ) -> None:
        self._reply_trailers, self._reply_ended = trailers, ended
        self.reply_data_came(data, whole, now)
        self.made_progress(now)

    def pass_reset(self, attempt: Attempt, code: int, now: float) -> None:
        self._stopped = attempt if code == NO_ERROR and self._stream.queued else None
        if self._stopped is None:
            self._reset_code = code
            attempt.broke(Break.RESET, now, f"it reset the stream (error {code})")

    def made_progress(self, now: float) -> None:
        if self._stopped is not None and not self._stream.queued:
            self.pass_reset(self._stopped, NO_ERROR, now)
            return
        if self._stream.sent_end:
            self.reply = PASSED
        self.moved(now)

    def write_head(self, body: bytes) -> None:
        head_only = self._reply_ended and not body and self._reply_trailers is None
        self._stream.send_fields(self._reply_head or [], head_only)
        if body or self._reply_trailers is not None:
            self.write_body(body)

    def write_body(self, data: bytes) -> None:
        trailers = self._reply_trailers
        self._stream.send_data(data, self._reply_ended and trailers is None)
        if trailers is not None:
            self._stream.send_fields(trailers, True)

    # The end

    def succeeded(self, now: float) -> None:
        self._stream.close_once_sent()
        self._caller.relay_ended(self, True, now)

    def write_failure(self, failure: Failure, now: float) -> None:
        stream, self._stopped = self._stream, None
        self._caller.relay_ended(self, False, now)
        stream.discard_queue()
        if self.exchange.sent and _is_callers_doing(failure):
            self._caller.count_waste(now)  # it has cost the upstream a reset
        if self._reset_code >= 0 and failure.cause is Cause.CONNECTION_LOST:
            stream.reset(self._reset_code)
        elif stream.closed or stream.sent_end:
            stream.reset(NO_ERROR)
        elif not failure.cut:
            send_failure(stream, failure, self._request.method == b"HEAD", self._is_malformed)
        elif self._is_malformed:
            stream.reset(PROTOCOL_ERROR)
        elif failure.dialect is Dialect.GRPC and not self._reply_is_sized:
            stream.send_fields(_as_fields(failure.grpc_fields()), True)
            stream.close_once_sent()
        else:
            stream.reset(CANCEL if failure.cause.is_timeout else INTERNAL_ERROR)

    def crashed(self, error: Exception) -> None:
        self._caller.crashed(error)


def _is_callers_doing(failure: Failure) -> bool:
    problem = failure.problem
    has_no_time = problem.limit_source == "caller" and problem.limit_ms < HOPELESS_MS
    return has_no_time or failure.cause in (Cause.BAD_REQUEST, Cause.SLOW_CALLER)


def send_failure(stream: Stream, failure: Failure, head_only: bool, is_malformed: bool) -> None:
    headers, body = failure.render()
    if failure.cause is Cause.OVERLOADED and len(body) > min(
        stream.send_window, stream.connection.send_window
    ):
        body = b""  # it would wait in the memory that has run short
    fields = [(b":status", b"%d" % failure.status, False), *_as_fields(headers)]
    if body:
        fields.append((b"content-length", b"%d" % len(body), True))
    stream.send_fields(fields, head_only or not body)
    if body and not head_only:
        stream.send_data(body, True)
    if not is_malformed:
        stream.close_once_sent()
    elif stream.closed:  # RFC 9113, 8.1.1, asks for the error after any reply
        stream.user = None
        stream.connection.write(RST_STREAM, 0, stream.id, WORD.pack(PROTOCOL_ERROR))
    else:
        stream.reset(PROTOCOL_ERROR)


def _as_fields(headers: Fields) -> list[Field]:
    return [(name.lower(), value, True) for name, value in headers]
