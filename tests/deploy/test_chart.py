"""What helm/deadline-sidecar renders, and what it refuses to."""

import json
import math

import pytest

from sidecar.core.durations import parse_duration
from tests.deploy.tools import (
    CHART,
    LIBRARY,
    OWN_IMAGE,
    outbound,
    refusal,
    render,
    run,
    sidecar,
    variables_of,
)
from tests.support.process import sidecar_command

both_helms = pytest.mark.parametrize("helm", ["helm", "helm3"])


def checked(manifest, folder):
    (folder / "sidecar.yaml").write_text(manifest.file)
    result = sidecar_command("check", folder / "sidecar.yaml")
    assert result.returncode == 0, result.stderr
    return manifest.config


@both_helms
def test_both_charts_lint(helm):
    run(helm, "lint", "--strict", CHART, LIBRARY)


@both_helms
def test_the_defaults(helm, tmp_path):
    manifest = render(helm=helm)
    assert sorted(item["kind"] for item in manifest) == ["ConfigMap", "Deployment", "Pod", "Service"]
    config, container = checked(manifest, tmp_path), manifest.sidecar
    assert manifest.pod["initContainers"] == [container]
    assert container["restartPolicy"] == "Always"
    assert container["startupProbe"]["httpGet"]["port"] == config["admin"]
    assert "cpu" not in container["resources"]["limits"]
    assert not any("subPath" in mount for mount in container["volumeMounts"])
    assert config["upstream"] == f"http://127.0.0.1:{manifest.service['ports'][0]['containerPort']}"
    assert manifest.service["readinessProbe"]["tcpSocket"] == {"port": "http"}

    service = manifest.one("Service")["spec"]
    assert service["ports"][0]["targetPort"] == config["listen"]
    assert not service["selector"].items() <= manifest.one("Pod")["metadata"]["labels"].items()


def test_a_packaged_chart_holds_the_library(tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    assert render(chart=next(tmp_path.glob("*.tgz"))) == render()


def test_a_service_of_ones_own_has_nothing_of_the_demo(tmp_path):
    probe = {"httpGet": {"path": "/ready", "port": "http"}}
    routes = {"GET /orders/{id}": "800ms", "/exports/*": {"timeout": "${EXPORT:-60m}", "stream": True}}
    given = {"routes": routes, "listen": 9800, "limits": {"connections": 3_600_000}, "inherit": False}
    manifest = render(OWN_IMAGE | {"containerPort": 3000, "readinessProbe": probe} | sidecar(config=given))
    filled = {"service": "orders", "upstream": "http://127.0.0.1:3000", "admin": 8802}
    assert checked(manifest, tmp_path) == given | filled
    assert (manifest.service["image"], manifest.service["readinessProbe"]) == ("orders:1", probe)
    assert "command" not in manifest.service
    assert manifest.one("Service")["spec"]["ports"][0]["targetPort"] == 9800


@both_helms
def test_null_takes_out_what_an_earlier_file_gave(helm, tmp_path):
    first = sidecar(config={"routes": {"/a": "1s", "/b": "2s"}, "outbound": outbound()})
    (tmp_path / "first.json").write_text(json.dumps(first))
    later = "--set=sidecar.config.routes./a=null,sidecar.config.outbound.dependencies.inventory=null"
    manifest = render(OWN_IMAGE, "--values", tmp_path / "first.json", later, helm=helm)
    config = checked(manifest, tmp_path)
    assert (config["routes"].get("/a"), config["routes"]["/b"]) == (None, "2s")
    assert config["outbound"]["dependencies"].get("inventory") is None


def test_proxy_variables_come_with_outbound(tmp_path):
    assert variables_of(render(OWN_IMAGE).service) == {}
    keys = {"config": {"outbound": {"listen": 9801}}, "proxyEnv": {"noProxy": [".example.com"]}}
    manifest = render(OWN_IMAGE | sidecar(**keys))
    checked(manifest, tmp_path)
    variables = variables_of(manifest.service)
    assert variables["http_proxy"] == variables["HTTP_PROXY"] == "http://127.0.0.1:9801"
    assert (variables["no_proxy"], variables["grpc_proxy"]) == (variables["NO_PROXY"], "")
    assert {"localhost", "127.0.0.1", ".example.com"} < set(variables["no_proxy"].split(","))
    assert variables_of(render(OWN_IMAGE | sidecar(**keys | {"proxyEnv": {"enabled": False}})).service) == {}


def test_a_worker_has_no_inbound_side(tmp_path):
    manifest = render(OWN_IMAGE | {"containerPort": 0} | sidecar(config={"outbound": {}}))
    assert not {"upstream", "listen"} & checked(manifest, tmp_path).keys()
    assert manifest.all("Service") == []
    assert [port["name"] for port in manifest.sidecar["ports"]] == ["sidecar-admin"]
    assert not {"lifecycle", "readinessProbe"} & manifest.service.keys()


def test_only_the_outbound_ports_change_the_pod():
    def pod(**keys):
        return render(sidecar(config={"outbound": outbound(**keys)})).one("Deployment")

    plain = pod()
    assert pod(upstream="http://stock:8800", routes={"GET /stock": "1s"}) == plain
    assert plain != pod(listen=8810) != pod(listen=8811)


def test_an_ordinary_container_has_the_drain_delay_and_the_service_outlasts_it():
    manifest = render(sidecar(native=False), "--kube-version=1.28.0")
    assert "initContainers" not in manifest.pod and "restartPolicy" not in manifest.sidecar
    assert manifest.config["drain"] == {"delay": "5s"}
    assert manifest.service["lifecycle"] == {"preStop": {"exec": {"command": ["sleep", "5"]}}}

    manifest = render(sidecar(native=False, config={"drain": {"delay": "11.5s"}}))
    assert manifest.service["lifecycle"] == {"preStop": {"sleep": {"seconds": 12}}}
    assert manifest.pod["terminationGracePeriodSeconds"] == 12 + 25 + 1


@pytest.mark.parametrize("timeout", ["90 s", "1.5MIN", "1h30m", "45500ms", "2 minutes 1 second", ".5d"])
def test_the_grace_period_follows_the_drain_as_the_sidecar_reads_it(timeout):
    manifest = render(sidecar(config={"drain": {"timeout": timeout}}))
    assert manifest.pod["terminationGracePeriodSeconds"] == 5 + math.ceil(parse_duration(timeout)) + 1


def test_a_grace_period_that_just_fits_is_kept():
    values = {"terminationGracePeriodSeconds": 11} | sidecar(config={"drain": {"timeout": "5s"}})
    assert render(values).pod["terminationGracePeriodSeconds"] == 11


@both_helms
@pytest.mark.parametrize("config", [{"timeout": 30}, {"routes": {"GET /": 30}}, {"timeuot": "1s"}])
def test_the_products_schema_applies(helm, config):
    assert next(iter(config)) in refusal(sidecar(config=config), helm=helm)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"terminationGracePeriodSeconds": 30}, "is 30, but the drain needs 31"),
        ({"terminationGracePeriodSeconds": 0}, "is 0, but the drain needs 31"),
        (
            {"terminationGracePeriodSeconds": 40, "lifecycle": {"preStop": {"sleep": {"seconds": 20}}}},
            "the drain needs 46",
        ),
        (sidecar(config={"drain": {"timeout": "${DRAIN}"}}), "write a plain duration"),
        (sidecar(config={"drain": {"timeout": "5 weeks"}}), "write a plain duration"),
        ({"containerPort": 8800}, "already uses port 8800: set sidecar.config.listen"),
        (sidecar(config={"listen": 8802}), "are both 8802"),
        (sidecar(config={"admin": "127.0.0.1:8802"}), "write only a port"),
        (sidecar(config={"listen": 0}), "write only a port"),
        (sidecar(config={"outbound": outbound(listen=8000)}), "dependencies.inventory.listen to another"),
        (
            {"env": [{"name": "HTTP_PROXY", "value": "x"}]} | sidecar(config={"outbound": {}}),
            "already sets HTTP_PROXY",
        ),
        ({"containerPort": 0}, "has no port and no calls to limit"),
        ({"image": {"repository": "orders"}}, "image.tag is missing"),
        (sidecar(alerts={"enabled": True}), "set sidecar.podMonitor.enabled"),
        (sidecar(routes={}), "routes"),
        ({"replicas": 2}, "replicas"),
    ],
)
def test_a_mistake_fails_the_render(values, message):
    assert message in refusal(values)


def test_a_secret_is_for_the_sidecar_alone_and_fills_in_what_the_config_does_not():
    own = {"listen_tls": {"alpn": ["h2"], "key_file": "/etc/own.key"}}
    manifest = render(sidecar(tls={"secretName": "123"}, config=own))
    assert manifest.config["listen_tls"] == own["listen_tls"] | {"cert_file": "/etc/sidecar-tls/tls.crt"}
    assert {"name": "deadline-sidecar-tls", "secret": {"secretName": "123"}} in manifest.pod["volumes"]
    assert "volumeMounts" not in manifest.service
    assert manifest.one("Service")["spec"]["ports"][0]["name"] == "https"


def test_a_secret_may_be_for_calls_alone():
    for values in (
        sidecar(tls={"secretName": "a", "listen": False}),
        sidecar(tls={"secretName": "a"}, config={"outbound": outbound()}) | {"containerPort": 0},
    ):
        manifest = render(values)
        assert "listen_tls" not in manifest.config
        assert manifest.sidecar["volumeMounts"][-1]["mountPath"] == "/etc/sidecar-tls"
    assert "needs sidecar.tls.secretName" in refusal(sidecar(tls={"requireClientCertificate": True}))


def test_the_off_switch():
    manifest = render(OWN_IMAGE, "--set", "sidecar.enabled=false,sidecar.dashboard.enabled=true")
    assert sorted(each["kind"] for each in manifest) == ["Deployment", "Service"]
    assert "initContainers" not in manifest.pod and "lifecycle" not in manifest.service
    [port] = manifest.service["ports"]
    assert manifest.one("Service")["spec"]["ports"][0]["targetPort"] == port["name"]
