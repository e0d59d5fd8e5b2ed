"""`sidecar inject`. `tests/deploy` holds its pods equal to the library chart's."""

import json
import random
import subprocess

import msgspec
import pytest
import yaml

from sidecar.config.errors import ConfigError
from sidecar.kubernetes.values import read_values
from tests.deploy.tools import LIBRARY, variables_of
from tests.kubernetes.manifests import APP, CALLS, service, stream, workload
from tests.support.process import COMMAND

BY_HAND = """\
# The shop.
apiVersion: v1
kind: ConfigMap
metadata: {name: other}   # as it is
data:
    mode:   "0755"
---
# Source: orders/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
  labels: &labels {app: orders, country: "no", build: "1e3", answer: "y"}
spec:
  template:
    metadata: {labels: *labels}
    spec:
      volumes: [{name: keys, secret: {secretName: keys, defaultMode: 0440}}]
      containers:
      - &app
        name: app
        image: orders:1
        ports: [{name: web, containerPort: 3000}]
        env:
        - {name: MODE, value: "0755"}
        - {name: DAY, value: "2027-01-04"}
        - name: BANNER
          value: |
            é
            ---
            no: b
      - {<<: *app, name: twin, ports: []}
---
apiVersion: v1
kind: Service
metadata: {name: orders}
spec:
  selector: {app: orders}
  ports: [{port: 80, targetPort: web}, {port: 9090}]
"""


def test_what_it_does_not_touch_keeps_its_meaning(inject):
    result, before = inject(BY_HAND, "--config", CALLS), list(yaml.safe_load_all(BY_HAND))
    assert result.text.startswith(BY_HAND.partition("---")[0]) and "# Source: orders" in result.text
    assert all(text in result.text for text in ('"no"', '"1e3"', '"y"', '"0755"', "defaultMode: 0440"))
    app, twin = result.pod()["containers"]
    assert (
        "http_proxy" in variables_of(app) and twin == before[1]["spec"]["template"]["spec"]["containers"][1]
    )
    assert result.one("Service")["spec"]["ports"] == [{"port": 80, "targetPort": 8800}, {"port": 9090}]
    assert result.config()["upstream"] == "http://127.0.0.1:3000"
    assert "Deployment orders: added the sidecar, before port 3000" in result.notes
    assert inject(result.text, "--remove").objects == before


@pytest.mark.parametrize(("end", "encoding"), [("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\r", "utf-8")])
def test_a_file_saved_elsewhere(inject, end, encoding):
    assert inject(BY_HAND.replace("\n", end).encode(encoding)).objects == inject(BY_HAND).objects


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_a_list_as_kubectl_prints_it(inject, dump):
    listed = {"apiVersion": "v1", "kind": "List", "items": [workload(), service()]}
    result = inject(dump(listed))
    assert result.objects[0]["items"] == inject(stream(*listed["items"])).objects
    assert inject(result.text, "--remove").objects == [listed]


@pytest.mark.parametrize("seed", range(60))
def test_twice_is_once_and_remove_undoes_it(inject, seed):
    chance, objects = random.Random(seed), []

    def some(**choices):
        return {key: chance.choice(values) for key, values in choices.items() if chance.random() < 0.5}

    for name in ("a", "b", "c"):
        app = APP | some(
            env=[[], None, [{"name": "A", "value": "on"}]],
            ports=[[], [{"name": "http", "containerPort": 3000}, {"containerPort": 9090}]],
            lifecycle=[{}, {"preStop": {"exec": {"command": ["go"]}}}, {"postStart": {"exec": {}}}],
        )
        pod = some(
            volumes=[[], None, [{"name": "data", "emptyDir": {}}]],
            initContainers=[[], [{"name": "migrate"}]],
            imagePullSecrets=[[], [{"name": "ours"}]],
            terminationGracePeriodSeconds=[0, 10, 30, 300, None],
            annotations=[{}, {"team": "no"}, {"deadline-sidecar/values": "native: false"}],
        )
        kind = chance.choice(["Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"])
        ports = chance.choice([[{"port": 3000}], [{"port": 80, "targetPort": 3000}, {"port": 53}]])
        objects += [
            workload(kind, name, containers=[app], **pod),
            service(name, ports, **some(clusterIP=["None"])),
        ]
    chance.shuffle(objects)
    flags = chance.choice(
        [[], ["--config", CALLS], ["--config", CALLS, "--values", "{image: {pullSecrets: [ours]}}"]]
    )
    once = inject(stream(*objects), *flags)
    assert once.objects != objects
    assert inject(once.text, *flags).text == inject(once.text).text == once.text
    assert inject(once.text, "--remove").objects == objects


def test_a_companys_defaults_lie_under_each_services_own(inject):
    defaults = "timeout: 5s\nmode: observe\nroutes: {GET /healthz: 1s, GET /debug: 9s}\n"
    own = "service: orders\nTimeout: 2s\nroutes:\n  GET /a/{id}: 100ms\n  GET /debug: null\n"
    result = inject(stream(workload(), workload(name="stock")), "--config", defaults, "--config", own)
    orders, stock = result.config(), result.config("stock")
    assert (orders["timeout"], orders["mode"], stock["timeout"]) == ("2s", "observe", "5s")
    assert orders["routes"] == {"GET /healthz": "1s", "GET /debug": None, "GET /a/{id}": "100ms"}
    assert (stock["service"], stock["routes"]) == ("stock", {"GET /healthz": "1s", "GET /debug": "9s"})


def test_the_services_can_wait_for_a_second_step(inject):
    first = inject(
        stream(workload(), service()), "--keep-service", "--config", "{timeout: 2s}", "--image", "a:1"
    )
    assert first.one("Service") == service() and "without --keep-service" in first.notes
    second = inject(first.text)
    assert second.one("Service")["spec"]["ports"][0]["targetPort"] == 8800
    assert (second.pod(), second.config()) == (first.pod(), first.config())
    assert inject(second.text, "--image", "a:2").pod()["initContainers"][0]["image"] == "a:2"


TLS = "{tls: {secretName: ours, requireClientCertificate: true}}"


@pytest.mark.parametrize("again", [["--config", "{timeout: 2s}"], ["--values", TLS]])
def test_a_later_run_cannot_drop_what_an_earlier_one_was_given(inject, again):
    flags = "--config", "{timeout: 2s}", "--values", TLS
    once = inject(stream(workload()), *flags)
    with pytest.raises(ConfigError, match="again too"):
        inject(once.text, *again)
    assert inject(once.text, *flags).text == inject(once.text).text == once.text


def test_values_alone_can_be_given_twice_and_an_annotation_replaces_no_config(inject):
    once = inject(stream(workload()), "--values", TLS)
    assert inject(once.text, "--values", TLS).text == once.text
    annotated = workload(annotations={"deadline-sidecar/values": "config: {timeout: 3s}"})
    once = inject(stream(annotated), "--config", "{routes: {GET /a: 1s}}")
    assert inject(once.text).text == once.text


def test_a_sidecar_is_never_lost_in_silence(inject):
    once = inject(stream(workload(containers=[{"name": "worker"}])), "--config", CALLS)
    with pytest.raises(ConfigError, match="it has no port"):
        inject(once.text, "--config", "{timeout: 2s}")
    objects = inject(stream(workload(), service())).objects
    objects[1]["metadata"]["annotations"]["deadline-sidecar/inject"] = "false"
    with pytest.raises(ConfigError, match="leave out --keep-service"):
        inject(stream(*objects), "--keep-service")


def test_only_gives_no_workload_anothers_config(inject):
    both = stream(workload(), workload(name="pay"))
    assert "timeout" not in inject(
        both, "--config", "{service: orders, timeout: 2s}", "--only", "pay"
    ).config("pay")


@pytest.mark.parametrize("record", ["{}", "[1]", '{"named": 1}', "{"])
def test_a_damaged_record_is_named(inject, record):
    with pytest.raises(ConfigError, match="is damaged"):
        inject(stream(workload(annotations={"deadline-sidecar/added": record})), "--remove")


def test_values_as_a_chart_has_them(inject):
    assert inject(stream(workload()), "--values", "{replicas: 2, sidecar: {}}").pod()["initContainers"]
    sidecar = inject(stream(workload()), "--values", "{env: [{name: DAY, value: 2024-01-01}]}").pod()[
        "initContainers"
    ]
    assert variables_of(sidecar[0])["DAY"] == "2024-01-01"


def test_a_service_whose_port_cannot_be_known_says_what_to_write(inject):
    result = inject(stream(workload(), service()), "--config", "{upstream: 'unix:/run/a.sock'}")
    assert "write `targetPort: 8800`" in result.notes


def test_only_one_workload_and_its_service(inject):
    others = [workload(name="stock"), service("stock")]
    result = inject(stream(workload(), service(), *others), "--only", "orders")
    assert result.objects[-2:] == others and "initContainers" in result.pod()


def test_a_service_that_also_selects_pods_without_a_sidecar_is_left_alone(inject):
    canary = workload(name="canary", annotations={"deadline-sidecar/inject": "false"})
    canary["spec"]["template"]["metadata"]["labels"] = {"app": "orders"}
    result = inject(stream(workload(), canary, service()))
    assert result.objects[-2:] == [canary, service()]
    assert "canary: skipped: it has opted out" in result.notes and "also selects" in result.notes


def test_opting_out_later_takes_the_sidecar_away(inject):
    objects = inject(stream(workload(), service())).objects
    objects[1]["metadata"]["annotations"]["deadline-sidecar/inject"] = "false"
    assert inject(stream(*objects)).objects == [
        workload(annotations={"deadline-sidecar/inject": "false"}),
        service(),
    ]


@pytest.mark.parametrize(
    ("before", "why"),
    [
        (workload(containers=[APP | {"ports": [{"containerPort": 5432}]}]), "does not look like plain HTTP"),
        (workload(containers=[{"name": "worker"}]), "it has no port"),
        (workload(hostNetwork=True), "would be the node's"),
        (workload(initContainers=[{"name": "deadline-sidecar"}]), "that `inject` did not add"),
        (
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"containers": [APP]}},
            "bare Pod",
        ),
    ],
)
def test_what_it_skips_it_names(inject, before, why):
    result = inject(stream(before))
    assert result.text == stream(before) and "skipped" in result.notes and why in result.notes


def test_a_headless_service_is_left_alone(inject):
    result = inject(stream(workload(), service(clusterIP="None")))
    assert result.one("Service") == service(clusterIP="None") and "have them call 8800" in result.notes


TWO_PORTS = APP | {"ports": [{"containerPort": 3000}, {"containerPort": 4000}]}
OWN_PROXY = APP | {"env": [{"name": "HTTP_PROXY", "value": "http://proxy:3128"}]}


@pytest.mark.parametrize(
    ("manifest", "flags", "message"),
    [
        ("", [], "it has no Kubernetes object"),
        (stream(service()) + "---\na: [\n", [], "<stdin>:13: this is not YAML"),
        ("kind: Deployment\nmetadata:\n  name: {{ .Release.Name }}\n", [], "render it first"),
        (stream(workload(containers=[TWO_PORTS])), [], "several ports"),
        (
            stream(workload(containers=[APP | {"ports": [{"containerPort": 8800}]}])),
            [],
            "already uses port 8800",
        ),
        (stream(workload(containers=[OWN_PROXY])), ["--config", CALLS], "already sets HTTP_PROXY"),
        (
            stream(workload()),
            ["--config", "routes:\n  GET /a: 2\n"],
            "file1.yaml:2: routes > GET /a: 2 has no unit",
        ),
        (stream(workload()), ["--values", "{nativ: false}"], "nativ"),
        (stream(workload(), workload("StatefulSet")), [], "already a ConfigMap orders-sidecar"),
        (stream(workload()), ["--kube-version", "1.28"], "native: false"),
        (stream(workload()), ["--only", "order"], "no such workload"),
        (stream(workload(), workload(name="b")), ["--config", "{service: c}"], "no workload has that name"),
        (stream(workload(annotations={"deadline-sidecar/inject": "flase"})), [], 'write "false"'),
    ],
)
def test_a_mistake_is_named_and_nothing_is_printed(inject, capsys, manifest, flags, message):
    with pytest.raises(ConfigError) as error:
        inject(manifest, *flags)
    assert message in str(error.value) and capsys.readouterr().out == ""


def test_in_a_pipe_with_check():
    def run(*words, given):
        return subprocess.run(
            [*COMMAND, *words, "-"], input=given, capture_output=True, text=True, check=True
        )

    injected = run("inject", given=BY_HAND)
    assert "no image is published" in injected.stderr
    assert (
        run("check", "--quiet", given=injected.stdout).stdout == "<stdin>[orders-sidecar/sidecar.yaml]: ok\n"
    )


def test_its_defaults_are_the_library_charts():
    chart, ours = yaml.safe_load((LIBRARY / "values.yaml").read_text()), msgspec.to_builtins(read_values([]))
    assert ours == {key: chart[key] for key in ours}
    assert set(chart) - set(ours) == {"config", "podMonitor", "alerts", "dashboard"}
