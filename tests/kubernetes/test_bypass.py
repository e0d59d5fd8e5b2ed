"""What `check` says of traffic that would not pass the sidecar."""

import json

import pytest

from tests.kubernetes.manifests import APP, CALLS, service, stream, workload
from tests.support.process import sidecar_command


@pytest.fixture
def check(inject, tmp_path):
    def check(*objects):
        path = tmp_path / "all.yaml"
        path.write_text(inject(stream(*objects), "--keep-service", "--config", CALLS).text)
        result = sidecar_command("check", "--json", path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout), path.read_text().splitlines()

    return check


@pytest.mark.parametrize(
    ("port", "spec", "kind"),
    [
        ({"port": 80, "targetPort": 3000}, {}, "service_bypasses_sidecar"),
        ({"port": 3000}, {}, "service_bypasses_sidecar"),
        ({"port": 80, "targetPort": 8800}, {"clusterIP": "None"}, "headless_service_bypasses_sidecar"),
        ({"port": 3000}, {"clusterIP": "None"}, "headless_service_bypasses_sidecar"),
        ({"port": 8800}, {"clusterIP": "None"}, None),
        ({"port": 80, "targetPort": 8800}, {}, None),
        ({"port": 9090}, {}, None),
        ({"port": 3000}, {"selector": {"app": "other"}}, None),
    ],
)
def test_a_service(check, port, spec, kind):
    report, lines = check(workload(), service(ports=[port], **spec))
    assert [each["kind"] for each in report["advice"]] == [kind] * bool(kind)
    for advice in report["advice"]:
        assert "targetPort: 8800" in advice["fix"]
        assert "ort: " in lines[int(advice["place"].rpartition(":")[2]) - 1]


def test_proxy_variables_from_elsewhere(check):
    app = APP | {"envFrom": [{"configMapRef": {"name": "company"}}, {"secretRef": {"name": "unseen"}}]}
    data = {"HTTP_PROXY": "http://user:password@proxy:3128", "OTHER": "a"}
    company = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "company"}, "data": data}
    report, _ = check(workload(containers=[app]), company)
    [advice] = report["advice"]
    assert advice["kind"] == "proxy_variable_overridden" and "outbound.proxy" in advice["fix"]
    assert "Secret unseen" in str(report["configs"]) and "password" not in str(report)
