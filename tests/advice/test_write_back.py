"""Suggestions go into a file as people write them, and change nothing else."""

import json
import random
import re
from textwrap import dedent

import pytest
import yaml

from sidecar.advice.config_file import ConfigFile
from sidecar.advice.fleet import nest
from sidecar.advice.nesting import remarks_on
from sidecar.advice.suggestion import DISCOVERED, MEASURED, Proposal, Suggestion
from sidecar.config.errors import ConfigError


def proposal_of(limits, service="orders", new=()):
    """A call's key has its dependency and `>` before it."""
    routes = []
    for text, ms in limits.items():
        name, _, key = text.rpartition(">")
        place = {"direction": "outbound" if name else "inbound", "upstream": name or service}
        measured = {"verdict": MEASURED, "suggested_ms": ms, "percentile_ms": ms / 1.5, "current_ms": 77}
        state = {"verdict": DISCOVERED, "current_ms": ms} if text in new else measured
        routes.append(Suggestion(route=key, key=key, **place, **state))
    return Proposal(service=service, pods=1, percentile=99.9, notes=[], routes=routes)


def edited(data, limits, new=()):
    file, proposal = ConfigFile("orders.yaml", data), proposal_of(limits, new=new)
    file.adopt(proposal)
    return file.with_limits(proposal).data


def case(name, difference, limits, new=()):
    """The lines have `-`, `+` or a space before them, as in a diff."""
    lines = dedent(difference).strip("\n").splitlines()
    before, after = ("".join(f"{line[2:]}\n" for line in lines if line[:1] != mark) for mark in "+-")
    return pytest.param(before, after, limits, new, id=name)


CASES = [
    case(
        "comments, columns and what follows the routes",
        """
          ---
          # Ours.
          upstream:    http://127.0.0.1:1
          access_log: True
          routes:
              # The first.
        -     GET /a:      30s     # why
        +     GET /a:      120ms   # why
        -     "GET /b":    '1s'  # quoted
        +     "GET /b":    '2.5s'  # quoted
              GET /gone:   ~
        +     GET /new/{id}: 30s

          # What it calls.
          outbound:
            dependencies:
              stock:
                upstream: http://stock
                hosts:
                - a
                deadline_headers: { read: [ grpc-timeout,
                                            X-Deadline-Ms ] }
                routes:
        -         get  /c: 9s
        +         get  /c: 40ms
          # The end.
        """,
        {"GET /a": 120, "GET /b": 2500, "stock>get /c": 40, "GET /new/{id}": 30_000},
        ["GET /new/{id}"],
    ),
    case(
        "routes with keys",
        """
          Routes:
        -   GET /a: {Timeout: 1s, retry: true}  # one
        +   GET /a: {Timeout: 20ms, retry: true}  # one
            GET /b:
              idle: 3s  # two
        +     timeout: 30ms

            # three
            GET /c:
        -     timeout: 1s
        +     timeout: 40ms
        """,
        {"GET /a": 20, "GET /b": 30, "GET /c": 40},
    ),
    case(
        "aliases",
        """
          x-fast: &fast 10ms
          x-slow: &slow {timeout: 2s, retry: true}
          x-unused: &unused {idle: 1s}
          routes:
        -   GET /a: *slow  # one
        +   GET /a: {<<: *slow, timeout: 20ms}  # one
        -   GET /b: *fast  # two
        +   GET /b: 30ms  # two
            GET /c: *slow
        -   GET /d: &alone 5s
        +   GET /d: &alone 40ms
            GET /e:
              <<: *slow
        +     timeout: 50ms
        """,
        {"GET /a": 20, "GET /b": 30, "GET /d": 40, "GET /e": 50},
    ),
    case(
        "anchors that others use",
        """
          routes:
        -   GET /a: &usual 1s
        -   GET /b: *usual
        +   GET /a: 20ms
        +   GET /b: &usual 1s
        -   GET /c: &report  # one
        -     timeout: 1m  # two
        +   GET /c:  # one
        +     <<: &report
        +       timeout: 1m
        +     timeout: 30ms  # two
            GET /d: *report
        """,
        {"GET /a": 20, "GET /c": 30},
    ),
    case(
        "routes that two dependencies share",
        """
          x-routes: &routes
            GET /a: 1s
          outbound:
            dependencies:
              east:
                upstream: http://east
        -       routes: *routes
        +       routes:
        +         <<: *routes
        +         GET /a: 20ms
              west: {upstream: "http://west", routes: *routes}
        """,
        {"east>GET /a": 20},
    ),
    case(
        "variables",
        """
          upstream: ${UPSTREAM}
          timeout: ${USUAL:-2s}
          routes:
            GET /a: ${A:-1s}
            GET /b: {retry: true}
        -   GET /c: 1s
        +   GET /c: 40ms
        """,
        {"GET /a": 20, "GET /b": 30, "GET /c": 40},
    ),
    case(
        "no routes yet",
        """
        - routes: {}  # none yet
        + routes:  # none yet
        +   GET /a/{id}: 30s
          outbound:
            dependencies:
              stock:
                upstream: http://stock  # theirs
        +       routes:
        +         GET /b: 25s
          # The end.
        """,
        {"GET /a/{id}": 30_000, "stock>GET /b": 25_000},
        ["GET /a/{id}", "stock>GET /b"],
    ),
    case(
        "a chart's values",
        """
          replicaCount: 010
          banner: |
            # no comment
              a: b
          note: "one
            two # three"
          enabled: no
          nothing:
          sidecar:
            config:
              routes:
        -       GET /a: 1s
        +       GET /a: 20ms
        """,
        {"GET /a": 20},
    ),
]


@pytest.mark.parametrize(("before", "after", "limits", "new"), CASES)
@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip("\n").encode(),
    ],
    ids=["plain", "windows", "utf-16", "old mac", "no last line end"],
)
def test_only_the_limits_change(before, after, limits, new, saved):
    assert edited(saved(before), limits, new) == saved(after)
    assert edited(saved(after), limits, new) == saved(after)


def test_a_long_key_stays_on_its_line():
    before = f"routes:\n  GET /{'long' * 50}: 1s\n  GET /a: 1s\n"
    assert edited(before.encode(), {"GET /a": 20}).decode() == before.replace("/a: 1s", "/a: 20ms")


def test_json_stays_json():
    after = edited(b'{\n  "routes": {\n    "GET /a": "1s",\n    "GET /b": "2s"\n  }\n}\n', {"GET /a": 20})
    assert json.loads(after) == {"routes": {"GET /a": "20ms", "GET /b": "2s"}}


def test_a_route_that_only_the_pods_have_is_left_out_and_counted():
    file, proposal = ConfigFile("orders.yaml", b"routes: {GET /a: 1s}"), proposal_of({"GET /b": 20})
    file.adopt(proposal)
    assert file.with_limits(proposal).data == file.data
    assert proposal.notes == ["Left out: 1 route that orders.yaml has no place for."]


def test_a_file_that_would_grow_too_large_is_refused():
    with pytest.raises(ConfigError, match="larger than 1 MiB"):
        edited(b"routes: {}\n#" + b"." * ((1 << 20) - 20), {"GET /a/b/c/d": 20}, ["GET /a/b/c/d"])


@pytest.mark.parametrize("seed", range(60))
def test_any_layout_keeps_its_comments_and_gets_the_limits(seed):
    chance, anchors = random.Random(seed), []
    step = " " * chance.randint(1, 4)

    def route(number, indent):
        note, inner = f"  # note {number}", indent + step
        forms = ["9s" + note, "{timeout: 9s, retry: true}" + note, f"{note}\n{inner}idle: 1s", '"9s"']
        forms += [f"\n{inner}retry: {{tries: 2,\n{inner} statuses: [503]}}\n{inner}timeout: 9s{note}"]
        value = chance.choice(forms + [f"*{name}{note}" for name in anchors])
        if not value.startswith("*") and chance.random() < 0.3:
            anchors.append(f"a{number}")
            value = f"&a{number} {value}"
        above = chance.choice(["", "\n", f"{indent}# above {number}\n", f"# at the edge {number}\n"])
        return f"{above}{indent}GET /r{number}: {value}\n"

    text = "routes:\n" + "".join(route(number, step) for number in range(6))
    text += f"outbound:\n{step}dependencies:\n{step * 2}stock:\n{step * 3}upstream: http://stock\n"
    text += f"{step * 3}routes:\n" + "".join(route(number, step * 4) for number in range(6, 12))
    keys = [f"{'stock>' * (number >= 6)}GET /r{number}" for number in range(12)]
    limits = {key: chance.randint(20, 900) for key in chance.sample(keys, chance.randint(1, 12))}
    after = edited(text.encode(), limits).decode()

    def limits_in(text):
        inbound, stock, _ = ConfigFile("orders.yaml", text.encode()).traced.settings.clusters
        return {
            prefix + route.key: round(route.policy.timeout_s * 1000)
            for prefix, cluster in (("", inbound), ("stock>", stock))
            for route in cluster.routes.routes[:-1]
        }

    assert limits_in(after) == limits_in(text) | limits
    assert re.findall("#.*", after) == re.findall("#.*", text)
    assert all(f"&{name}" in after for name in anchors)


def nested(texts, limits):
    files = [ConfigFile(f"{name}.yaml", text.encode()) for name, text in texts.items()]
    proposals = [proposal_of(limits[file.service], file.service) for file in files]
    for file, proposal in zip(files, proposals, strict=True):
        file.adopt(proposal)
    nest(proposals)
    return [file.with_limits(proposal) for file, proposal in zip(files, proposals, strict=True)]


def service(name, routes, calls):
    dependencies = {other: {"upstream": f"http://{other}", "routes": own} for other, own in calls.items()}
    return yaml.safe_dump({"service": name, "routes": routes, "outbound": {"dependencies": dependencies}})


def test_a_chain_that_measures_alike_grows_outwards():
    texts = {
        "edge": service("edge", {"GET /a": "9s", "GET /quick": "9s"}, {"orders": {"GET /a": "9s"}}),
        "orders": service("orders", {"GET /a": "9s"}, {"stock": {"GET /a": "9s"}}),
        "stock": service("stock", {"GET /a": "9s"}, {}),
    }
    limits = {
        "edge": {"GET /a": 160, "GET /quick": 20, "orders>GET /a": 160},
        "orders": {"GET /a": 160, "stock>GET /a": 160},
        "stock": {"GET /a": 160},
    }
    found = [sorted(re.findall(r": ([0-9]+)ms", file.text), key=int) for file in nested(texts, limits)]
    assert found == [["20", "220", "250"], ["180", "200"], ["160"]]


@pytest.mark.parametrize("seed", range(60))
def test_whatever_calls_what_no_finding_is_left(seed):
    chance, names = random.Random(seed), ["a", "b", "c", "d"]
    keys = ["GET /x", "/x", "GET /x/{id}", "/x/*", "POST /y", "/*"]

    def routes():
        return {key: f"{chance.choice([30, 200, 5000])}ms" for key in chance.sample(keys, 3)}

    texts, limits = {}, {}
    for name in names:
        own, calls = routes(), {other: routes() for other in chance.sample(names, 2)}
        texts[name] = service(name, own, calls)
        every = [*own, *(f"{other}>{key}" for other in calls for key in calls[other])]
        limits[name] = {key: chance.choice([10, 150, 160, 900]) for key in chance.sample(every, 7)}
    configs = [file.traced for file in nested(texts, limits)]
    kinds = {remark.kind for config in configs for remark in remarks_on(config, configs)}
    assert not kinds & {"limit_never_fires", "within_margin"}
