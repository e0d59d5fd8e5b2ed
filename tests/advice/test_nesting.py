import random
from itertools import product
from textwrap import dedent

import pytest

from sidecar.advice.nesting import remarks_on
from sidecar.config.source import Source
from tests.support.settings import UPSTREAM, make_request


def load(name, text):
    return Source(f"{name}.yaml", {}, {}).trace(f"service: {name}\n{UPSTREAM}{dedent(text)}".encode())


def pair(calls, owns):
    """The first call is on line 9, and the owner's first route on line 4."""
    head = "timeout: 9d\noutbound:\n dependencies:\n  stock:\n   upstream: http://stock\n   routes:\n"
    caller = load("orders", head + "".join(f"    {line}\n" for line in calls) + "   timeout: 1d\n")
    return caller, load("stock", "routes:\n" + "".join(f"  {line}\n" for line in owns))


def remarks(calls, owns):
    caller, owner = pair(calls, owns)
    return remarks_on(caller, [caller, owner])


NEVER, MARGIN, COVERS = "limit_never_fires", "within_margin", "covers_slower_route"


@pytest.mark.parametrize(
    ("calls", "owns", "expected"),
    [
        (["GET /s/{sku}: 300ms"], ["GET /s/{id}: 500ms"], [(NEVER, 9, 4)]),
        (["GET /s/{sku}: 500ms"], ["GET /s/{id}: 500ms"], [(NEVER, 9, 4)]),
        (["GET /s/{sku}: 510ms"], ["GET /s/{id}: 500ms"], [(MARGIN, 9, 4)]),
        (["GET /s/{sku}: 510ms"], ["GET /s/{id}: {timeout: 500ms, inherit: false}"], []),
        (["GET /s/{sku}: 600ms"], ["GET /s/{id}: 500ms"], []),
        (["GET /s/{sku}: 1s"], ["POST /s/{id}: 9s", "GET /s/{id}: 500ms"], []),
        (["HEAD /s/1: 1s"], ["/*: 100ms", "GET /s/{id}: 2s"], [(NEVER, 9, 5)]),
        (["GET /other: 1s"], ["GET /s/{id}: 500ms"], [(NEVER, 9, 1)]),
        (["/s/{sku}: 1s"], ["GET /s/{id}: 500ms"], []),
        (["/s/{sku}: 1s"], ["GET /s/{id}: 500ms", "PUT /s/{id}: 2s"], [(NEVER, 9, 5)]),
        (["/s/*: 1s"], ["GET /s/{id}: 500ms"], []),
        (["/s/*: 1s"], ["GET /s/{id}: 500ms", "POST /s/a/b: 2s"], [(NEVER, 9, 5)]),
        (["/s/*: 1s", "POST /s/a/b: 3s"], ["GET /s/{id}: 500ms", "POST /s/a/b: 2s"], []),
        (["/s/*: 1s"], ["/s: 500ms", "/s/*: 2s"], [(NEVER, 9, 5)]),
        (["GET /s/{sku}: 1s"], ["GET /s/{id}: 500ms", "GET /s/export: 1m"], [(COVERS, 9, 5)]),
        (["GET /s/{a}: 305ms"], ["GET /s/{a}: 300ms", "GET /s/all: 1m"], [(MARGIN, 9, 4), (COVERS, 9, 5)]),
        (["GET /s/{sku}: 1s"], ["GET /s/{id}: 500ms", "GET /s/{id}.pdf: 1m"], [(COVERS, 9, 5)]),
        (["POST /q X-Op=a: 1s"], ["POST /q: 500ms", "POST /q X-Op=a: 2s"], [(NEVER, 9, 5)]),
        (["POST /q X-Op=b: 1s"], ["POST /q: 500ms", "POST /q?a=1: 2s"], [(COVERS, 9, 5)]),
        (["POST /q X-Op=b: 1s"], ["POST /q: 500ms", "POST /q X-Op=a: 2s"], []),
        (["POST /q?k=b: 1s"], ["POST /q: 500ms", "POST /q?k=a: 2s"], []),
        (["POST /q?k=b: 1s"], ["POST /q: 500ms", "POST /q?k: 2s"], [(NEVER, 9, 5)]),
        (["PUT /f: 9s"], ["PUT /f: {timeout: 1s, upload: 1m}"], [(NEVER, 9, 4)]),
        (["PUT /f: {timeout: 9s, upload: 2m}"], ["PUT /f: {timeout: 1s, upload: 1m}"], []),
        (["GET /f: 9s"], ["/f: {timeout: 1s, upload: 1m}"], []),
        (["GET /e: 9s"], ["GET /e: {timeout: 1s, stream: 1h}"], [(NEVER, 9, 4)]),
        (["GET /e: {timeout: 9s, stream: true}"], ["GET /e: {timeout: 1s, stream: 1h}"], []),
        (["POST /j: {timeout: 1s, detached: 6h}"], ["POST /j: 1h"], []),
    ],
)
def test_a_call_against_its_owner(calls, owns, expected):
    found = [(remark.kind, remark.place, remark.other_place) for remark in remarks(calls, owns)]
    assert found == [(kind, f"orders.yaml:{one}", f"stock.yaml:{other}") for kind, one, other in expected]
    assert [remark.level == "finding" for remark in remarks(calls, owns)] == [e[0] == NEVER for e in expected]


def test_a_dependencys_own_timeout_against_the_routes_that_it_leaves_to_that():
    owner = load("stock", "routes: {GET /quick: 10ms, GET /slow: 70ms}")
    calls = "outbound: {dependencies: {stock: {upstream: 'http://stock', timeout: 20ms, routes: {%s}}}}"
    caller = load("orders", "timeout: 1m\n" + calls % "")
    [advice] = remarks_on(caller, [caller, owner])
    assert (advice.level, advice.kind) == ("advice", COVERS)
    assert "waits 20ms" in advice.message and "GET /slow 70ms" in advice.other_message
    caller = load("orders", "timeout: 1m\n" + calls % advice.fix.split("`")[1])
    assert remarks_on(caller, [caller, owner]) == []


@pytest.mark.parametrize("limit", ["1ms", "7ms", "100ms", "199ms", "500ms", "2s", "59m", "8h"])
def test_the_fix_mends_it(limit):
    (finding,) = remarks([f"GET /a: {limit}"], [f"GET /a: {limit}"])
    assert remarks([f"GET /a: {{{finding.fix.split('`')[1]}}}"], [f"GET /a: {limit}"]) == []


@pytest.mark.parametrize("seed", range(150))
def test_it_agrees_with_trying_every_request(seed):
    chance = random.Random(seed)

    def routes():
        keys = {
            chance.choice(["", "GET ", "POST "])
            + "/"
            + "/".join(
                [*chance.choices(["a", "b", "{x}"], k=chance.randint(0, 2)), *chance.choice([[], ["*"]])]
            )
            for _ in range(4)
        }
        return [f"{key}: {chance.randint(1, 5)}s" for key in sorted(keys)]

    calls, owns = routes(), routes()
    caller, owner = pair(calls, owns)
    ours, theirs = caller.settings.outbound.dependencies["stock"], owner.settings.inbound
    clashes = set()
    for method, size in product(["GET", "POST", "PUT"], range(4)):
        for segments in product("abz", repeat=size):
            request = make_request(f"{method} /{'/'.join(segments)}")
            call, own = ours.routes.match(request), theirs.routes.match(request)
            if call.key and call.policy.timeout_s <= own.policy.timeout_s:
                clashes.add((caller.place_of(ours, call).place, owner.place_of(theirs, own).place))
    reported = {(remark.place, remark.other_place) for remark in remarks_on(caller, [caller, owner])}
    assert reported <= clashes
    assert {call for call, own in clashes if own != "stock.yaml:1"} <= {call for call, _ in reported}


@pytest.mark.parametrize(
    ("text", "places"),
    [
        ("outbound: {}", []),
        ("timeout: 5s\noutbound: {}", ["orders.yaml:4"]),
        ("timeout: 5s\nroutes: {/export: 1m}\noutbound: {}", []),
        ("timeout: 5s\nroutes: {/job: {detached: 1h}}\noutbound: {}", []),
        ("outbound:\n  timeout: 30s\n  dependencies: {a: {upstream: 'http://a'}}", ["orders.yaml:4"]),
        (
            "outbound:\n  dependencies:\n    a: {upstream: 'http://a', routes: {/x: 1m, /y: 1s}}",
            ["orders.yaml:5"],
        ),
    ],
)
def test_a_call_that_may_outlast_every_parent_is_advice(text, places):
    config = load("orders", text)
    assert [(each.level, each.place) for each in remarks_on(config, [config])] == [
        ("advice", p) for p in places
    ]
