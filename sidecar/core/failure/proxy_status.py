"""Writes and reads the sidecar's member of Proxy-Status (RFC 9209), with its parameters for other sidecars.

- `call-timeout`: one of this request's calls timed out. With `reveal_calls`, `culprit` names the innermost.
- `gave-up`: this failure has been retried as far as it should be.
- `not-sent`: it echoes the token that came in X-Deadline-Try, which no service behind a sidecar sees. So a
  service that relays such a reply from further in cannot pass for one that was never reached.
"""

import re
from functools import lru_cache
from hashlib import sha256
from typing import Final
from urllib.parse import quote, unquote

from sidecar.core.deadlines.calls import Call
from sidecar.core.durations import whole_ms
from sidecar.core.failure.causes import Cause
from sidecar.core.message.request import Head, Request
from sidecar.core.routing.table import DEFAULT_LABEL

TRY_HEADER: Final = b"X-Deadline-Try"
GAVE_UP: Final = b"; gave-up"
LONGEST_TOKEN_BYTES: Final = 64
LONGEST_CULPRIT: Final = 300

# Why a request timed out, when the limit that passed was not this sidecar's on it.
INNER_TIMEOUT: Final = "inner_timeout"
CALL_TIMEOUT: Final = "call_timeout"

_SF_TOKEN: Final = re.compile(r"[A-Za-z*][-!#$%&'*+.^_`|~0-9A-Za-z:/]*")
_GAVE_UP: Final = re.compile(rb";\s*gave-up\s*(?:[;,]|$)")
_CALL_TIMEOUT: Final = re.compile(rb";\s*call-timeout\s*(?:[;,]|$)")
_CULPRIT: Final = re.compile(rb';\s*culprit="([ !#-~]+)"')
_OWN_CAUSE: Final = re.compile(rb'; error=\w+; details="(\w+) after ')
_NOT_SENT: Final = re.compile(
    rb'("[^"]*"|[^;]+); error=\w+; details="(\w+) [^"]*"; not-sent="(\w+)"; from="(\w+)"; to="(\w+)"'
)
_CAUSES: Final = {cause.label.encode(): cause for cause in Cause}


def own_member(service: str, cause: Cause, details: str) -> bytes:
    return f'{_proxy_name(service)}; error={cause.proxy_error}; details="{details}"'.encode()


def passing_member(service: str, status: int, late_call: Call | None, reveal: bool, gave_up: bool) -> bytes:
    """For an upstream's own reply. It has no `error`, since the reply is not ours."""
    member = f"{_proxy_name(service)}; received-status={status}".encode()
    if late_call is not None:
        route = "" if late_call.route == DEFAULT_LABEL else f" on {late_call.route}"
        details = f"{late_call.upstream} timed out{route} after {whole_ms(late_call.took_s(0))} ms"
        member += b"; details=" + _sf_string(details.encode() if reveal else b"a call timed out")
        member += call_timeout_parameters(late_call, reveal)
    return member + GAVE_UP if gave_up else member


def call_timeout_parameters(late_call: Call, reveal: bool) -> bytes:
    culprit = late_call.culprit[:LONGEST_CULPRIT].encode()
    return b"; call-timeout; culprit=" + _sf_string(culprit) if reveal else b"; call-timeout"


class TimeoutReport:
    """What the sidecars further in say of a failing reply."""

    def __init__(self, cause: str, culprit: str) -> None:
        """`cause` is CALL_TIMEOUT, or that of the nearest one's own limit. Few name a `culprit`."""
        self.cause = cause
        self.culprit = culprit


def says_timed_out(reply: Head) -> TimeoutReport | None:
    said = b", ".join(reply.values(b"proxy-status"))
    if not said:
        return None
    if _CALL_TIMEOUT.search(said):
        named: list[bytes] = _CULPRIT.findall(said)
        culprit = unquote(named[-1].decode())[:LONGEST_CULPRIT] if named else ""
        return TimeoutReport(CALL_TIMEOUT, culprit)
    own = _OWN_CAUSE.search(said)
    cause = None if own is None else _CAUSES.get(own[1])
    return TimeoutReport(cause.label, "") if cause is not None and cause.is_timeout else None


def says_gave_up(reply: Head) -> bool:
    return any(_GAVE_UP.search(value) for value in reply.values(b"proxy-status"))


def not_sent_parameters(request: Request) -> bytes:
    token = request.try_token[:LONGEST_TOKEN_BYTES]
    seen = _digest(token, request.came_from.encode()), _digest(token, _host_of(request))
    return b'; not-sent=%s; from="%s"; to="%s"' % (_sf_string(token), *seen)


class NotSent:
    """What a sidecar further in has said of this very request."""

    def __init__(self, cause: Cause, is_proof: bool) -> None:
        """It is proof only from the upstream's own sidecar. Anything before that one may have done work."""
        self.cause = cause
        self.is_proof = is_proof


def says_not_sent(
    reply: Head, request: Request, token: bytes, upstream: str, sent_from: str
) -> NotSent | None:
    """Its own sidecar is at our connection's other end or, past a mesh, has the name that we called."""
    for value in reply.values(b"proxy-status"):
        said = _NOT_SENT.match(value) if token in value else None
        if said is not None and said[3] == token and said[2] in _CAUSES:
            host = _host_of(request).lower()
            names = _proxy_name(upstream).lower().encode(), re.split(rb"[.:]", host)[0]
            is_direct = sent_from != "" and said[4] == _digest(token, sent_from.encode())
            is_named = said[1].lower() in names and said[5] == _digest(token, host)
            return NotSent(_CAUSES[said[2]], is_direct or is_named)
    return None


def _digest(token: bytes, text: bytes) -> bytes:
    """Enough to compare by, with no address or header's value in a reply."""
    return sha256(token + text.lower()).hexdigest()[:16].encode()


def _host_of(request: Request) -> bytes:
    hosts = request.values(b"host")
    return hosts[0] if hosts else b""


def _sf_string(text: bytes) -> bytes:
    """RFC 8941 allows only ASCII."""
    return b'"' + quote(text, safe=" /{}*?=&:,").encode() + b'"'


@lru_cache(maxsize=16)
def _proxy_name(service: str) -> str:
    return service if _SF_TOKEN.fullmatch(service) else _sf_string(service.encode()).decode()
