"""The reference says what the code does, no more and no less."""

import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sidecar.config.schema import json_schema
from sidecar.core.failure.causes import Cause
from tests.support.frames import Peer
from tests.support.wire import request

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SECTIONS = {"top": None, "outbound": "OutboundKeys", "dependency": "DependencyKeys", "route": "RouteKeys"}


def rows(page, *heading):
    """Of every table whose heading begins with these cells, without backticks."""
    for table in re.findall(r"(?m)(?:^\|.*\n)+", (ROOT / "docs" / page).read_text()):
        first, _, *others = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.replace("`", "").splitlines()
        )
        yield from others if tuple(first[: len(heading)]) == heading else ()


def keys_of(section):
    schema = json_schema()
    for key, value in (schema["$defs"][section] if section else schema)["properties"].items():
        inner = set(re.findall(r"\$defs/(\w+Keys)", str(value))) - set(SECTIONS.values())
        yield from (f"{key}.{nested}" for name in inner for nested in keys_of(name))
        if not inner or key in ("server_cap", "retry", "tracing"):  # which may also be one word
            yield key


def test_every_key_has_one_entry_for_each_place():
    listed = [
        (key, place)
        for key, places, _, _ in rows("configuration.md", "Key", "Where")
        for place in (SECTIONS if places == "anywhere" else places.split(", "))
    ]
    assert sorted(listed) == sorted((key, place) for place, name in SECTIONS.items() for key in keys_of(name))


def test_every_cause_has_its_entry():
    listed = [(cause, int(status), error) for cause, status, error, _ in rows("deadlines.md", "cause")]
    assert sorted(listed) == sorted((cause.label, cause.status, cause.proxy_error) for cause in Cause)


def test_every_metric_has_its_entry(start, service, secret):
    sidecar = start("timeout: 1s\nconcurrency: 1\noutbound: {listen: 0}")
    sidecar.call(f"GET {service.url}/", "X-Deadline-Ms: 0").read_message()
    sidecar.ask("GET /", "X-Deadline-Ms: soon")
    caller = Peer.client(sidecar.connect())
    caller.call(fields={"grpc-timeout": "soon"})
    upstream = Peer.server(service.accept())
    caller.read_message()
    assert sidecar.ask().json["cause"] == "shed"
    upstream.fields(upstream.read_message().stream, {":status": "200", "grpc-status": "0"}, True)
    sidecar.event("late_reply")

    calls = f"outbound: {{listen: 0, dependencies: {{a: {{upstream: 'https://a', tls: {{{secret.keys}}}}}}}}}"
    sidecar.config.write_text(f"upstream: {service.url}\nretry: true\nhedge: 1ms\n{calls}")
    sidecar.event("config_reloaded")
    caller = sidecar.send(request())
    for wire in [service.take(), service.take()]:  # a try and its hedge
        wire.abort()
    service.take().abort()
    assert caller.read_message().json["tries"] == 3

    served = {}
    for family in text_string_to_metric_families(sidecar.admin("/metrics").body.decode()):
        if family.name.startswith("sidecar_"):
            name = family.name.removeprefix("sidecar_") + "_total" * (family.type == "counter")
            served[name] = (
                family.type,
                {label for sample in family.samples for label in sample.labels} - {"le"},
            )
    common = {"More labels": {"direction", "upstream", "route"}, "Labels": set()}
    assert served == {
        name: (kind, always | set(re.findall(r"\w+", labels)))
        for column, always in common.items()
        for name, kind, labels, _ in rows("operations.md", "Metric", "Type", column)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                file
            )
