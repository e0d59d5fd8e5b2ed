"""Reads YAML nodes as the schema's types. msgspec alone would stop at the first mistake, with no line."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any, cast

import yaml
from msgspec import inspect

from sidecar.config.document import NO_BREAK_ADVICE, is_null, layers_of, line_of
from sidecar.config.errors import KeyPath, Mistakes, UnknownValue, closest
from sidecar.config.schema import EXTENSION_PREFIX, File

MOST_ENTRIES = 200_000  # aliases can make a small file stand for a huge one

_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-([^{}]*))?\})?")


@cache
def _file_type() -> inspect.StructType:
    return cast(inspect.StructType, inspect.type_info(File))


def _alternatives(kind: inspect.Type) -> Iterator[inspect.Type]:
    if isinstance(kind, inspect.Metadata) and not kind.extra:
        yield from _alternatives(kind.type)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _alternatives(member)
    elif not isinstance(kind, inspect.NoneType):
        yield kind


def _reader_of(kind: inspect.Type) -> Callable[[str], Any] | None:
    return kind.extra["read"] if isinstance(kind, inspect.Metadata) and kind.extra else None


def fold(key: str) -> str:
    """`Access-Log` and `accessLog` can only mean `access_log`."""
    return key.lower().replace("_", "").replace("-", "")


class Reader:
    def __init__(self, mistakes: Mistakes, environ: Mapping[str, str]) -> None:
        self._mistakes = mistakes
        self._environ = environ
        self._entries = 0

    def read_file(self, root: yaml.Node) -> File:
        if not isinstance(root, yaml.MappingNode):
            self._mistakes.give_up(
                "write `key: value` lines, like `upstream: http://127.0.0.1:8000`", line_of(root)
            )
        if any(key.value == "apiVersion" for key, _ in root.value):
            self._mistakes.give_up(
                "this is a Kubernetes manifest: give the file inside its `data`", line_of(root)
            )
        return cast(File, self._section(root, _file_type(), ()))

    def override(self, file: File, key: str, text: str, origin: str) -> None:
        """Set a top-level key from a variable or a flag."""
        field = next(field for field in _file_type().fields if field.encode_name == key)
        self._mistakes.places[key,] = origin
        self._mistakes.unknown.pop((key,), None)
        read = _reader_of(next(_alternatives(field.type)))
        assert read is not None
        try:
            setattr(file, field.name, read(text.strip()))
        except ValueError as error:
            self._mistakes.add((key,), str(error))

    def _read(self, node: yaml.Node, kind: inspect.Type, path: KeyPath) -> Any:
        """None if the value is not given, or is a mistake."""
        alternatives = list(_alternatives(kind))
        read = next(filter(None, map(_reader_of, alternatives)), None)
        if is_null(node):
            if read and not node.value:
                self._mistakes.add(path, "there is no value: write one after the colon, or remove the line")
            return None
        if read and isinstance(node, yaml.ScalarNode):
            try:
                return read(_VARIABLE.sub(self._expand, node.value).strip())
            except ValueError as error:
                self._mistakes.add(path, str(error))
            except UnknownValue as variable:
                self._mistakes.unknown[path] = str(variable)
            return None
        for alternative in alternatives:
            if isinstance(alternative, inspect.StructType) and isinstance(node, yaml.MappingNode):
                return self._section(node, alternative, path)
            if isinstance(alternative, inspect.DictType) and isinstance(node, yaml.MappingNode):
                return self._map(node, alternative, path)
            if isinstance(alternative, inspect.ListType):
                items = node.value if isinstance(node, yaml.SequenceNode) else [node]
                return [self._item(item, alternative, (*path, str(n))) for n, item in enumerate(items, 1)]
        if read and isinstance(node, yaml.MappingNode) and len(node.value) == 1:
            word, value = node.value[0]
            if node.flow_style and isinstance(word.value, str) and not value.value:  # a bare {seconds}
                return self._read(yaml.ScalarNode(word.tag, f"{{{word.value}}}"), kind, path)
        if read:
            self._mistakes.add(path, "write one value, with quotes around it if it starts with [ or {")
        else:
            self._mistakes.add(
                path, "write indented `key: value` lines below, with a space after : and no dashes"
            )
        return None

    def _expand(self, variable: re.Match[str]) -> str:
        name, default = variable.groups()
        if name is None:
            raise ValueError("write a variable as ${NAME} or ${NAME:-default}")
        value = self._environ.get(name) or default
        if value is None and name not in self._environ:
            raise ValueError(f"{name} is not set: set it, or write ${{{name}:-default}}")
        return value or ""

    def _item(self, node: yaml.Node, kind: inspect.ListType, path: KeyPath) -> Any:
        self._mistakes.places[path] = line_of(node)
        return self._read(node, kind.item_type, path)

    def _map(self, node: yaml.MappingNode, kind: inspect.DictType, path: KeyPath) -> dict[str, Any]:
        entries = {}
        for key, line, value in self._entries_of(node, path, str.strip):
            self._mistakes.places[*path, key] = line
            if not (is_null(value) and value.value):  # `null` is how Helm takes an entry out
                entries[key] = self._read(value, kind.value_type, (*path, key))
            elif isinstance(kind.value_type, inspect.UnionType) and kind.value_type.includes_none:
                entries[key] = None
        return entries

    def _section(self, node: yaml.MappingNode, kind: inspect.StructType, path: KeyPath) -> Any:
        fields = {fold(field.encode_name): field for field in kind.fields}
        given = {}
        for key, line, value in self._entries_of(node, path, fold):
            if field := fields.get(fold(key)):
                self._mistakes.places[*path, field.encode_name] = line
                given[field.name] = self._read(value, field.type, (*path, field.encode_name))
            elif path or not key.lower().startswith(EXTENSION_PREFIX):
                self._mistakes.add((*path, key), _unknown(key, kind.cls.__struct_encode_fields__), line)
        return kind.cls(**given)

    def _entries_of(
        self, node: yaml.MappingNode, path: KeyPath, identity: Callable[[str], str]
    ) -> Iterator[tuple[str, int, yaml.Node]]:
        stronger: set[str] = set()
        for layer in layers_of(node):
            lines: dict[str, int] = {}
            self._entries += len(layer) + 1
            if self._entries > MOST_ENTRIES:
                self._mistakes.give_up(
                    f"with its aliases, the file has over {MOST_ENTRIES} keys", line_of(node)
                )
            for key_node, value in layer:
                key, line = key_node.value, line_of(key_node)
                if not isinstance(key, str):
                    self._mistakes.add(path, "put quotes around a key that starts with [ or {", line)
                elif (same := identity(key)) in lines:
                    self._mistakes.add((*path, key), f"this repeats line {lines[same]}: keep one", line)
                else:
                    lines[same] = line
                    if same not in stronger:
                        yield key, line, value
            stronger.update(lines)


@lru_cache(maxsize=1024)  # an alias repeats its mistakes
def _unknown(key: str, known: tuple[str, ...]) -> str:
    if "\N{NO-BREAK SPACE}" in key:
        return NO_BREAK_ADVICE
    if "/" in key:
        return "this looks like a route: indent it one level under `routes:`"
    if close := closest(key.lower(), known, 0.7):
        return f"unknown key: write {close}"
    return f"unknown key: write one of {', '.join(sorted(known))}"
