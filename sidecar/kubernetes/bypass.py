"""What `check` has to say of the pod around a config: traffic that would not pass the sidecar."""

from collections.abc import Iterator

from sidecar.advice.remark import ADVICE, Remark
from sidecar.config.origins import Traced
from sidecar.config.plain import Map, at, line_at, map_at, maps_at, number_at, text_at
from sidecar.core.network import Address
from sidecar.kubernetes.objects import Object, Service, Workload, services_among, target_of, workloads_among


class Surroundings:
    def __init__(self, file: str, objects: list[Map]) -> None:
        self._file = file
        self._services = services_among(objects)
        self._workloads = {(each.namespace, each.name): each for each in workloads_among(objects)}
        self._sources = {
            (each.namespace, each.kind, each.name): each
            for each in map(Object, objects)
            if each.is_core("ConfigMap") or each.is_core("Secret")
        }

    def _place(self, value: object) -> str:
        return f"{self._file}:{line_at(value)}"

    def remarks_on(self, config: Traced, pod: tuple[str, str]) -> Iterator[Remark]:
        """`pod` is the namespace and the name of the workload that loads it."""
        if workload := self._workloads.get(pod):
            for service in self._services:
                if service.selects(workload) and not workload.is_job:
                    yield from self._on_service(config, service, workload)
            yield from self._on_proxy_variables(config, workload)

    def _on_service(self, config: Traced, service: Service, workload: Workload) -> Iterator[Remark]:
        inbound = config.settings.inbound
        if inbound is None or inbound.listen is None or ("listen",) in config.unknown:
            return
        listen, address = inbound.listen.port, inbound.upstream.endpoint.address
        own = address.port if isinstance(address, Address) else 0
        for port in service.ports:
            target, number = workload.port_called(target_of(port)), number_at(port, "port")
            if service.is_headless and target in (own, listen) and number != listen:
                kind = "headless_service_bypasses_sidecar"
                message = (
                    f"{service} is headless, so its callers ignore targetPort and connect to port {number}"
                )
                fix = f"write `port: {listen}` and `targetPort: {listen}`, and have its callers use that port"
            elif not service.is_headless and target == own:
                kind = "service_bypasses_sidecar"
                message = f"{service} sends port {number} straight to the service, at port {own}"
                fix = f"once every pod has a sidecar, write `targetPort: {listen}`"
            else:
                continue
            yield Remark(
                level=ADVICE,
                kind=kind,
                place=self._place(port.get("targetPort") or port.get("port")),
                message=message,
                other_place=self._place(at(workload.content, "metadata", "name")),
                other_message=f"the sidecar of {workload} listens on {listen}, so that has no deadline",
                fix=fix,
            )

    def _given_a_proxy(self, config: Traced, workload: Workload) -> Iterator[tuple[Map, Object | None, Map]]:
        """Each `envFrom` of a container whose calls go to the sidecar, its source, and the container."""
        outbound = config.settings.outbound
        for container in workload.containers if outbound else ():
            values = [text_at(variable, "value") for variable in maps_at(container, "env")]
            if outbound and f"http://127.0.0.1:{outbound.listen.port}" in values:
                for each in maps_at(container, "envFrom"):
                    yield each, self._sources.get((workload.namespace, *_source_of(each))), container

    def _on_proxy_variables(self, config: Traced, workload: Workload) -> Iterator[Remark]:
        for given, source, container in self._given_a_proxy(config, workload):
            ours = {text_at(each, "name").lower(): each.get("name") for each in maps_at(container, "env")}
            keys = [*map_at(source.content, "data"), *map_at(source.content, "stringData")] if source else []
            for key in keys:
                name = (text_at(given, "prefix") + key).lower()
                if name in ("http_proxy", "no_proxy") and name in ours:
                    home = "`outbound.proxy` in the config" if name == "http_proxy" else "`proxyEnv.noProxy`"
                    yield Remark(
                        level=ADVICE,
                        kind="proxy_variable_overridden",
                        place=self._place(key),
                        message=f"{source} gives {workload} its own {text_at(given, 'prefix')}{key}",
                        other_place=self._place(ours[name]),
                        other_message="the value that was set for the sidecar wins over it",
                        fix=f"move that value to {home}",
                    )

    def unchecked(self, config: Traced, pod: tuple[str, str]) -> Iterator[str]:
        if workload := self._workloads.get(pod):
            for given, source, _ in self._given_a_proxy(config, workload):
                if source is None:
                    yield f"whether {' '.join(_source_of(given))} has proxy variables that are overridden"


def _source_of(env_from: Map) -> tuple[str, str]:
    secret = text_at(env_from, "secretRef", "name")
    return ("Secret", secret) if secret else ("ConfigMap", text_at(env_from, "configMapRef", "name"))
