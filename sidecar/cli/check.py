"""`sidecar check`: judges files as `run` would in this environment, and then against each other."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from time import time
from typing import NamedTuple

from msgspec import Struct

from sidecar.advice.nesting import owners_of, remarks_on
from sidecar.advice.remark import FINDING, Remark
from sidecar.advice.tree import text_of
from sidecar.cli.console import (
    BOLD,
    DIM,
    GREEN,
    RED,
    STDIN,
    YELLOW,
    name_of,
    paint,
    printable,
    read_input,
    show,
    show_json,
)
from sidecar.cli.main import EXIT_FAILURE, EXIT_USAGE
from sidecar.config.certificates import untimely
from sidecar.config.document import compose_all
from sidecar.config.errors import ConfigError, Mistakes, closest
from sidecar.config.files import MOST_FILE_BYTES
from sidecar.config.origins import Traced
from sidecar.config.plain import plain
from sidecar.config.settings import NOWHERE
from sidecar.config.source import Source
from sidecar.core.durations import format_duration
from sidecar.core.routing.policy import NO_HEDGE, Policy
from sidecar.kubernetes.bypass import Surroundings
from sidecar.kubernetes.manifest import configs_in, is_manifest
from sidecar.kubernetes.objects import CONFIG_KEY
from sidecar.kubernetes.stream import objects_in


class _Report(Struct, kw_only=True):
    name: str
    service: str | None = None
    errors: list[str] = []
    findings: list[Remark] = []
    advice: list[Remark] = []
    unchecked: list[str] = []


class _Found(NamedTuple):
    name: str
    source: Source
    data: bytes
    around: Surroundings | None = None
    pod: tuple[str, str] = ("", "")


def execute(arguments: Namespace) -> int:
    loaded: list[tuple[_Report, Traced | None]] = []
    for name in dict.fromkeys(map(name_of, arguments.files)):
        try:
            loaded += [_load(found) for found in _sources_in(name, vars(arguments))]
        except ConfigError as error:
            loaded.append((_Report(name=name, errors=error.lines), None))
    configs = [config for _, config in loaded if config]
    for report, config in loaded:
        if config:
            for remark in remarks_on(config, configs):
                (report.findings if remark.level == FINDING else report.advice).append(remark)
            report.unchecked += _unchecked(config, configs)

    reports = [report for report, _ in loaded]
    errors = [line for report in reports for line in report.errors]
    findings = [remark for report in reports for remark in report.findings]
    advice = [remark for report in reports for remark in report.advice]
    if arguments.json:
        show_json(
            {
                "ok": not (errors or findings),
                "errors": errors,
                "findings": findings,
                "advice": advice,
                "configs": [
                    {"name": r.name, "service": r.service, "valid": not r.errors, "unchecked": r.unchecked}
                    for r in reports
                ],
            }
        )
    else:
        show(
            line for report, config in loaded if config for line in _summary(report, config, arguments.quiet)
        )
        show(
            line for remark in [*advice, *findings] for line in describe_remark(remark)
        )  # the worst is read last
        if errors:
            print("\n".join(errors), file=sys.stderr)
    return EXIT_USAGE if errors else EXIT_FAILURE if findings else 0


def _sources_in(name: str, flags: Mapping[str, str | None]) -> list[_Found]:
    data = read_input(name)
    documents = compose_all(data, Mistakes(name))
    if name == STDIN and not documents:
        raise ConfigError([f"{name}: it is empty: did the command before the pipe fail?"])
    if not is_manifest(documents):
        if len(data) > MOST_FILE_BYTES:
            raise ConfigError([f"{name}: cannot read the file: it is larger than 1 MiB"])
        return [_Found(name, Source(name, os.environ, flags), data)]
    objects = [
        each for node in documents if _may_surround(node) for each in objects_in(plain(node, Mistakes(name)))
    ]
    sources, around = [], Surroundings(name, objects)
    for found in configs_in(objects, os.environ):
        label = f"{name}[{printable(found.name)}]"
        source = Source(label, found.environ, {**flags, **found.flags}, here=False)
        sources.append(_Found(label, source, found.text.encode(), around, found.pod))
    if not sources:
        raise ConfigError(
            [f"{name}: no ConfigMap in this manifest has a sidecar's config, such as `{CONFIG_KEY}`"]
        )
    return sources


def _may_surround(document: object) -> bool:
    """Definitions are most of some manifests, and say nothing of traffic."""
    return text_of(document, "kind") != "CustomResourceDefinition"


def _load(found: _Found) -> tuple[_Report, Traced | None]:
    try:
        config = found.source.trace(found.data)
    except ConfigError as error:
        return _Report(name=found.name, errors=error.lines), None
    report = _Report(name=found.name, service=config.settings.service, errors=list(_untimely(config)))
    if found.around is not None:
        report.advice += found.around.remarks_on(config, found.pod)
        report.unchecked += found.around.unchecked(config, found.pod)
    return report, config


def _untimely(config: Traced) -> Iterator[str]:
    """`run` starts with such a certificate, but every handshake that needs it fails."""
    for place, pair in config.settings.pairs.items():
        if why := untimely(pair, time()):
            key = (*place, "cert_file")
            yield f"{config.at(key).place}: {' > '.join(key)}: {why}"


def _unchecked(config: Traced, configs: list[Traced]) -> Iterator[str]:
    """So that silence is not taken for approval."""
    for path, variable in config.unknown.items():
        yield f"{' > '.join(path)}: the manifest does not show the value of {variable}"
    outbound = config.settings.outbound
    services = [other.settings.service for other in configs if other is not config]
    for name, cluster in outbound.dependencies.items() if outbound else ():
        if cluster.routes.routes[:-1] and not owners_of(name, configs):
            close = f" (is it {service}?)" if (service := closest(name, services)) else ""
            yield f"the calls to {name}: no config given has `service: {name}`{close}"


def _summary(report: _Report, config: Traced, quiet: bool) -> Iterator[str]:
    count, kind = (len(report.errors), "error") if report.errors else (len(report.findings), "finding")
    verdict = paint(f"{count} {kind}{'s' * (count > 1)}", RED) if count else paint("ok", GREEN)
    yield f"{paint(report.name, BOLD)}: {verdict}"
    for cluster in () if quiet else config.settings.clusters:
        *routes, default = cluster.routes.routes
        endpoint = cluster.upstream.endpoint
        at = f" at {endpoint}" if endpoint != NOWHERE else ""
        at += f" through {cluster.upstream.proxy}" if cluster.upstream.proxy else ""
        places = {
            f"{cluster.concurrency} at once": cluster.concurrency > 0,
            f"fair by {cluster.fair_by}": cluster.fair_by,
        }
        yield f"  {cluster.direction}: {cluster.name}{at}{_in_brackets(places)}"
        if tls := cluster.listen_tls:
            yield paint(f"  callers use TLS{' and present a certificate' * bool(tls.client_ca_pem)}", DIM)
        for route in [*sorted(routes, key=lambda route: route.key), default]:
            origin = config.origin_of(cluster, route, "timeout") if config.unknown else None
            limit = "?" if origin and not origin.known else format_duration(route.policy.timeout_s)
            yield f"  {limit:>7}  {route.key or 'any other request'}{_aside(route.policy)}"
    yield from (paint(f"  not checked: {printable(line)}", DIM) for line in report.unchecked)


def _aside(policy: Policy) -> str:
    said = {
        "observed": policy.observe,
        f"{policy.route_concurrency} at once": policy.route_concurrency,
        f"{policy.priority} priority": policy.priority != Policy().priority,
        "retried": policy.retry,
        "hedged": policy.hedge_s != NO_HEDGE,
    }
    return _in_brackets(said)


def _in_brackets(said: Mapping[str, object]) -> str:
    text = ", ".join(words for words, applies in said.items() if applies)
    return paint(f"  ({text})", DIM) if text else ""


def describe_remark(remark: Remark) -> Iterator[str]:
    level = paint(remark.level, RED if remark.level == FINDING else YELLOW)
    yield ""
    yield f"{paint(remark.place, BOLD)}: {level}: {printable(remark.message)}"
    yield f"  {paint(remark.other_place, BOLD)}: {printable(remark.other_message)}"
    yield f"  {paint('fix', GREEN)}: {remark.fix}"
