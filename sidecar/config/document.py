"""From a file's bytes to YAML nodes, which keep their line numbers and their text as written."""

from io import BytesIO
from typing import NoReturn

import yaml

from sidecar.config.errors import Mistakes

NO_BREAK_ADVICE = "replace the no-break space with a plain one"

PIECE_BYTES = 256

_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"

Entry = tuple[yaml.Node, yaml.Node]


def line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag == _NULL


class _InPieces(BytesIO):
    """The C parser lets no other thread run between reads. In one piece, a reload would delay deadlines."""

    def read(self, size: int | None = None) -> bytes:
        return super().read(PIECE_BYTES)


def compose_all(data: bytes, mistakes: Mistakes) -> list[yaml.Node]:
    """The documents that are not empty."""
    try:
        return [node for node in yaml.compose_all(_InPieces(data), yaml.CSafeLoader) if not is_null(node)]
    except yaml.MarkedYAMLError as error:
        _explain(error, data, mistakes)
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        mistakes.give_up(f"this is not text ({error.reason}): save the file as UTF-8", line)


def compose(data: bytes, mistakes: Mistakes) -> yaml.Node:
    documents = compose_all(data, mistakes)
    if not documents:
        mistakes.give_up("the file is empty: write at least `upstream: http://127.0.0.1:8000`, or {}", 1)
    if len(documents) > 1:
        mistakes.give_up(
            "a second document begins here: keep one, without `---` inside it", line_of(documents[1])
        )
    return documents[0]


def _explain(error: yaml.MarkedYAMLError, data: bytes, mistakes: Mistakes) -> NoReturn:
    problem, context = error.problem or "", error.context or ""
    # For these the problem shows only on a later line.
    unfinished = "simple key" in context or "quoted" in context or "flow" in context
    mark = (error.context_mark if unfinished else error.problem_mark) or error.problem_mark
    index = mark.line if mark else 0
    lines = data.splitlines()[: index + 1]
    text = lines[-1] if lines else b""
    # After a colon it makes plain text of its line, and the problem shows later.
    no_break_at = [number for number, line in enumerate(lines) if b"\xc2\xa0" in line.partition(b"#")[0]]
    if text.lstrip(b" ").startswith(b"\t"):
        fix = "indent with spaces, not tabs"
    elif text.startswith(b"```"):
        fix = "remove the ``` lines, which are Markdown"
    elif no_break_at:
        index, fix = no_break_at[-1], NO_BREAK_ADVICE
    elif "flow" in context:
        fix = "close each { and [, and between them put quotes around text that has braces or commas"
    elif "quoted" in context:
        fix = "close the quote"
    elif "alias" in problem or "alias" in context:
        fix = "define &name above its first *name, and put quotes around other text that starts with *"
    else:
        fix = "write `key: value` with a space after the colon, and indent like keys alike"
    mistakes.give_up(f"this is not YAML ({problem}): {fix}", index + 1)


def layers_of(mapping: yaml.MappingNode) -> list[list[Entry]]:
    """A map's own entries, then those of each map that it merges with `<<`, the strongest first."""
    layers, seen, pending = [], set(), [mapping]
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        own: list[Entry] = []
        merged: list[yaml.MappingNode] = []
        for key, value in node.value:
            sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
            if key.tag == _MERGE and all(isinstance(source, yaml.MappingNode) for source in sources):
                merged += sources
            else:
                own.append((key, value))
        layers.append(own)
        pending += reversed(merged)
    return layers


def value_of(mapping: yaml.Node, key: str) -> yaml.Node:
    """The key is known to be there."""
    assert isinstance(mapping, yaml.MappingNode)
    return next(value for layer in layers_of(mapping) for name, value in layer if name.value == key)
