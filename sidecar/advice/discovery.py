"""Proposes routes and dependencies for the traffic that has none.

The sidecar has masked what looks like an id. Here a segment also counts as one if it has many siblings.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from sidecar.advice.fleet import Routes
from sidecar.advice.nesting import reached_by_calls
from sidecar.advice.suggestion import DISCOVERED, Proposal, Suggestion, by_upstream, counted
from sidecar.config.settings import OTHER
from sidecar.config.values import LONGEST_NAME, read_endpoint
from sidecar.core.lifecycle.cluster_info import OUTBOUND
from sidecar.core.stats.status import UnroutedKind
from sidecar.core.stats.unrouted import ID

MOST_HOSTS = 100
RARE = 2  # times seen
SOME, MANY, VERY_MANY = 10, 30, 100  # siblings

_BEFORE_NAMES = re.compile(r"|api|rest|v[0-9]\w*", re.IGNORECASE)
_TLS_PORTS = ("443", "8443")

_Path = tuple[str, ...]


def _varying(parent: str, counts: Counter[str]) -> set[str]:
    """Which of these sibling segments are values. The top of an API has many names, and they stay."""
    rare = {segment for segment, count in counts.items() if count <= RARE}
    if _BEFORE_NAMES.fullmatch(parent):
        return rare if len(rare) >= VERY_MANY else set()
    is_open = len(counts) >= MANY or (len(counts) >= SOME and 2 * len(rare) >= len(counts))
    return set(counts) if is_open else set()


def _templates(paths: list[tuple[_Path, UnroutedKind]], above: _Path) -> Iterator[tuple[_Path, UnroutedKind]]:
    """All of them have `above` as their template so far."""
    depth, counts = len(above), Counter[str]()
    below: dict[str, list[tuple[_Path, UnroutedKind]]] = {}
    for path, kind in paths:
        if len(path) == depth:
            yield above, kind
        elif path[depth] not in (ID, "*"):
            counts[path[depth]] += kind.seen
    varying = _varying(above[-1] if above else "", counts)
    for path, kind in paths:
        if len(path) > depth:
            below.setdefault(ID if path[depth] in varying else path[depth], []).append((path, kind))
    for segment, deeper in below.items():
        yield from _templates(deeper, (*above, segment))


def _routes(default: Suggestion, kinds: Sequence[UnroutedKind]) -> Iterator[Suggestion]:
    """Each keeps the limit that its requests have today, so that listing it changes nothing for them."""
    paths = [(tuple(filter(None, each.path.split("/"))), each) for each in kinds if each.path]
    rpcs = [(path, kind) for path, kind in paths if kind.is_rpc]
    seen, streams = Counter[str](), set[str]()
    for path, kind in [*rpcs, *_templates([each for each in paths if not each[1].is_rpc], ())]:
        key = f"{'GET' if kind.method == 'HEAD' else kind.method} /{'/'.join(path)}"
        seen[key] += kind.seen
        streams.update([key] * kind.is_rpc)
    for key, count in sorted(seen.items()):
        advice = "; remove `stream` if it is unary" * (key in streams)
        yield replace(
            default,
            route=key,
            key=key,
            comment=f"new: seen at least {counted(count, 'time')}, and not yet measured{advice}",
            other_keys={"stream": True} if key in streams else {},
            address=None,
        )


def _without_harm(new: list[Suggestion], listed: list[Suggestion], notes: list[str]) -> Iterator[Suggestion]:
    """A route must not take requests from one that is listed, as `GET /report` would from `/report?full`."""
    patterns = {each.pattern for each in listed}
    new = [each for each in new if each.pattern not in patterns]
    both, unharmed = Routes([*listed, *new]), {each.key: each for each in new}
    for route, reached in reached_by_calls(both.table, Routes(listed).table).items() if new else ():
        if route.key in unharmed and (taken := next((each.key for each in reached if each.key), None)):
            notes.append(f"{route.key} is not proposed, because it would take requests from {taken}.")
            del unharmed[route.key]
    return iter(unharmed.values())


def _unmeasured(default: Suggestion) -> Suggestion:
    return Suggestion(
        direction=default.direction,
        upstream=default.upstream,
        route=default.route,
        key=None,
        verdict=DISCOVERED,
        current_ms=default.current_ms,
        margin_ms=default.margin_ms,
    )


def _dependencies(
    proposal: Proposal, other: Suggestion, kinds: Sequence[UnroutedKind]
) -> Iterator[Suggestion]:
    by_address: dict[str, list[UnroutedKind]] = {}
    for kind in kinds:
        with suppress(ValueError):  # no config could name it
            read_endpoint(kind.address)
            by_address.setdefault(kind.address.partition("://")[2], []).append(kind)
    calls = Counter({address: sum(each.seen for each in own) for address, own in by_address.items()})
    if len(calls) > MOST_HOSTS:
        proposal.notes.append(f"Of {len(calls):,} hosts, the {MOST_HOSTS} most called are proposed.")
    taken = Counter(address.rpartition(":")[0] for address in calls)
    taken.update({OTHER, *(each.upstream.lower() for each in proposal.routes if each.direction == OUTBOUND)})
    for address, count in calls.most_common(MOST_HOSTS):
        (host, _, port), own = address.rpartition(":"), by_address[address]
        is_tunnel = any(each.method == "CONNECT" for each in own)
        is_secure = any(each.address.startswith("https:") for each in own) or (
            is_tunnel and port in _TLS_PORTS
        )
        # A dependency's name also takes the calls to that host's port 80, which may be another service.
        is_plain_name = taken[host] == 1 and re.fullmatch(r"(?!localhost$).*[a-z][^]]*", host)
        comment = f"new: called at least {counted(count, 'time')}"
        if is_tunnel:
            comment += ", through tunnels, inside which no limit applies: call it as http://"
        dependency = replace(
            _unmeasured(other),
            upstream=(host if is_plain_name else f"{host.strip('[]')}-{port}")[-LONGEST_NAME:],
            address=f"https://{address}".removesuffix(":443")
            if is_secure
            else f"http://{address}".removesuffix(":80"),
            comment=comment,
        )
        yield from (dependency, *_routes(dependency, own))


def discover(proposal: Proposal, kinds: Sequence[UnroutedKind]) -> None:
    """`kinds` are those of all the service's pods."""
    grouped: dict[tuple[str, str], list[UnroutedKind]] = {}
    for kind in kinds:
        grouped.setdefault((kind.direction, kind.upstream), []).append(kind)
    found: list[Suggestion] = []
    for listed in by_upstream(proposal.routes).values():
        default = next(each for each in listed if each.is_default)
        own = grouped.get((default.direction, default.upstream), [])
        if (default.direction, default.upstream) == (OUTBOUND, OTHER):
            found += _dependencies(proposal, default, own)
        else:
            found += _without_harm(list(_routes(_unmeasured(default), own)), listed, proposal.notes)
    proposal.routes += found
    if found:
        proposal.notes.append(
            "New routes keep the limit that their requests have today. "
            "Run this again once they have had traffic."
        )
    elif kinds:
        proposal.notes.append("Some requests matched no route, but none of them gave a route to propose.")
    else:
        proposal.notes.append("No request that matched no route was seen.")
