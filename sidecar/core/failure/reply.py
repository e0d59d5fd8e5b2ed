"""What a caller is told when its request fails (RFC 9457 and RFC 9209).

It holds configured names only: no address, no query and no header value but the request's ids.
"""

import traceback
from functools import cache
from http import HTTPStatus
from operator import itemgetter
from typing import Final
from urllib.parse import quote

from msgspec import json

from sidecar.core.failure.causes import Cause, rpc_code
from sidecar.core.failure.problem import Problem
from sidecar.core.failure.proxy_status import own_member
from sidecar.core.message.dialects import Dialect, dialect_of
from sidecar.core.message.request import Fields, Request

LONGEST_ECHO_BYTES: Final = 200
RETRY_AFTER_S: Final = b"1"  # the least that is not "at once"

_CONNECT_END_OF_STREAM: Final = b"\x02"
_UNESCAPED_IN_GRPC: Final = bytes(range(32, 127)).replace(b"%", b"")
_encode: Final = json.Encoder().encode


class Failure:
    def __init__(self, request: Request, cause: Cause, problem: Problem, cut: bool) -> None:
        """`cut`: a head has already gone to the caller, so it cannot be told in the usual way."""
        self.cause = cause
        self.problem = problem
        self.cut = cut
        self.request_id = request.request_id
        self.status = problem.status  # in the caller's dialect, where it may be 200
        self.grpc_status = -1
        self.cors: Fields = []
        self.status_parameters = b""  # of Proxy-Status, for the sidecars in front
        dialect, content_type = dialect_of(request)
        self.dialect, self.content_type = dialect, b"application/problem+json"
        if dialect is not Dialect.HTTP:
            self.content_type = content_type or b"application/json"
            self.grpc_status, _, self.status = rpc_code(cause, problem.status)
            if dialect is not Dialect.CONNECT and cause is not Cause.CALLER_GONE:
                self.status = 200  # gRPC's clients would read a 504 as "try again"

    def render(self) -> tuple[Fields, bytes]:
        """Return the reply's fields and its body."""
        problem, dialect = self.problem, self.dialect
        member = own_member(problem.service, self.cause, self._gist)
        fields = [
            (b"Content-Type", self.content_type),
            (b"Proxy-Status", member + self.status_parameters if self.status_parameters else member),
            (b"X-Request-Id", self.request_id[:LONGEST_ECHO_BYTES]),
            (b"Cache-Control", b"no-store"),
        ]
        if self.cors:
            fields += self.cors
        if problem.queued_ms is not None:
            fields.append((b"Retry-After", RETRY_AFTER_S))
        if dialect is Dialect.HTTP:
            return fields, _encode(problem) + b"\n"
        if dialect in (Dialect.GRPC, Dialect.GRPC_WEB):
            return fields + self.grpc_fields(), b""
        error = {"code": rpc_code(self.cause, problem.status)[1], "message": self._message}
        if dialect is Dialect.CONNECT:
            return fields, _encode(error)
        last = _encode({"error": error})
        return fields, _CONNECT_END_OF_STREAM + len(last).to_bytes(4) + last

    def grpc_fields(self) -> Fields:
        message = quote(self._message, safe=_UNESCAPED_IN_GRPC)
        return [(b"grpc-status", b"%d" % self.grpc_status), (b"grpc-message", message.encode())]

    @property
    def _gist(self) -> str:
        return f"{self.problem.cause} after {self.problem.elapsed_ms} ms"

    @property
    def _message(self) -> str:
        calls = "".join(
            f"; {call['upstream']} {call['route']}: {call['result']} after {call['ms']} ms"
            for call in sorted(self.problem.calls or (), key=itemgetter("ms"))[-1:]
        )
        return f"{self._gist}: {self.problem.detail}{calls}"


@cache
def reason_phrase(status: int) -> str:
    return "Caller Gone" if status == Cause.CALLER_GONE.status else HTTPStatus(status).phrase


def as_text(sent: bytes) -> str:
    """What the caller sent, fit for a reply or the log."""
    return sent[:LONGEST_ECHO_BYTES].decode("utf-8", "backslashreplace")


def describe_crash(error: BaseException) -> dict[str, object]:
    """For the log. Without the exception's message, which may quote a header."""
    return {"exception": type(error).__name__, "traceback": "".join(traceback.format_tb(error.__traceback__))}
