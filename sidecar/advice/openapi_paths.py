"""From a path as a spec writes it to one that a route's key can have."""

import re
from urllib.parse import quote

from sidecar.core.routing.keys import parse_key

# Google's {name=shelves/*/books/*}, as gRPC transcoding writes it.
_BINDING = re.compile(r"\{([^{}=]*)=([^{}]*)\}")
# A parameter that may hold slashes: Google's and RFC 6570's {+name}, AWS's {proxy+}, and routers' own.
_GREEDY = re.compile(r"\{[+*][^{}]*\}|\{[^{}]*(?:[+*]|\.\.\.|:path|: ?\.[*+])\}|\*\*")
_QUERY_TEMPLATE = re.compile(r"\{[?&][^{}]*\}")
_PARAMETERS = re.compile(r"(?:\{((?:[^{}]|\{[^{}]*\})*)\})+")


def route_path(template: str) -> str:
    path, _, query = _QUERY_TEMPLATE.sub("", template).partition("#")[0].partition("?")
    path = _BINDING.sub(_unbind, path)
    segments: list[str] = []
    texts = [text for text in path.split("/") if text not in ("", ".")]
    for position, text in enumerate(texts, 1):
        if _GREEDY.search(text) or (text == "*" and position == len(texts)):
            segments.append("*")  # nothing can follow it, so the route covers more than the operation
            break
        if text == "..":
            del segments[-1:]
        else:
            segments.append(_segment(text))
    conditions = [
        quote(pair, safe="=%$:,/") for pair in query.split("&") if pair and not re.search(r"[{*]", pair)
    ]
    return "/" + "/".join(segments) + ("?" + "&".join(conditions) if conditions else "")


def _unbind(binding: re.Match[str]) -> str:
    """Each * is named after the collection before it."""
    texts = binding[2].split("/")
    names = [binding[1], *texts]
    return "/".join(f"{{{names[at].strip('*')}}}" if text == "*" else text for at, text in enumerate(texts))


def _segment(text: str) -> str:
    if re.fullmatch(r":\w+", text):  # some generators leave their router's syntax in
        text = f"{{{text[1:]}}}"
    pieces = _PARAMETERS.split(text)
    pieces[::2] = [quote(piece, safe="!$&'()*+,;=:@%[]") for piece in pieces[::2]]
    pieces[1::2] = [
        "{" + (re.sub(r"[^\w.-]+", "", name.partition(":")[0]) or "id") + "}" for name in pieces[1::2]
    ]
    segment = "".join(pieces)
    try:
        parse_key(f"/{segment}/{segment}")  # some forms are refused only in the middle, and some at the end
    except ValueError:
        return "{segment}"
    return segment
