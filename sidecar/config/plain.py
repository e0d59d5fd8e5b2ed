"""YAML as dicts and lists that can be changed and written again.

A scalar stays the text that it was, in its own quotes, so `"no"` and `0755` mean to the next reader what they
meant before. Aliases and merges are expanded, so a change in one place never shows in another.
"""

import re
from functools import lru_cache
from typing import Any

import yaml

from sidecar.config.document import is_null, layers_of, line_of
from sidecar.config.errors import Mistakes

MOST_NODES = 1_000_000  # aliases can make a small document stand for a huge one
MOST_DEPTH = 200

# What may stand before a document's content: its marker, comments and empty lines.
PREAMBLE = re.compile(r"(?:(?:---)?[ \t]*(?:#.*)?\r?\n)*")

Map = dict[str, Any]

_TAG = "tag:yaml.org,2002:"


class Text(str):
    node: yaml.ScalarNode


def line_at(value: object) -> int:
    return line_of(value.node) if isinstance(value, Text) else 1


def plain(root: yaml.Node, mistakes: Mistakes) -> Any:
    count = 0

    def read(node: yaml.Node, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MOST_NODES or depth > MOST_DEPTH:
            mistakes.give_up("with its aliases, this document is too large or too deep", line_of(root))
        if isinstance(node, yaml.MappingNode):
            entries = [entry for layer in reversed(layers_of(node)) for entry in layer]
            for key, _ in entries:
                if not isinstance(key, yaml.ScalarNode):
                    mistakes.give_up(
                        "a key starts with [ or {: if this is a template, render it first", line_of(key)
                    )
            return {_text(key): read(value, depth + 1) for key, value in entries}
        if isinstance(node, yaml.SequenceNode):
            return [read(item, depth + 1) for item in node.value]
        return None if is_null(node) else _text(node)

    return read(root, 0)


def _text(node: Any) -> Text:
    text = Text(node.value)
    text.node = node
    return text


def written(value: object) -> str:
    return str(yaml.serialize(_node(value), Dumper=yaml.CSafeDumper, allow_unicode=True, width=-1))


def _node(value: object) -> yaml.Node:
    """Each is new, or the emitter would make aliases."""
    if isinstance(value, Text):
        return yaml.ScalarNode(value.node.tag, value.node.value, style=value.node.style)
    if isinstance(value, str):
        return yaml.ScalarNode(f"{_TAG}str", value, style=_style_of(value))
    if isinstance(value, dict):
        return yaml.MappingNode(f"{_TAG}map", [(_node(key), _node(each)) for key, each in value.items()])
    if isinstance(value, list):
        return yaml.SequenceNode(f"{_TAG}seq", list(map(_node, value)))
    if not (value is None or isinstance(value, int | float)):  # such as a date
        return _node(str(value))
    kind = "null" if value is None else type(value).__name__
    return yaml.ScalarNode(_TAG + kind, "null" if value is None else str(value).lower())


@lru_cache(maxsize=1024)
def _style_of(text: str) -> str | None:
    """Kubernetes takes more for numbers and booleans than PyYAML does, such as `1e3` and `y`."""
    return "|" if "\n" in text else '"' if re.fullmatch(r"[-+.0-9].*|[yYnN]", text) else None


def at(value: object, *keys: str) -> Any:
    """None if the keys lead nowhere."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def map_at(value: object, *keys: str) -> Map:
    found = at(value, *keys)
    return found if isinstance(found, dict) else {}


def maps_at(value: object, *keys: str) -> list[Map]:
    found = at(value, *keys)
    return [each for each in found if isinstance(each, dict)] if isinstance(found, list) else []


def text_at(value: object, *keys: str) -> str:
    found = at(value, *keys)
    return str(found) if isinstance(found, str | int) else ""


def number_at(value: object, *keys: str) -> int | None:
    text = text_at(value, *keys)
    return int(text) if text.isdecimal() and len(text) < 19 else None


def is_true(value: object, *keys: str) -> bool:
    return text_at(value, *keys).lower() in ("true", "yes", "on")
