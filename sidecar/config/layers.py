"""Several configs as one, so that a company's defaults can lie under a service's own."""

from functools import cache
from typing import Any

from sidecar.config.plain import Map, text_at
from sidecar.config.reader import fold
from sidecar.config.schema import EXTENSION_PREFIX, Section

_USERS_OWN_KEYS = ("routes", "dependencies", "query", "headers")


@cache
def _spellings(kind: type[Section] = Section) -> dict[str, str]:
    own = {fold(key): key for key in kind.__struct_encode_fields__}
    return own | {folded: key for each in kind.__subclasses__() for folded, key in _spellings(each).items()}


def canonical(key: str, in_section: bool) -> str:
    """The one spelling of a key. Outside a section it is the user's own, such as a route's."""
    return _spellings().get(fold(key), key) if in_section else " ".join(key.split())


def holds_section(key: str, in_section: bool) -> bool:
    return not (in_section and key in _USERS_OWN_KEYS)


def overlaid(lower: Any, upper: Any, is_section: bool = True) -> Any:
    if not isinstance(upper, dict):
        return upper
    merged = dict(lower) if isinstance(lower, dict) else {}
    for given, value in upper.items():
        key = canonical(given, is_section)
        merged[key] = overlaid(merged.get(key), value, holds_section(key, is_section))
    return merged


def merge_configs(layers: list[Map]) -> Map:
    """Maps are merged, and anything else is replaced, by `null` too. The last wins. Every map is new."""
    merged: Map = {}
    for layer in layers:
        merged = overlaid(merged, layer)
    return {key: value for key, value in merged.items() if not key.lower().startswith(EXTENSION_PREFIX)}


def service_of(config: Map) -> str:
    """Empty if it names none, or takes the name from a variable."""
    name = next((text_at(config, key) for key in config if fold(key) == "service"), "")
    return "" if "${" in name else name
