"""Each client gets the same from each service through the sidecar as without it."""

import json
import sys
import time

import pytest
from websockets.sync.client import connect as connect_websocket

from tests.interop.apps import BIG
from tests.interop.clients import CLIENTS, HERE, Call, program, with_requests
from tests.interop.servers import serving
from tests.support.process import ANY_PORTS, Sidecar
from tests.support.wire import free_port

# The status, or None where the client must report an error.
CALLS = {
    "plain": (Call("GET", "/a/%2F/b//c?q=a%20b&", {"X-My-Header": "Mixed Case"}), 200),
    "large cookie": (Call("GET", "/", {"Cookie": "c=" + "c" * 8000}), 200),
    "head": (Call("HEAD", "/big"), 200),
    "post": (Call("POST", "/", size=100), 200),
    "large put": (Call("PUT", "/", size=3_000_000), 200),
    "chunked post": (Call("POST", "/", size=100_000, chunked=True), 200),
    "delete": (Call("DELETE", "/"), 200),
    **{name: (Call("GET", f"/{name}"), 200) for name in ("big", "chunked", "gzip", "cookies", "events")},
    "empty": (Call("GET", "/empty"), 204),
    "redirect": (Call("GET", "/redirect"), 307),
    "cut": (Call("GET", "/cut"), None),
    "after the cut": (Call("GET", "/"), 200),
}
SERVICES = ["uvicorn", "uvicorn h11", "gunicorn", "gunicorn threads", "node", "nginx"]


def command_for(name, port, folder):
    uvicorn = [
        sys.executable,
        "-m",
        "uvicorn",
        "apps:asgi",
        "--app-dir",
        HERE,
        "--port",
        port,
        "--lifespan",
        "off",
    ]
    gunicorn = [
        sys.executable,
        "-m",
        "gunicorn",
        "apps:wsgi",
        "--pythonpath",
        HERE,
        "-b",
        f"127.0.0.1:{port}",
    ]
    if name == "nginx":
        (folder / "big").write_bytes(BIG)
        (folder / "nginx.conf").write_text((HERE / "nginx.conf").read_text().replace("PORT", str(port)))
        return [program("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
    if name == "node":
        return [program("node"), HERE / "server.js", port]
    options = {"uvicorn h11": ["--http", "h11"], "gunicorn threads": ["--threads", "4"]}
    return (uvicorn if name.startswith("uvicorn") else gunicorn) + options.get(name, [])


@pytest.fixture(scope="module", params=SERVICES)
def site(request, tmp_path_factory):
    """A sidecar, with the `name` and the `direct_url` of the real service behind it."""
    port, folder = free_port(), tmp_path_factory.mktemp("site")
    with serving(command_for(request.param, port, folder), port, folder):
        config = folder / "sidecar.yaml"
        config.write_text(
            f"upstream: http://127.0.0.1:{port}\nroutes: {{/slow: 300ms, /events: 600ms, /ws: 600ms}}"
        )
        sidecar = Sidecar(["run", "--config", config, *ANY_PORTS])
        sidecar.name, sidecar.direct_url = request.param, f"http://127.0.0.1:{port}"
        yield sidecar
        sidecar.stop()


def at(url, *calls):
    return [call._replace(url=url + call.url) for call in calls]


def only(*names):
    return pytest.mark.parametrize("site", names, indirect=True)


@pytest.mark.parametrize("client", CLIENTS)
def test_the_same_with_and_without_the_sidecar(site, client):
    calls = {name: row for name, row in CALLS.items() if (site.name, name) != ("nginx", "cut")}
    direct, through = (
        dict(zip(calls, client(at(url, *(call for call, _ in calls.values()))), strict=True))
        for url in (site.direct_url, site.url)
    )
    # Alone, Node's fetch takes gunicorn's cut reply for whole. Through the sidecar no client does.
    assert through | {"cut": None} == direct | {"cut": None}
    assert {name: got and got[0] for name, got in through.items()} == {
        name: row[1] for name, row in calls.items()
    }


@pytest.mark.parametrize("client", CLIENTS)
def test_an_early_refusal_reaches_every_client(site, client):
    results = client(at(site.url, *[Call("POST", "/refuse", size=8_000_000)] * 3))
    assert [got and got[0] for got in results] == [413] * 3


@only("uvicorn", "gunicorn", "node")
def test_a_slow_handler_gives_a_504_and_then_a_late_reply(site):
    for client in CLIENTS:
        ((status, _, body),) = client(at(site.url, Call("GET", "/slow")))
        problem = json.loads(body)
        assert (status, problem["cause"]) == (504, "response_timeout")
        assert problem["elapsed_ms"] >= 300
        site.event("late_reply", request_id=problem["request_id"], status=200)


@only("gunicorn threads")
def test_posts_around_the_end_of_gunicorns_keep_alive_get_no_502(site):
    def calls():
        for pause_s in (0.95, 1.0, 1.95, 2.0, 0):
            yield from at(site.url, Call("POST", "/", size=10))
            time.sleep(pause_s)

    assert {got[0] for got in with_requests(calls())} == {200}


@only("uvicorn", "uvicorn h11")
def test_a_websocket_outlives_the_limit(site):
    for url in (site.direct_url, site.url):
        with connect_websocket(url.replace("http", "ws") + "/ws", max_size=None, proxy=None) as websocket:
            for message in ("hello", BIG + BIG, "still here"):
                websocket.send(message)
                assert websocket.recv() == message
                time.sleep(0.3)
        assert websocket.close_code == 1000
