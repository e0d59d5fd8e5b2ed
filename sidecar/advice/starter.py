"""Writes a first config."""

import re

from sidecar.advice.openapi import Api, Operation
from sidecar.config.settings import ADMIN_PORT, LISTEN_PORT, OUTBOUND_PORT
from sidecar.config.values import LONGEST_NAME
from sidecar.config.written import as_yaml
from sidecar.core.durations import format_duration
from sidecar.core.routing.policy import Policy

USUAL_PORT = 8000
COMMENT_AT = 33

_EXAMPLE_ROUTES = """\
routes:
#  GET /orders/{id}: 800ms
#  POST /orders: 2s
#  /exports/*:
#    timeout: 10s                # to the reply's head
#    stream: 60m                 # for its body
"""
_EXAMPLE_CALLS = f"""\
# To limit the service's own calls too, give it http_proxy=http://127.0.0.1:{OUTBOUND_PORT}.
#outbound:
#  timeout: 10s
#  dependencies:
#    inventory:
#      upstream: http://inventory:8800
#      routes:
#        GET /stock/{{sku}}: 300ms
"""


def starter(api: Api, *, service: str | None, upstream: str | None, observe: bool) -> str:
    usable = api.local_port and api.local_port < 65536 and not LISTEN_PORT <= api.local_port <= ADMIN_PORT
    slug = "-".join(re.findall(r"[^\W_]+", (api.title or "").lower()))[:LONGEST_NAME]
    default_s = api.timeout_s or Policy().timeout_s
    mode, about_mode = "enforce", "or observe: count what would time out, and cut nothing"
    if observe:
        mode, about_mode = "observe", "nothing is cut until this says enforce"
    top: list[tuple[str, str | int, str]] = [
        ("service", service or slug or "my-service", "the name in errors, logs and metrics"),
        (
            "upstream",
            upstream or f"http://127.0.0.1:{api.local_port if usable else USUAL_PORT}",
            "where the service listens",
        ),
        ("listen", LISTEN_PORT, "where its callers now connect"),
        ("admin", ADMIN_PORT, "the status page, probes and metrics"),
        ("mode", mode, about_mode),
        ("timeout", format_duration(default_s), "for requests that match no route"),
    ]
    lines = [f"{f'{key}: {as_yaml(value)}':{COMMENT_AT - 1}} # {about}" for key, value, about in top]
    lines += [
        "",
        f"# Once there has been traffic, `sidecar suggest 127.0.0.1:{ADMIN_PORT}` proposes these limits.",
    ]
    if api.routes:
        lines += ["routes:", *(_route(operations, default_s) for operations in api.routes), ""]
    else:
        lines.append(_EXAMPLE_ROUTES)
    return "\n".join([*lines, _EXAMPLE_CALLS])


def _route(operations: list[Operation], default_s: float) -> str:
    limit_s = max(operation.timeout_s or default_s for operation in operations)
    line = f"  {as_yaml(operations[0].key)}: {format_duration(limit_s)}"
    return line + (f"  # for {len(operations)} operations that look alike" if len(operations) > 1 else "")
