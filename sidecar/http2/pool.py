"""Connections to an upstream. Each serves one caller's connection, as it would with no sidecar between.

So no caller can stall or break another's streams, and balancers see as many connections as there are callers.
"""

import socket
from math import inf
from time import monotonic
from typing import Final

from sidecar.core.failure.causes import Cause
from sidecar.core.failure.reply import describe_crash
from sidecar.core.lifecycle.cluster_info import Emit
from sidecar.core.permits import Permit
from sidecar.http2.connection import Connection
from sidecar.http2.frames import (
    ENABLE_PUSH,
    LARGEST,
    LEFT_OUT,
    NO_ERROR,
    PING,
    PREFACE,
    SETTINGS,
    ConnectionFault,
)
from sidecar.http2.stream import Stream
from sidecar.net.alarm import Alarm
from sidecar.net.tls import TlsSession
from sidecar.net.transport import Transport
from sidecar.pki.wording import in_words
from sidecar.upstream.connector import Connector
from sidecar.upstream.pool import Dial, Pool, Unwanted

ANSWER_WITHIN_S: Final = 1.5
CLOSED_AFTER_S: Final = 20.0


class Http2Connection(Connection):
    def __init__(
        self, sock: socket.socket, tls: TlsSession | None, pool: "Http2Pool", permit: Permit, dial: Dial
    ) -> None:
        super().__init__(sock, tls, pool.head_limit)
        self._retired = False  # it takes no new stream, and closes after its last
        self._pool = pool
        self._permit = permit
        self._dial: Dial | None = dial  # until the upstream has said that it will take a stream
        self._alarm = Alarm(self.retire)
        self._probe_alarm = Alarm(self._judge_probe)
        self._probed_at = self._pinged_at = -inf
        self.replied_at = 0.0  # when a reply last began on it
        self._outbox = PREFACE
        self.greet(ENABLE_PUSH, 0)

    @property
    def has_room(self) -> bool:
        if self._retired or not self.greeted or len(self.streams) >= self.most_streams:
            return False
        return not (self.blocked and self.is_clogged)

    def open_stream(self) -> Stream:
        self.fit_window()
        self.last_id += 2 if self.last_id else 1
        self._retired = self.last_id == LARGEST
        return Stream(self, self.last_id)

    def retire(self) -> None:
        self._retired = True
        self.stream_closed()

    def probe(self, now: float) -> None:
        """It has been silent while a request waited. Any frame will do as an answer."""
        if now < self._probed_at + ANSWER_WITHIN_S or self.heard_at < self._probed_at or not self.open:
            return
        if self.replied_at > self._pinged_at:
            self._pinged_at = now
            self.write(PING, 0, 0, bytes(8))
        else:  # gRPC's servers hang up on a few pings with no reply between, but acknowledge any settings
            self.write(SETTINGS, 0, 0, b"")
        self._probed_at = now
        self._probe_alarm.ring_by(now + ANSWER_WITHIN_S)

    def _judge_probe(self) -> None:
        try:
            self.catch_up()
            if not self.open or self.heard_at >= self._probed_at:
                return
            if monotonic() >= self._probed_at + CLOSED_AFTER_S:
                self.vanished()
            elif (
                monotonic() >= self._probed_at + ANSWER_WITHIN_S
            ):  # it may only have paused, so its streams run on
                self._pool.emit("dead_connection", {"address": str(self._pool.dialer.upstream.endpoint)})
                self._probe_alarm.ring_by(self._probed_at + CLOSED_AFTER_S)
                self.retire()
            else:
                self._probe_alarm.ring_by(self._probed_at + ANSWER_WITHIN_S)
        except Exception as error:
            self.crashed(error)

    def stream_closed(self) -> None:
        if self._retired and self.open and not self.streams:
            self.write_goaway(0, NO_ERROR, "")
            self.close()

    def settings_changed(self) -> None:
        dial = self._dial
        if dial is not None and self.has_room:
            self._dial = None
            self._alarm.ring_by(monotonic() + self._pool.age_s)
            dial.ready()

    def going_away(self, last_id: int) -> None:
        self.retire()
        for stream in [stream for stream in self.streams.values() if stream.id > last_id]:
            self.end_stream(stream, LEFT_OUT, monotonic())

    def faulted(self, fault: ConnectionFault) -> None:
        self.write_goaway(0, fault.code, self.fault)
        self.flush()
        self.drop()

    def closed(self) -> None:
        dial, self._dial, self._retired = self._dial, None, True
        self._alarm.discard()
        self._probe_alarm.discard()
        self._pool.connections.remove(self)
        self._pool.count_connection(-1)
        self._permit.release()
        if dial is not None and self.tls is not None and self.tls.was_refused:
            dial.unreachable(Cause.TLS_ERROR, in_words(self.tls.failure), "")
        elif dial is not None and self.fault:
            dial.unreachable(Cause.BAD_RESPONSE, f"the caller used HTTP/2, and {self.fault}", "")
        elif dial is not None:
            dial.unreachable(
                Cause.CONNECTION_REFUSED, "it closed an HTTP/2 connection before any request", ""
            )
        self.end_streams()

    def crashed(self, error: Exception) -> None:
        self._pool.emit("error", describe_crash(error))
        self.drop()


class Http2Pool(Pool):
    """One caller's connections to one upstream."""

    def __init__(self, connector: Connector, head_limit: int, emit: Emit) -> None:
        super().__init__(connector.dialer, connector.quota, "h2", multiplexed=True)
        self.connections: list[Http2Connection] = []
        self.age_s = connector.age_s
        self.head_limit = head_limit
        self.emit = emit

    def take(self, unwanted: Unwanted | None, now: float) -> Transport | None:
        for connection in self.connections:
            if connection.has_room and (unwanted is None or not unwanted.covers(connection)):
                return connection
        return None

    def open(self, sock: socket.socket, tls: TlsSession | None, permit: Permit, dial: Dial) -> Transport:
        self.connections.append(Http2Connection(sock, tls, self, permit, dial))
        return self.connections[-1]

    def has_room(self, connection: Transport) -> bool:
        return isinstance(connection, Http2Connection) and connection.has_room

    def evict_idle(self) -> bool:
        for connection in self.connections:
            if connection.has_room and not connection.streams:
                connection.retire()
                return True
        return False

    def close(self) -> None:
        for connection in self.connections.copy():
            connection.retire()
