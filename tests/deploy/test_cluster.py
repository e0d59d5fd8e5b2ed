"""Helm against a real API server, which validates and admits as in a cluster. No pod runs."""

import json

import pytest
import trustme

from tests.deploy.tools import (
    CHART,
    OWN_IMAGE,
    attempt,
    curl,
    inject,
    outbound,
    render,
    run,
    server,
    sidecar,
    wait_for,
)
from tests.kubernetes.manifests import APP, CALLS, service, stream, workload
from tests.support.wire import free_port

TOKEN = "only-for-this-test"
MONITORING = {key: {"enabled": True} for key in ("podMonitor", "alerts", "dashboard")}


class Cluster:
    def __init__(self, kubeconfig):
        self.options = {"KUBECONFIG": str(kubeconfig)}

    def kubectl(self, *arguments, given=None):
        return run("kubectl", *arguments, given=given and json.dumps(given), **self.options)

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--output=json"))

    def helm(self, helm, *arguments, values=None):
        return run(helm, *arguments, given=json.dumps(values or {}), **self.options)

    def admit(self, spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        return attempt("kubectl", "create", "--dry-run=server", "-f-", given=json.dumps(pod), **self.options)


def stand_in_definition(kind):
    """For one of the Prometheus Operator's kinds. It accepts any content."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    ca, certificate, key, tokens, kubeconfig = (folder / n for n in ("ca", "crt", "key", "tokens", "config"))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(certificate)
    issued.private_key_pem.write_to_path(key)
    tokens.write_text(f"{TOKEN},admin,1,system:masters\n")
    etcd, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    url = f"https://127.0.0.1:{port}"
    kubeconfig.touch(0o600)
    kubeconfig.write_text(f"""
        apiVersion: v1
        kind: Config
        current-context: test
        clusters: [{{name: test, cluster: {{server: "{url}", certificate-authority: {ca}}}}}]
        users: [{{name: test, user: {{token: {TOKEN}}}}}]
        contexts: [{{name: test, context: {{cluster: test, user: test, namespace: shop}}}}]
    """)
    with (
        server(
            "etcd",
            *(f"--data-dir={folder}/etcd", f"--listen-peer-urls={peers}"),
            *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            ETCD_UNSUPPORTED_ARCH="arm64",
        ),
        server(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", f"--secure-port={port}", f"--token-auth-file={tokens}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer={url}", "--service-cluster-ip-range=10.0.0.0/24"),
        ),
    ):
        ready = (f"{url}/readyz", "--cacert", ca, "--oauth2-bearer", TOKEN)
        wait_for(lambda: curl(*ready)[0] == 200, "the API server", patience_s=200)
        cluster = Cluster(kubeconfig)
        namespace = {"name": "shop", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        items = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": namespace},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}},
            *map(stand_in_definition, ["PodMonitor", "PrometheusRule"]),
        ]
        cluster.kubectl("create", "-f-", given={"apiVersion": "v1", "kind": "List", "items": items})
        yield cluster


@pytest.mark.parametrize("helm", ["helm", "helm3"])
def test_install_upgrade_and_uninstall(cluster, helm):
    def upgrade(**config):
        """The Deployment's generation, which rises when its pods would roll."""
        values = sidecar(config=config, **MONITORING)
        cluster.helm(helm, "upgrade", "orders", CHART, "--values=-", values=values)
        return cluster.get("deployment", "orders")["metadata"]["generation"]

    assert "port-forward service/orders" in cluster.helm(helm, "install", "orders", CHART)
    assert upgrade(routes={"GET /orders/{id}": "800ms"}, timeout="5s") == 1
    assert "GET /orders/{id}: 800ms" in cluster.get("configmap", "orders-sidecar")["data"]["sidecar.yaml"]
    assert upgrade(outbound=outbound(listen=8810)) == 2
    assert upgrade(outbound=outbound(listen=8810), listen=9800) == 3
    assert cluster.get("service", "orders")["spec"]["ports"][0]["targetPort"] == 9800

    kinds = "deployments,services,configmaps,podmonitors,prometheusrules"
    assert len(cluster.kubectl("get", kinds, "--output=name").split()) == 6
    cluster.helm(helm, "uninstall", "orders")
    assert cluster.kubectl("get", kinds, "--output=name") == ""


EVERY_KEY = OWN_IMAGE | {
    "imagePullSecrets": [{"name": "registry"}],
    "command": ["serve"],
    "args": ["--port", "8000"],
    "env": [{"name": "MODE", "value": "live"}],
    "envFrom": [{"secretRef": {"name": "orders"}}],
    **{
        f"{kind}Probe": {"httpGet": {"path": "/", "port": "http"}}
        for kind in ("readiness", "liveness", "startup")
    },
    "resources": {"requests": {"cpu": 1}},
    "replicaCount": None,
    "service": {"type": "NodePort", "annotations": {"team": "shop"}, "appProtocol": "kubernetes.io/h2c"},
    "serviceAccountName": "default",
    "podAnnotations": {"team": "shop"},
    "podLabels": {"team": "shop"},
    "volumes": [{"name": "sockets", "emptyDir": {}}],
    "volumeMounts": [{"name": "sockets", "mountPath": "/run/app"}],
    "nodeSelector": {"kubernetes.io/os": "linux"},
    "tolerations": [{"operator": "Exists"}],
    "sidecar": {
        "image": {"digest": "sha256:" + "0" * 64, "pullSecrets": ["registry", "other"]},
        "env": [{"name": "LIMIT", "value": "5s"}],
        "volumeMounts": [{"name": "sockets", "mountPath": "/run/app"}],
        "config": {"upstream": "unix:/run/app/http.sock", "timeout": "${LIMIT}"},
    },
}


WORKER = OWN_IMAGE | {"containerPort": 0} | sidecar(config={"outbound": outbound()})


@pytest.mark.parametrize(
    "values", [{}, sidecar(native=False), WORKER, EVERY_KEY], ids=["demo", "ordinary", "worker", "every key"]
)
def test_each_pod_is_valid_and_passes_the_restricted_level(cluster, values):
    manifest = render(values)
    items = {"apiVersion": "v1", "kind": "List", "items": manifest}  # the test hook's pod is among them
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", given=items)
    verdict = cluster.admit(manifest.pod)
    assert verdict.returncode == 0, verdict.stderr


def test_the_restricted_level_is_in_force(cluster):
    pod = render().pod
    del pod["initContainers"][0]["securityContext"]
    assert "violates PodSecurity" in cluster.admit(pod).stderr


def test_injected_workloads_are_applied_twice_and_taken_out_again(cluster, tmp_path):
    secure = render().service["securityContext"] | {
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    kinds, pod = (
        ["Deployment", "StatefulSet", "DaemonSet", "Job", "CronJob"],
        [APP | {"securityContext": secure}],
    )
    before = [workload(kind, kind.lower(), containers=pod) for kind in kinds] + [service("deployment")]
    (tmp_path / "calls.yaml").write_text(CALLS)

    def apply(objects):
        items = {"apiVersion": "v1", "kind": "List", "items": objects}
        return cluster.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f-", given=items)

    injected = inject(stream(*before), "--config", tmp_path / "calls.yaml")
    assert apply(injected).count(" created") == 11
    assert cluster.admit(injected.pod).returncode == 0
    apply(inject(stream(*injected), "--config", tmp_path / "calls.yaml"))
    assert cluster.get("deployment", "deployment")["metadata"]["generation"] == 1

    names = "deployment/deployment", "service/deployment", "configmap/deployment-sidecar"
    [live] = inject(cluster.kubectl("get", *names, "--output=yaml"), "--remove")
    apply(live["items"])
    assert "initContainers" not in cluster.get("deployment", "deployment")["spec"]["template"]["spec"]
    assert cluster.get("service", "deployment")["spec"]["ports"][0]["targetPort"] == 3000
    cluster.kubectl(
        "delete", "--cascade=background", "-f-", given={"apiVersion": "v1", "kind": "List", "items": injected}
    )
