import random
import re

import pytest

from sidecar.core.routing.keys import parse_key
from sidecar.core.routing.policy import Policy
from sidecar.core.routing.table import Route, RouteTable
from tests.support.settings import make_request


def table(limits):
    routes = [(parse_key(key), Route(key, Policy(timeout_s=limit), key)) for key, limit in limits.items()]
    return RouteTable(routes, Policy())


KEYS = [
    *("/", "GET /orders/{id}", "HEAD /orders/{id}", "/orders/{id}", "/orders/new", "/orders/{id}.json"),
    *("POST /orders/{id}:cancel", "/orders/*", "/{any}/new/deep", "GET /health", "/caf\u00e9", "/a%2Fb"),
    *("POST /?log_comment=backfill", "POST /graphql", "POST /graphql X-Operation=Export", "/search?debug"),
    *("/range/{from}-{to}", "/$metadata"),
]


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("GET /orders/7", "GET /orders/{id}"),
        ("HEAD /orders/7", "HEAD /orders/{id}"),
        ("HEAD /health", "GET /health"),
        ("PUT /orders/7", "/orders/{id}"),
        ("GET /orders/new", "/orders/new"),
        ("GET /orders/7.json", "/orders/{id}.json"),
        ("GET /orders/.json", "GET /orders/{id}"),
        ("POST /orders/7:cancel", "POST /orders/{id}:cancel"),
        ("GET /orders/7:cancel", "GET /orders/{id}"),
        ("GET /orders", "/orders/*"),
        ("GET /orders/new/deep", "/orders/*"),
        ("GET /carts/new/deep", "/{any}/new/deep"),
        ("GET //orders///7/?x=/y", "GET /orders/{id}"),
        ("GET /%6Frders/./x/../n%65w", "/orders/new"),
        ("GET /orders/x/%2e%2E/../../health", "GET /health"),
        ("GET /orders%2F7", ""),
        ("GET /a%2fb", "/a%2Fb"),
        ("GET /caf%C3%A9", "/caf\u00e9"),
        ("GET /caf\u00e9", "/caf\u00e9"),
        ("GET http://user@example.test:80/health?x", "GET /health"),
        ("GET http://example.test", "/"),
        ("GET /health#top", "GET /health"),
        ("GET /Health", ""),
        ("OPTIONS *", ""),
        ("CONNECT example.test:443", ""),
        ("POST /?a=1&log%5Fcomment=backfill", "POST /?log_comment=backfill"),
        ("POST /?log_comment=other", "/"),
        ("GET /search?debug=1", "/search?debug"),
        ("GET /search", ""),
        ("GET /range/1-2", "/range/{from}-{to}"),
        ("GET /range/-2", ""),
        ("GET /range/1-", ""),
        ("GET /$metadata", "/$metadata"),
    ],
)
def test_the_most_specific_route_wins(line, key):
    assert table(dict.fromkeys(KEYS, 1)).match(make_request(line)).key == key


def test_a_header_condition_picks_an_operation():
    routes = table(dict.fromkeys(KEYS, 1))
    assert routes.match(make_request("POST /graphql", X_Operation="Export")).key.endswith("=Export")
    assert routes.match(make_request("POST /graphql", X_Operation="List")).key == "POST /graphql"


def test_of_equals_the_longer_limit_wins():
    assert table({"/q?a=1": 1, "/q?b=1": 2}).match(make_request("GET /q?a=1&b=1")).key == "/q?b=1"
    assert table({"/v{n}": 2, "/{n}.json": 1}).match(make_request("GET /v1.json")).key == "/v{n}"


@pytest.mark.parametrize(
    "pair", [("/a/{x}", "/a/{y}/"), ("get /a", "GET  //%61"), ("/?a=1&b=2", "/?b=2&a=1"), ("/ A=b", "/ a=b")]
)
def test_keys_that_mean_the_same_are_equal(pair):
    assert parse_key(pair[0]) == parse_key(pair[1])


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("GET /orders/:id", "write /orders/{id}"),
        ("/orders/<id>/items/<int:n>", "write /orders/{id}/items/{n}"),
        ("/orders/{id:[0-9]+}", "write /orders/{id}"),
        ("/files/**", "write /files/*"),
        ("/files/{path:path}", "write /files/*"),
        ("/files/<path:rest>", "write /files/*"),
        ("/files/{rest...}", "write /files/*"),
        ("/a/*/b", "write /a/{name}/b"),
        ("/files*", "like /files/*"),
        ("^/orders/\\d+$", "not a regex"),
        ("/orders/.*", "not a regex"),
        ("/orders/(?P<id>x)", "not a regex"),
        ("orders", "write /orders"),
        ("GET orders", "write /orders"),
        ("GET http://host/x", "write only the path"),
        ("GET,POST /x", "name one"),
        ("GET|POST /x", "name one"),
        ("ANY /x", "none to match them all"),
        ("* /x", "none to match them all"),
        ("/a b", "%20"),
        ("/{id", "like {id}"),
        ("/{}", "like {id}"),
        ("/{a}{b}", "write one"),
        ("/a/../b", "without them"),
        ("/s?q={q}", "?name for any value"),
        ("/a#b", "remove the #"),
        ("/a" * 65, "at most 64"),
        ("", "empty"),
    ],
)
def test_another_syntax_is_told_what_to_write(key, advice):
    with pytest.raises(ValueError, match=re.escape(advice)):
        parse_key(key)


SEGMENTS = {"a": 0, "b": 0, "a.b": 0, "{x}.b": 1, "a{x}": 1, "{x}.{y}": 1, "{x}": 2}


def judge(limits, method, segments, query):
    """The rules as the manual gives them, one route at a time."""
    ranked = []
    for key, limit in limits.items():
        named, _, target = key.rpartition(" ")
        path, _, conditions = target.partition("?")
        parts, wanted = [part for part in path.split("/") if part], set(conditions.split("&")) - {""}
        regex = "".join(
            "(/.+)?" if p == "*" else "/" + re.sub(r"{.}", "[^/]+", p.replace(".", r"\.")) for p in parts
        )
        covers = named in ("", method) or (named, method) == ("GET", "HEAD")
        if covers and wanted <= query and re.fullmatch(regex, "".join(f"/{segment}" for segment in segments)):
            kinds = [SEGMENTS.get(part, 3) for part in parts]
            ranked.append((kinds, not named, named != method, -len(wanted), -limit, key))
    return min(ranked)[-1] if ranked else ""


@pytest.mark.parametrize("seed", range(20))
def test_any_table_in_any_order_agrees_with_the_rules(seed):
    rng = random.Random(seed)
    keys = {}
    for _ in range(rng.choice([5, 20, 80])):
        parts = rng.choices(list(SEGMENTS), k=rng.randrange(4)) + rng.choice([[], [], ["*"]])
        key = rng.choice(["", "", "GET ", "POST ", "HEAD "]) + "/" + "/".join(parts)
        keys[key + rng.choice(["", "", "", "?p=1", "?q=1", "?p=1&q=1"])] = None
    limits = dict(zip(keys, rng.sample(range(1, 1000), len(keys)), strict=True))
    routes = table(dict(rng.sample(list(limits.items()), len(limits))))
    for _ in range(200):
        method, query = rng.choice(["GET", "HEAD", "POST", "PUT"]), set(rng.sample(["p=1", "q=1", "p=2"], 2))
        segments = rng.choices(["a", "b", "a.b", "ab.b", "c", "c.d", ".b"], k=rng.randrange(5))
        noise = rng.choice([["/"], ["/", "//", "/./", "/z/../"]])
        path = "".join(rng.choice(noise) + rng.choice([s, s, s.replace("a", "%61")]) for s in segments)
        line = f"{method} {path + rng.choice(['', '/']) or '/'}?{'&'.join(sorted(query))}"
        assert routes.match(make_request(line)).key == judge(limits, method, segments, query), line
