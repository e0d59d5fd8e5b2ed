"""Reads the operations of an OpenAPI 3 or Swagger 2 description."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from posixpath import dirname, join, normpath
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from sidecar.advice.openapi_paths import route_path
from sidecar.advice.tree import dig, fields_of, items_of, text_of
from sidecar.config.document import compose_all
from sidecar.config.errors import ConfigError, Mistakes
from sidecar.config.values import read_limit
from sidecar.core.routing.keys import Pattern, parse_key

LIMIT_KEY = "x-timeout"
MOST_REFERENCES = 20  # in a row
LONGEST_KEY = 1000  # YAML allows a plain key no more

_METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")
_ORIGIN = re.compile(r"^(?:[^/]*//[^/]*|[^/]*(?:\w\.\w|:[0-9]|\{)[^/]*|localhost)")
_LOCAL_ORIGIN = re.compile(r"http://(?:localhost|127\.0\.0\.1|0\.0\.0\.0):([0-9]{2,5})(?:/|$)")


class Operation(Struct):
    key: str
    timeout_s: float | None


class Api(Struct, kw_only=True):
    title: str | None = None
    local_port: int | None = None  # if its first server is on this machine
    timeout_s: float | None = None
    # Operations that no route can tell apart stand together.
    routes: list[list[Operation]] = []


def read_api(name: str, read: Callable[[str], bytes]) -> Api:
    """`read` gives the bytes of the named file, and of any that it refers to."""
    return _Description(name, read).api()


class _Description:
    def __init__(self, name: str, read: Callable[[str], bytes]) -> None:
        self._name = name
        self._read = read
        self._files: dict[str, object] = {}
        self._mistakes = Mistakes("")
        self._fields: dict[int, dict[str, object]] = {}

    def api(self) -> Api:
        root = fields_of(self._load(self._name))
        if not (text_of(root, "openapi") or text_of(root, "swagger")):
            raise self._error("this is not an OpenAPI description: it has no `openapi` version at the top")
        server = _first_server(root) or ""
        routes: dict[Pattern, list[Operation]] = {}
        for pattern, operation in self._operations(root, server or text_of(root, "basePath") or ""):
            routes.setdefault(pattern, []).append(operation)
        timeout_s = self._limit_in(root, "the top level")
        self._mistakes.raise_if_any()
        local = _LOCAL_ORIGIN.match(server)
        return Api(
            title=text_of(root, "info", "title"),
            local_port=int(local[1]) if local else None,
            timeout_s=timeout_s,
            routes=list(routes.values()),
        )

    def _operations(self, root: dict[str, object], server: str) -> Iterator[tuple[Pattern, Operation]]:
        for template, listed in fields_of(root.get("paths")).items():
            if template.startswith("x-"):
                continue
            item = self._follow(fields_of(listed), template)
            shared_s = self._limit_in(item, template)
            methods = {method: item[method] for method in _METHODS if method in item}
            for method, tree in (methods | fields_of(item.get("additionalOperations"))).items():
                fields, written = fields_of(tree), f"{method.upper()} {template}"
                base = _ORIGIN.sub("", _first_server(fields) or _first_server(item) or server)
                key = f"{method.upper()} {route_path(f'{base}/{template}')}"
                try:
                    if len(key) > LONGEST_KEY:
                        raise ValueError(f"a route has at most {LONGEST_KEY} characters")
                    yield parse_key(key), Operation(key, self._limit_in(fields, written) or shared_s)
                except ValueError as error:
                    self._mistakes.add((self._name, written[:100]), str(error))

    def _limit_in(self, fields: dict[str, object], where: str) -> float | None:
        if LIMIT_KEY in fields:
            try:
                return read_limit(text_of(fields, LIMIT_KEY) or "")
            except ValueError as error:
                self._mistakes.add((self._name, where, LIMIT_KEY), str(error))
        return None

    def _follow(self, item: dict[str, object], template: str) -> dict[str, object]:
        """A path's operations may stand elsewhere in the file, or in another."""
        name = self._name
        for _ in range(MOST_REFERENCES):
            reference = text_of(item, "$ref")
            if reference is None:
                return item
            file, _, pointer = reference.partition("#")
            if "://" in file:
                raise self._error(f"{template!r} refers to a URL: bundle the description into one file first")
            name = normpath(join(dirname(name), unquote(file))) if file else name
            found = self._load(name)
            for key in unquote(pointer).split("/")[1:]:
                if id(found) not in self._fields:  # a thousand paths may point into one large map
                    self._fields[id(found)] = fields_of(found)
                found = self._fields[id(found)].get(key.replace("~1", "/").replace("~0", "~"))
            if found is None:
                raise self._error(f"{template!r} refers to {reference!r}, which is not there")
            item = fields_of(found) | {key: value for key, value in item.items() if key != "$ref"}
        raise self._error(f"the references of {template!r} go round in a circle")

    def _load(self, name: str) -> object:
        if name not in self._files:
            self._files[name] = _decode(name, self._read(name))
        return self._files[name]

    def _error(self, message: str) -> ConfigError:
        return ConfigError([f"{self._name}: {message}"])


def _decode(name: str, data: bytes) -> object:
    with suppress(ValueError, RecursionError):  # YAML takes nearly all JSON too, but slowly
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    try:
        return next(iter(compose_all(data, Mistakes(name))), None)
    except ConfigError:
        if b"openapi" not in data and b"swagger" not in data:
            return None  # so how to mend its YAML is beside the point
        raise


def _first_server(fields: dict[str, object]) -> str | None:
    """Its URL, with each variable at its default."""
    for server in items_of(fields.get("servers"))[:1]:
        variables = dig(server, "variables")

        def default(variable: re.Match[str], variables: object = variables) -> str:
            value = text_of(variables, variable[1], "default")
            return variable[0] if value is None else value

        return re.sub(r"\{([^{}]*)\}", default, text_of(server, "url") or "/")
    return None
