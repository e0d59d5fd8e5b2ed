"""What a caller is told when its request fails (RFC 9457 and RFC 9209).

It holds configured names only: no address, no query and no header value but the request's id.
"""

import re
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import quote

import msgspec

from sidecar.core.causes import Cause

LONGEST_ECHO_BYTES = 200

_SF_TOKEN = re.compile(r"[A-Za-z*][-!#$%&'*+.^_`|~0-9A-Za-z:/]*")


class Problem(msgspec.Struct, kw_only=True):
    """The members of the JSON body."""

    title: str
    status: int
    detail: str
    cause: str
    elapsed_ms: int
    limit_ms: int
    limit_source: str
    service: str
    upstream: str
    route: str
    request_id: str
    upstream_state: str
    outcome: str
    retry_safe: bool


class Failure(msgspec.Struct):
    cause: Cause
    problem: Problem
    cut: bool  # a head has already gone to the caller, so it cannot be told

    def body(self) -> bytes:
        return msgspec.json.encode(self.problem) + b"\n"

    def proxy_status(self) -> bytes:
        problem = self.problem
        details = f"{problem.cause} after {problem.elapsed_ms} ms"
        return f'{_proxy_name(problem.service)}; error={self.cause.proxy_error}; details="{details}"'.encode()


@lru_cache(maxsize=16)
def _proxy_name(service: str) -> str:
    """A token or a string of RFC 8941, which allows only ASCII."""
    return service if _SF_TOKEN.fullmatch(service) else f'"{quote(service, safe=" ")}"'


def reason_phrase(status: int) -> str:
    return "Caller Gone" if status == Cause.CALLER_GONE.status else HTTPStatus(status).phrase


def as_text(sent: bytes) -> str:
    """What the caller sent, fit for a reply or the log."""
    return sent[:LONGEST_ECHO_BYTES].decode(errors="backslashreplace")
