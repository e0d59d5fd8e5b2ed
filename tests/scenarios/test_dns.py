"""Trouble with DNS does not fail an upstream whose address is known."""

import time

import pytest

from tests.support.process import patched
from tests.support.wire import eventually, request


@pytest.fixture
def zone(tmp_path):
    """Every name under .test has the address in this file, unless it says `fail` or `slow`."""
    zone = tmp_path / "zone"
    zone.write_text("127.0.0.1")
    return zone


@pytest.fixture
def resolving(zone):
    return patched(f"""
        import pathlib, socket, time
        real = socket.getaddrinfo
        def getaddrinfo(host, *arguments, flags=0, **options):
            if host.endswith(".test") and not flags:
                host = "slow" if host.startswith("slow") else pathlib.Path({str(zone)!r}).read_text()
                if host == "slow":
                    time.sleep(600)
                if host == "fail":
                    raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
            return real(host, *arguments, flags=flags, **options)
        socket.getaddrinfo = getaddrinfo
    """)


def call_on_a_new_connection(scene):
    call = scene.new_caller(scene.sidecar.ports["far"]).request()
    return call.result().status


@pytest.mark.parametrize("trouble", ["fail", "slow"])
def test_the_last_good_answer_serves(scene, zone, resolving, trouble):
    scene.upstream.handle = lambda received: received.answer()
    scene.begin_calling(
        "keepalive: 0s, timeout: 3s", f"http://app.test:{scene.upstream.port}", command=resolving
    )
    assert call_on_a_new_connection(scene) == 200
    zone.write_text(trouble)
    time.sleep(1.1)
    assert [call_on_a_new_connection(scene) for _ in range(3)] == [200] * 3


def test_a_name_that_has_moved_is_followed_at_once_when_nobody_is_at_the_old_address(scene, zone, resolving):
    scene.upstream.handle = lambda received: received.answer()
    zone.write_text("127.0.0.9")
    scene.begin_calling("keepalive: 0s", f"http://app.test:{scene.upstream.port}", command=resolving)
    assert call_on_a_new_connection(scene) == 503
    zone.write_text("127.0.0.1")
    assert call_on_a_new_connection(scene) == 200


def test_slow_lookups_of_other_hosts_leave_a_listed_one_its_own(scene, resolving):
    scene.upstream.handle = lambda received: received.answer()
    scene.begin_calling("connect: 10s", f"http://app.test:{scene.upstream.port}", command=resolving)
    for number in range(300):
        scene.sidecar.connect(scene.sidecar.outbound_port).send(request(f"GET http://slow{number}.test/"))
    eventually(lambda: scene.sidecar.metric("failures_total", cause="overloaded") >= 44)
    assert call_on_a_new_connection(scene) == 200
