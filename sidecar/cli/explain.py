"""`sidecar explain`."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator

from msgspec import structs

from sidecar.advice.explanation import Explanation, Unexplainable, explain
from sidecar.cli.console import BOLD, DIM, RED, paint, printable, show, show_json
from sidecar.cli.main import CommandError
from sidecar.config.source import Source
from sidecar.config.written import as_yaml
from sidecar.core.durations import format_duration
from sidecar.core.lifecycle.cluster_info import INBOUND
from sidecar.core.routing.keys import HEADER_NAME

_SOURCES = {
    "route": "the route's own",
    "default": "the timeout for what has none of its own",
    "caller": "from the caller's header",
}
_FOLLOWS = {"default": "default", "method": "by method", "idempotent": "as idempotent", "idle": "as idle"}


def execute(arguments: Namespace) -> int:
    source = Source(arguments.config, os.environ, vars(arguments))
    if source.path is None and not (arguments.upstream or os.environ.get("SIDECAR_UPSTREAM")):
        raise CommandError("there is no config: write --config FILE, or set SIDECAR_CONFIG")
    method, target = arguments.method.upper(), arguments.target
    if not HEADER_NAME.fullmatch(method):
        raise CommandError(
            f"{arguments.method!r} is not a method: write the method first, like GET /orders/7"
        )
    if re.search(r"[\x00-\x20]", target):
        raise CommandError(f"{target!r} cannot be sent: write %20 for a space")
    for header in arguments.header:
        name, colon, value = header.partition(":")
        if not (colon and HEADER_NAME.fullmatch(name)) or re.search(r"[\r\n]", value):
            raise CommandError(f"{header!r} is not a header: write -H 'Name: value'")
    try:
        explanation = explain(source.trace(source.read()), method, target, arguments.header)
    except Unexplainable as error:
        raise CommandError(str(error)) from None
    if arguments.json:
        show_json(explanation)
    else:
        show(_describe(explanation))
    return 0


def _describe(it: Explanation) -> Iterator[str]:
    way = "a request to" if it.direction == INBOUND else "a call to"
    route = f"{it.route} ({it.key})" if it.key not in (None, it.route) else it.route
    limit = format_duration(it.limit_ms / 1000)
    yield f"{it.direction.capitalize():10}{way} {it.upstream} at {it.address}"
    yield f"Route     {paint(route, BOLD)}  {paint(it.place or 'no route fits', DIM)}"
    yield from (paint(f"          more specific than {key}", DIM) for key in it.outranks)
    source = "`connect` plus `timeout`" if it.tunnel else _SOURCES.get(it.limit_source, it.limit_source)
    yield f"Limit     {paint(limit, BOLD)}, {source}"
    yield from (f"          {note}" for note in it.notes)

    yield "\nSettings"
    for key, setting in it.settings.items():
        value = "none" if setting.value is None else as_yaml(setting.value)
        line = f"  {key:14}{value:11} {_FOLLOWS.get(setting.source, setting.source)}"
        yield paint(line, DIM) if setting.source in _FOLLOWS else line
    yield "\nRepeated"
    for case, verdict in structs.asdict(it.repeats).items():
        line = f"  {case.replace('_', ' '):14}{'yes' if verdict.repeated else 'no'}: {verdict.why}"
        yield line if verdict.repeated else paint(line, DIM)
    if it.refused:
        status = f"grpc-status {it.refused.grpc_status}" if it.refused.grpc_status else it.refused.status
        yield f"\n{paint('Refused', RED)} with {status} {it.refused.cause}: {it.refused.detail}"
    if it.forwarded:
        yield "\nForwarded"
        yield printable(f"  {it.forwarded.method} {it.forwarded.target} HTTP/1.1")
        yield from (printable(f"  {name}: {value}") for name, value in it.forwarded.headers)
