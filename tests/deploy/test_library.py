"""helm/deadline-sidecar-lib in a chart that was there before, set up as docs/kubernetes.md says."""

import pytest
import yaml

from tests.deploy.tools import from_the_page, outbound, refusal, render, sidecar, variables_of
from tests.kubernetes.manifests import APP, workload
from tests.support.process import sidecar_command

SERVICE = "apiVersion: v1\nkind: Service\nmetadata: {name: orders}\n" + from_the_page(
    "templates/service.yaml"
)


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_it_adds_the_sidecar_and_leaves_the_rest(chart, helm):
    app = APP | {
        "env": [{"name": "SIZE", "value": "1000000"}, {"name": "BANNER", "value": "a\n---\nno: b\n"}],
        "lifecycle": {"preStop": {"exec": {"command": ["leave"]}}},
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 3000}},
    }
    before = workload(
        containers=[app, {"name": "logs", "image": "logs:1"}],
        initContainers=[{"name": "migrate", "image": "orders:1"}],
        volumes=[{"name": "data", "emptyDir": {}}],
        securityContext={"runAsUser": 1_000_660_000},
        terminationGracePeriodSeconds=60,
    )
    manifest = render(chart=chart(before, SERVICE), helm=helm)
    assert manifest.config["upstream"] == "http://127.0.0.1:3000"
    assert (
        manifest.config["routes"]
        == yaml.safe_load(from_the_page("values.yaml"))["sidecar"]["config"]["routes"]
    )
    assert manifest.one("Service")["spec"]["ports"][0]["targetPort"] == 8800
    assert manifest.pod["volumes"].pop()["configMap"]["name"] == manifest.one("ConfigMap")["metadata"]["name"]
    assert manifest.pod["initContainers"].pop()["name"] == "deadline-sidecar"
    assert manifest.one("Deployment") == before


def test_the_schema_comes_with_the_library(chart):
    assert "timeout" in refusal(sidecar(config={"timeout": 30}), chart=chart(workload()))


def test_the_service_and_its_port_are_found_or_named(chart):
    ports = [{"name": "metrics", "containerPort": 9090}, {"name": "http", "containerPort": 4000}]
    folder = chart(workload(containers=[APP, APP | {"name": "web", "ports": ports}]))
    assert render(sidecar(serviceContainer="web"), chart=folder).config["upstream"].endswith(":4000")
    assert render(sidecar(servicePort=5000), chart=folder).config["upstream"].endswith(":5000")
    assert "no container named api" in refusal(sidecar(serviceContainer="api"), chart=folder)
    ports[1]["name"] = "web"
    assert "several ports" in refusal({}, chart=chart(workload(containers=[APP | {"ports": ports}])))


@pytest.mark.parametrize("kind", ["Job", "CronJob"])
def test_a_job_shares_the_values_and_is_a_worker_with_a_native_sidecar(chart, kind, tmp_path):
    job = workload(kind, containers=[{"name": "backfill", "image": "orders:1"}])
    job["metadata"] = {"name": "backfill", "annotations": {"helm.sh/hook": "pre-install"}}
    values = sidecar(native=False, servicePort=3000, config={"outbound": outbound()})
    manifest = render(values, chart=chart(workload(), job))
    spec = manifest.one(kind)["spec"]
    pod = spec.get("jobTemplate", {"spec": spec})["spec"]["template"]["spec"]
    assert pod["initContainers"][0]["restartPolicy"] == "Always"
    assert "http_proxy" in variables_of(pod["containers"][0])
    assert len(manifest.pod["containers"]) == 2

    config_map = next(m for m in manifest.all("ConfigMap") if m["metadata"]["name"] == "backfill-sidecar")
    assert config_map["metadata"]["annotations"] == {
        "helm.sh/hook": "pre-install",
        "helm.sh/hook-weight": "-1",
    }
    (tmp_path / "sidecar.yaml").write_text(config_map["data"]["sidecar.yaml"])
    report = sidecar_command("check", tmp_path / "sidecar.yaml").stdout
    assert "inventory" in report and "inbound" not in report


@pytest.mark.parametrize("kind", ["StatefulSet", "DaemonSet"])
def test_other_workloads(chart, kind):
    pod = render(chart=chart(workload(kind))).one(kind)["spec"]["template"]["spec"]
    assert pod["initContainers"][0]["name"] == "deadline-sidecar"


def test_the_sidecar_is_not_root_in_a_pod_that_is(chart):
    manifest = render(chart=chart(workload(securityContext={"runAsUser": 0})))
    assert manifest.sidecar["securityContext"]["runAsUser"] > 0


def test_the_workloads_own_grace_period_must_fit(chart):
    assert "the drain needs 31" in refusal({}, chart=chart(workload(terminationGracePeriodSeconds=30)))


def test_a_template_that_is_not_yaml_is_named(chart):
    assert "orders.deployment is not valid YAML" in refusal({}, chart=chart("a: [\n"))


def test_a_template_with_no_workload_is_not_passed_in_silence(chart):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "orders"}, "spec": {"containers": [APP]}}
    assert "has no workload" in refusal({}, chart=chart(pod))


def test_a_template_that_is_switched_off_stays_empty(chart):
    assert render(chart=chart("# nothing\n")) == []


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_the_off_switch_leaves_the_workload_and_its_service_as_they_were(chart, helm):
    before = workload(containers=[APP | {"ports": [{"name": "http", "containerPort": 3000}]}])
    off = sidecar(enabled=False, podMonitor={"enabled": True}, alerts={"enabled": True})
    manifest = render(off, chart=chart(before, SERVICE), helm=helm)
    assert len(manifest) == 2 and manifest.one("Deployment") == before
    assert manifest.one("Service")["spec"]["ports"][0]["targetPort"] == "http"

    folder = chart(workload(), SERVICE)
    assert "set sidecar.servicePort" in refusal(off, chart=folder, helm=helm)
    manifest = render(sidecar(enabled=False, servicePort=3000), chart=folder, helm=helm)
    assert manifest.one("Service")["spec"]["ports"][0]["targetPort"] == 3000
