"""From policy keys and `routes` to a route table. The nearest key wins."""

from dataclasses import replace
from math import inf

from sidecar.config.errors import KeyPath, Mistakes
from sidecar.config.schema import CapKeys, PolicyKeys, RetryKeys, RouteKeys, Routes, given
from sidecar.config.values import read_header_name
from sidecar.core.durations import LEAST_MARGIN_S
from sidecar.core.message.deadline_headers import X_DEADLINE_MS
from sidecar.core.routing.keys import Pattern, parse_key
from sidecar.core.routing.policy import Policy, Retry, StreamMode
from sidecar.core.routing.server_cap import ServerCap
from sidecar.core.routing.table import DEFAULT_LABEL, Route, RouteTable

_LIMITS = ("timeout", "upload", "stream", "idle")


def refine(policy: Policy, keys: PolicyKeys, path: KeyPath, mistakes: Mistakes) -> Policy:
    changes = given(keys, Policy.__dataclass_fields__)
    if isinstance(keys.stream, float):
        changes |= {"stream": StreamMode.ALWAYS, "stream_s": keys.stream}
    elif keys.stream is not None:
        changes |= {"stream": StreamMode(keys.stream), "stream_s": inf}
    if keys.margin_s is not None:
        changes["margin_s"] = max(keys.margin_s, LEAST_MARGIN_S)
    if keys.grace_s is not None:
        changes["sets_grace"] = True
    if keys.mode is not None:
        changes["observe"] = keys.mode == "observe"
    if keys.detached_s is not None:
        changes["detached_s"] = keys.detached_s or None
    if keys.retry is not None:
        changes["retry"] = _build_retry(keys.retry, policy.retry or Retry())
    if keys.server_cap is not None:
        changes["server_cap"] = _build_cap(keys.server_cap, (*path, "server_cap"), mistakes)
    if isinstance(keys, RouteKeys):
        changes |= {f"{limit}_source": "route" for limit in _LIMITS if changes.get(f"{limit}_s", inf) != inf}
    if isinstance(keys, RouteKeys) and keys.concurrency is not None:
        changes["route_concurrency"] = keys.concurrency
    refined = replace(policy, **changes)
    if _cap_has_no_end(refined) and not _cap_has_no_end(policy):
        key = next(key for key in ("stream", "server_cap", "detached") if (*path, key) in mistakes.places)
        mistakes.add(
            (*path, key),
            "with `stream: true` there is no end to derive the cap from: "
            "write how long the body may last, like `stream: 60m`, or `server_cap: none`",
        )
    return refined


def _cap_has_no_end(policy: Policy) -> bool:
    endless = policy.stream is StreamMode.ALWAYS and policy.stream_s == inf and not policy.detached_s
    return endless and policy.server_cap is not None and policy.server_cap.is_derived


def _build_retry(keys: bool | RetryKeys, outer: Retry) -> Retry | None:
    if isinstance(keys, bool):
        return outer if keys else None
    statuses = outer.statuses if keys.statuses is None else keys.statuses
    return Retry(
        keys.tries or outer.tries, tuple(sorted({*filter(None, statuses)}))
    )  # None is a noted mistake


def _build_cap(keys: str | CapKeys, path: KeyPath, mistakes: Mistakes) -> ServerCap | None:
    if isinstance(keys, str):
        return ServerCap.of(keys, {}, {}) if keys else None
    headers = {name: value or "" for name, value in (keys.headers or {}).items()}  # None is a noted mistake
    for name in headers:
        try:
            if read_header_name(name).lower().encode() == X_DEADLINE_MS.name.lower():
                raise ValueError(
                    "the sidecar already sends that one: write the name of the server's own header"
                )
        except ValueError as error:
            mistakes.add((*path, "headers", name), str(error))
    return ServerCap.of(keys.preset, keys.query or {}, headers)


def build_routes(entries: Routes | None, default: Policy, place: KeyPath, mistakes: Mistakes) -> RouteTable:
    routes: dict[Pattern, Route] = {}
    policies: dict[Policy, Policy] = {}  # one object for equal policies: it stays in the CPU's cache
    for key, value in (entries or {}).items():
        path = (*place, "routes", key)
        keys = value if isinstance(value, RouteKeys) else RouteKeys(timeout_s=value)
        if keys.name == DEFAULT_LABEL:
            mistakes.add((*path, "name"), "that is the label of requests with no route: write another")
        try:
            pattern = parse_key(key)
        except ValueError as error:
            misplaced = key in RouteKeys.__struct_encode_fields__
            mistakes.add(
                path, "this is a route's key: indent it under its route" if misplaced else str(error)
            )
            continue
        if pattern in routes:
            mistakes.add(path, f"this means the same as {routes[pattern].key}: keep one")
        tidy_key = " ".join(key.split())
        policy = refine(default, keys, path, mistakes)
        routes[pattern] = Route(keys.name or tidy_key, policies.setdefault(policy, policy), tidy_key)
    return RouteTable(routes.items(), default)
