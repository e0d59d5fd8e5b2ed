"""A stream of manifests. A document that is not changed is printed as it came, byte for byte."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sidecar.config.document import compose_all
from sidecar.config.errors import ConfigError, Mistakes
from sidecar.config.plain import PREAMBLE, Map, maps_at, plain, text_at, written

_SEPARATOR = re.compile(r"^(?=---(?:\s|$))", re.MULTILINE)  # as kubectl splits a stream


def objects_in(content: object) -> list[Map]:
    """A list stands for its items."""
    if text_at(content, "kind").endswith("List"):
        return [each for item in maps_at(content, "items") for each in objects_in(item)]
    return [content] if isinstance(content, dict) else []


class _Document:
    def __init__(self, text: str, content: Any, original: Any) -> None:
        self.text, self.content, self._original = text, content, original

    def __str__(self) -> str:
        if _as_text(self.content) == self._original:
            return self.text
        preamble = PREAMBLE.match(self.text)
        return (preamble[0] if preamble else "") + written(self.content)


def _as_text(value: Any) -> Any:
    """A copy in which a number that was set equals one that was read."""
    if isinstance(value, dict):
        return {key: _as_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_text, value))
    return str(value).lower() if isinstance(value, int | float) else value


class Stream:
    def __init__(self, name: str, data: bytes) -> None:
        mistakes, self._documents = Mistakes(name), list[_Document]()
        try:
            whole = re.sub(r"\r(?!\n)", "\n", data.decode(json.detect_encoding(data)))
            for text in filter(None, _SEPARATOR.split(whole)):
                content = next((plain(node, mistakes) for node in compose_all(text.encode(), mistakes)), None)
                self._documents.append(_Document(text, content, _as_text(content)))
        except (ConfigError, UnicodeError):
            for node in compose_all(data, mistakes):  # again as a whole, for the right line's number
                plain(node, mistakes)
            raise ConfigError([f"{name}: each document must stand alone, with no % line before it"]) from None
        self._homes = {
            id(each): document for document in self._documents for each in objects_in(document.content)
        }

    def __iter__(self) -> Iterator[Map]:
        return iter([each for document in self._documents for each in objects_in(document.content)])

    def insert(self, new: Map, before: Map) -> None:
        home = self._homes[id(before)]
        if text_at(home.content, "kind") == "List" and any(each is before for each in home.content["items"]):
            home.content["items"].insert(home.content["items"].index(before), new)
            self._homes[id(new)] = home
        else:
            self._homes[id(new)] = _Document("---\n", new, None)
            self._documents.insert(self._documents.index(home), self._homes[id(new)])

    def remove(self, old: Map) -> None:
        home = self._homes[id(old)]
        if home.content is old:
            self._documents.remove(home)
        else:
            home.content["items"] = [each for each in home.content["items"] if each is not old]

    def __str__(self) -> str:
        texts = [str(document) for document in self._documents]
        return "".join(
            text if not at or _SEPARATOR.match(text) else f"---\n{text}" for at, text in enumerate(texts)
        )
