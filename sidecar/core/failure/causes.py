"""Every way in which a request can fail, in one table."""

from enum import Enum
from typing import Final

from sidecar.core.message.dialects import GRPC_DEADLINE_EXCEEDED, GRPC_UNAVAILABLE


class Cause(Enum):
    """Status, RFC 9209 error type, and the wording of `detail`. The lower-case name is the metric's label."""

    DEADLINE_EXPIRED = 504, "proxy_internal_response", "no time was left for {route}, so it was not sent"
    CONNECT_TIMEOUT = 504, "connection_timeout", "{upstream} could not be reached within {limit}"
    SEND_TIMEOUT = 504, "connection_write_timeout", "{upstream} did not read all of {route} within {limit}"
    RESPONSE_TIMEOUT = 504, "http_response_timeout", "{upstream} did not answer {route} within {limit}"
    BODY_TIMEOUT = (
        504,
        "http_response_timeout",
        "{upstream} did not finish its reply to {route} within {limit}",
    )
    IDLE_TIMEOUT = 504, "connection_read_timeout", "the stream of {route} was silent for {limit}"
    SLOW_CALLER = (
        408,
        "http_request_error",
        "the limit of {limit} went on the caller's own sending or reading",
    )
    CONNECTION_REFUSED = 503, "connection_refused", "{upstream} is not accepting connections"
    DNS_ERROR = 503, "dns_error", "the name of {upstream} could not be resolved"
    TLS_ERROR = 503, "tls_protocol_error", "the TLS handshake with {upstream} failed"
    OVERLOADED = 503, "connection_limit_reached", "the sidecar is at one of its limits for {upstream}"
    SHED = 503, "destination_unavailable", "{upstream} had no room for {route} in time, so it was not sent"
    SHUTDOWN = 503, "proxy_internal_response", "the sidecar shut down before {route} finished"
    CONNECTION_LOST = 502, "connection_terminated", "{upstream} broke off before it had answered {route}"
    BAD_RESPONSE = 502, "http_protocol_error", "the reply of {upstream} to {route} is not valid HTTP"
    BAD_REQUEST = 400, "http_request_error", "the request is not valid"
    CALLER_GONE = 499, "http_request_error", "the caller hung up before {upstream} had answered {route}"
    INTERNAL_ERROR = 500, "proxy_internal_error", "the sidecar failed while handling {route}"

    status: int
    proxy_error: str
    wording: str
    label: str
    is_timeout: bool


for _cause in Cause:  # mypyc cannot compile an enum's __init__
    _cause.status, _cause.proxy_error, _cause.wording = _cause.value
    _cause.label, _cause.is_timeout = _cause.name.lower(), _cause.status in (504, 408)

UNREACHABLE: Final = (Cause.CONNECT_TIMEOUT, Cause.CONNECTION_REFUSED, Cause.DNS_ERROR, Cause.TLS_ERROR)


def rpc_code(cause: Cause, status: int) -> tuple[int, str, int]:
    """gRPC's status, Connect's code, and the HTTP status that Connect gives that code."""
    if cause.is_timeout:
        return GRPC_DEADLINE_EXCEEDED, "deadline_exceeded", 504
    if cause is Cause.BAD_REQUEST:
        return (8, "resource_exhausted", 429) if status == 431 else (3, "invalid_argument", 400)
    if cause is Cause.CALLER_GONE:
        return 1, "canceled", 499
    if cause in (Cause.BAD_RESPONSE, Cause.INTERNAL_ERROR):
        return 13, "internal", 500
    return GRPC_UNAVAILABLE, "unavailable", status  # 502 if it was sent, since balancers repeat a 503
