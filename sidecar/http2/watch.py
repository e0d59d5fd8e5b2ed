"""Reads the reply on a stream whose caller has been let go. gRPC's verdict is in its trailers."""

from sidecar.core.aftermath import Aftermath
from sidecar.core.messages import BadMessage
from sidecar.http2.compression import Field
from sidecar.http2.frames import CANCEL
from sidecar.http2.heads import grpc_status_in, judge_reply, judge_trailers
from sidecar.http2.stream import Stream, User
from sidecar.net.watch import Watch


def follow(aftermath: Aftermath, stream: Stream, is_rpc: bool) -> None:
    watch = _StreamWatch(aftermath, stream)
    stream.user = _Reader(watch, aftermath.to_the_end or is_rpc)
    stream.acknowledge(0)
    watch.begin()


class _StreamWatch(Watch):
    def __init__(self, aftermath: Aftermath, stream: Stream) -> None:
        super().__init__(aftermath)
        self.head_at = 0.0
        self._stream = stream

    def catch_up(self) -> None:
        self._stream.connection.catch_up()

    def let_go(self) -> None:
        self._stream.reset(CANCEL)

    def give_up(self, reason: str) -> None:
        if self.head_at and not self.aftermath.to_the_end:  # a head is a late reply, whatever follows
            self.replied(self.head_at)
        else:
            super().give_up(reason)


class _Reader(User):
    def __init__(self, watch: _StreamWatch, to_the_end: bool) -> None:
        self._watch = watch
        self._to_the_end = to_the_end

    def got_fields(self, stream: Stream, fields: list[Field], now: float) -> None:
        watch, limit = self._watch, stream.connection.most_decoded_bytes
        try:
            if watch.aftermath.status:
                layout = judge_trailers(fields, limit, stream.got_end)
            else:
                layout, status = judge_reply(fields, limit, stream.got_end)
                if status < 200:
                    return
                watch.head_at = now
                watch.aftermath.reply_began(status, now)
        except BadMessage:
            watch.give_up("bad_response")
            return
        if stream.got_end or not self._to_the_end:
            watch.aftermath.grpc_status = grpc_status_in(fields, layout)
            watch.replied(now)

    def got_data(self, stream: Stream, data: bytes, now: float) -> None:
        if not self._watch.aftermath.status:
            self._watch.give_up("bad_response")
        elif stream.got_end:
            self._watch.replied(now)
        else:
            stream.acknowledge(0)

    def got_reset(self, stream: Stream, code: int, now: float) -> None:
        self._watch.give_up("connection_lost")
