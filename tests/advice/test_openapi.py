import json
import random

import pytest
import yaml
from fastapi import FastAPI

from sidecar.advice.openapi import read_api
from sidecar.advice.starter import starter
from sidecar.config.errors import ConfigError
from tests.support.settings import make_request, parse


def settings_from(spec, **others):
    files = {"api": spec if isinstance(spec, bytes) else json.dumps(spec).encode(), **others}
    return parse(starter(read_api("api", files.__getitem__), service=None, upstream=None, observe=False))


def limits(spec, **others):
    return {
        route.key: route.policy.timeout_s for route in settings_from(spec, **others).inbound.routes.routes
    }


def spec_of(paths, **top):
    return {"openapi": "3.0.3", "paths": paths, **top}


def test_fastapis_output():
    app = FastAPI(title="Order Service", servers=[{"url": "http://localhost:9001/api"}])
    app.get("/orders/{order_id}", openapi_extra={"x-timeout": "800ms"})(lambda order_id: None)
    app.post("/orders/")(lambda: None)
    app.api_route("/files/{name}.txt", methods=["PUT"])(lambda name: None)
    settings = settings_from(app.openapi())
    assert (settings.service, str(settings.inbound.upstream.endpoint)) == (
        "order-service",
        "http://127.0.0.1:9001",
    )
    assert limits(app.openapi()) == {
        "GET /api/orders/{order_id}": 0.8,
        "POST /api/orders": 30,
        "PUT /api/files/{name}.txt": 30,
        "": 30,
    }


YAML_31 = """\
openapi: 3.1.0
info: {title: Café, version: 2024-13-45}
x-timeout: 10s
x-slow: &slow {x-timeout: 1m}
servers:
  - url: https://{region}.example.com:{port}/{base}
    variables: {region: {default: eu}, port: {default: 443}, base: {default: v2}}
  - url: /second
paths:
  x-note: not a path
  /a:
    summary: not an operation
    parameters: []
    x-timeout: 2s
    get: {responses: {200: {description: =}}}
    post: {x-timeout: 3s}
    put: {<<: *slow}
  /b: {$ref: '#/components/pathItems/b~1c'}
  /c: {$ref: paths/c.yaml}
  /d:
    servers: [{url: /}]
    get:
    delete: {servers: [{url: 'https://other.example/own'}]}
webhooks: {ping: {post: {}}}
components: {pathItems: {b/c: {get: {}}}}
"""


@pytest.mark.parametrize("saved", [YAML_31.encode(), YAML_31.replace("\n", "\r\n").encode("utf-16")])
def test_yaml_with_servers_references_and_limits_at_each_level(saved):
    others = {"paths/c.yaml": b"$ref: ../more.json#/c", "more.json": b'\xef\xbb\xbf{\t"c": {"patch": {}}}'}
    assert limits(saved, **others) == {
        "GET /v2/a": 2,
        "POST /v2/a": 3,
        "PUT /v2/a": 60,
        "GET /v2/b": 10,
        "PATCH /v2/c": 10,
        "GET /d": 10,
        "DELETE /own/d": 10,
        "": 10,
    }


@pytest.mark.parametrize(
    ("top", "key"),
    [
        ({"servers": [{"url": url}]}, f"GET {base}/a")
        for url, base in [
            ("https://x.example", ""),
            ("https://x.example/v1/", "/v1"),
            ("//x.example/v1", "/v1"),
            ("/v1.2", "/v1.2"),
            ("./v1", "/v1"),
            ("x.example/v1", "/v1"),
            ("{host}/v1", "/v1"),
            ("localhost:3000", ""),
            ("http://localhost:8800/v1", "/v1"),
            ("https://x.example/{tenant}", "/{tenant}"),
        ]
    ]
    + [({"swagger": "2.0", "basePath": "/v2"}, "GET /v2/a"), ({"servers": []}, "GET /a")],
)
def test_routes_stand_under_the_first_servers_path(top, key):
    assert key in limits(spec_of({"/a": {"get": {}}}, **top))


@pytest.mark.parametrize(
    ("template", "path", "example"),
    [
        ("/v1/{name}:cancel", "/v1/{name}:cancel", "/v1/7:cancel"),
        ("/v1/books:batchGet", "/v1/books:batchGet", "/v1/books:batchGet"),
        (
            "/v1/{name=shelves/*/books/*}:move",
            "/v1/shelves/{shelves}/books/{books}:move",
            "/v1/shelves/1/books/2:move",
        ),
        ("/v1/{book.name=*}", "/v1/{book.name}", "/v1/x"),
        ("/v1/{name=operations/**}", "/v1/operations/*", "/v1/operations/a/b"),
        ("/v1/{+name}:cancel", "/v1/*", "/v1/a/b:cancel"),
        ("/{proxy+}", "/*", "/a/b"),
        ("/f/{path:path}", "/f/*", "/f/a/b"),
        ("/u/{id:[0-9]{1,3}}", "/u/{id}", "/u/7"),
        ("/u/:id/", "/u/{id}", "/u/7"),
        ("/u/{user id}/{a}{b}", "/u/{userid}/{b}", "/u/7/xy"),
        ("/Users('{id}')/$count", "/Users('{id}')/$count", "/Users('7')/$count"),
        ("/a b/é", "/a%20b/%C3%A9", "/a%20b/%c3%a9"),
        ("/a/*/b[0]", "/a/{segment}/{segment}", "/a/x/b[0]"),
        ("/s{?q,page}", "/s", "/s?q=1"),
        ("/c?comp=list&id={id}", "/c?comp=list", "/c?id=1&comp=list"),
        ("/#X-Amz-Target=Put", "/", "/"),
        ("/a:", "/a:", "/a:"),
    ],
)
def test_a_path_becomes_a_route_that_its_requests_match(template, path, example):
    routes = settings_from(spec_of({template: {"post": {}}})).inbound.routes
    assert routes.match(make_request(f"POST {example}")).key == f"POST {path}"


def test_operations_that_look_alike_get_the_longest_limit():
    paths = {"/v1/{name}": {"get": {"x-timeout": "1s"}}, "/v1/{name_1}/": {"get": {"x-timeout": "2s"}}}
    assert limits(spec_of(paths)) == {"GET /v1/{name}": 2, "": 30}


def test_a_thousand_operations():
    paths = {
        f"/r{n}/{{id}}": {method: {"x-timeout": f"{n + 1}s"} for method in ("get", "put")} for n in range(500)
    }
    found = limits(yaml.dump(spec_of(paths), Dumper=yaml.CSafeDumper).encode())
    assert (len(found), found["PUT /r499/{id}"]) == (1001, 500)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_paths_and_title_the_output_runs(seed):
    chance = random.Random(seed)
    pieces = [*"//{}*+:=?#&$ .%'\"\\\n<>[|é\u2028\0", "{id}", "a", "..", "${X}", "**", ": ", " #"]

    def text():
        return "".join(chance.choices(pieces, k=chance.randint(0, 8)))

    paths = {f"/{text()}": {"get": {}} for _ in range(100)}
    assert len(limits(spec_of(paths, info={"title": text()}))) > 10


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        *[
            (data, "api: this is not an OpenAPI description")
            for data in [b"", b"[1]", b"<html>: a: b", b"\x89PNG\0\xff", b"service: orders", b"[" * 100_000]
        ],
        (b"openapi: 3.0.0\npaths:\n\t/a: {}", "api:3: this is not YAML"),
        (
            spec_of({"/a": {"get": {"x-timeout": 30}}}),
            "api > GET /a > x-timeout: 30 has no unit: write 30s or 30ms",
        ),
        (spec_of({"/a": {"$ref": "#/paths/~1a"}}), "go round in a circle"),
        (spec_of({"/a": {"$ref": "#/nowhere"}}), "which is not there"),
        (spec_of({"/a": {"$ref": "https://x.example/a"}}), "bundle the description"),
    ],
)
def test_a_mistake_is_one_line(spec, message):
    with pytest.raises(ConfigError) as caught:
        settings_from(spec)
    (line,) = caught.value.lines
    assert message in line
