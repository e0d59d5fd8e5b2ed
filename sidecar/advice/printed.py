"""Suggestions as the part of a config that they would replace."""

from collections.abc import Iterator, Sequence

from sidecar.advice.suggestion import Suggestion, as_duration, by_upstream
from sidecar.config.written import CUSTOM_CAP, as_yaml
from sidecar.core.lifecycle.cluster_info import INBOUND

WIDEST_ALIGNED = 60


def as_config(suggestions: Sequence[Suggestion]) -> Iterator[str]:
    """Pasting loses nothing: a route with no suggestion keeps its limit, and each its other keys."""
    in_outbound = False
    for (direction, upstream), cluster in by_upstream(suggestions).items():
        routes = [each for each in cluster if not each.is_default]
        default = next(each for each in cluster if each.is_default)
        indent = "" if direction == INBOUND else " " * 6
        if direction == INBOUND or routes or default.address:
            if direction != INBOUND:
                yield from () if in_outbound else ("outbound:", "  dependencies:")
                yield f"    {as_yaml(upstream)}:"
                in_outbound = True
            if default.address:
                yield f"{indent}upstream: {as_yaml(default.address)}  # {default.comment}"
            yield f"{indent}routes:{'' if any(each.key for each in routes) else ' {}'}"
            rows = [row for each in sorted(routes, key=_by_path) for row in _rows(each)]
            width = max((len(text) for text, _ in rows if len(text) <= WIDEST_ALIGNED), default=0)
            yield from (
                f"{indent}  {text:{width}}  # {note}" if note else f"{indent}  {text}" for text, note in rows
            )
        if default.samples:
            # Not written as a key, since it also limits operations that have yet to be seen.
            whose = "requests" if direction == INBOUND else f"calls to {as_yaml(upstream)}"
            fits = (
                f"`timeout: {as_duration(default.suggested_ms)}` would do: " if default.suggested_ms else ""
            )
            yield f"{indent if len(cluster) > 1 else ''}# For {whose} with no route, {fits}{default.comment}"


def _by_path(suggestion: Suggestion) -> tuple[str, str]:
    key = suggestion.key or ""
    return key[key.find("/") :], key


def _rows(suggestion: Suggestion) -> Iterator[tuple[str, str]]:
    key, limit = as_yaml(suggestion.key or ""), as_duration(suggestion.limit_ms)
    if suggestion.key is None:  # metrics have only its name
        yield f"# the route named {as_yaml(suggestion.route)}: {limit}", suggestion.comment
        return
    if not suggestion.other_keys:
        yield f"{key}: {limit}", suggestion.comment
        return
    yield f"{key}:", ""
    yield f"  timeout: {limit}", suggestion.comment
    for name, value in suggestion.other_keys.items():
        if (name, value) == ("server_cap", CUSTOM_CAP):  # with no value, the file is refused until it has one
            yield (
                f"  {name}:",
                "copy this from your file: it may hold secrets, so the admin port does not show it",
            )
        else:
            yield f"  {as_yaml(name)}: {as_yaml(value)}", ""
