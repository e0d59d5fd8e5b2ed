"""Finds the sidecar's configs in Kubernetes objects, each with the environment that its pod gives it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from posixpath import basename

import yaml
from msgspec import Struct

from sidecar.advice.tree import fields_of, items_of, text_of
from sidecar.config.plain import Map, at, map_at, maps_at, text_at
from sidecar.config.schema import EXTENSION_PREFIX, File
from sidecar.config.source import OVERRIDABLE
from sidecar.config.variables import PodEnvironment
from sidecar.kubernetes.objects import CONFIG_KEY, CONTAINER, Object, Workload

_REFERENCE = re.compile(r"\$\$|\$\(([^()]*)\)")
_TOP_KEYS = frozenset(File.__struct_encode_fields__)
_ROUTE = re.compile(r"([A-Z]+ )?/")

# A namespace, which a rendered chart often leaves empty, and a name.
_Name = tuple[str, str]


class Embedded(Struct):
    name: str
    text: str
    environ: PodEnvironment
    flags: dict[str, str]
    pod: _Name  # of the workload that loads it


class _Container(Struct):
    workload: str
    environ: PodEnvironment
    flags: dict[str, str]
    config: str | None  # the name of the file that it loads, if it is plainly a sidecar


def is_manifest(documents: Sequence[object]) -> bool:
    return any("apiVersion" in fields_of(document) for document in documents)


def configs_in(objects: Sequence[Map], environ: Mapping[str, str]) -> Iterator[Embedded]:
    """`environ` stands in where the manifest has no pod that uses a config."""
    maps = {
        (each.namespace, each.name): {
            key: text_at(value) for key, value in map_at(each.content, "data").items()
        }
        for each in map(Object, objects)
        if each.kind == "ConfigMap"
    }
    users: dict[_Name, list[_Container]] = {}
    for workload in map(Workload, objects):
        for mounted, container in _mounts_in(workload, maps):
            users.setdefault(mounted, []).append(container)
    outside = {name: value for name, value in environ.items() if not name.startswith("SIDECAR_")}
    nobody = _Container("", PodEnvironment(outside, whole=False), {}, None)
    for (namespace, name), data in maps.items():
        containers = users.get((namespace, name), [])
        for key, text in data.items():
            loaders = [container for container in containers if container.config == key]
            if loaders or _is_config(key, text):
                loaders = loaders or containers[:1] or [nobody]
                for loader in loaders:
                    label = "/".join(filter(None, [namespace, name, key]))
                    label += f" in {loader.workload}" if len(loaders) > 1 else ""
                    yield Embedded(label, text, loader.environ, loader.flags, (namespace, loader.workload))


def _is_config(key: str, text: str) -> bool:
    if key != CONFIG_KEY and "upstream" not in text and "routes" not in text and "outbound" not in text:
        return False
    with suppress(yaml.YAMLError):
        top = fields_of(yaml.compose(text, yaml.CSafeLoader))
        keys = {name for name in top if not name.startswith(EXTENSION_PREFIX)}
        if key == CONFIG_KEY:  # other sidecars may use that name too
            return not keys or bool(keys & _TOP_KEYS)
        telling = (
            (text_of(top, "upstream") or "").startswith(("http://", "https://", "unix:"))
            or any(map(_ROUTE.match, fields_of(top.get("routes"))))
            or "dependencies" in fields_of(top.get("outbound"))
        )
        return telling and len(keys & _TOP_KEYS) > 2 * len(keys - _TOP_KEYS)
    return key == CONFIG_KEY


def _mounts_in(
    workload: Workload, maps: Mapping[_Name, dict[str, str]]
) -> Iterator[tuple[_Name, _Container]]:
    volumes = {
        text_at(volume, "name"): [volume, *maps_at(volume, "projected", "sources")]
        for volume in maps_at(workload.pod, "volumes")
    }
    for spec in [*maps_at(workload.pod, "initContainers"), *workload.containers]:
        mounted = {
            text_at(source, "configMap", "name")
            for mount in maps_at(spec, "volumeMounts")
            for source in volumes.get(text_at(mount, "name"), [])
        }
        for name in filter(None, mounted):
            environ = _environment(spec, workload.namespace, maps)
            yield (workload.namespace, name), _container(workload.name, spec, environ)


def _container(workload: str, spec: Map, environ: PodEnvironment) -> _Container:
    words = [text_at(word) for part in ("command", "args") for word in items_of(at(spec, part))]
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag[2:] in ("config", *OVERRIDABLE):
            expanded = _expand(value if equals else following, environ.values_by_name)
            if expanded is not None:
                flags[flag[2:]] = expanded
    config = environ.values_by_name.get("SIDECAR_CONFIG")
    if CONTAINER in f"{text_at(spec, 'name')} {text_at(spec, 'image')}" or "sidecar" in words[:1]:
        config = flags.get("config", config)
    return _Container(workload, environ, flags, config and basename(config))


def _environment(spec: Map, namespace: str, maps: Mapping[_Name, dict[str, str]]) -> PodEnvironment:
    """Secrets are left unread, even if they are there: a mistake's message would quote them."""
    values: dict[str, str | None] = {}
    whole = True
    for source in maps_at(spec, "envFrom"):
        data = maps.get((namespace, text_at(source, "configMapRef", "name")))
        whole = whole and data is not None
        values |= {text_at(source, "prefix") + key: value for key, value in (data or {}).items()}
    for variable in maps_at(spec, "env"):
        name, source = text_at(variable, "name"), map_at(variable, "valueFrom")
        if source:
            data = maps.get((namespace, text_at(source, "configMapKeyRef", "name")), {})
            values[name] = data.get(text_at(source, "configMapKeyRef", "key"))
        else:
            values[name] = _expand(text_at(variable, "value"), values)
    return PodEnvironment(values, whole)


def _expand(text: str, values: Mapping[str, str | None]) -> str | None:
    """Kubernetes' own `$(NAME)`. None if the result cannot be known."""
    if any(name and values.get(name) is None for name in _REFERENCE.findall(text)):
        return None
    return _REFERENCE.sub(lambda found: values[found[1]] or "" if found[1] else "$", text)
