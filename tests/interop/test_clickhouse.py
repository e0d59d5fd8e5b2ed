"""Caps and detached work, before a real ClickHouse."""

import json
import time
import uuid

import pytest

from tests.interop.clients import HERE, program
from tests.interop.servers import serving
from tests.support.wire import connect, eventually, free_port, request

SAMPLE = HERE.parents[1] / "config" / "clickhouse-worker.yaml"
CAP = "SELECT value FROM system.settings WHERE name = 'max_execution_time'"


def slow_rows(seconds):
    """It costs no CPU. The server has each row made in a block of its own."""
    return f"SELECT number + sleep(0.1) AS n FROM numbers({round(seconds * 10)})"


def runaway():
    return f"SELECT sum(n) FROM ({slow_rows(100)})"


def post(port, sql, query="", *fields):
    return connect(port).send(request(f"POST /?{query}", *fields, body=sql.encode()))


def ask(*arguments):
    wire = post(*arguments)
    try:
        return wire.read_message()
    finally:
        wire.close()


class ClickHouse:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def value(self, sql):
        reply = ask(self.port, sql)
        assert reply.status == 200, reply.body
        return reply.body.decode().strip()

    def is_running(self, query_id):
        return self.value(f"SELECT count() FROM system.processes WHERE query_id = '{query_id}'") == "1"


@pytest.fixture(scope="module")
def clickhouse(tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("clickhouse")
    (folder / "clickhouse.xml").write_text((HERE / "clickhouse.xml").read_text().replace("PORT", str(port)))
    with serving([program("clickhouse-server"), "--config-file=clickhouse.xml"], port, folder):
        yield ClickHouse(port)


@pytest.fixture
def name(clickhouse):
    """Of an empty table. It serves as the id of a query and of a request too."""
    name = f"t{uuid.uuid4().hex}"
    clickhouse.value(f"CREATE TABLE {name} (n UInt64) ENGINE = Memory")
    return name


def record(sidecar, request_id):
    (found,) = sidecar.admin(f"/requests/{request_id}").json["requests"]
    return found


def ended(sidecar, request_id):
    eventually(lambda: record(sidecar, request_id)["state"] != "running", "the work to end")
    return record(sidecar, request_id)


def test_a_runaway_query_stops_with_the_cap_and_goes_on_without(clickhouse, worker):
    routes = "routes: {/ X-Cap=off: {server_cap: none}}"
    sidecar = worker("db", clickhouse.url, f"timeout: 500ms\ngrace: 1s\nserver_cap: clickhouse\n{routes}")
    for query_id, cap in (("uncapped", "off"), ("capped", "on")):
        began_at = time.monotonic()
        reply = ask(sidecar.ports["db"], runaway(), f"query_id={query_id}", f"X-Cap: {cap}")
        assert reply.failure == (504, "response_timeout")
        eventually(lambda id=query_id: clickhouse.is_running(id), "the query to run")
    eventually(lambda: not clickhouse.is_running("capped"), "the query to stop")
    assert time.monotonic() - began_at >= 1.5  # the limit and the grace
    eventually(lambda: len(sidecar.events("abandoned")) == 2, "the sidecar to hang up on both")
    time.sleep(0.5)
    assert clickhouse.is_running("uncapped")


def test_the_callers_budget_and_its_own_cap_come_before_the_routes(clickhouse, worker):
    port = worker("db", clickhouse.url, "timeout: 10m\nserver_cap: clickhouse").ports["db"]
    assert ask(port, CAP).body == b"605\n"
    assert ask(port, CAP, "", "X-Deadline-Ms: 20000").body == b"25\n"
    assert ask(port, CAP, "max_execution_time=7").body == b"7\n"


def test_readonly_2_takes_the_cap_and_readonly_1_needs_it_off(clickhouse, worker):
    routes = "routes: {/ X-Cap=off: {server_cap: none}}"
    port = worker("db", clickhouse.url, f"timeout: 10m\nserver_cap: clickhouse\n{routes}").ports["db"]
    assert ask(port, CAP, "user=readonly2").body == b"605\n"
    assert ask(port, CAP, "user=readonly1").body.startswith(b"Code: 164")
    assert ask(port, CAP, "user=readonly1", "X-Cap: off").body == b"0\n"


def test_a_get_takes_the_cap_although_clickhouse_makes_it_read_only(clickhouse, worker):
    sidecar = worker("db", clickhouse.url, "timeout: 10m\nserver_cap: clickhouse")
    assert sidecar.call(f"GET http://db/?query={CAP.replace(' ', '+')}").read_message().body == b"605\n"


@pytest.mark.parametrize("leave", ["close", "reset"])
def test_a_detached_insert_outlives_its_caller_and_the_cap_that_it_would_have_had(
    clickhouse, worker, name, leave
):
    sidecar = worker("db", clickhouse.url, "timeout: 900ms\ngrace: 0s\nserver_cap: clickhouse\ndetached: 1h")
    sql = f"INSERT INTO {name} {slow_rows(2.5)}"
    caller = post(sidecar.ports["db"], sql, f"query_id={name}", f"X-Request-Id: {name}")
    eventually(lambda: clickhouse.is_running(name), "the query to run")
    getattr(caller, leave)()
    assert record(sidecar, name)["state"] == "running"
    outcome = ended(sidecar, name)
    assert (outcome["state"], outcome["status"]) == ("finished", 200)
    assert clickhouse.value(f"SELECT count() FROM {name}") == "25"


def test_a_literal_cap_stops_a_detached_insert(clickhouse, worker, name):
    cap = "server_cap: {preset: clickhouse, query: {max_execution_time: 1}}"
    sidecar = worker("db", clickhouse.url, f"timeout: 300ms\ndetached: 1h\n{cap}")
    reply = ask(sidecar.ports["db"], f"INSERT INTO {name} {slow_rows(100)}", "", f"X-Request-Id: {name}")
    assert reply.failure == (504, "response_timeout")
    outcome = ended(sidecar, name)
    assert outcome["state"] == "finished"
    assert outcome["status"] >= 400
    assert outcome["elapsed_ms"] >= 1000


@pytest.mark.parametrize(("variables", "export_cap"), [({}, 3605), ({"EXPORT_TIMEOUT": "2h"}, 7205)])
def test_the_sample_worker(clickhouse, launch, name, variables, export_cap):
    variables |= {"CLICKHOUSE_URL": clickhouse.url, "OUTBOUND_PORT": "0", "WAREHOUSE_PORT": "0"}
    sidecar = launch("run", "--config", SAMPLE, "--admin", "0", variables=variables)
    port = sidecar.ports["warehouse"]
    assert sidecar.port is None
    for path in ("/ping", "/", "/replicas_status"):
        checked = sidecar.connect(port).send(request(f"GET {path}")).read_message()
        assert (checked.status, checked.body) == (200, b"Ok.\n")
    caps = {
        job: json.loads(ask(port, CAP, "", f"X-Job: {job}").body) for job in ("export", "status", "other")
    }
    assert caps == {"export": export_cap, "status": 65, "other": 305}
    by_proxy = sidecar.call("POST http://warehouse/", "X-Job: backfill", body=CAP.encode())
    assert by_proxy.read_message().body == b"0\n"

    fields = ("X-Job: backfill", f"X-Request-Id: {name}")
    caller = post(port, f"INSERT INTO {name} {slow_rows(1)}", f"query_id={name}", *fields)
    eventually(lambda: clickhouse.is_running(name), "the query to run")
    caller.close()
    outcome = ended(sidecar, name)
    assert (outcome["route"], outcome["state"], outcome["status"]) == ("backfill", "finished", 200)
    assert clickhouse.value(f"SELECT count() FROM {name}") == "10"
