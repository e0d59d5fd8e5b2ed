"""Finds the sidecar's configs in Kubernetes objects, each with the environment that its pod gives it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from posixpath import basename

import yaml
from msgspec import Struct

from sidecar.advice.tree import dig, fields_of, items_of, text_of
from sidecar.config.schema import EXTENSION_PREFIX, File
from sidecar.config.source import OVERRIDABLE
from sidecar.config.variables import PodEnvironment

USUAL_KEY = "sidecar.yaml"

# Where a Pod, a workload and a CronJob keep a pod's spec.
_POD_SPECS = [("spec",), ("spec", "template", "spec"), ("spec", "jobTemplate", "spec", "template", "spec")]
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


def configs_in(documents: Sequence[object], environ: Mapping[str, str]) -> Iterator[Embedded]:
    """`environ` stands in where the manifest has no pod that uses a config."""
    objects = [each for document in documents for each in items_of(dig(document, "items")) or [document]]
    maps = {
        _name_of(each): {key: text_of(value) or "" for key, value in fields_of(dig(each, "data")).items()}
        for each in objects
        if text_of(each, "kind") == "ConfigMap"
    }
    users: dict[_Name, list[_Container]] = {}
    for each in objects:
        for mounted, container in _mounts_in(each, maps):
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


def _name_of(item: object) -> _Name:
    return text_of(item, "metadata", "namespace") or "", text_of(item, "metadata", "name") or ""


def _is_config(key: str, text: str) -> bool:
    if key != USUAL_KEY and "upstream" not in text and "routes" not in text and "outbound" not in text:
        return False
    with suppress(yaml.YAMLError):
        top = fields_of(yaml.compose(text, yaml.CSafeLoader))
        keys = {name for name in top if not name.startswith(EXTENSION_PREFIX)}
        if key == USUAL_KEY:  # other sidecars may use that name too
            return not keys or bool(keys & _TOP_KEYS)
        telling = (
            (text_of(top, "upstream") or "").startswith(("http://", "https://", "unix:"))
            or any(map(_ROUTE.match, fields_of(top.get("routes"))))
            or "dependencies" in fields_of(top.get("outbound"))
        )
        return telling and len(keys & _TOP_KEYS) > 2 * len(keys - _TOP_KEYS)
    return key == USUAL_KEY


def _mounts_in(item: object, maps: Mapping[_Name, dict[str, str]]) -> Iterator[tuple[_Name, _Container]]:
    namespace, workload = _name_of(item)
    for pod in (dig(item, *path) for path in _POD_SPECS):
        volumes = {
            text_of(volume, "name"): [volume, *items_of(dig(volume, "projected", "sources"))]
            for volume in items_of(dig(pod, "volumes"))
        }
        for spec in [*items_of(dig(pod, "initContainers")), *items_of(dig(pod, "containers"))]:
            mounted = {
                text_of(source, "configMap", "name")
                for mount in items_of(dig(spec, "volumeMounts"))
                for source in volumes.get(text_of(mount, "name"), [])
            }
            for name in filter(None, mounted):
                yield (namespace, name), _container(workload, spec, _environment(spec, namespace, maps))


def _container(workload: str, spec: object, environ: PodEnvironment) -> _Container:
    words = [text_of(word) or "" for part in ("command", "args") for word in items_of(dig(spec, part))]
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag[2:] in ("config", *OVERRIDABLE):
            expanded = _expand(value if equals else following, environ.values_by_name)
            if expanded is not None:
                flags[flag[2:]] = expanded
    config = environ.values_by_name.get("SIDECAR_CONFIG")
    if "deadline-sidecar" in f"{text_of(spec, 'name')} {text_of(spec, 'image')}" or "sidecar" in words[:1]:
        config = flags.get("config", config)
    return _Container(workload, environ, flags, config and basename(config))


def _environment(spec: object, namespace: str, maps: Mapping[_Name, dict[str, str]]) -> PodEnvironment:
    """Secrets are left unread, even if they are there: a mistake's message would quote them."""
    values: dict[str, str | None] = {}
    whole = True
    for source in items_of(dig(spec, "envFrom")):
        data = maps.get((namespace, text_of(source, "configMapRef", "name") or ""))
        whole = whole and data is not None
        values |= {(text_of(source, "prefix") or "") + key: value for key, value in (data or {}).items()}
    for variable in items_of(dig(spec, "env")):
        name, source = text_of(variable, "name") or "", fields_of(dig(variable, "valueFrom"))
        if source:
            data = maps.get((namespace, text_of(source, "configMapKeyRef", "name") or ""), {})
            values[name] = data.get(text_of(source, "configMapKeyRef", "key") or "")
        else:
            values[name] = _expand(text_of(variable, "value") or "", values)
    return PodEnvironment(values, whole)


def _expand(text: str, values: Mapping[str, str | None]) -> str | None:
    """Kubernetes' own `$(NAME)`. None if the result cannot be known."""
    if any(name and values.get(name) is None for name in _REFERENCE.findall(text)):
        return None
    return _REFERENCE.sub(lambda found: values[found[1]] or "" if found[1] else "$", text)
