"""`suggest --prometheus`, before a real Prometheus that scrapes real sidecars."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import quote

import pytest
import yaml

from tests.interop.clients import program
from tests.interop.servers import serving
from tests.interop.test_prometheus import ask
from tests.support.process import sidecar_command
from tests.support.wire import eventually, free_port, reply, request

STOCK = """\
concurrency: none
routes:
  GET /a: 9s
  GET /late: 50ms
  GET /lost: {timeout: 50ms, grace: 0s}
  GET /near: 700ms
  GET /named: {timeout: 9s, name: called, idle: 7s}
  GET /rare: 9s
"""
PATHS = ["a", "late", "lost", "near", "named"]


@contextmanager
def scraping(folder, ports):
    """Yield its URL, and a way to ask it for one number."""
    port = free_port()
    job = {"job_name": "pods", "static_configs": [{"targets": [f"127.0.0.1:{each}" for each in ports]}]}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]}
    (folder / "config.yml").write_text(json.dumps(config))
    command = [program("prometheus"), "--config.file=config.yml", "--storage.tsdb.path=data"]

    def number(query):
        answer = ask(port, request(f"GET /api/v1/query?query={quote(query)}"))
        return answer.status == 200 and sum(float(each["value"][1]) for each in answer.json["data"]["result"])

    with serving([*command, f"--web.listen-address=127.0.0.1:{port}"], port, folder):
        yield f"http://127.0.0.1:{port}", number


def test_a_fleets_history_outlives_its_pods_and_the_buckets_are_not_overread(start, service, tmp_path):
    service.answer_always(lambda _: time.sleep(0.26) or reply())
    old, new = start(STOCK, name="stock"), start(STOCK, name="stock")
    calls = f"{{stock: {{upstream: 'http://127.0.0.1:{new.port}', routes: {{GET /a: 9s}}}}, idle: {{upstream: 'http://idle'}}}}"
    orders = start(f"outbound: {{listen: 0, dependencies: {calls}}}", name="orders")
    asks = [lambda pod=pod, path=path: pod.ask(f"GET /{path}") for pod in (old, new) for path in PATHS] * 3
    asks += [lambda: orders.call("GET http://stock/a").read_message()] * 4 + [lambda: old.ask("GET /rare")]
    with ThreadPoolExecutor(len(asks)) as pool:  # all before the first scrape, which increase() would lose
        list(pool.map(lambda each: each(), asks))

    eventually(lambda: old.metric("watching") + new.metric("watching") == 0)
    late = old.metric("late_replies_total") + new.metric("late_replies_total")

    with scraping(tmp_path, [each.admin_port for each in (old, new, orders)]) as (url, number):
        eventually(lambda: number("sidecar_requests_total") == 39, "the first scrapes")
        old.stop()
        eventually(lambda: number("up") == 2)
        arguments = "suggest", "--prometheus", f"{url}/graph", "--percentile", 50
        report = json.loads(sidecar_command(*arguments, "--json").stdout)
        caller, stock = report["services"]
        routes = {each["route"]: each for each in stock["routes"]}
        assert (stock["pods"], routes["GET /a"]["samples"], routes["GET /late"]["late"]) == (2, 10, late)
        assert {name: each["verdict"] for name, each in routes.items() if name != "GET /near"} == {
            **dict.fromkeys(["GET /a", "GET /late", "called"], "measured"),
            **dict.fromkeys(["GET /rare", "default"], "too_few_samples"),
            "GET /lost": "tail_hidden",
        }
        for name in ("GET /a", "GET /late"):
            assert "is between" in routes[name]["comment"] and routes[name]["suggested_ms"] >= 260 * 1.5
        assert (routes["GET /near"]["suggested_ms"] or 700) >= 700
        assert any("idle has had no calls" in note for note in caller["notes"])

        text = sidecar_command(*arguments, "--since", "1h").stdout
        assert "over the last 1h" in text and "# the route named called:" in text
        assert len(list(yaml.safe_load_all(text))) == 2

        files = [each.config for each in (new, orders)]
        assert sidecar_command(*arguments, "--write", files[0], "--write", files[1]).returncode == 0
        written = yaml.safe_load(files[0].read_text())["routes"]
        assert written["GET /named"]["timeout"] != "9s" and written["GET /named"]["idle"] == "7s"
        assert sidecar_command("check", *files).returncode == 0

        def recent_samples():
            services = json.loads(sidecar_command(*arguments, "--since", "1s", "--json").stdout)["services"]
            return sum(route["samples"] for each in services for route in each["routes"])

        eventually(lambda: recent_samples() == 0, "what came before --since to be left out")

        for selector, message in [('job="other"', "has no sidecar's metrics"), ("job=", "refused a query")]:
            result = sidecar_command(*arguments, "--selector", selector)
            assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def test_what_a_sidecar_counted_before_it_restarted_still_counts(start, service, tmp_path):
    service.answer_always(lambda _: reply())
    admin_port = free_port()
    with scraping(tmp_path, [admin_port]) as (url, number):
        for requests in (40, 4):
            pod = start(STOCK, ports=["--listen", 0, "--admin", admin_port])
            pod.ask("GET /a")
            eventually(lambda: number("sidecar_requests_total") == 1, "the first scrape")
            for _ in range(requests - 1):
                pod.ask("GET /a")
            eventually(lambda requests=requests: number("sidecar_requests_total") == requests)
            pod.stop()
        report = json.loads(sidecar_command("suggest", "--prometheus", url, "--json").stdout)
    samples = {each["route"]: each["samples"] for each in report["routes"]}
    assert 43 <= samples["GET /a"] < 70  # increase() misses the very first, and extrapolates


@pytest.mark.parametrize("answer", [reply(b"<html>"), reply(status="404 Not Found")])
def test_what_is_not_prometheus_is_one_line(service, answer):
    service.answer_always(lambda _: answer)
    result = sidecar_command("suggest", "--prometheus", service.url)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and "is not Prometheus" in result.stderr
