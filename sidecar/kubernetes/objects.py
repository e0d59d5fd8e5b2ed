"""Workloads, and the Services that lead to them."""

import json
from contextlib import suppress
from typing import Any

from sidecar.config.plain import Map, at, map_at, maps_at, number_at, text_at

CONTAINER = "deadline-sidecar"
CONFIG_KEY = "sidecar.yaml"  # in its ConfigMap
PREFIX = "deadline-sidecar/"  # of annotations


class Unfit(Exception):
    """Why an object cannot have what was asked for, and what to do."""


class NothingToDo(Unfit):
    """It is skipped, and that is no mistake."""


class Object:
    _RECORDED = ""  # the map that every record of its kind has

    def __init__(self, content: Map) -> None:
        self.content = content
        self.kind = text_at(content, "kind")
        self.name = text_at(content, "metadata", "name")
        self.namespace = text_at(content, "metadata", "namespace")

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}{'/' * bool(self.namespace)}{self.name}".strip()

    def is_beside(self, other: "Object") -> bool:
        """A rendered chart often leaves some namespaces out."""
        return self.namespace == other.namespace or not (self.namespace and other.namespace)

    def is_core(self, kind: str) -> bool:
        return self.kind == kind and text_at(self.content, "apiVersion") == "v1"

    @property
    def record(self) -> Any:
        """What `inject` did to it, so that it can be undone. None if it did nothing."""
        text = text_at(self.content, "metadata", "annotations", f"{PREFIX}added")
        if not text:
            return None
        with suppress(ValueError):
            if map_at(record := json.loads(text), self._RECORDED):
                return record
        raise Unfit(f"its annotation {PREFIX}added is damaged: restore it")

    def keep_record(self, record: Map) -> None:
        metadata = self.content["metadata"]
        record = record | (
            {"annotations": metadata["annotations"]} if not metadata.get("annotations", True) else {}
        )
        text = json.dumps(record, separators=(",", ":"))
        metadata["annotations"] = map_at(metadata, "annotations") | {f"{PREFIX}added": text}

    def drop_record(self) -> None:
        record, metadata = self.record, self.content["metadata"]
        del metadata["annotations"][f"{PREFIX}added"]
        restore_if_empty(metadata, "annotations", record)


def restore_if_empty(owner: Map, key: str, empties: Map) -> None:
    """`empties` are the keys that were there before, with nothing in them."""
    if not owner.get(key):
        owner.pop(key, None)
        owner.update({key: empties[key]} if key in empties else {})


class Workload(Object):
    """Anything with a pod template, as for the library chart, or a bare Pod."""

    _RECORDED = "named"

    def __init__(self, content: Map) -> None:
        super().__init__(content)
        spec = map_at(content, "spec", "jobTemplate", "spec") or map_at(content, "spec")
        self.template = content if self.is_core("Pod") else map_at(spec, "template")
        self.pod = map_at(self.template, "spec")
        self.is_job = self.kind in ("Job", "CronJob")

    @property
    def containers(self) -> list[Map]:
        return maps_at(self.pod, "containers")

    @property
    def sidecar(self) -> Map | None:
        everything = [*maps_at(self.pod, "initContainers"), *self.containers]
        return next((each for each in everything if each.get("name") == CONTAINER), None)

    def annotation(self, name: str) -> str:
        """The pod's, or else the workload's own."""
        keys = "metadata", "annotations", PREFIX + name
        return text_at(self.template, *keys) or text_at(self.content, *keys)

    def port_called(self, target: str) -> int | None:
        """A Service's target: a number, or the name of a container's port."""
        if target.isdecimal():
            return int(target)
        ports = (port for container in self.containers for port in maps_at(container, "ports"))
        return next((number_at(port, "containerPort") for port in ports if port.get("name") == target), None)


class Service(Object):
    _RECORDED = "targetPorts"

    def __init__(self, content: Map) -> None:
        super().__init__(content)
        self.is_headless = at(content, "spec", "clusterIP") == "None"
        self.ports = [port for port in maps_at(content, "spec", "ports") if is_tcp(port)]
        self._selector = map_at(content, "spec", "selector")

    def selects(self, workload: Workload) -> bool:
        labels = map_at(workload.template, "metadata", "labels")
        return bool(self._selector) and self._selector.items() <= labels.items() and self.is_beside(workload)


def is_tcp(port: Map) -> bool:
    return text_at(port, "protocol") in ("", "TCP")


def target_of(port: Map) -> str:
    return text_at(port, "targetPort") or text_at(port, "port")


def workloads_among(objects: list[Map]) -> list[Workload]:
    return [workload for workload in map(Workload, objects) if workload.containers]


def services_among(objects: list[Map]) -> list[Service]:
    return [Service(each) for each in objects if Object(each).is_core("Service")]
