"""What one workload's sidecar is to be: its config, its ports and its shutdown.

The library chart decides the same in `_config.tpl` and `_shutdown.tpl`. A test holds the two equal.
"""

from math import ceil
from urllib.parse import urlsplit

from sidecar.config.plain import Map, at, map_at, maps_at, number_at, text_at
from sidecar.config.settings import ADMIN_PORT, LISTEN_PORT, OUTBOUND_PORT, Drain
from sidecar.config.values import USUAL_PORTS
from sidecar.core.durations import parse_duration
from sidecar.kubernetes.objects import NothingToDo, Service, Unfit, Workload
from sidecar.kubernetes.ports import HOW_TO_NAME, find_service_port
from sidecar.kubernetes.values import Values

TLS_FOLDER = "/etc/sidecar-tls"


class Plan:
    def __init__(self, workload: Workload, config: Map, values: Values, services: list[Service]) -> None:
        """It completes `config`. `services` are those that select the workload."""
        self.workload, self.config, self.values = workload, config, values
        self.is_native = values.native or workload.is_job  # an ordinary container keeps a Job from ending
        self.service = self._find_container()
        self.own_upstream = ""  # if the config names none
        self.service_port: int | None = None
        config["service"] = config.get("service") or workload.name
        self._ports = self._fill_ports()
        self.outbound_ports = sorted(
            str(port) for port, key in self._ports.items() if key.startswith("outbound")
        )
        self._fill_upstream(services)
        self._check_ports_are_free()
        self.delay_s, self.grace_s = self._fit_shutdown()

    def _find_container(self) -> Map:
        name = self.values.service_container
        for container in self.workload.containers:
            if name in ("", container.get("name")):
                return container
        raise Unfit(f"serviceContainer: it has no container named {name}")

    def _fill_ports(self) -> dict[int, str]:
        config, ports = self.config, dict[int, str]()
        listeners = [("listen", config, LISTEN_PORT), ("admin", config, ADMIN_PORT)]
        if isinstance(config.get("outbound"), dict):
            listeners.append(("outbound.listen", config["outbound"], OUTBOUND_PORT))
        for name, dependency in map_at(config, "outbound", "dependencies").items():
            if at(dependency, "listen") is not None:
                listeners.append((f"outbound.dependencies.{name}.listen", dependency, 0))
        for path, section, usual in listeners:
            key = path.rpartition(".")[2]
            port = usual if section.get(key) is None else number_at(section, key)
            if not port:
                raise Unfit(f"{path} is {section[key]}: write only a port, since the pod's spec needs it too")
            if ports.setdefault(port, path) != path:
                raise Unfit(f"{path} and {ports[port]} are both {port}: give them different ports")
            section[key] = port
        return ports

    def _fill_upstream(self, services: list[Service]) -> None:
        config, tls = self.config, self.values.tls
        if config.get("upstream"):
            self.service_port = _port_in(text_at(config, "upstream"))
        else:
            stated = not self.workload.is_job and self.values.service_port
            self.service_port = stated or find_service_port(self.workload, self.service, services)
            if self.service_port:
                config["upstream"] = self.own_upstream = f"http://127.0.0.1:{self.service_port}"
        if not config.get("upstream"):
            if not self.outbound_ports:
                raise NothingToDo(
                    f"it has no port, and the config has no `outbound`. If it listens, {HOW_TO_NAME}"
                )
            del self._ports[config["listen"]]
            for key in ("listen", "listen_tls", "routes", "tls"):  # a worker can share a service's config
                config.pop(key, None)
        elif tls.secret_name and tls.listen:
            files = {"cert_file": f"{TLS_FOLDER}/tls.crt", "key_file": f"{TLS_FOLDER}/tls.key"}
            files |= {"client_ca_file": f"{TLS_FOLDER}/ca.crt"} if tls.require_client_certificate else {}
            config["listen_tls"] = files | map_at(config, "listen_tls")
        elif tls.require_client_certificate:
            raise Unfit("tls.requireClientCertificate needs tls.secretName, and tls.listen left true")

    def _check_ports_are_free(self) -> None:
        containers = [*self.workload.containers, *maps_at(self.workload.pod, "initContainers")]
        declared = [
            number_at(port, "containerPort") for each in containers for port in maps_at(each, "ports")
        ]
        for port in [self.service_port if self.own_upstream else None, *declared]:
            if port in self._ports:
                raise Unfit(
                    f"the pod already uses port {port}: set `{self._ports[port]}` to another in the config"
                )

    def _drain_s(self, key: str, usual_s: float) -> float:
        text = text_at(self.config, "drain", key)
        try:
            return parse_duration(text) if text else usual_s
        except ValueError:
            raise Unfit(
                f"drain.{key} is {text}: write a plain duration, since the grace period must fit it"
            ) from None

    def _fit_shutdown(self) -> tuple[int, int]:
        """Return how long the service sleeps before it stops, and the grace period that the pod needs."""
        config, usual_s = self.config, self.values.shutdown_delay_seconds
        delay_s = usual_s if config.get("upstream") and not self.workload.is_job else 0
        if not (self.is_native or at(config, "drain", "delay")):  # it gets SIGTERM at once
            config["drain"] = map_at(config, "drain") | {"delay": f"{usual_s}s"}
        drain_delay_s = self._drain_s("delay", Drain().delay_s)
        if delay_s and not self.is_native:  # the service must outlast the sidecar's listener
            delay_s = max(delay_s, ceil(drain_delay_s))
        slept_s = max(delay_s, number_at(self.service, "lifecycle", "preStop", "sleep", "seconds") or 0)
        waited_s = slept_s + drain_delay_s if self.is_native else max(slept_s, drain_delay_s)
        return delay_s, ceil(waited_s + self._drain_s("timeout", Drain().timeout_s) - 1e-9) + 1


def _port_in(url: str) -> int | None:
    try:
        parts = urlsplit(url)
        return parts.port or USUAL_PORTS.get(parts.scheme)
    except ValueError:
        return None
