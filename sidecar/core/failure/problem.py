"""The JSON body of a failure (RFC 9457)."""

from msgspec import Struct


class Problem(Struct, kw_only=True, omit_defaults=True):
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
    tries: int
    trace_id: str | None = None  # only if the request is part of a trace
    queued_ms: int | None = None  # only if it was shed
    calls: list[dict[str, object]] | None = None  # only with `reveal_calls`
