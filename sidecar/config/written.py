"""From the core's values back to what a file would say."""

import re
from math import inf

import yaml

from sidecar.core.durations import format_duration
from sidecar.core.overload.admission import AUTO, NO_LIMIT
from sidecar.core.routing.policy import AUTO_HEDGE, NO_HEDGE, Policy, Retry, StreamMode
from sidecar.core.routing.server_cap import PRESETS, ServerCap
from sidecar.core.stats.status import Written

CUSTOM_CAP = "custom"  # its literals may be secret, so they are not repeated

_PLAIN = re.compile(
    r"[0-9.]+(?:ms|[smhd%])|[A-Za-z/](?:[-\w/.{}*?=&%+@~$(),;']|:(?! |$)| (?![ #]|$))*", re.ASCII
)
_NOT_TEXT = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
_PRESET_CAPS = {ServerCap.of(name, {}, {}): name for name in PRESETS}


def policy_keys(policy: Policy) -> dict[str, Written | None]:
    """None stands for a key whose default cannot be written."""
    stream: str | bool = "auto" if policy.stream is StreamMode.AUTO else policy.stream is StreamMode.ALWAYS
    return {
        "timeout": format_duration(policy.timeout_s),
        "upload": format_duration(policy.upload_s) if policy.upload_s else None,
        "stream": stream if policy.stream_s == inf else format_duration(policy.stream_s),
        "idle": format_duration(policy.idle_s),
        "margin": format_duration(policy.margin_s),
        "grace": format_duration(policy.grace_s),
        "inherit": policy.inherit,
        "idempotent": policy.idempotent,
        "propagate": policy.propagate,
        "retry": _written_retry(policy.retry),
        "hedge": written_hedge(policy.hedge_s),
        "detached": format_duration(policy.detached_s) if policy.detached_s else "none",
        "server_cap": _PRESET_CAPS.get(policy.server_cap, CUSTOM_CAP) if policy.server_cap else "none",
        "reveal_calls": policy.reveal_calls,
        "mode": policy.mode,
    }


def _written_retry(retry: Retry | None) -> Written:
    if retry is None or retry == Retry():
        return retry is not None
    return {"tries": retry.tries, "statuses": list(retry.statuses)}


def written_hedge(hedge_s: float) -> str:
    return {NO_HEDGE: "none", AUTO_HEDGE: "auto"}.get(hedge_s) or format_duration(hedge_s)


def route_keys(policy: Policy) -> dict[str, Written | None]:
    """With those that only a route has."""
    concurrency = written_concurrency(policy.route_concurrency)
    return policy_keys(policy) | {"concurrency": concurrency, "priority": policy.priority}


def written_concurrency(concurrency: int) -> str | int:
    return {AUTO: "auto", NO_LIMIT: "none"}.get(concurrency, concurrency)


def as_yaml(value: Written) -> str:
    """A key or a value on one line, in quotes only where it needs them."""
    if not isinstance(value, str):
        return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=inf).strip()[1:-1]
    if _PLAIN.fullmatch(value) and value.lower() not in _NOT_TEXT:  # the usual case, and much faster
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=inf).strip()
