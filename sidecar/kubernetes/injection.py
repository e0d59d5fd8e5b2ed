"""Decides which workloads of a stream get the sidecar, with which config, and which Services follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sidecar.config.document import compose
from sidecar.config.errors import ConfigError, Mistakes
from sidecar.config.layers import merge_configs, service_of
from sidecar.config.plain import Map, at, is_true, map_at, plain, text_at, written
from sidecar.config.source import Source
from sidecar.config.variables import PodEnvironment
from sidecar.kubernetes.objects import (
    PREFIX,
    NothingToDo,
    Object,
    Service,
    Unfit,
    Workload,
    services_among,
    workloads_among,
)
from sidecar.kubernetes.plan import Plan
from sidecar.kubernetes.pod import GRACE, add_sidecar, config_map, config_map_name, remove_sidecar
from sidecar.kubernetes.services import point_at_sidecars, point_back
from sidecar.kubernetes.stream import Stream
from sidecar.kubernetes.values import Values, read_values

_NO, _YES = ("false", "no", "off", "disabled"), ("", "true", "yes", "on", "enabled")

# A file's name, and its content.
Layer = tuple[str, Map]


class Options(NamedTuple):
    configs: list[Layer]
    values: list[Layer]
    image: str | None
    only: list[str]
    keep_service: bool
    version: tuple[int, int]


class Injection:
    def __init__(self, stream: Stream, options: Options) -> None:
        self.notes: list[str] = []
        self.errors: list[str] = []
        self._stream, self._options, objects = stream, options, list(stream)
        self._workloads = workloads_among(objects)
        self._chosen = [each for each in self._workloads if not options.only or self._is_named(each)]
        self._services = services_among(objects)
        maps = [each for each in map(Object, objects) if each.is_core("ConfigMap")]
        self._maps = {(each.namespace, each.name): each.content for each in maps}
        self._is_for_all = False  # a config that names a service applies to every chosen workload
        names = [name for each in self._workloads for name in _names_of(each)]
        self.errors += [
            f"--only {name}: there is no such workload" for name in options.only if name.lower() not in names
        ]

    def _is_named(self, workload: Workload) -> bool:
        return any(name.lower() in _names_of(workload) for name in self._options.only)

    @contextmanager
    def _minding(self, subject: Object) -> Iterator[None]:
        try:
            yield
        except NothingToDo as reason:
            self.notes.append(f"{subject}: skipped: {reason}")
        except Unfit as reason:
            self.errors.append(f"{subject}: {reason}")
        except ConfigError as error:
            self.errors += error.lines

    def add(self) -> None:
        self._share_out_configs()
        selected = {
            service: [each for each in self._workloads if service.selects(each)] for service in self._services
        }
        services: dict[Workload, list[Service]] = {}
        for service, workloads in selected.items():
            for workload in workloads:
                services.setdefault(workload, []).append(service)
        for workload in self._chosen:
            with self._minding(workload):
                self._add_to(workload, services.get(workload, []))
        for service, workloads in () if self.errors else selected.items():
            with self._minding(service):
                self._point(service, [each for each in workloads if not (each.is_job or _has_owner(each))])

    def remove(self) -> None:
        for workload in self._chosen:
            with self._minding(workload):
                if workload.record is None:
                    raise NothingToDo("`inject` has not added a sidecar to it")
                self._remove_from(workload)
        for service in () if self._options.keep_service else self._services:
            with self._minding(service):
                if service.record and (not self._options.only or any(map(service.selects, self._chosen))):
                    point_back(service)
                    self.notes.append(f"{service}: pointed at the service again")

    def _remove_from(self, workload: Workload) -> None:
        remove_sidecar(workload)
        if old := self._maps.pop((workload.namespace, config_map_name(workload)), None):
            self._stream.remove(old)
        self.notes.append(f"{workload}: removed the sidecar and its ConfigMap")

    def _share_out_configs(self) -> None:
        """A config that names a `service` is for the workload of that name."""
        named = {name: service_of(config) for name, config in self._options.configs if service_of(config)}
        workloads = [each for each in self._chosen if not each.is_core("Pod")]
        present = {each.name for each in self._workloads}
        unused = [name for name, service in named.items() if service not in present]
        if len(unused) < len(named):
            self.notes += [f"{name}: not used: no workload is named {named[name]}" for name in unused]
        elif len(set(named.values())) > 1 or (named and len(workloads) > 1 and not self._options.only):
            self.errors.append(
                f"{unused[0]}: it is for the service {named[unused[0]]}, and no workload has that name: "
                "choose its workload with --only, or leave `service` out to use it for all"
            )
        else:
            self._is_for_all = True

    def _layers_of(self, workload: Workload) -> tuple[Values, list[Layer], list[str]]:
        """And the flags that have something to say of it."""
        values, own = self._options.values, list[Layer]()
        if text := workload.annotation("values"):
            place = f"{workload}: {PREFIX}values"
            own = [(place, read_layer(place, text.encode()))]
        files = [
            each
            for each in self._options.configs
            if self._is_for_all or service_of(each[1]) in ("", workload.name)
        ]
        lowest, highest = (
            [(place, map_at(each, "config")) for place, each in layers] for layers in (values, own)
        )
        flags = ["--config"] * bool(files) + ["--values"] * bool(values)
        return read_values(values + own), [layer for layer in lowest + files + highest if layer[1]], flags

    def _add_to(self, workload: Workload, services: list[Service]) -> None:
        values, configs, flags = self._layers_of(workload)
        wish = workload.annotation("inject").lower()
        if wish not in _NO + _YES:
            raise Unfit(f'{PREFIX}inject is {wish}: write "false" to leave it out, or remove the annotation')
        if wish in _NO or not values.enabled:
            if workload.record is None:
                raise NothingToDo("it has opted out")
            return self._remove_from(workload)
        self._check_is_suitable(workload)
        old = workload.sidecar
        if old is not None and not flags:  # so that a later step cannot lose its config
            old["image"] = self._options.image or old.get("image")
            return self.notes.append(f"{workload}: already has the sidecar, and keeps its config and values")
        earlier = [] if old is None else workload.record.get("flags", [])
        if missing := [flag for flag in earlier if flag not in flags]:
            raise Unfit(f"it already has the sidecar: to change that, give its {missing[0]} again too")
        try:
            return self._put_in(workload, values, configs, flags, services)
        except NothingToDo as reason:
            raise (reason if old is None else Unfit(f"it would lose its sidecar: {reason}")) from None

    def _put_in(
        self,
        workload: Workload,
        values: Values,
        configs: list[Layer],
        flags: list[str],
        services: list[Service],
    ) -> None:
        options, old, name = self._options, workload.sidecar, (workload.namespace, config_map_name(workload))
        if old is not None:
            remove_sidecar(workload)
        plan = Plan(workload, merge_configs([config for _, config in configs]), values, services)
        if old is None and name in self._maps:
            raise Unfit(f"there is already a ConfigMap {name[1]}: rename that, or this workload")
        new = config_map(workload, self._validated(plan, configs))
        kept_image = str(values.image) == str(Values().image) and text_at(old, "image")
        add_sidecar(plan, options.image or kept_image or str(values.image), options.version, flags)
        if self._maps.setdefault(name, new) is new:
            self._stream.insert(new, workload.content)
        else:
            self._maps[name]["data"] = map_at(self._maps[name], "data") | new["data"]
        self.notes.append(f"{workload}: {'updated' if old else 'added'} the sidecar{_particulars(plan)}")

    def _check_is_suitable(self, workload: Workload) -> None:
        if workload.is_core("Pod"):
            raise NothingToDo("a bare Pod is not a workload")
        if _has_owner(workload):
            raise NothingToDo("it belongs to another object, which is the one to change")
        if not workload.name:
            raise NothingToDo("it has no metadata.name, after which its ConfigMap would be named")
        if workload.sidecar is not None and workload.record is None:
            raise NothingToDo("it has a sidecar that `inject` did not add")
        if is_true(workload.pod, "hostNetwork") and not (self._options.only or workload.record):
            raise NothingToDo(
                "the sidecar's ports would be the node's. To add it anyway, name it with --only"
            )

    def _validated(self, plan: Plan, configs: list[Layer]) -> str:
        """Return the config's text."""
        text, names = written(plan.config), " + ".join(name for name, _ in configs) or str(plan.workload)
        try:
            traced = Source("-", PodEnvironment({}, whole=False), {}, here=False).trace(text.encode())
        except ConfigError as error:  # the merged file's lines would mean nothing to the user
            raise ConfigError([f"{names}:{line.split(':', 2)[-1]}" for line in error.lines]) from None
        given = {text_at(variable, "name") for variable in plan.values.env}
        for variable in sorted(set(traced.unknown.values()) - given):
            self.notes.append(
                f"{plan.workload}: its sidecar cannot start without {variable}: add it to `env` in --values"
            )
        return text

    def _point(self, service: Service, workloads: list[Workload]) -> None:
        before = service.record
        if not any(each in self._chosen and (each.record or before) for each in workloads):
            return None
        if self._options.keep_service:
            if before and not all(each.record for each in workloads):
                raise Unfit("it points at a sidecar that is being removed: leave out --keep-service")
            return self.notes.append(f"{service}: left as it is, for a later run without --keep-service")
        if before:
            point_back(service)
        if not any(each.record for each in workloads):
            return self.notes.append(f"{service}: pointed at the service again")
        why_not = point_at_sidecars(service, workloads)
        done = "already points at the sidecar" if before else "pointed at the sidecar"
        return self.notes.append(f"{service}: {f'skipped: {why_not}' if why_not else done}")


def read_layer(name: str, data: bytes) -> Map:
    mistakes = Mistakes(name)
    content = plain(compose(data, mistakes), mistakes)
    if not isinstance(content, dict):
        mistakes.give_up("write `key: value` lines", 1)
    return content


def _names_of(workload: Workload) -> list[str]:
    return [
        f"{prefix}{workload.name}".lower() for prefix in ("", f"{workload.kind}/", f"{workload.namespace}/")
    ]


def _has_owner(workload: Workload) -> bool:
    return bool(at(workload.content, "metadata", "ownerReferences"))


def _particulars(plan: Plan) -> str:
    record = plan.workload.record
    said = [f"before port {plan.service_port}"] * bool(plan.service_port)
    said += ["with http_proxy for its calls"] * ("env" in record["named"])
    if "grace" in record and record["grace"][0] is not None:
        said.append(f"and raised {GRACE} from {record['grace'][0]} to {record['grace'][1]} for the drain")
    return "".join(f", {each}" for each in said)
