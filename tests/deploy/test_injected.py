"""`sidecar inject` beside the library chart, and after Helm and Kustomize."""

import os
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import ROOT, Manifest, inject, outbound, render, run, sidecar
from tests.kubernetes.manifests import APP, service, stream, workload

CALLS = {"outbound": outbound(listen=8810)}
WEB = {"name": "web", "image": "web:1", "ports": [{"name": "http", "containerPort": 4000}]}
WORKER = {"name": "worker", "image": "orders:1"}
HOOK = {"helm.sh/hook": "pre-install", "helm.sh/hook-weight": "3"}
WITH_SIDECAR = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("before", "values"),
    [
        *(
            (workload(kind), {"config": CALLS})
            for kind in ("Deployment", "StatefulSet", "DaemonSet", "CronJob")
        ),
        (workload("Job", containers=[WORKER], annotations=HOOK), {"native": False, "config": CALLS}),
        (workload(containers=[WORKER]), {"config": CALLS, "proxyEnv": {"noProxy": ["db"]}}),
        (workload(), {"native": False, "shutdownDelaySeconds": 9, "config": {"drain": {"timeout": "1m"}}}),
        (
            workload(containers=[APP, WEB]),
            {"serviceContainer": "web", "config": {"listen": 9800, "admin": 9802}},
        ),
        (workload(securityContext={"runAsUser": 0}, shareProcessNamespace=True), {"servicePort": 5000}),
        (
            workload(terminationGracePeriodSeconds=90),
            {"tls": {"secretName": "a", "requireClientCertificate": True}},
        ),
        (
            workload(volumes=[{"name": "run", "emptyDir": {}}], imagePullSecrets=[{"name": "ours"}]),
            {
                "image": {"digest": "sha256:" + "0" * 64, "pullSecrets": ["ours", "other"]},
                "env": [{"name": "LIMIT", "value": "5s"}],
                "volumeMounts": [{"name": "run", "mountPath": "/run/app"}],
                "resources": {"limits": {"cpu": 1}},
                "config": {"upstream": "unix:/run/app/http.sock", "timeout": "${LIMIT}"},
            },
        ),
    ],
)
def test_its_pods_are_the_library_charts(chart, tmp_path, before, values):
    folder = chart(before)
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(sidecar(**values)))
    ours = inject(stream(before), "--values", folder / "values.yaml", "--values", tmp_path / "values.yaml")
    theirs = render(sidecar(**values), chart=folder)
    kind = before["kind"]
    assert ours.one(kind)["spec"] == theirs.one(kind)["spec"] != before["spec"]
    assert ours.config == theirs.config
    for key in ("name", "annotations"):
        assert ours.one("ConfigMap")["metadata"].get(key) == theirs.one("ConfigMap")["metadata"].get(key)


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_as_a_post_renderer(helm, tmp_path):
    folder, plugins = tmp_path / "orders", {"HELM_DATA_HOME": str(tmp_path / "helm")}
    (folder / "templates").mkdir(parents=True)
    (folder / "Chart.yaml").write_text("apiVersion: v2\nname: orders\nversion: 1.0.0\n")
    (folder / "templates/all.yaml").write_text(stream(workload(), service()))
    (tmp_path / "orders.yaml").write_text("timeout: 2s\n")
    words = ["--image=ours:1", f"--config={tmp_path}/orders.yaml"]
    if helm == "helm":
        run(helm, "plugin", "install", ROOT / "helm/post-renderer", **plugins)
    name, words = ("deadline-sidecar", words) if helm == "helm" else ("sidecar", ["inject", "-", *words])
    flags = "--post-renderer", name, *(f"--post-renderer-args={word}" for word in words)
    text = run(helm, "template", "orders", folder, *flags, PATH=WITH_SIDECAR, **plugins)
    manifest = Manifest(filter(None, yaml.safe_load_all(text)))
    assert (manifest.sidecar["image"], manifest.config["timeout"]) == ("ours:1", "2s")
    assert manifest.one("Service")["spec"]["ports"][0]["targetPort"] == 8800


def test_after_kustomize(tmp_path):
    (tmp_path / "all.yaml").write_text(stream(workload(), service()))
    (tmp_path / "kustomization.yaml").write_text(
        "resources: [all.yaml]\nnamespace: shop\nnamePrefix: live-\n"
    )
    manifest = inject(run("kubectl", "kustomize", tmp_path))
    assert manifest.one("ConfigMap")["metadata"] == {"name": "live-orders-sidecar", "namespace": "shop"}
    assert manifest.one("Service")["spec"]["ports"][0]["targetPort"] == 8800
