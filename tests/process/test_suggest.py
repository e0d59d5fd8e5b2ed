import json
import re
import resource
import subprocess
import sys
import time

import pytest
import yaml

from sidecar.core.durations import parse_duration
from tests.support.process import environment, sidecar_command
from tests.support.wire import eventually, free_port, reply, request


def test_late_replies_from_two_pods_give_the_limit_that_they_needed(start, service):
    service.answer_always(lambda _: time.sleep(0.3) or reply())
    pods = [start("routes: {GET /a: 50ms, GET /unused: 2s}") for _ in range(2)]
    for pod in pods:
        callers = [pod.send(request("GET /a")) for _ in range(5)]
        assert [caller.read_message().status for caller in callers] == [504] * 5
        eventually(lambda pod=pod: pod.metric("late_replies_total") == 5)
    one, other = (pod.admin_port for pod in pods)
    urls = [one, f"http://127.0.0.1:{other}/metrics", f"localhost:{other}"]
    unusable_proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}"}

    text = sidecar_command("suggest", "--percentile", "p90", *urls, **unusable_proxy).stdout
    routes = yaml.safe_load(text)["routes"]
    assert routes["GET /a"] != "50ms" and routes["GET /unused"] == "2s"
    assert "from 2 pods" in text and "10 samples (10 late), 100% timeouts at today's 50ms" in text

    report = json.loads(sidecar_command("suggest", "--percentile", "90", "--json", *urls).stdout)
    (measured,) = (route for route in report["routes"] if route["verdict"] == "measured")
    assert measured["suggested_ms"] >= 0.9 * 450
    assert "too few samples (p90 needs 10)" in sidecar_command("suggest", "--percentile", "90", one).stdout


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "Connection refused"),
        (reply(status="404 Not Found"), "is not a sidecar's admin port"),
        (reply(b"<html>"), "is not a sidecar's admin port"),
        (reply(b'{"status": "up"}'), "is not a sidecar's admin port"),
        (b"SSH-2.0\r\n\r\n", "is not a sidecar's admin port"),
    ],
)
def test_an_address_that_is_no_admin_port_is_one_line(pair, make_service, answer, message):
    other, _ = make_service("http")
    other.answer_always(lambda _: answer)
    url = other.url if answer else f"http://127.0.0.1:{free_port()}"
    result = sidecar_command("suggest", pair[0].admin_port, url)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert url in result.stderr and message in result.stderr


CALLER = """\
routes: {}
outbound:  # what it calls
  listen: 0
  dependencies:
    stock:
      upstream: %s
      routes:
        GET /a: 9s  # a guess
    payments: {upstream: "https://payments.example"}
"""


@pytest.fixture
def chain(start, service):
    """`orders` has called `stock`, and both have measured much the same."""
    service.answer_always(lambda _: time.sleep(0.105) or reply())
    stock = start("routes:\n  GET /a: 8s\n", name="stock")
    orders = start(CALLER % f"http://127.0.0.1:{stock.port}", name="orders")
    for _ in range(4):
        assert orders.call("GET http://stock/a").read_message().status == 200
    return orders, stock


def test_the_limits_of_several_services_nest_in_their_files(chain):
    ports, paths = [each.admin_port for each in chain], [each.config for each in chain]
    before = paths[0].read_text()
    paths[0].chmod(0o640)
    link = paths[1].with_name("link.yaml")
    link.symlink_to(paths[1])
    result = sidecar_command("suggest", *ports, "--percentile", 50, "--write", paths[0], "--write", link)
    assert result.returncode == 0, result.stderr
    [added] = re.findall(r"^\+( +GET /a: \S+  # a guess)$", result.stdout, re.MULTILINE)
    assert paths[0].read_text() == before.replace("        GET /a: 9s  # a guess", added) != before
    assert paths[0].stat().st_mode & 0o777 == 0o640 and link.is_symlink() and "8s" not in link.read_text()
    report = json.loads(sidecar_command("check", "--json", *paths).stdout)
    assert report["ok"] and not report["advice"]
    assert not list(paths[0].parent.glob(".*.yaml.*"))


def test_a_call_stays_above_a_limit_that_is_not_written(chain):
    ports, paths = [each.admin_port for each in chain], [each.config for each in chain]
    assert sidecar_command("suggest", *ports, "--percentile", 50, "--write", paths[0]).returncode == 0
    assert sidecar_command("check", *paths).returncode == 0


def test_several_services_are_printed_apart_and_a_dependency_with_no_calls_is_named(chain):
    arguments = "suggest", *(each.admin_port for each in chain), "--percentile", 50
    text = sidecar_command(*arguments).stdout
    orders, stock = yaml.safe_load_all(text)
    call, own = orders["outbound"]["dependencies"]["stock"]["routes"]["GET /a"], stock["routes"]["GET /a"]
    assert parse_duration(call) >= parse_duration(own) * 1.1 - 1e-9
    assert "payments has had no calls" in text and "https://" in text and "stock has had" not in text
    report = json.loads(sidecar_command(*arguments, "--json").stdout)
    assert [each["service"] for each in report["services"]] == ["orders", "stock"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "service: billing\nroutes: {GET /a: 1s}",
            "is for billing, but the counts are those of orders, stock",
        ),
        ("routes: {GET /a: 1s}", "write `service:` in it"),
        ("service: stock\nroutes: {GET /a: 1}", "other.yaml:2: routes > GET /a: 1 has no unit"),
        ("service: orders", "are both for orders"),
    ],
)
def test_if_one_file_is_wrong_none_is_written(chain, tmp_path, text, message):
    own, other = chain[0].config, tmp_path / "other.yaml"
    other.write_text(text)
    before, ports = own.read_text(), [each.admin_port for each in chain]
    result = sidecar_command("suggest", *ports, "--percentile", 50, "--write", own, "--write", other)
    assert (result.returncode, result.stdout, own.read_text(), other.read_text()) == (2, "", before, text)
    assert message in result.stderr


def test_a_write_that_fails_halfway_leaves_the_old_file(chain):
    path = chain[0].config
    before = path.read_bytes()
    command = [sys.executable, "-m", "sidecar", "suggest", str(chain[0].admin_port), "--percentile=50"]
    result = subprocess.run(
        [*command, f"--write={path}"],
        capture_output=True,
        text=True,
        env=environment(PYTHONDONTWRITEBYTECODE="1"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50)),
    )
    assert (result.returncode, "cannot write the file: File too large" in result.stderr) == (1, True)
    assert path.read_bytes() == before and not list(path.parent.glob(".*.yaml.*"))


def test_hosts_that_are_not_listed_become_dependencies(start, make_service):
    (one, _), (tunnelled, _) = make_service("http"), make_service("http")
    one.answer_always(lambda _: reply())
    sidecar = start("outbound:\n  listen: 0\n")
    assert sidecar.call(f"GET {one.url}/prices/7").read_message().status == 200
    tunnel = sidecar.call(f"CONNECT {tunnelled.url.removeprefix('http://')}")
    assert tunnel.read_head().status == 200
    tunnel.close()
    tunnelled.accept().close()
    eventually(lambda: len(sidecar.admin("/unrouted").json["requests"]) == 2)
    text = sidecar_command("suggest", sidecar.admin_port, "--discover").stdout
    assert "through tunnels" in text
    assert sidecar_command("suggest", sidecar.admin_port, "--discover", "--write", sidecar.config).stdout
    for config in (text, sidecar.config.read_text()):
        listed = yaml.safe_load(config)["outbound"]["dependencies"]
        assert {each["upstream"]: each.get("routes") or {} for each in listed.values()} == {
            one.url: {"GET /prices/{id}": "25s"},
            tunnelled.url: {},
        }
    eventually(lambda: sidecar.admin("/unrouted").json["requests"] == [])
    assert sidecar.call(f"GET {one.url}/prices/8").read_message().status == 200
    assert sidecar.metric("requests_total", route="GET /prices/{id}") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give either ADMIN_URL"),
        (["1", "--prometheus", "localhost:1"], "give either ADMIN_URL"),
        (["1", "--since", "1d"], "need --prometheus"),
        (["--prometheus", "localhost:1", "--discover"], "no path ever reaches Prometheus"),
        (["--prometheus", "localhost:1", "--since", "7"], "--since: 7 has no unit"),
        (["--prometheus", "ftp://localhost"], "--prometheus: write a URL"),
    ],
)
def test_flags_that_do_not_go_together(words, message):
    result = sidecar_command("suggest", *words)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr


def test_a_request_that_is_still_watched_counts_as_at_least_its_limit(start, service):
    sidecar = start("routes: {GET /a: {timeout: 100ms, grace: 1m}}")
    assert sidecar.ask("GET /a").status == 504
    assert "lower bound: at least 150ms; 1 sample" in sidecar_command("suggest", sidecar.admin_port).stdout
