"""The metrics, the alerts and the dashboard, judged by Prometheus's own tools."""

import json
import re
from hashlib import sha256
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import curl, render, run, server, sidecar, wait_for
from tests.support.process import ANY_PORTS
from tests.support.wire import eventually, free_port

ROUTES = {
    "/shop.Orders/Get": {"idempotent": True},
    "GET /search": {"name": "search (v1.2)"},
    "GET /cart": {"name": "cart"},
    "PUT /cart": {"name": "cart"},
}


@pytest.fixture(scope="module")
def manifest():
    enabled = {key: {"enabled": True} for key in ("podMonitor", "alerts", "dashboard")}
    return render(sidecar(config={"routes": ROUTES}, **enabled))


@pytest.fixture
def demo(launch):
    return launch("demo", *ANY_PORTS)


def test_the_pod_monitor_finds_the_admin_port(manifest):
    monitor = manifest.one("PodMonitor")["spec"]
    labels = manifest.one("Deployment")["spec"]["template"]["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    ports = {port["name"]: port["containerPort"] for port in manifest.sidecar["ports"]}
    assert ports[monitor["podMetricsEndpoints"][0]["port"]] == manifest.config["admin"]


def test_the_alerts_fire_when_they_should_and_only_then(manifest, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(manifest.one("PrometheusRule")["spec"]))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    cases = Path(__file__).with_name("alerts.yaml").read_text()
    cases = cases.replace("RELEASED", sha256(manifest.file.encode()).hexdigest()[:12])
    (tmp_path / "cases.yaml").write_text(cases.replace("OWN", 'job="shop/orders-sidecar"'))
    run("promtool", "test", "rules", tmp_path / "cases.yaml")


def exercise(demo):
    """A 200, a late reply, a stuck call, a failure of another kind, a retry, a hedge, and an overload."""
    assert curl(f"{demo.url}/fast")[0] == 200
    assert [curl(f"{demo.url}/{path}")[0] for path in ("slow", "chain/stuck")] == [504, 504]
    assert curl(f"{demo.url}/fast", "-H", "X-Deadline-Ms: soon")[0] == 400
    assert [curl(f"{demo.url}/flaky", "-X", method)[0] for method in ("GET", "POST")] == [200, 503]
    assert curl(f"{demo.url}/overload")[0] == 200
    assert demo.metric("failures_total", cause="shed")
    eventually(lambda: not demo.metric("watching"))


def test_promtool_accepts_the_metrics(demo):
    exercise(demo)
    demo.event("late_reply")
    run("promtool", "check", "metrics", given=demo.admin("/metrics").body.decode())


def test_every_query_has_data_on_a_prometheus_that_scraped_the_demo(manifest, demo, tmp_path, start, secret):
    [text] = [
        m["data"]["deadline-sidecar.json"]
        for m in manifest.all("ConfigMap")
        if "sidecar.yaml" not in m["data"]
    ]
    dashboard = json.loads(text)
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f'count by ({label}) ({series}) and on ({label}) {{{label}!=""}}')
    # Each series that an alert reads, so that a metric or a label cannot be renamed from under it.
    for rule in manifest.one("PrometheusRule")["spec"]["groups"][0]["rules"]:
        queries += re.findall(r"sidecar_\w+\{.*?\"\}", rule["expr"].replace("route!~", "route=~"))
    job = "shop/orders-sidecar"
    chosen = {"$__rate_interval": "1m", "$namespace": "shop", "$job": job, "$direction": ".*"}

    sidecars = demo, start(f"listen_tls: {{{secret.keys}}}")  # the demo has no certificate
    target = {
        "targets": [f"127.0.0.1:{each.admin_port}" for each in sidecars],
        "labels": {"namespace": "shop"},
    }
    scrape = {"job_name": job, "scrape_interval": "1s", "static_configs": [target]}
    (tmp_path / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [scrape]}))
    address = f"127.0.0.1:{free_port()}"

    def has_data(query):
        query = re.sub(r"\$\w+", lambda variable: chosen[variable[0]], query)
        status, body = curl(f"http://{address}/api/v1/query", "--data-urlencode", f"query={query}")
        assert status in (0, 200, 503), body
        return status == 200 and any(row["value"][1] != "NaN" for row in json.loads(body)["data"]["result"])

    flags = f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data"
    with server("prometheus", *flags, f"--web.listen-address={address}"):
        exercise(demo)
        wait_for(lambda: has_data("sidecar_late_replies_total"), "a scrape")
        exercise(demo)
        wait_for(lambda: has_data("sum(increase(sidecar_late_replies_total[1m])) > 0"), "another")
        assert [query for query in queries if not has_data(query)] == []
