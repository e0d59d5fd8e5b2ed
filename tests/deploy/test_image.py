"""The built image, under Podman."""

import json

import pytest

from sidecar import __version__
from tests.deploy.tools import (
    CHART,
    ROOT,
    attempt,
    curl,
    events,
    image,
    run,
    see_a_200_a_504_and_a_late_reply,
    server,
    wait_for,
)
from tests.support.wire import in_background

HARDENED = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
PUBLISHED = ["-p", "127.0.0.1:8800:8800", "-p", "127.0.0.1:8802:8802"]


@pytest.fixture
def contain():
    started = []

    def contain(*options, command=()):
        started.append(run("podman", "run", "--detach", *HARDENED, *options, image(), *command).strip())
        return started[-1]

    yield contain
    for container in reversed(started):
        run("podman", "rm", "--force", "--time=0", container)


@pytest.fixture
def beside_a_service(contain):
    """The option that puts a container in the network of a service on port 8000."""
    script = (CHART / "files/demo.py").read_text()
    service = contain(*PUBLISHED, "--entrypoint=python", "--env=PORT=8000", command=["-c", script])
    return f"--network=container:{service}"


def stop(container):
    """The exit status, which is 137 if it had to be killed."""
    run("podman", "stop", "--time=20", container)
    return int(run("podman", "wait", container))


def shell(script):
    return run(
        "podman", "run", "--rm", "--network=none", "--user=0", "--entrypoint=sh", image(), "-c", script
    )


def test_the_demo_needs_only_its_ports(contain):
    demo = contain(*PUBLISHED, command=["demo"])
    see_a_200_a_504_and_a_late_reply(demo)
    assert "sidecar_late_replies_total{" in curl("http://127.0.0.1:8802/metrics")[1]
    started = events(demo, "started")[0]
    assert (started["compiled"], started["version"]) == (True, __version__)
    assert stop(demo) == 0


def test_an_upstream_is_enough_and_sigterm_lets_a_request_finish(contain, beside_a_service):
    sidecar = contain(beside_a_service, "--env=SIDECAR_UPSTREAM=http://127.0.0.1:8000")
    wait_for(lambda: curl("http://127.0.0.1:8800/fast")[0] == 200, "a 200")
    slow = in_background(curl, "http://127.0.0.1:8800/slow")
    busy = 'sidecar_in_flight{direction="inbound",route="default",upstream="service"} 1'
    wait_for(lambda: slow.done() or busy in curl("http://127.0.0.1:8802/metrics")[1], "the request")
    assert stop(sidecar) == 0
    assert slow.result()[0] == 200


def test_a_mounted_config_is_enough_and_reloads(contain, beside_a_service, tmp_path):
    tmp_path.chmod(0o755)
    config = tmp_path / "sidecar.yaml"
    config.write_text("upstream: http://127.0.0.1:8000\nroutes: {GET /slow: 500ms}")
    sidecar = contain(beside_a_service, f"--volume={tmp_path}:/etc/sidecar:ro")
    see_a_200_a_504_and_a_late_reply(sidecar)
    config.write_text("upstream: http://127.0.0.1:8000")
    wait_for(lambda: events(sidecar, "config_reloaded"), "the reload")
    assert curl("http://127.0.0.1:8800/slow")[0] == 200


def test_sigterm_during_the_start_is_not_lost(contain):
    assert stop(contain("--network=none", command=["demo"])) in (0, 143)


def test_with_no_upstream_it_says_what_to_set():
    result = attempt("podman", "run", "--rm", "--network=none", image())
    assert result.returncode == 2
    assert "SIDECAR_UPSTREAM" in result.stderr


def test_a_refusal_from_loopback_gets_a_hint(contain):
    sidecar = contain(*PUBLISHED, "--env=SIDECAR_UPSTREAM=http://localhost:8000")
    wait_for(lambda: curl("http://127.0.0.1:8800/")[0] == 503, "a 503")
    [failure] = wait_for(lambda: events(sidecar, "failure"), "the log")
    assert "localhost is this container itself" in failure["error"]


def test_the_user_is_a_number_and_not_root():
    [facts] = json.loads(run("podman", "image", "inspect", image()))
    assert all(int(number) > 0 for number in facts["Config"]["User"].split(":"))


def test_nothing_of_the_build_is_left():
    assert shell("for tool in cc gcc mypyc; do command -v $tool; done; true") == ""
    assert shell("find /root /opt /tmp -name .cache -o -name pip -o -name '*.whl' -o -name '*.o'") == ""


def test_a_start_compiles_no_bytecode():
    start = "touch /tmp/now; python -c 'import sidecar.cli.run'; find /usr /opt -newer /tmp/now -name '*.pyc'"
    assert shell(start) == ""


def test_the_compose_example(tmp_path_factory):
    socket = tmp_path_factory.mktemp("api") / "s"

    def compose(*arguments):
        variables = {"DOCKER_HOST": f"unix://{socket}", "SIDECAR_IMAGE": image()}
        return run("docker-compose", "--file", ROOT / "docker/compose.yaml", *arguments, **variables)

    with server("podman", "system", "service", "--time=0", f"unix://{socket}"):
        wait_for(socket.exists, "Podman's API")
        try:
            compose("up", "--detach", "--no-build")
            see_a_200_a_504_and_a_late_reply(compose("ps", "--quiet", "sidecar").strip())
        finally:
            compose("down")


STALL = """
import socket, threading, time, urllib.request
def pour(sock):
    sock.settimeout(60)
    try:
        if b"/large" not in sock.recv(100_000):
            return sock.sendall(b"HTTP/1.1 204 -\\r\\nConnection: close\\r\\n\\r\\n")
        sock.sendall(b"HTTP/1.1 200 OK\\r\\n\\r\\n")
        while True:
            sock.sendall(b"x" * 65536)
    except OSError:
        sock.close()
def serve(listener):
    while True:
        sock = listener.accept()[0]
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 65536)
        threading.Thread(target=pour, args=(sock,), daemon=True).start()
listener = socket.create_server(("127.0.0.1", 8001), backlog=4096)
threading.Thread(target=serve, args=(listener,), daemon=True).start()
callers = []
for number in range(3000):
    callers.append(socket.create_connection(("127.0.0.1", 8800)))
    head = b"GET /large HTTP/1.1\\r\\nHost: a" + (b"\\r\\n\\r\\n" if number % 2 else b"a" * 60_000)
    try:
        callers[-1].sendall(head)
    except OSError:
        pass
time.sleep(3)
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:8800/small").status)
"""


def test_it_stays_inside_its_containers_memory_limit(contain, beside_a_service):
    limit = ["--memory=128m", "--memory-swap=128m", "--env=SIDECAR_UPSTREAM=http://127.0.0.1:8001"]
    sidecar = contain(beside_a_service, *limit)
    assert wait_for(lambda: events(sidecar, "started"), "the start")[0]["memory_limit"] == 128 << 20
    stall = ["run", "--rm", beside_a_service, "--entrypoint=python", image(), "-c", STALL]
    assert run("podman", *stall).split() == ["204"]
    assert 'cause="overloaded"' in curl("http://127.0.0.1:8802/metrics")[1]
    assert stop(sidecar) == 0
