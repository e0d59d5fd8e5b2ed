"""Gives YAML that a library has written again the layout that its author gave it.

The library evens out indentation and spacing, and moves the comments around a key that it adds. With that
undone, a line that was not changed stays as it was, and the difference shows only what matters.
"""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import NamedTuple

_LINE = re.compile(
    r"""( *)((?:[^#"'\s]|(?<=\S)[#]|"(?:\\.|[^"\\])*"|'[^']*'|["']|[ \t]+(?=[^#\s]))*)(.*)""", re.DOTALL
)
_LINE_END = re.compile(r"\r\n?|\n")
_MARKER = re.compile(r"---$|\.\.\.$|%")


class _Line(NamedTuple):
    above: str  # the comments and empty lines before it
    indent: int
    content: str
    rest: str  # its comment, and its end

    @property
    def key(self) -> str:
        return _bare(re.split(r":(?: |$)", self.content, maxsplit=1)[0])


def _bare(text: str) -> str:
    return re.sub(r"[\s,]", "", text)


def _lines(text: str) -> tuple[list[_Line], str]:
    """And the comments at the end."""
    lines, above = [], ""
    for line in re.findall(r".*\n", text):
        [(indent, content, rest), *_] = _LINE.findall(line)
        if content and (indent or not _MARKER.match(content)):
            lines.append(_Line(above, len(indent), content, rest))
            above = ""
        else:
            above += line
    return lines, above


def _pairs(old: list[_Line], new: list[_Line]) -> list[tuple[list[_Line], _Line]]:
    """Each new line, with those that it was: none if it is added, several if a value was wrapped."""
    matcher = SequenceMatcher(None, [line.key for line in old], [line.key for line in new])
    pairs: list[tuple[list[_Line], _Line]] = []
    for _, start, end, new_start, new_end in matcher.get_opcodes():
        for before, after in zip_longest(old[start:end], new[new_start:new_end]):
            if after is not None:
                pairs.append(([before] if before else [], after))
            elif pairs:
                pairs[-1][0].append(before)
    return pairs


def with_layout_of(original: str, rewritten: str) -> str:
    end, original = next(iter(_LINE_END.findall(original)), "\n"), _LINE_END.sub("\n", original)
    (old, last_comments), (new, _) = _lines(original.removesuffix("\n") + "\n"), _lines(rewritten)
    step = next((line.indent for line in old if line.indent and not line.content.startswith("-")), 2)
    result: list[str] = []
    levels: list[tuple[int, int]] = []  # of the lines that are open: the library's indentation, and ours
    for before, after in _pairs(old, new):
        indent = None
        while levels and levels[-1][0] >= after.indent:
            theirs, ours = levels.pop()
            indent = ours if theirs == after.indent else None
        if indent is None:  # it has no elder sibling
            parent = levels[-1][1] if levels else -step
            fits = before and before[0].indent >= parent + (not after.content.startswith("- "))
            indent = before[0].indent if fits else parent + step
        levels.append((after.indent, indent))
        result += _rewritten(before, after.content, indent) if before else [" " * indent, after.content, "\n"]
    text = "".join(result) + last_comments
    return (text if original.endswith("\n") else text.removesuffix("\n")).replace("\n", end)


def _rewritten(lines: list[_Line], content: str, indent: int) -> Iterator[str]:
    first, *wrapped = lines
    said = "".join(line.content for line in lines)
    if _bare(content) in (_bare(said), _bare(said + lines[-1].rest)):  # a # may stand in wrapped quotes
        for line in lines:
            yield line.above + " " * (line.indent + indent - first.indent) + line.content + line.rest
        return
    yield first.above + " " * indent + _changed(first, content)
    for line in wrapped:
        yield line.above + (" " * indent + line.rest.lstrip()) * ("#" in line.rest)


def _changed(line: _Line, content: str) -> str:
    """Its value and its comment stay in their columns, if there is room."""
    key, value = re.match(r".*?: +", line.content), re.match(r"(.*?): +", content)
    if key and value and _bare(value[1]) == line.key:
        content = key[0] + content[value.end() :]
    comment = line.rest.lstrip(" \t")
    gap = len(line.rest) - len(comment)
    if comment.startswith("#") and gap > 2:
        return content + " " * max(gap + len(line.content) - len(content), 2) + comment
    return content + line.rest
