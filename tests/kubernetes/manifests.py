"""Objects as a team would have them before the sidecar."""

import yaml

APP = {"name": "app", "image": "orders:1", "ports": [{"containerPort": 3000}]}
CALLS = "outbound:\n  dependencies: {stock: {upstream: 'http://stock'}}\n"


def workload(kind="Deployment", name="orders", annotations=None, **pod):
    labels, is_job = {"app": name}, kind in ("Job", "CronJob")
    pod = {"containers": [APP]} | ({"restartPolicy": "Never"} if is_job else {}) | pod
    spec = {"template": {"metadata": {"labels": labels}, "spec": pod}}
    spec |= {} if is_job else {"selector": {"matchLabels": dict(labels)}}
    if kind == "CronJob":
        spec = {"schedule": "0 3 * * *", "jobTemplate": {"spec": spec}}
    metadata = {"name": name} | ({} if annotations is None else {"annotations": annotations})
    return {
        "apiVersion": "batch/v1" if is_job else "apps/v1",
        "kind": kind,
        "metadata": metadata,
        "spec": spec,
    }


def service(name="orders", ports=None, **spec):
    spec = {"selector": {"app": name}, "ports": ports or [{"port": 80, "targetPort": 3000}]} | spec
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def stream(*objects):
    return yaml.safe_dump_all(objects, sort_keys=False)
