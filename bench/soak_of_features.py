"""The second soak: `python -m bench.soak_of_features SIDECAR_PORTS UPSTREAM_PORTS SECONDS`.

It plays both ends of HTTP/2 and of the outbound ports, with the tests' own peers, and prints what it saw.
"""

import json
import random
import sys
import time
from collections import Counter
from contextlib import closing, suppress

from bench.services import body_for
from tests.support import frames
from tests.support.callers import CALLERS
from tests.support.upstreams import Received, Upstream
from tests.support.wire import connect, in_background

PROTOCOLS = ("http2", "http2", "http1")  # of the inbound port, and of two dependencies
CALLERS_EACH = 12
_ACTS = {"answer": 80, "slow": 6, "503": 5, "stall": 2, "cut": 2, "reset": 0.3, "restart": 0.1}

seen: Counter[str] = Counter()
delivered: Counter[str] = Counter()


def _work(upstream: Upstream, received: Received) -> None:
    _, token, size = received.line.replace(" /", "/").split("/")
    act = random.choices(list(_ACTS), list(_ACTS.values()))[0]
    delivered[token] += received.line.startswith("POST")
    received.read_body()
    time.sleep(random.uniform(0.02, 0.3) if act == "slow" else 0)
    body = body_for(token.encode(), int(size))
    if act in ("answer", "slow", "503"):
        received.answer(body, 503 if act == "503" else 200)
    elif act == "cut":
        received.head().data(body[:-1])
        received.reset_stream(frames.INTERNAL_ERROR) if hasattr(
            received, "reset_stream"
        ) else received.close()
    elif act == "reset":
        received.reset()
    elif act == "restart":
        upstream.restart(received.close, 0.1)


def _call_in_turn(protocol: str, port: int, ends_at: float) -> None:
    while time.monotonic() < ends_at:
        wires = []
        with suppress(OSError):
            caller = CALLERS[protocol](lambda wires=wires: wires.append(connect(port)) or wires[-1])
            for _ in range(50 if protocol == "http2" else 1):
                _call(caller)
        for wire in wires:
            with closing(wire):
                wire.abort()


def _call(caller: object) -> None:
    token, size = f"{random.getrandbits(64):016x}", random.choice([16, 1000, 1000, 12_000])
    method, body = random.choice([("GET", b""), ("GET", b""), ("PUT", b"u" * 5000), ("POST", b"u" * 100)])
    call = caller.request(f"{method} /{token}/{size}", body=body)
    seen["sent"] += 1
    if random.random() < 0.03:
        time.sleep(random.random() / 50)
        call.cancel()
        return
    try:
        reply = call.result()
    except AssertionError:
        seen["hung"] += 1
        return
    seen[str(reply.status)] += bool(reply.whole)
    seen["wrong"] += bool(reply.whole and not reply.problem and reply.body != body_for(token.encode(), size))


def main(ports: list[int], upstream_ports: list[int], seconds: float) -> None:
    for protocol, port in zip(PROTOCOLS, upstream_ports, strict=True):
        upstream = Upstream(protocol, port=port)
        upstream.handle = lambda received, upstream=upstream: in_background(_work, upstream, received)
    ends_at = time.monotonic() + seconds
    sides = list(zip(PROTOCOLS, ports, strict=True)) * CALLERS_EACH
    for caller in [in_background(_call_in_turn, *side, ends_at) for side in sides]:
        caller.result()
    seen["wrong"] += sum(count > 1 for count in list(delivered.values()))
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
