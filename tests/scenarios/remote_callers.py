"""A caller that is not local never looks local to the service. `test_remote_callers.py` runs these."""

import socket
import subprocess
import sys

import pytest

from tests.interop.clients import HERE
from tests.interop.servers import serving
from tests.support.callers import CALLERS
from tests.support.frames import Peer
from tests.support.process import sidecar_command
from tests.support.upstreams import Upstream
from tests.support.wire import connect, request

POD, SECOND, POD6, REMOTE = "192.0.2.1", "192.0.2.2", "2001:db8::1", "192.0.2.9"
EVERYWHERE = {"variables": {"SIDECAR_BIND": "*"}}


def seen_from(protocol, sidecar, upstream, host, source):
    call = CALLERS[protocol](lambda: sidecar.connect(None, host, source)).request()
    received = upstream.take().answer()
    assert (call.result().status, received.fields["x-forwarded-for"]) == (200, source)
    return received.wire.peer_host


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "0.0.0.0"])
def test_each_caller_is_seen_at_the_address_that_it_reached(protocol, start, name):
    upstream = Upstream(protocol)
    sidecar = start("keepalive: 1m", upstream.url.replace("127.0.0.1", name), **EVERYWHERE)
    for host, source, expected in 2 * [  # the second time round, each has a pooled connection
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
        (POD, REMOTE, POD),
        (SECOND, REMOTE, SECOND),
        ("::1", "::1", "127.0.0.1"),
        (POD6, POD6, POD),
        ("127.0.0.1", REMOTE, POD),  # as by DNAT
        ("127.0.0.1", "127.0.0.6", "127.0.0.6"),  # as from a mesh
        (POD, "127.0.0.6", POD),
    ]:
        assert seen_from(protocol, sidecar, upstream, host, source) == expected


def test_loopback_is_a_choice_and_a_reload_changes_it(protocol, start):
    upstream = Upstream(protocol)
    sidecar = start("connect_from: loopback", upstream.url, **EVERYWHERE)
    assert seen_from(protocol, sidecar, upstream, POD, REMOTE) == "127.0.0.1"
    sidecar.config.write_text(f"upstream: {upstream.url}")
    sidecar.event("config_reloaded")
    assert seen_from(protocol, sidecar, upstream, POD, REMOTE) == POD


def test_a_service_on_ipv6_loopback_is_never_called_from_it(protocol, start):
    upstream = Upstream(protocol, "::1")
    sidecar = start("keepalive: 0s", upstream.url, **EVERYWHERE)
    assert seen_from(protocol, sidecar, upstream, POD, REMOTE) == POD6
    subprocess.run(["ip", "address", "del", f"{POD6}/128", "dev", "eth0"], check=True)
    try:
        sidecar = start("", upstream.url, **EVERYWHERE)
        call = CALLERS[protocol](lambda: sidecar.connect(None, POD, REMOTE)).request()
        assert call.result().problem["cause"] == "connection_refused"
        assert "connect_from: loopback" in sidecar.event("failure")["error"]
    finally:
        subprocess.run(["ip", "address", "add", f"{POD6}/128", "dev", "eth0", "nodad"], check=True)


@pytest.mark.parametrize(
    ("config", "source", "kept"),
    [("", REMOTE, False), ("", "127.0.0.1", True), ("connect_from: loopback", REMOTE, True)],
)
def test_over_a_unix_socket_a_remote_caller_cannot_choose_the_path(
    protocol, start, make_service, config, source, kept
):
    service, _ = make_service("unix")
    sidecar = start(config, service.url, **EVERYWHERE)
    fields = {"SCRIPT_NAME": "/public", "path_info": "/admin", "x-other": "1"}
    CALLERS[protocol](lambda: sidecar.connect(None, source, source)).request(fields=fields)
    seen = service.take().request if protocol == "http1" else Peer.server(service.accept()).read_message()
    assert [bool(seen.all(name.lower())) for name in fields] == [kept, kept, True]


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_gunicorn_and_flask_treat_a_remote_caller_as_they_do_with_no_sidecar(start, tmp_path, family):
    def ask(port):
        fields = ("SCRIPT_NAME: /public", "X-Forwarded-Proto: https", "Connection: close")
        return connect(port, POD, REMOTE).send(request("GET /public/admin", *fields)).read_message().json

    binds = ["-b", "0.0.0.0:8000", "-b", f"unix:{tmp_path}/s"]
    with serving(
        [sys.executable, "-m", "gunicorn", "--pythonpath", HERE, *binds, "views:app"], 8000, tmp_path
    ):
        upstream = "http://127.0.0.1:8000" if family == socket.AF_INET else f"unix:{tmp_path}/s"
        direct, through = ask(8000), ask(start("", upstream, **EVERYWHERE).port)
    assert direct == {"view": "public", "scheme": "http", "local": False}
    assert through == direct if family == socket.AF_INET else through["view"] == "public"


def test_paths_with_no_route_are_shown_to_loopback_only(protocol, start):
    upstream = Upstream(protocol)
    sidecar = start("", upstream.url, **EVERYWHERE)
    seen_from(protocol, sidecar, upstream, POD, REMOTE)
    assert sidecar.admin("/unrouted").json["requests"]
    stranger = sidecar.connect(sidecar.admin_port, POD, REMOTE)
    assert stranger.send(request("GET /unrouted")).read_message().status == 403
    result = sidecar_command("suggest", f"{POD}:{sidecar.admin_port}", "--discover")
    assert (result.returncode, "kubectl port-forward" in result.stderr) == (1, True)
