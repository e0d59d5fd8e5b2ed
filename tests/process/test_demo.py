import json
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.interop.clients import program
from tests.support.process import ANY_PORTS, environment, sidecar_command
from tests.support.wire import eventually, request


def budgets(text):
    return [int(ms) for ms in re.findall(r"given (\d+) ms", text)]


def listening_hosts(pid):
    """In the kernel's notation, one for each port."""
    held = {link.readlink().name for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [table.read_text() for table in Path(f"/proc/{pid}/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]


def test_the_lines_that_the_demo_prints_do_what_it_says(launch):
    program("curl")
    demo = launch("demo", *ANY_PORTS)
    eventually(lambda: "Ctrl-C" in "".join(demo.text))
    fast, shortened, slow, chain, stuck, events, flaky, overload, counts = (
        subprocess.run(
            line, shell=True, capture_output=True, text=True, check=True, env=environment(no_proxy="*")
        ).stdout
        for line in demo.text
        if line.strip().startswith("curl")
    )
    assert budgets(fast)[0] <= 490
    assert budgets(shortened)[0] <= 190
    assert slow.startswith("HTTP/1.1 504")
    assert [line.split()[0] for line in chain.splitlines()] == ["demo", "orders", "inventory"]
    first, second, third = budgets(chain)
    assert third + 400 < second + 200 < first <= 1990
    assert stuck.startswith("HTTP/1.1 504")
    problem = json.loads(stuck.splitlines()[-1])
    assert (problem["service"], problem["limit_ms"], problem["limit_source"]) == ("inventory", 300, "route")
    assert re.findall(r"Proxy-Status: (\w+)", stuck) == ["inventory", "orders", "demo"]
    demo.event("late_reply", service="inventory", request_id=problem["request_id"])
    assert "event 4 of 4" in events
    assert re.findall(r"Try (\d)", flaky) == ["3", "1"]
    unguarded, guarded = (list(map(int, re.findall(r"\d+", line))) for line in overload.splitlines()[1:])
    assert sum(unguarded) == sum(guarded) == 800
    assert guarded[0] > unguarded[0]  # by how much depends on the machine
    assert guarded[2] > unguarded[2] == 0
    assert re.search(r'late_replies_total\{code="200".*GET /slow"', counts)
    assert f"status page, which says what is failing and why: http://127.0.0.1:{demo.admin_port}/" in "".join(
        demo.text
    )
    failing = [
        route for group in demo.admin("/overview").json["failing"]["upstreams"] for route in group["routes"]
    ]
    troubles = {route["key"]: route["troubles"][0] for route in failing if route["direction"] == "inbound"}
    assert troubles["GET /slow"]["cause"] == "response_timeout"
    assert troubles["GET /chain/stuck"]["culprit"].startswith("inventory GET /chain/stuck: response_timeout")
    demo.process.send_signal(signal.SIGINT)
    assert demo.wait() == 0


def test_only_the_front_sidecar_follows_the_environment(launch):
    variables = {"LISTEN": "0", "ADMIN": "0", "BIND": "127.0.0.2", "TIMEOUT": "1ms", "CONFIG": "/no/such"}
    variables |= {"UPSTREAM": "http://127.0.0.1:1"}
    demo = launch("demo", variables={f"SIDECAR_{name}": value for name, value in variables.items()})
    assert (demo.log[0]["event"], demo.log[0]["service"]) == ("started", "demo")
    hosts = listening_hosts(demo.process.pid)
    assert (hosts.count("0200007F"), set(hosts)) == (2, {"0100007F", "0200007F"})
    reply = demo.connect(host="127.0.0.2").send(request("GET /chain")).read_message()
    assert len(budgets(reply.body.decode())) == 3


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_request_in_the_chain_finishes_before_the_demo_stops(launch, stop):
    demo = launch("demo", *ANY_PORTS)
    caller = demo.send(request("GET /chain"))
    eventually(lambda: demo.metric("requests_total") or demo.metric("in_flight"))
    demo.process.send_signal(stop)
    assert len(budgets(caller.read_message().body.decode())) == 3
    assert demo.wait() == 0
    assert [line["event"] for line in demo.log] == ["started", "draining", "stopped"]


def test_a_port_in_use_is_named_with_no_traceback(service):
    result = sidecar_command("demo", "--listen", service.port, "--admin", "0")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert f"cannot listen on 127.0.0.1:{service.port}" in result.stderr
