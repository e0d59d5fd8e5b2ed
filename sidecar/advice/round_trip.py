"""Lays changes over a config's text, and keeps its order, quotes, anchors and comments."""

from collections import Counter
from io import StringIO
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.mergevalue import MergeValue
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scalarstring import PlainScalarString, ScalarString

from sidecar.advice.layout import with_layout_of
from sidecar.config.layers import canonical, holds_section
from sidecar.config.plain import Map


class _AllText(VersionedResolver):
    """So that `~`, `True` and `010` come back as they were written."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_text = kind is ScalarNode and value not in ("", "<<")
        return self.DEFAULT_SCALAR_TAG if is_text else super().resolve(kind, value, implicit)


def _anchor_of(value: object) -> str | None:
    return getattr(getattr(value, "anchor", None), "value", None)


class _Editor:
    def __init__(self, root: CommentedMap) -> None:
        self._uses = Counter[int]()
        self._count_uses(root)

    def _count_uses(self, value: Any) -> None:
        self._uses[id(value)] += 1
        if self._uses[id(value)] > 1:
            return
        if _anchor_of(value):
            value.anchor.always_dump = True  # even once nothing refers to it
        if isinstance(value, CommentedMap):
            value = [*value.merge, *(each for _, each in value.non_merged_items())]
        for each in value if isinstance(value, list) else ():
            self._count_uses(each)

    def apply(self, target: CommentedMap, changes: Map, is_section: bool) -> None:
        spelt = {canonical(key, is_section): key for key in target}
        own = {key for key, _ in target.non_merged_items()}
        for name, change in changes.items():
            key = spelt.get(name, name)
            old = target.get(key)
            if not isinstance(change, dict):
                target[key] = self._in_place_of(old if key in own else None, change)
                continue
            if not isinstance(old, CommentedMap):
                target[key] = CommentedMap()
            elif key not in own or self._uses[id(old)] > 1:
                target[key] = _merging(old)  # whatever else refers to it keeps its meaning
            elif not old:
                old.fa.set_block_style()
            self.apply(target[key], change, holds_section(name, is_section))

    def _in_place_of(self, old: object, text: str) -> str:
        """An anchor goes with its value to the next place that uses it. If there is none, it stays."""
        self._uses[id(old)] -= 1
        anchor = _anchor_of(old) if not self._uses[id(old)] else None
        new: str = (type(old) if isinstance(old, ScalarString) else PlainScalarString)(text, anchor=anchor)
        return new


def _merging(shared: CommentedMap) -> CommentedMap:
    merge, own = MergeValue(), CommentedMap()
    merge.append(shared)
    merge.merge_pos = 0
    own.add_yaml_merge(merge)
    if shared.fa.flow_style():
        own.fa.set_flow_style()
    return own


def with_changes(text: str, changes: Map) -> str:
    """The changes mean what they do to `overlaid`."""
    yaml, dumped = YAML(), StringIO()
    yaml.Resolver, yaml.preserve_quotes, yaml.width = _AllText, True, 1 << 30
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.emitter.MAX_SIMPLE_KEY_LENGTH = 1000
    root = yaml.load(StringIO(text, newline=None))
    _Editor(root).apply(root, changes, True)
    yaml.dump(root, dumped)
    return with_layout_of(text, dumped.getvalue())
