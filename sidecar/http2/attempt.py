"""Writes one request on a stream to the upstream, and reads its reply."""

import re
from functools import partial
from typing import Final

from sidecar.core.lifecycle.edits import AttemptEdits
from sidecar.core.message.request import Head
from sidecar.core.message.syntax import ENDLESS_TYPE, BadMessage
from sidecar.core.overload.place import Place
from sidecar.downstream.relay import Relay
from sidecar.http2.compression import Field
from sidecar.http2.frames import CANCEL, GARBLED, LEFT_OUT, LOST, REFUSED_STREAM
from sidecar.http2.heads import FieldList, grpc_status_in, left_after, validate_reply, validate_trailers
from sidecar.http2.pool import Http2Connection
from sidecar.http2.requests import Http2Request
from sidecar.net.transport import Transport
from sidecar.upstream.attempt import REPLIED, SENT, Attempt, Break

_is_endless: Final = re.compile(ENDLESS_TYPE, re.IGNORECASE).match
_BREAKS: Final = {REFUSED_STREAM: Break.REFUSED, LEFT_OUT: Break.LEFT_OUT, LOST: Break.LOST}


class StreamReceiver(Relay):
    """Where the frames of a reply go."""

    request_trailers: list[Field] | None = None

    def pass_interim(self, fields: list[Field], now: float) -> None:
        raise NotImplementedError

    def pass_head(self, fields: list[Field], status: int, length: int, ended: bool, now: float) -> None:
        raise NotImplementedError

    def pass_body(
        self, data: bytes, trailers: list[Field] | None, whole: bool, ended: bool, now: float
    ) -> None:
        raise NotImplementedError

    def pass_reset(self, attempt: Attempt, code: int, now: float) -> None:
        raise NotImplementedError


class Http2Attempt(Attempt):
    _left = -1  # of the reply's declared length
    _sent_at = 0.0
    _reply_fields: list[Field] | None = None

    def __init__(self, relay: StreamReceiver, place: Place, request: Http2Request) -> None:
        super().__init__(relay, place)
        self.status_in_trailers = request.is_rpc
        self._relay: StreamReceiver | None = relay
        self._request = request

    # The request

    def write_head(
        self, connection: Transport, edits: AttemptEdits, body: bytes, ended: bool, now: float
    ) -> None:
        assert isinstance(connection, Http2Connection) and self._relay is not None
        self._stream = stream = connection.open_stream()
        stream.user, self._sent_at = self, now
        head_only = ended and not body and self._relay.request_trailers is None
        stream.send_fields(self._request.head(edits), head_only)
        if not head_only:
            self.write_body(body, ended)

    def write_body(self, data: bytes, ended: bool) -> None:
        trailers = None if self._relay is None else self._relay.request_trailers
        self._stream.send_data(data, ended and trailers is None)
        if trailers is not None:
            self._stream.send_fields(trailers, True)

    def seems_stuck(self, now: float) -> None:
        connection = self.transport
        if isinstance(connection, Http2Connection) and 2 * connection.heard_at < self._sent_at + now:
            connection.probe(now)

    def request_backlog(self) -> int:
        return -1 if self._stream.closed else self._stream.queued

    def throttle(self, reply_backlog: int) -> None:
        self._stream.acknowledge(reply_backlog)

    def made_progress(self, now: float) -> None:
        if self._relay is not None:
            self._relay.moved(now)

    # The reply

    def reply_head(self) -> Head:
        return FieldList(self._reply_fields or [])

    def got_fields(self, fields: list[Field], now: float) -> None:
        stream = self._stream
        # A head that nobody will read may be larger.
        limit = stream.connection.most_decoded_bytes if self._relay is None else stream.connection.head_limit
        try:
            if self.state == SENT:
                self._take_head(fields, limit, stream.got_end, now)
            else:
                self.grpc_status = grpc_status_in(fields, validate_trailers(fields, limit, stream.got_end))
                self._take_body(b"", fields, now)
        except BadMessage as fault:
            self.broke(Break.GARBLED, now, str(fault))

    def got_data(self, data: bytes, now: float) -> None:
        try:
            if self.state == SENT:
                raise BadMessage("its body came before its head")
            self._take_body(data, None, now)
        except BadMessage as fault:
            self.broke(Break.GARBLED, now, str(fault))

    def _take_head(self, fields: list[Field], limit: int, ended: bool, now: float) -> None:
        (layout, status), method = validate_reply(fields, limit, ended), self._request.method
        if status < 200:
            self.got_head(status, False, now)
            if self._relay is not None:
                self._relay.pass_interim(fields, now)
            return
        self._reply_fields = fields
        if isinstance(self.transport, Http2Connection):
            self.transport.replied_at = now
        self.tunnel = method == b"CONNECT" and status < 300
        if not (self.tunnel or method == b"HEAD" or status == 204 or status == 304):
            self._left = left_after(layout.length(fields), 0, ended)
        if ended:
            self.grpc_status = grpc_status_in(fields, layout)
        endless = layout.type_at >= 0 and _is_endless(fields[layout.type_at][1]) is not None
        self.got_head(status, self.tunnel or endless, now)
        if ended:
            self.got_end(now)
        if self._relay is None:
            return
        if self.is_set_aside:
            self.keep(partial(self._relay.pass_head, fields, status, self._left, ended), 0, now)
        else:
            self._relay.pass_head(fields, status, self._left, ended, now)

    def _take_body(self, data: bytes, trailers: list[Field] | None, now: float) -> None:
        ended = self._stream.got_end
        self._left = left_after(self._left, len(data), ended)
        if ended:
            self.got_end(now)
        if self._relay is None:
            self._stream.acknowledge(0)
        elif self.is_set_aside:
            self.keep(partial(self._relay.pass_body, data, trailers, not self._left, ended), len(data), now)
        else:
            self._relay.pass_body(data, trailers, not self._left, ended, now)

    def got_reset(self, code: int, now: float) -> None:
        if self.state == REPLIED:  # it wants no more of the request
            self.made_progress(now)
        elif code == GARBLED:
            self.broke(Break.GARBLED, now, self._stream.connection.fault)
        elif code in _BREAKS or self._relay is None or self.is_set_aside:
            self.broke(_BREAKS.get(code, Break.RESET), now)
        else:
            self._relay.pass_reset(self, code, now)

    # Letting go

    def discard_reply(self, now: float) -> None:
        self._relay = None
        if self._stream.closed:  # its reset was waiting to be passed on
            self.broke(Break.RESET, now)
        else:
            self._stream.acknowledge(0)

    def release_connection(self, in_step: bool, request_open: bool, now: float) -> None:
        self._relay = None
        self._stream.reset(CANCEL)
