"""What one sidecar may believe of another's `not_sent`, and that retries do not multiply along a chain."""

import random
import socket
import struct
import time
from collections import Counter
from contextlib import suppress

import pytest

from tests.support.callers import CALLERS
from tests.support.upstreams import Upstream
from tests.support.wire import Wire, eventually, in_background

OF_THE_HOP = ("content-length", "transfer-encoding", "connection")
IP_LOCAL_PORT_RANGE = 51


def caller_of(scene, sidecar, port=None, authority=None):
    return CALLERS[scene.protocol](lambda: sidecar.connect(port), authority)


def relay(received, caller, copied=None, status=None):
    """As a service that makes one call. By default it copies every header, both ways."""
    fields = {
        name: value for name, value in received.fields.items() if name[0] != ":" and name not in OF_THE_HOP
    }
    fields.pop("host", None)  # the caller adds its own
    fields = fields if copied is None else {name: fields[name] for name in copied}
    reply = caller.request(received.line, fields, received.read_body()).result()
    kept = {name: value for name, value in reply.fields.items() if name[0] != ":" and name not in OF_THE_HOP}
    received.answer(reply.body, status or reply.status, {} if status else kept)


@pytest.fixture
def more_upstreams(protocol):
    made = []
    yield lambda: made.append(Upstream(protocol)) or made[-1]
    for each in made:
        each.close()


@pytest.fixture
def through_a_mesh():
    """Returns a URL that leads to this port, by way of a proxy that only copies bytes."""

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def carry(near, port):
        with near, socket.create_connection(("127.0.0.1", port)) as far:
            back = in_background(copy, far, near)
            copy(near, far)
            back.result()

    def serve(port):
        while True:
            in_background(carry, listener.accept()[0], port)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield lambda port: in_background(serve, port) and f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(("name", "is_direct"), [("any", True), ("FAR", False)])
def test_a_post_is_carried_through_a_restart_behind_the_dependencys_own_sidecar(
    scene, start, through_a_mesh, name, is_direct
):
    scene.upstream.stop_listening()
    far = start("", scene.upstream.url, name=name)
    url = far.url if is_direct else through_a_mesh(far.port)
    call = scene.begin_calling("retry: {tries: 1}", url).caller.request("POST /", body=b"x" * 200_000)
    eventually(lambda: scene.counts("retries").get("not_sent", 0) >= 4)
    scene.upstream.listen()
    received = scene.upstream.take()
    assert (len(received.read_body()), "x-deadline-try" in received.fields) == (200_000, False)
    received.answer()
    assert (call.result().status, scene.upstream.is_left_alone()) == (200, True)


def test_past_a_mesh_a_sidecar_of_another_name_is_not_believed(scene, start, through_a_mesh):
    scene.upstream.stop_listening()
    url = through_a_mesh(start("", scene.upstream.url, name="any").port)
    assert scene.begin_calling("retry: true", url).caller.request("POST /").result().status == 503
    assert scene.counts("retries_denied") == {"not_idempotent": 1}


def test_when_the_time_is_nearly_up_that_sidecars_own_reply_passes(scene, start):
    scene.upstream.stop_listening()
    far = start("", scene.upstream.url, name="far")
    problem = (
        scene.begin_calling("retry: true, timeout: 6s", far.url).caller.request("POST /").result().problem
    )
    assert (problem["service"], problem["outcome"]) == ("far", "not_sent")


def test_a_shed_post_is_retried_after_a_second_and_within_its_tries(scene, start):
    far = start("concurrency: 1\nroutes: {/short: 100ms}", scene.upstream.url, name="far")
    scene.begin_calling("retry: {tries: 2}", far.url).send("GET /holds-the-place")
    reply = scene.caller.request("POST /short").result()
    assert (reply.problem["cause"], reply.took_s > 1) == ("shed", True)
    assert (scene.counts("retries"), scene.counts("retries_denied")) == ({"shed": 1}, {"tries": 1})


@pytest.mark.parametrize("has_sidecar", [True, False])
def test_a_not_sent_that_a_service_relays_is_no_proof(scene, start, more_upstreams, has_sidecar):
    down = more_upstreams()
    down.stop_listening()
    inner = start("", down.url, name="far")
    url = start("", scene.upstream.url, name="far").url if has_sidecar else None
    call, received = scene.begin_calling("retry: true", url).send("POST /", body=b"pay")
    relay(received, caller_of(scene, inner))
    assert (call.result().problem["outcome"], scene.upstream.is_left_alone()) == ("not_sent", True)
    assert scene.counts("retries_denied") == {"not_idempotent": 1}


def test_nor_is_it_when_the_services_call_leaves_from_the_same_port_as_ours(scene, start, more_upstreams):
    """Linux lets connections to different places share a port."""
    down = more_upstreams()
    down.stop_listening()
    inner = start("", down.url, name="far")
    call, received = scene.begin_calling("retry: true").send("POST /", body=b"pay")
    with socket.socket() as sock:
        port = received.wire.sock.getpeername()[1]
        try:
            sock.setsockopt(socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, struct.pack("HH", port, port))
        except OSError:
            pytest.skip("choosing the port needs Linux 6.3")
        sock.connect(("127.0.0.1", inner.port))
        assert sock.getsockname()[1] == port
        relay(received, CALLERS[scene.protocol](lambda: Wire(sock), None))
    assert scene.upstream.is_left_alone()
    assert (call.result().status, scene.counts("retries_denied")) == (503, {"not_idempotent": 1})


def test_an_earlier_try_that_was_seen_makes_a_later_not_sent_untrue(scene, start):
    far = start("", scene.upstream.url, name="far")
    call, first = scene.begin_calling("retry: true, timeout: 2s", far.url).send()
    scene.upstream.stop_listening()
    first.reset()
    assert call.result().problem["outcome"] == "unknown"
    assert scene.counts("retries")["not_sent"] > 1


@pytest.mark.parametrize("copied", [["baggage"], []], ids=["linked", "not linked"])
@pytest.mark.parametrize("middle_retries", ["true", "false"])
def test_only_the_innermost_sidecar_retries(scene, start, more_upstreams, copied, middle_retries):
    last, seen = more_upstreams(), Counter()
    last.handle = lambda received: seen.update(["last"]) or received.answer(status=503)
    inner = start("retry: true", last.url, name="last")
    calls = f"{{listen: 0, dependencies: {{last: {{upstream: '{inner.url}', retry: {middle_retries}}}}}}}"
    middle = start(f"retry: {middle_retries}\noutbound: {calls}", scene.upstream.url, name="far")
    service = caller_of(scene, middle, middle.outbound_port, "last")
    scene.upstream.handle = lambda received: (
        seen.update(["middle"]) or in_background(relay, received, service, copied, 502)
    )
    assert scene.begin_calling("retry: true", middle.url).caller.request().result().status == 502
    assert (seen, scene.counts("retries_denied")) == ({"middle": 1, "last": 3}, {"retried_further_in": 1})


def test_another_requests_call_that_gave_up_does_not_stop_a_retry(scene, start, more_upstreams):
    last = more_upstreams()
    last.handle = lambda received: received.answer(status=503)
    dependencies = f"{{last: {{upstream: '{last.url}'}}}}"
    scene.begin(f"retry: true\noutbound: {{listen: 0, retry: true, dependencies: {dependencies}}}")
    (call, own), (_, other) = scene.send("GET /own"), scene.send("GET /other")
    relay(other, scene.new_caller(scene.sidecar.outbound_port, authority="last"), ["baggage"], 502)
    own.answer(status=503)
    scene.upstream.take().answer()
    assert call.result().status == 200


@pytest.mark.parametrize(("seed", "has_sidecar"), list(enumerate([True, False] * 2)))
def test_work_that_is_not_idempotent_reaches_a_service_at_most_once(
    scene, start, more_upstreams, seed, has_sidecar
):
    """Under refusals, resets, restarts, shedding, relayed 503s and races, in any order."""
    down, seen, rng = more_upstreams(), Counter(), random.Random(seed)
    down.stop_listening()
    inner = caller_of(scene, start("", down.url, name="far"))
    url = start("concurrency: 6\ngrace: 0s", scene.upstream.url, name="far").url if has_sidecar else None
    scene.begin_calling("retry: true, hedge: 20ms, retry_budget: 300%, timeout: 700ms, grace: 50ms", url)
    actions = ["answer"] * 4 + ["503", "relay", "relay", "reset", "close", "restart", "stall", "slow"]
    actions += ["refuse", "go_away"] * (scene.protocol == "http2")

    def work(received, action):
        received.read_body()
        time.sleep(rng.random() * (0.1 if action == "slow" else 0.03))
        if action in ("answer", "slow", "503"):
            received.answer(received.fields["x-request-id"].encode(), 503 if action == "503" else 200)
        elif action == "relay":
            relay(received, inner)
        elif action == "restart":
            scene.upstream.restart(received.close, 0.05)
        elif action != "stall":
            getattr(received, action)()

    def handle(received):
        action = rng.choice(actions)
        if action in ("refuse", "go_away"):
            getattr(received, action)()
        else:
            seen[received.fields["x-request-id"]] += 1
            in_background(work, received, action)

    def call_in_turn(number):
        caller, names = (
            scene.new_caller(scene.sidecar.ports["far"]),
            [f"{number}.{turn}" for turn in range(10)],
        )
        requests = zip(
            names, random.Random(f"{seed} {number}").choices(["POST", "POST", "PUT"], k=10), strict=True
        )
        return [
            (name, method, caller.request(f"{method} /", {"x-request-id": name}, b"x").result())
            for name, method in requests
        ]

    scene.upstream.handle = handle
    results = [
        each for future in [in_background(call_in_turn, n) for n in range(10)] for each in future.result()
    ]
    for name, method, reply in results:
        assert seen[name] <= (1 if method == "POST" else 3 * (1 + has_sidecar)), (
            name
        )  # that sidecar may resend
        assert not (reply.status == 200 and reply.whole) or reply.body == name.encode()
        if reply.problem.get("outcome") == "not_sent" and reply.problem["service"] == "orders":
            assert not seen[name], name
    eventually(lambda: not (scene.sidecar.metric("in_flight") or scene.sidecar.metric("watching")))
    assert scene.sidecar.metric("requests_total") == len(results)
    assert (max(seen.values()) > 1, scene.sidecar.metric("retries_total") > 0) == (True, True)
