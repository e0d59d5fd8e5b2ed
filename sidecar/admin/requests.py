"""Recent timed-out and detached requests. They hold paths and ids, so only this pod may see them."""

from datetime import UTC, datetime, timedelta
from time import monotonic

from aiohttp.web_request import BaseRequest
from msgspec import structs

from sidecar.core.durations import whole_ms
from sidecar.core.failure.causes import Cause
from sidecar.core.failure.proxy_status import CALL_TIMEOUT, INNER_TIMEOUT
from sidecar.core.stats.recent import Record

_TIMEOUTS = {cause.label for cause in Cause if cause.is_timeout} | {INNER_TIMEOUT, CALL_TIMEOUT}


def is_timeout(record: Record) -> bool:
    return record.cause in _TIMEOUTS


def is_local(request: BaseRequest) -> bool:
    """Not all of 127/8: a mesh forwards other hosts' traffic from 127.0.0.6."""
    return (request.remote or "").removeprefix("::ffff:") in ("127.0.0.1", "::1")


def describe_record(record: Record) -> dict[str, object]:
    now, fields = monotonic(), structs.asdict(record)
    started_at, ended_at = fields.pop("started_at"), fields.pop("ended_at")
    fields["started"] = datetime.now(UTC) - timedelta(seconds=now - started_at)
    fields["elapsed_ms"] = whole_ms((ended_at or now) - started_at)
    return fields
