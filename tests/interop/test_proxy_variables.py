"""Real clients reach a dependency through `http_proxy` and `https_proxy`."""

import json
import re
import subprocess
import sys

import pytest

from tests.interop.clients import HERE, program, without_proxies
from tests.support.upstreams import Upstream
from tests.support.wire import PATIENCE_S, eventually, in_background, reply

FETCH = "fetch(process.argv[1]).then(async reply => console.log(reply.status, await reply.text()))"
every_client = pytest.mark.parametrize("client", ["curl", "requests", "httpx", "aiohttp", "urllib"])


@pytest.fixture
def get(authority):
    """Starts a client. Its result is the status and the body."""

    def run(client, url, proxy):
        command = [sys.executable, HERE / "get.py", client, url]
        if client == "curl":
            command = [program("curl"), "-sS", "-i", url]
        elif client == "node":
            command = [program("node"), "-e", FETCH, url]
        trust = dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"], str(authority.path))
        environment = without_proxies(http_proxy=proxy, https_proxy=proxy, **trust)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)
        assert done.returncode == 0, done.stderr
        said = re.sub(r"(?s)^.*HTTP/1.1 (\d+).*\n\n", r"\1 ", done.stdout)  # curl shows the heads
        status, _, body = said.partition(" ")
        return int(status), body.strip()

    def get(client, url, sidecar):
        if client in ("curl", "node"):
            program(client)  # a skip must come from the test's own thread
        return in_background(run, client, url, f"http://127.0.0.1:{sidecar.outbound_port}")

    return get


@every_client
def test_a_call_by_name_gets_its_deadline_and_our_tls(worker, make_service, get, client):
    inventory, trust = make_service("https")
    sidecar = worker("inventory", inventory.url, f"{trust}timeout: 9s")
    result = get(client, "http://inventory/stock/a%2Fb?q=1", sidecar)
    call = inventory.take().send(reply(b"in stock")).request
    assert result.result(PATIENCE_S) == (200, "in stock")
    assert (call.lines[0], call["Host"]) == ("GET /stock/a%2Fb?q=1 HTTP/1.1", f"127.0.0.1:{inventory.port}")
    assert int(call["X-Deadline-Ms"]) < 9000
    assert call.all("Proxy-Connection") == []


@every_client
def test_a_call_to_a_loopback_address_goes_through_too_and_reads_its_504(worker, service, get, client):
    sidecar = worker("inventory", service.url, "timeout: 200ms")
    status, body = get(client, f"{service.url}/stock", sidecar).result(PATIENCE_S)
    assert (status, json.loads(body)["upstream"]) == (504, "inventory")


@every_client
def test_https_is_tunnelled_untouched_and_logged(worker, make_service, get, client):
    inventory, trust = make_service("https")
    sidecar = worker("inventory", inventory.url, trust)
    result = get(client, f"{inventory.url}/stock", sidecar)
    call = inventory.take().send(reply(b"in stock")).request
    assert result.result(PATIENCE_S) == (200, "in stock")
    assert call.all("X-Deadline-Ms") == []
    sidecar.event("tunnelled", upstream="inventory")


def test_nodes_fetch_ignores_the_variables_and_uses_the_dependencys_own_port(worker, service, get):
    sidecar = worker("inventory", service.url, "keepalive: 0s")
    for url, deadlines in ((service.url, 0), (f"http://127.0.0.1:{sidecar.ports['inventory']}", 1)):
        result = get("node", f"{url}/stock", sidecar)
        assert len(service.take().send(reply(b"in stock")).request.all("X-Deadline-Ms")) == deadlines
        assert result.result(PATIENCE_S) == (200, "in stock")
    assert sidecar.events("tunnelled") == []


BALANCED = """
import grpc, sys
channel = grpc.insecure_channel("ipv4:" + sys.argv[1], [("grpc.lb_policy_name", "round_robin")])
calls = [channel.unary_unary("/t.S/Unary").future(b"", timeout=10)]
while sys.stdin.readline():
    calls.append(channel.unary_unary("/t.S/Unary").future(b"", timeout=10))
"""


def test_grpcs_client_goes_on_balancing_under_the_charts_variables(worker, service):
    sidecar, backends = worker("inventory", service.url), [Upstream("http2"), Upstream("http2")]
    template = (HERE.parents[1] / "helm/deadline-sidecar-lib/templates/_container.tpl").read_text()
    empty = dict.fromkeys(re.findall(r'"name" "(\w+)" "value" ""', template), "")
    environment = without_proxies(http_proxy=f"http://127.0.0.1:{sidecar.outbound_port}", **empty)
    addresses = ",".join(backend.url.removeprefix("http://") for backend in backends)
    command = [sys.executable, "-c", BALANCED, addresses]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, bufsize=0) as client:
        for backend in backends:
            eventually(lambda each=backend: client.stdin.write(b"\n") and not each.is_left_alone(), "a call")
    for backend in backends:
        backend.close()
