"""A config's mistakes, all at once, each with its place and what to write."""

import re
from collections.abc import Iterable
from typing import NoReturn

MOST_REPORTED = 200

KeyPath = tuple[str, ...]

# Of a URL, with its scheme or without, that stands where a message quotes it.
_CREDENTIALS = re.compile(r"(?:(?<=://)|(?<=:)(?!\w*:?//))\S{1,4096}(?=@)")


def closest(word: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    from difflib import get_close_matches  # only now, so that a sidecar does not keep it in memory

    return next(iter(get_close_matches(word, known, n=1, cutoff=likeness)), None)


class ConfigError(Exception):
    def __init__(self, lines: list[str]) -> None:
        self.lines = [_CREDENTIALS.sub("***", line) for line in lines]
        super().__init__("\n".join(self.lines))


class UnknownValue(Exception):
    """An environment raises it for a variable that will be set, to a value that cannot be known yet."""


class Mistakes:
    def __init__(self, file: str) -> None:
        self._file = file
        self._found: dict[tuple[int, str], None] = {}
        self._faulty: set[KeyPath] = set()
        # Where each key was given: its line, or the name of a variable or flag.
        self.places: dict[KeyPath, int | str] = {}
        # Keys whose value only the pod will know, each with the variable that it comes from.
        self.unknown: dict[KeyPath, str] = {}

    def add(self, path: KeyPath, message: str, line: int | None = None) -> None:
        place = line or self.places.get(path, 1)
        key = " > ".join(key if key.isprintable() else repr(key) for key in path)
        if isinstance(place, str):
            self._found[0, f"{place}: {message}"] = None
        else:
            where = f"{self._file}:{place}" if self._file else ""
            self._found[place, ": ".join(filter(None, [where, key, message]))] = None
        self._faulty.add(path)

    def already_has(self, path: KeyPath) -> bool:
        return path in self._faulty or path in self.unknown

    def give_up(self, message: str, line: int) -> NoReturn:
        """For a mistake that hides the rest of the file."""
        raise ConfigError([f"{self._file}:{line}: {message}"])

    def raise_if_any(self) -> None:
        lines = [text for _, text in sorted(self._found, key=lambda found: found[0])]
        if len(lines) > MOST_REPORTED:
            lines[MOST_REPORTED:] = [f"and {len(lines) - MOST_REPORTED} more"]
        if lines:
            raise ConfigError(lines)
