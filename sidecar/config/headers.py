"""From `deadline_headers` to the formats that are read and written."""

from collections.abc import Sequence

from sidecar.config.errors import KeyPath, Mistakes
from sidecar.config.schema import Headers, OwnHeader, ReachKeys, given
from sidecar.core.message.deadline_headers import KNOWN_FORMATS, DeadlineHeaders, HeaderFormat, own_format


def build_headers(levels: Sequence[tuple[KeyPath, ReachKeys]], mistakes: Mistakes) -> DeadlineHeaders:
    """The outermost level comes first. The nearest `read` wins, and the nearest `write`."""
    formats = {header.name.decode().lower(): header for header in KNOWN_FORMATS}
    chosen: dict[str, list[HeaderFormat]] = {}
    for place, keys in levels:
        lists: dict[str, Headers] = given(keys.deadline_headers)
        entries = [
            ((*place, "deadline_headers", use, str(position)), entry)
            for use, headers in lists.items()
            for position, entry in enumerate(headers, 1)
        ]
        for path, entry in entries:
            if isinstance(entry, OwnHeader):
                _define_header(entry, formats, path, mistakes)
        chosen |= {use: [] for use in lists}
        for path, entry in entries:
            name = (entry.name if isinstance(entry, OwnHeader) else entry) or ""
            if name.lower() in formats:
                chosen[path[-2]].append(formats[name.lower()])
            elif isinstance(entry, str):
                mistakes.add(path, f"the unit of {name} is not known: write {{name: {name}, unit: ms}}")
    return DeadlineHeaders(**chosen)


def _define_header(
    entry: OwnHeader, formats: dict[str, HeaderFormat], path: KeyPath, mistakes: Mistakes
) -> None:
    if entry.name and entry.unit:
        header = own_format(entry.name, entry.unit)
        if formats.setdefault(entry.name.lower(), header).read is not header.read:
            mistakes.add(path, f"{entry.name} already has another format: write only its name")
    elif not any(mistakes.already_has((*path, key)) for key in ("name", "unit")):
        mistakes.add(path, "write both keys, like {name: X-Timeout, unit: ms}")
