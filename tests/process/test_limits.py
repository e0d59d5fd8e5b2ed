"""Each limit of the sidecar itself has a quick, clear result, and the sidecar recovers."""

import json
import resource
from pathlib import Path

import pytest

from tests.support.callers import Http2Caller
from tests.support.process import patched
from tests.support.upstreams import Upstream
from tests.support.wire import eventually, reply, request


def with_descriptors(soft, hard):
    return patched(f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))")


def test_head_size(start):
    message = start("limits: {head_size: 1KiB}").ask("GET /" + "x" * 1024)
    assert message.failure == (431, "bad_request")
    assert "larger than 1024 bytes" in message.json["detail"]


def test_an_idle_caller_outlasts_every_other_limit_but_its_own(start, service):
    service.answer_always(lambda _: reply())
    caller = start("timeout: 500ms\nlimits: {head_timeout: 200ms, caller_idle: 2s}").connect()
    for _ in range(2):
        assert caller.is_silent(0.7)
        assert caller.send(request()).read_message().status == 200
    assert caller.is_closed()


def test_connections(start, service):
    service.answer_always(lambda _: reply())
    sidecar = start("limits: {connections: 2}")
    first, _ = sidecar.connect(), sidecar.connect()
    message = sidecar.ask("POST /", body=b"x" * 100_000)
    assert (*message.failure, message.json["outcome"]) == (503, "overloaded", "not_sent")
    assert first.send(request()).read_message().status == 200
    first.close()
    eventually(lambda: sidecar.ask().status == 200)


def test_at_the_cap_the_oldest_watch_is_abandoned(start, service):
    sidecar = start("timeout: 200ms\ngrace: 1h\nlimits: {watches: 2}")
    ids = [sidecar.ask()["X-Request-Id"] for _ in range(3)]
    assert sidecar.event("abandoned", reason="watch_limit")["request_id"] == ids[0]
    assert service.take().is_closed()
    assert sidecar.metric("watching") == 2


def test_the_soft_descriptor_limit_is_raised(start):
    assert start(command=with_descriptors(256, 1000)).metric("connection_limit") == 460


def test_out_of_descriptors(start, service):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
    sidecar = start("grace: 1h\nroutes: {/brief: 500ms}", command=with_descriptors(256, 256))
    room = int(sidecar.metric("connection_limit"))
    assert {
        caller.read_message().status for caller in [sidecar.send(request("GET /brief")) for _ in range(room)]
    } == {504}
    sidecar.hang_up()
    eventually(lambda: not sidecar.metric("connections"))
    assert sidecar.metric("watching") == room

    callers = [sidecar.send(request()) for _ in range(1000)]
    assert {caller.read_message().failure for caller in callers[room:]} == {(503, "overloaded")}
    for _ in range(100):
        sidecar.connect(sidecar.admin_port)
    assert sidecar.admin("/readyz").status == 200
    assert sidecar.metric("abandoned_total") == room
    service.answer_always(lambda _: reply())
    assert {caller.read_message().status for caller in callers[:room]} == {200}
    sidecar.hang_up()
    eventually(lambda: sidecar.ask().status == 200)


@pytest.mark.parametrize(
    ("module", "name", "status"),
    [
        ("http1.requests", "RequestParser.parse", 500),
        ("core.routing.table", "RouteTable.match", 500),
        ("net.dial", "Dialer.dial_now", 500),
        ("core.lifecycle.exchange", "Exchange.sending", 500),
        ("core.lifecycle.exchange", "Exchange.reply_began", 500),
        ("upstream.dispatch", "Dispatcher.expire", 500),
        ("upstream.dispatch", "Dispatcher.finish", 200),
        ("http1.pool", "Http1Pool.give_back", 200),
    ],
)
def test_an_exception_ends_its_own_request_alone(start, service, tmp_path, module, name, status):
    fuse = tmp_path / "fuse"
    command = patched(f"""
        import os, sidecar.{module} as module
        real = module.{name}
        def faulty(*arguments):
            if os.path.exists({str(fuse)!r}):
                os.unlink({str(fuse)!r})
                raise ValueError("a secret".upper())
            return real(*arguments)
        module.{name} = faulty
    """)
    sidecar = start("routes: {/victim: 1s}", command=command, may_crash=True)
    bystander, bystanders = sidecar.send(request()), service.take()
    if not name.endswith("expire"):
        service.answer_always(lambda _: reply())
    fuse.touch()
    victim = sidecar.send(request("GET /victim"))
    assert victim.read_message().status == status
    assert sidecar.event("error")["exception"] == "ValueError"
    bystanders.send(reply(b"unharmed"))
    assert bystander.read_message().body == b"unharmed"
    assert sidecar.metric("in_flight") == 0
    assert "A SECRET" not in str(sidecar.log)


def test_idle_http2_connections_are_given_up_for_a_request(start):
    upstream = Upstream("http2")
    hosts = {f"d{number}": {"upstream": upstream.url} for number in range(100)}
    config = f"outbound: {json.dumps({'listen': 0, 'dependencies': hosts})}"
    sidecar = start(config, command=with_descriptors(256, 256))
    upstream.handle = lambda received: received.answer()
    caller = Http2Caller(lambda: sidecar.connect(sidecar.outbound_port))
    assert {caller.request(fields={":authority": host}).result().status for host in hosts} == {200}
    assert sidecar.ask("GET /", "X-Deadline-Ms: 200").failure == (504, "response_timeout")
    upstream.close()


def test_the_table_of_descriptors_never_has_to_grow_under_traffic(start):
    sidecar = start()
    status = Path(f"/proc/{sidecar.process.pid}/status").read_text()
    size = int(status.partition("FDSize:")[2].split()[0])
    assert size >= min(2 * sidecar.log[0]["connection_limit"], 65536)
