"""Tells a server to stop its work just after the sidecar has stopped waiting for it."""

import re
from collections.abc import Iterator, Mapping
from math import ceil, inf
from urllib.parse import quote_from_bytes

from msgspec import Struct

from sidecar.core.message.paths import path_of, query_of
from sidecar.core.message.request import Fields, Request

# The query parameters of each. Without the second, ClickHouse stops a query on a forecast of its time.
PRESETS: dict[str, dict[str, str]] = {
    "clickhouse": {"max_execution_time": "{seconds}", "timeout_before_checking_execution_speed": "0"},
    "prometheus": {"timeout": "{seconds}s"},
}
# Each server's own pages, which may refuse a parameter. Any other path may be a predefined query.
_NOT_QUERIES = {
    "clickhouse": re.compile(
        rb"(?:GET|HEAD) (?:/|.*/(?:ping|replicas_status|play|dashboard|binary|merges|metrics|js/[^/]*))"
    ),
    "prometheus": re.compile(rb".*/(?:-/\w+|metrics|federate|api/v1/(?!query$|query_range$).*)"),
}
PLACEHOLDERS = ("{seconds}", "{ms}")


class Setting(Struct, frozen=True):
    name: bytes
    literal: bytes | None = None
    template: bytes | None = None  # it wins, if the exchange has an end to derive a value from


def _settings(*layers: Mapping[str, str | None]) -> tuple[Setting, ...]:
    forms: dict[str, dict[str, bytes]] = {}
    for layer in layers:
        for name, value in layer.items():
            if value is None:
                forms.pop(name, None)
                continue
            derived = any(placeholder in value for placeholder in PLACEHOLDERS)
            forms.setdefault(name, {})["template" if derived else "literal"] = value.encode()
    return tuple(Setting(name.encode(), **forms[name]) for name in sorted(forms))


def _values(settings: tuple[Setting, ...], cap_s: float) -> Iterator[tuple[bytes, bytes]]:
    for setting in settings:
        if setting.template is not None and cap_s != inf:
            ms = max(ceil(cap_s * 1000 - 1e-3), 1)  # never 0, which servers read as no limit
            seconds = -(-ms // 1000)
            yield (
                setting.name,
                setting.template.replace(b"{seconds}", b"%d" % seconds).replace(b"{ms}", b"%d" % ms),
            )
        elif setting.literal is not None:
            yield setting.name, setting.literal


class ServerCap(Struct, frozen=True):
    preset: str | None
    query: tuple[Setting, ...]
    headers: tuple[Setting, ...]

    @classmethod
    def of(
        cls, preset: str | None, query: Mapping[str, str | None], headers: Mapping[str, str]
    ) -> "ServerCap":
        """None in `query` leaves out the preset's parameter of that name."""
        return cls(preset, _settings(PRESETS[preset] if preset else {}, query), _settings(headers))

    def _takes_query(self, request: Request) -> bool:
        target = request.target
        if b"/" not in target or b"#" in target:
            return False
        if self.preset is None or any(name == b"query" for name, _ in query_of(target)):
            return True
        return not _NOT_QUERIES[self.preset].fullmatch(request.method + b" " + path_of(target))

    @property
    def is_derived(self) -> bool:
        return any(setting.template is not None for setting in (*self.query, *self.headers))

    def apply(self, request: Request, cap_s: float) -> tuple[bytes, Fields]:
        """Return the text to put at the end of the target, and the headers to add.

        What the caller supplied is left alone. If `cap_s` is infinite, only literals apply.
        """
        target = request.target
        supplied = {name for name, _ in query_of(target)}
        query = "&".join(
            f"{quote_from_bytes(name, safe='')}={quote_from_bytes(value, safe='')}"
            for name, value in _values(self.query if self._takes_query(request) else (), cap_s)
            if name not in supplied
        ).encode()
        joint = b"?" if b"?" not in target else b"" if target.endswith((b"?", b"&")) else b"&"
        headers = [field for field in _values(self.headers, cap_s) if not request.values(field[0].lower())]
        return query and joint + query, headers
