"""Whatever the upstream does, and in whatever order, three promises hold.

1. No timeout comes before its limit.
2. `not_sent` is said only of a request that no upstream saw.
3. No reply that was cut looks whole.
"""

import random
import time
from collections import Counter

import pytest

from tests.support import frames
from tests.support.wire import eventually, in_background

LIMIT_MS, CONNECT_MS = 400, 100
CALLERS, REQUESTS_EACH = 12, 10
ENDINGS = {200, 502, 504, "cut"}

ACTIONS = {
    "http1": ["answer"] * 6 + ["slow", "stall", "close", "reset", "restart", "break off", "hint"],
}
ACTIONS["http2"] = [*ACTIONS["http1"], "refuse", "refuse", "leave out", "go away", "reset stream"]


def body_of(name):
    rng = random.Random(name)
    return rng.randbytes(rng.choice([2, 3000, 70_000, 200_000]))


class Script:
    """What the upstream does with each try of each request follows from the seed."""

    def __init__(self, seed, scene):
        self.seen, self._tries = Counter(), Counter()
        self._seed, self._upstream, self._actions = seed, scene.upstream, ACTIONS[scene.protocol]

    def __call__(self, received):
        name = received.fields["x-request-id"]
        self._tries[name] += 1
        rng = random.Random(f"{self._seed} {name} {self._tries[name]}")
        action = rng.choice(self._actions)
        if action == "refuse":
            received.refuse()
        elif action == "leave out":
            received.go_away()
        else:
            self.seen[name] += 1
            if action == "go away":
                received.go_away(taken=True)
            in_background(self._work, rng, action, received, body_of(name))

    def _work(self, rng, action, received, body):
        received.read_body()
        time.sleep(rng.uniform(CONNECT_MS, 1.2 * LIMIT_MS) / 1000 if action == "slow" else rng.random() / 50)
        if action in ("answer", "slow", "go away", "break off"):
            received.head(fields=rng.choice([{}, {"content-length": len(body)}]))
            if action != "break off":
                received.data(body, end=True)
                return
            received.data(body[: rng.randrange(len(body))])
        elif action == "hint":
            received.head(103)
        if action in ("break off", "hint"):
            others = ["reset stream"] * ("reset stream" in self._actions)
            action = rng.choice(["stall", "close", "reset", *others])
        if action == "reset stream":
            received.reset_stream(rng.choice([frames.CANCEL, frames.INTERNAL_ERROR]))
        elif action == "restart":
            self._upstream.restart(received.close, 0.02)
        elif action != "stall":
            getattr(received, action)()


@pytest.mark.parametrize(("seed", "side"), [*enumerate(["inbound", "outbound"] * 3), (0, "tls"), (4, "tls")])
def test_the_three_promises(scene, seed, side, secret, authority):
    repeats = seed >= 4
    keys = f"timeout: {LIMIT_MS}ms, connect: {CONNECT_MS}ms, grace: 50ms"
    keys += ", retry: true, hedge: 15ms, retry_budget: 300%" * repeats
    if side == "tls":
        scene.use_tls(secret, authority)
    if side != "outbound":
        sidecar = scene.begin(keys.replace(", ", "\n")).sidecar
    else:
        dependency = f"far: {{upstream: '{scene.upstream.url}', listen: 0}}"
        sidecar = scene.begin(f"outbound: {{listen: 0, {keys}, dependencies: {{{dependency}}}}}").sidecar
    script = scene.upstream.handle = Script(seed, scene)
    shared = [scene.new_caller(sidecar.ports.get("far")) for _ in range(CALLERS // 2)]

    def call_in_turn(number):
        rng, results = random.Random(f"{seed} {number}"), []
        for name in (f"{number}.{turn}" for turn in range(REQUESTS_EACH)):
            method, body = rng.choice([("GET", b""), ("DELETE", b""), ("PUT", b"x" * 900), ("POST", b"x")])
            call = shared[number % CALLERS // 2].request(f"{method} /", {"x-request-id": name}, body)
            results.append((name, method, call.result()))
        return results

    results, endings = [], set()
    for first in range(0, 5 * CALLERS, CALLERS):  # a restart or a surge can use up most of a round
        futures = [in_background(call_in_turn, first + number) for number in range(CALLERS)]
        results += [result for future in futures for result in future.result()]
        endings = {reply.status if reply.whole else "cut" for _, _, reply in results}
        if endings >= ENDINGS:
            break
    eventually(lambda: not (sidecar.metric("in_flight") or sidecar.metric("watching")))
    counted = [sidecar.metric(f"{name}_total") for name in ("requests", "late_replies", "abandoned")]
    assert counted[0] == len(results)
    assert counted[1] + counted[2] == sidecar.metric("timeouts_total", cause="response_timeout")
    sidecar.stop()

    logged = {line["request_id"]: line for line in sidecar.events("timeout") + sidecar.events("failure")}
    for name, method, reply in results:
        line = logged.get(name, {})
        if line.get("event") == "timeout":
            limits_ms = (CONNECT_MS, LIMIT_MS) if line["cause"] == "connect_timeout" else (LIMIT_MS,)
            assert line["limit_ms"] in limits_ms, line
            assert reply.took_s * 1000 >= line["limit_ms"] <= line["elapsed_ms"], line
        if "not_sent" in (line.get("outcome"), reply.problem.get("outcome")) or reply.status == 503:
            assert not script.seen[name], line
        if reply.whole and not reply.problem:
            assert (reply.status, reply.body, line) == (200, body_of(name), {})
        elif reply.problem.get("cause") == "shed":  # on a busy machine. The log has only their sum.
            assert sidecar.events("overload_began") and not line, name
        else:
            assert line, f"{name} failed, and the log does not say so: {reply.status} {reply.problem}"
        assert script.seen[name] <= (1 if method == "POST" else 2 + repeats), name
    assert endings >= ENDINGS
