"""Puts the sidecar in a pod, as the library chart's `_container.tpl` does, and takes it out again."""

from sidecar.config.plain import Map, at, is_true, map_at, maps_at, number_at, text_at
from sidecar.kubernetes.objects import CONFIG_KEY, CONTAINER, PREFIX, Unfit, Workload, restore_if_empty
from sidecar.kubernetes.plan import TLS_FOLDER, Plan

GRACE = "terminationGracePeriodSeconds"
USUAL_GRACE_S = 30
FIRST_WITH_NATIVE, FIRST_WITH_SLEEP = (1, 29), (1, 30)  # of Kubernetes
# Cloud SDKs fetch credentials from the last three, which may refuse a request that came through a proxy.
_DIRECT = ("localhost", "127.0.0.1", "::1", "169.254.169.254", "169.254.170.23", "metadata.google.internal")
_TLS_VOLUME = f"{CONTAINER}-tls"


def config_map_name(workload: Workload) -> str:
    return f"{workload.name}-sidecar"


def _probe(path: str, port: int, **more: int) -> Map:
    return {"httpGet": {"path": path, "port": port}, **more}


def _container(plan: Plan, image: str) -> Map:
    config, values, pod = plan.config, plan.values, plan.workload.pod
    admin, listen = config["admin"], config.get("listen")
    container: Map = {
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": values.image.pull_policy,
        "args": ["run", "--config", f"/etc/sidecar/{CONFIG_KEY}"],
    }
    if plan.is_native:
        container["restartPolicy"] = "Always"
        if listen and not (is_true(pod, "shareProcessNamespace") or is_true(pod, "hostPID")):
            container["lifecycle"] = {"preStop": {"exec": {"command": ["sh", "-c", "kill -USR1 1"]}}}
    # What cannot be reloaded stands here, so that a change to it rolls the pods.
    variables = {
        "SIDECAR_ADMIN": admin,
        "SIDECAR_LISTEN": listen,
        "SIDECAR_UPSTREAM": plan.own_upstream,
        "ROLL_ON_OUTBOUND_PORTS": ",".join(plan.outbound_ports),
    }
    ports = {"sidecar-http": listen, "sidecar-admin": admin}
    mounts = {CONTAINER: "/etc/sidecar"} | ({_TLS_VOLUME: TLS_FOLDER} if values.tls.secret_name else {})
    user = {"runAsUser": 65532} if number_at(pod, "securityContext", "runAsUser") == 0 else {}
    return container | {
        "env": [{"name": name, "value": str(value)} for name, value in variables.items() if value]
        + values.env,
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items() if port],
        "startupProbe": _probe("/healthz", admin, periodSeconds=1, failureThreshold=60),
        "readinessProbe": _probe("/readyz", admin, periodSeconds=5, timeoutSeconds=5),
        "livenessProbe": _probe("/healthz", admin, timeoutSeconds=5, failureThreshold=6),
        "resources": values.resources,
        "securityContext": user | values.security_context,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": name, "mountPath": path, "readOnly": True} for name, path in mounts.items()]
        + values.volume_mounts,
    }


def _proxy_variables(plan: Plan) -> list[Map]:
    if not (plan.outbound_ports and plan.values.proxy_env.enabled):
        return []
    names = [text_at(variable, "name") for variable in maps_at(plan.service, "env")]
    for name in names:
        if name.lower() in ("http_proxy", "no_proxy"):
            raise Unfit(
                f"it already sets {name}: move a proxy to `outbound.proxy` in the config, and hosts to "
                f"`proxyEnv: {{noProxy: [HOST]}}` in the annotation {PREFIX}values"
            )
    proxy = f"http://127.0.0.1:{plan.config['outbound']['listen']}"
    direct = ",".join(dict.fromkeys([*_DIRECT, *plan.values.proxy_env.no_proxy]))
    variables = {"HTTP_PROXY": proxy, "NO_PROXY": direct, "http_proxy": proxy, "no_proxy": direct}
    if "grpc_proxy" not in names and "https_proxy" not in names:  # or gRPC would stop balancing
        variables["grpc_proxy"] = ""
    return [{"name": name, "value": value} for name, value in variables.items()]


def _volumes(plan: Plan) -> list[Map]:
    volumes: list[Map] = [{"name": CONTAINER, "configMap": {"name": config_map_name(plan.workload)}}]
    secret = plan.values.tls.secret_name
    return volumes + ([{"name": _TLS_VOLUME, "secret": {"secretName": secret}}] if secret else [])


def _owner_of(key: str, workload: Workload, service: Map) -> Map:
    return service if key in ("env", "lifecycle") else workload.pod


def add_sidecar(plan: Plan, image: str, version: tuple[int, int], flags: list[str]) -> None:
    """`version` is the cluster's. The `flags` that spoke of this workload go in its record."""
    workload, service, pod = plan.workload, plan.service, plan.workload.pod
    if plan.is_native and version < FIRST_WITH_NATIVE:
        otherwise = "opt this Job out" if workload.is_job else "write `native: false` in --values"
        raise Unfit(f"a native sidecar needs Kubernetes 1.29: {otherwise}")
    secrets = [{"name": name} for name in dict.fromkeys(plan.values.image.pull_secrets)]
    additions = {
        "initContainers" if plan.is_native else "containers": [_container(plan, image)],
        "volumes": _volumes(plan),
        "imagePullSecrets": [each for each in secrets if each not in maps_at(pod, "imagePullSecrets")],
        "env": _proxy_variables(plan),
    }
    record: Map = {
        "service": service.get("name"),
        "port": plan.service_port,
        "listen": plan.config.get("listen"),
    }
    record |= {"flags": flags, "named": {}, "empty": {}}

    def change(key: str) -> Map:
        owner = _owner_of(key, workload, service)
        if owner.get(key, True) in (None, [], {}):
            record["empty"][key] = owner[key]
        return owner

    for key, items in additions.items():
        if items:
            owner = change(key)
            if any(item["name"] == each.get("name") for item in items for each in maps_at(owner, key)):
                raise Unfit(f"one of its {key} already has a name that the sidecar needs: rename it")
            owner[key], record["named"][key] = maps_at(owner, key) + items, [item["name"] for item in items]
    if plan.delay_s and not at(service, "lifecycle", "preStop"):
        sleep = (
            {"sleep": {"seconds": plan.delay_s}}
            if version >= FIRST_WITH_SLEEP
            else {"exec": {"command": ["sleep", str(plan.delay_s)]}}
        )
        change("lifecycle")["lifecycle"] = map_at(service, "lifecycle") | {"preStop": sleep}
        record["preStop"] = True
    grace_s = number_at(pod, GRACE)
    if grace_s is None or grace_s < plan.grace_s:
        change(GRACE)[GRACE] = plan.grace_s if grace_s is not None else max(plan.grace_s, USUAL_GRACE_S)
        record["grace"] = [grace_s, pod[GRACE]]
    workload.keep_record({key: value for key, value in record.items() if value})


def remove_sidecar(workload: Workload) -> None:
    record, pod = workload.record, workload.pod
    service = next((each for each in workload.containers if each.get("name") == record.get("service")), {})
    changed = dict(record["named"])
    for key, names in changed.items():
        owner = _owner_of(key, workload, service)
        owner[key] = [each for each in maps_at(owner, key) if each.get("name") not in names]
    if record.get("preStop"):
        changed["lifecycle"] = map_at(service, "lifecycle").pop("preStop", None)
    before_s, set_s = record.get("grace", (None, -1))
    if number_at(pod, GRACE) == set_s:  # otherwise someone has chosen another since
        pod[GRACE] = before_s
        changed |= {GRACE: None} if before_s is None else {}
    for key in changed:
        restore_if_empty(_owner_of(key, workload, service), key, record.get("empty", {}))
    workload.drop_record()


def config_map(workload: Workload, text: str) -> Map:
    own, annotations = workload.content["metadata"], map_at(workload.content, "metadata", "annotations")
    metadata = {"name": config_map_name(workload)} | {
        key: own[key] for key in ("namespace", "labels") if own.get(key)
    }
    if hook := annotations.get("helm.sh/hook"):  # it can run before the release's other objects exist
        weight = text_at(annotations, "helm.sh/hook-weight")
        before = (int(weight) if weight.removeprefix("-").isdecimal() else 0) - 1
        metadata["annotations"] = {"helm.sh/hook": hook, "helm.sh/hook-weight": str(before)}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {CONFIG_KEY: text}}
