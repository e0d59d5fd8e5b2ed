"""The rendered pod, under `podman kube play`. It has no native sidecars, so this is an ordinary one."""

import json
import re
import sys
from hashlib import sha256
from pathlib import Path

import pytest
import trustme
import yaml

from tests.deploy.tools import (
    attempt,
    curl,
    events,
    image,
    outbound,
    render,
    run,
    see_a_200_a_504_and_a_late_reply,
    sidecar,
    variables_of,
    wait_for,
)

POD = "orders-pod-0"
SIDECAR, SERVICE = f"{POD}-deadline-sidecar", f"{POD}-service"
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")


def rendered(values=None, secret=(), **config):
    repository, _, tag = image().rpartition(":")
    keys = sidecar(
        native=False, image={"repository": repository, "tag": tag}, config=config, tls=dict(secret)
    )
    return render(keys | {"service": {"port": 8800}} | (values or {}))


@pytest.fixture
def play():
    def play(manifest, *others):
        deployment = json.loads(json.dumps(manifest.one("Deployment")))
        for container in deployment["spec"]["template"]["spec"]["containers"]:
            for probe in PROBES:  # Podman would run them with curl inside the image
                container.pop(probe, None)
            for port in container.get("ports", []):
                port |= {"hostIP": "127.0.0.1", "hostPort": port["containerPort"]}
        for volume in deployment["spec"]["template"]["spec"]["volumes"]:
            if "secret" in volume:  # Podman 4.3 crashes on those, so a ConfigMap stands in
                volume["configMap"] = {"name": volume.pop("secret")["secretName"]}
        objects = yaml.safe_dump_all([*others, manifest.one("ConfigMap"), deployment])
        run("podman", "kube", "play", "-", given=objects)
        wait_for(lambda: events(SIDECAR, "started"), "the sidecar")

    image()
    yield play
    run("podman", "pod", "rm", "--force", "--ignore", "--time=0", POD)
    run("podman", "volume", "rm", "--force", "orders-sidecar", "orders-tls")


def update_config_map(manifest):
    folder = run("podman", "volume", "inspect", "--format={{.Mountpoint}}", "orders-sidecar").strip()
    Path(folder, "sidecar.yaml").write_text(manifest.file)


def helm_test(manifest, **variables):
    """Runs the hook's containers inside the pod, where loopback stands in for the Service."""
    hook = manifest.one("Pod")["spec"]
    for container in hook.get("initContainers", []) + hook["containers"]:
        options = [f"--env={name}={value}" for name, value in (variables_of(container) | variables).items()]
        if "command" in container:
            options += ["--entrypoint", json.dumps(container["command"])]
        for mount in container.get("volumeMounts", []):
            [volume] = [each for each in hook["volumes"] if each["name"] == mount["name"]]
            name = volume["secret"]["secretName"] if "secret" in volume else volume["configMap"]["name"]
            options.append(f"--volume={name}:{mount['mountPath']}:ro")
        options += ["--rm", "--read-only", "--pod", POD, container["image"], *container.get("args", [])]
        if (result := attempt("podman", "run", *options)).returncode:
            return result.stdout + result.stderr
    return "passed"


def test_the_default_values_are_a_working_demo(play):
    manifest = rendered()
    play(manifest)
    port = manifest.one("Service")["spec"]["ports"][0]["targetPort"]
    see_a_200_a_504_and_a_late_reply(SIDECAR, f"http://127.0.0.1:{port}")
    for probe in PROBES:
        assert curl("http://127.0.0.1:{port}{path}".format(**manifest.sidecar[probe]["httpGet"]))[0] == 200
    digest = sha256(manifest.file.encode()).hexdigest()[:12]
    assert f'digest="{digest}"' in curl("http://127.0.0.1:8802/metrics")[1]

    run("podman", "kill", "--signal=TERM", SIDECAR)
    wait_for(lambda: events(SIDECAR, "draining"), "the drain")
    assert curl(f"http://127.0.0.1:{port}/fast")[0] == 200  # during the delay
    wait_for(lambda: events(SIDECAR, "stopped"), "the end")


def test_an_old_pod_takes_a_new_route_but_keeps_its_own_ports(play):
    play(rendered())
    see_a_200_a_504_and_a_late_reply(SIDECAR)
    update_config_map(rendered({"containerPort": 9000}, listen=9800, routes={"GET /slow": "1m"}))
    wait_for(lambda: events(SIDECAR, "config_reloaded"), "the reload")
    assert curl("http://127.0.0.1:8800/slow")[0] == 200
    assert len(events(SIDECAR, "started")) == 1


def test_the_helm_test_passes_and_fails_for_each_reason(play):
    manifest = rendered()
    play(manifest)
    wait_for(lambda: curl("http://127.0.0.1:8800/fast")[0] == 200, "a 200")
    assert variables_of(manifest.one("Pod")["spec"]["containers"][0])["ADDRESS"] == "orders:8800"
    assert helm_test(manifest, ADDRESS="127.0.0.1:8800") == "passed"
    assert "does not lead to the sidecar" in helm_test(manifest, ADDRESS="127.0.0.1:8000")
    assert "did not answer well" in helm_test(manifest, ADDRESS="127.0.0.1:8800", TARGET="/slow")
    assert helm_test(manifest, ADDRESS="127.0.0.1:8800", TARGET="") == "passed"

    observing = rendered(mode="observe")
    update_config_map(observing)
    wait_for(lambda: events(SIDECAR, "config_reloaded"), "the reload")
    assert helm_test(observing, ADDRESS="127.0.0.1:8800") == "passed"
    update_config_map(rendered(routes={"GET /orders/:id": "1s"}))
    assert "write /orders/{id}" in helm_test(manifest, ADDRESS="127.0.0.1:8800")


def test_a_secrets_name_gives_mutual_tls_that_is_renewed_and_passes_the_helm_test(play, secret):
    manifest = rendered(secret={"secretName": "orders-tls", "requireClientCertificate": True})
    files = (secret.cert, secret.key, secret.ca)
    data = {path.name: path.read_text() for path in files}
    play(
        manifest, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "orders-tls"}, "data": data}
    )
    url, trust = "https://127.0.0.1:8800/fast", ["--cacert", secret.ca]
    wait_for(lambda: curl(url, *trust, "--cert", secret.cert, "--key", secret.key)[0] == 200, "a 200")
    assert (curl(url, *trust)[0], curl(url.replace("https", "http"))[0]) == (0, 400)
    assert helm_test(manifest, ADDRESS="127.0.0.1:8800") == "passed"
    assert "did not answer well" in helm_test(manifest, ADDRESS="127.0.0.1:8800", TARGET="/slow")
    assert "cannot reach" in helm_test(manifest, ADDRESS="127.0.0.1:8000")

    secret.renew(trusts=trustme.CA())  # so the test's own certificate is refused
    folder = run("podman", "volume", "inspect", "--format={{.Mountpoint}}", "orders-tls").strip()
    for path in files:
        Path(folder, path.name).write_bytes(path.read_bytes())
    wait_for(lambda: events(SIDECAR, "config_reloaded"), "the renewal")
    assert helm_test(manifest, ADDRESS="127.0.0.1:8800", TARGET="/slow") == "passed"


CLIENTS = [
    ["curl", "-s"],
    [sys.executable, "-c", "import sys, requests; print(requests.get(sys.argv[1]).text)"],
    [sys.executable, "-c", "import sys, httpx; print(httpx.get(sys.argv[1]).text)"],
    [sys.executable, "-c", "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read())"],
]


def test_clients_in_the_service_call_through_the_sidecar_but_not_to_loopback(play):
    play(rendered(outbound=outbound(upstream="http://127.0.0.1:8000")))
    wait_for(lambda: curl("http://127.0.0.1:8800/fast")[0] == 200, "a 200")
    [facts] = json.loads(run("podman", "inspect", SERVICE))
    as_the_service = ["--net", "--target", facts["State"]["Pid"], "env", "-i", *facts["Config"]["Env"]]
    for client in CLIENTS:
        assert re.search(r"given \d+ ms", run("nsenter", *as_the_service, *client, "http://inventory/fast"))
        assert "I was given None" in run("nsenter", *as_the_service, *client, "http://127.0.0.1:8000/fast")


def test_the_native_sidecars_hook_makes_callers_move_on(play):
    play(rendered())
    wait_for(lambda: curl("http://127.0.0.1:8800/fast")[0] == 200, "a 200")
    run("podman", "exec", SIDECAR, *render().sidecar["lifecycle"]["preStop"]["exec"]["command"])
    wait_for(lambda: events(SIDECAR, "leaving"), "the signal")
    status, reply = curl("http://127.0.0.1:8800/fast", "--include")
    assert status == 200 and "Connection: close" in reply
