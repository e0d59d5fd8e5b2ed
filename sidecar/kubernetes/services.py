"""Points a Service at the sidecar, and back."""

from sidecar.config.plain import Map, text_at
from sidecar.kubernetes.objects import Service, Workload, target_of


def own_target(service: Service, port: Map) -> str:
    """Where it led before it was pointed at the sidecar."""
    targets, number = (service.record or {}).get("targetPorts", {}), text_at(port, "port")
    return str(targets[number] or number) if number in targets else target_of(port)


def point_back(service: Service) -> None:
    targets = service.record["targetPorts"]
    for port in service.ports:
        if (number := text_at(port, "port")) in targets:
            port["targetPort"] = targets[number]
            if targets[number] is None:
                del port["targetPort"]
    service.drop_record()


def point_at_sidecars(service: Service, workloads: list[Workload]) -> str:
    """`workloads` are all that it selects. Return why it is left as it is, if it is."""
    if without := [workload for workload in workloads if not (workload.record or {}).get("listen")]:
        return f"it also selects {without[0]}, to which `inject` has given no inbound sidecar"
    listen, *others = {workload.record["listen"] for workload in workloads}
    if others:
        return "the sidecars that it selects listen on different ports"
    if not all(workload.record.get("port") for workload in workloads):
        return f"the config does not say which port is the service's: write `targetPort: {listen}` yourself"
    if service.is_headless:
        return f"it is headless, so its callers choose the port: have them call {listen}"
    targets: Map = {}
    for port in service.ports:
        if all(each.port_called(target_of(port)) == each.record["port"] for each in workloads):
            before = text_at(port, "targetPort")
            targets[text_at(port, "port")] = int(before) if before.isdecimal() else before or None
            port["targetPort"] = listen  # before Kubernetes 1.33, a name cannot find a native sidecar's port
    if not targets:
        return "none of its ports leads to the service's"
    service.keep_record({"targetPorts": targets})
    return ""
