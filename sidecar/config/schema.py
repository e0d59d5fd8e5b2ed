"""The config file's keys: the one source for validation and for the JSON Schema.

None means that a key was not given. The defaults are in `core.routing.policy` and `config.settings`.
"""

from collections.abc import Callable, Container
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct

from sidecar.config import values
from sidecar.config.written import policy_keys
from sidecar.core.durations import parse_duration
from sidecar.core.network import Address, Endpoint
from sidecar.core.routing.policy import PRIORITIES, Policy
from sidecar.core.routing.server_cap import PRESETS

EXTENSION_PREFIX = "x-"  # top-level keys that only hold anchors
_FORMS = "forms"


def _value(read: Callable[[str], object], *forms: dict[str, Any]) -> Meta:
    """A single value: its reader, and the forms that it may take in JSON Schema's words."""
    variable = {"type": "string", "pattern": r"\$\{"}
    return Meta(extra={"read": read}, extra_json_schema={_FORMS: [*forms, variable]})


def _count(least: int, most: int) -> Meta:
    return _value(values.whole_number(least, most), {"type": "integer", "minimum": least, "maximum": most})


def _choice(*choices: str) -> Meta:
    return _value(values.one_of(*choices), {"enum": list(choices)})


def _doc(description: str) -> Meta:
    return Meta(description=description)


_TEXT = {"type": "string", "minLength": 1}
_DURATION = {"type": "string", "pattern": r"^\s*([0-9.]+\s*[A-Za-z]+\s*)+$"}

Duration = Annotated[float, _value(parse_duration, _DURATION)]
Limit = Annotated[float, _value(values.read_limit, _DURATION)]
Flag = Annotated[bool, _value(values.read_boolean, {"type": "boolean"})]
Name = Annotated[str, _value(values.read_name, _TEXT)]
HeaderName = Annotated[str, _value(values.read_header_name, _TEXT)]
Listen = Annotated[
    Address, _value(values.read_listen, {"type": "integer", "minimum": 0, "maximum": 65535}, _TEXT)
]
Url = Annotated[Endpoint, _value(values.read_endpoint, {"type": "string", "pattern": "^(https?://|unix:/)"})]
ProxyUrl = Annotated[str, _value(values.read_proxy_url, _TEXT, {"enum": ["", False]})]
Alpn = Annotated[str, _choice("http/1.1", "h2")]
Host = Annotated[str, _value(values.read_host, _TEXT)]
FilePath = Annotated[str, _value(values.read_path, _TEXT)]
Size = Annotated[int, _value(values.read_head_size, {"type": "integer", "minimum": 1024}, _TEXT)]
MemorySize = Annotated[int, _value(values.read_memory, {"type": "integer", "minimum": 64 << 20}, _TEXT)]
Count = Annotated[int, _count(0, 10_000_000)]
Connections = Annotated[int, _count(1, 10_000_000)]
Mode = Annotated[str, _choice("enforce", "observe")]
ConnectFrom = Annotated[str, _choice("auto", "loopback")]
Origin = Annotated[str, _value(values.read_origin, _TEXT)]
Unit = Annotated[str, _choice("ms", "s")]
Alias = Annotated[Address, _value(values.read_alias, _TEXT)]
LinkBy = Annotated[str, _choice("request_id", "trace_id")]
Detached = Annotated[float, _value(values.read_detached, _DURATION, {"enum": ["none", False]})]
Preset = Annotated[str, _choice(*PRESETS)]
PresetOrNone = Annotated[str, _value(values.read_preset, {"enum": [*PRESETS, "none", False]})]
CapValue = Annotated[str, _value(values.read_cap_value, {"type": ["string", "number", "boolean"]})]
Streaming = Annotated[str | float, _value(values.read_stream, {"enum": ["auto", True, False]}, _DURATION)]
Priority = Annotated[str, _choice(*PRIORITIES)]
_PLACES = {"type": "integer", "minimum": 1, "maximum": values.MOST_CONCURRENCY}
Concurrency = Annotated[int, _value(values.read_concurrency, _PLACES, {"enum": ["auto", "none", False]})]
FairBy = Annotated[str, _value(values.read_fair_by, _TEXT, {"enum": [False]})]
RouteConcurrency = Annotated[int, _value(values.read_route_concurrency, _PLACES, {"enum": ["none", False]})]
RetryFlag = Annotated[bool, _value(values.read_retry, {"enum": [True, False, "none"]})]
Tries = Annotated[int, _count(1, 10)]
Status = Annotated[
    int, _value(values.read_failing_status, {"type": "integer", "minimum": 400, "maximum": 599})
]
Hedge = Annotated[float, _value(values.read_hedge, _DURATION, {"enum": ["auto", "none", True, False]})]
_PERCENTAGE: list[dict[str, Any]] = [{"type": "string", "pattern": r"^[0-9.]+\s*%$"}, {"enum": [0]}]
Share = Annotated[float, _value(values.percentage(values.MOST_RETRY_PERCENT), *_PERCENTAGE)]
Sample = Annotated[float, _value(values.percentage(100), *_PERCENTAGE)]
TracingFlag = Annotated[bool, _value(values.read_tracing, {"enum": [True, False, "none"]})]
CollectorUrl = Annotated[str, _value(values.read_collector_url, {"type": "string", "pattern": "^https?://"})]


def _key_of(attribute: str) -> str:
    """Attributes carry their unit, as in the core. In the file, the value does."""
    return "head_size" if attribute == "head_bytes" else attribute.removesuffix("_s").removesuffix("_bytes")


class Section(Struct, forbid_unknown_fields=True, rename=_key_of):
    pass


class CapKeys(Section):
    preset: Annotated[Preset | None, _doc("The parameters of a known server.")] = None
    query: Annotated[
        dict[str, CapValue | None] | None,
        _doc("Query parameters: literals, {seconds} or {ms}. null leaves one of the preset's out."),
    ] = None
    headers: Annotated[dict[str, CapValue] | None, _doc("Headers: literals, {seconds} or {ms}.")] = None


Cap = PresetOrNone | CapKeys


class RetryKeys(Section):
    tries: Annotated[Tries | None, _doc("The most that the upstream may see, the first included.")] = None
    statuses: Annotated[list[Status] | None, _doc("The replies that are worth another try.")] = None


Retrying = RetryFlag | RetryKeys


class PolicyKeys(Section):
    timeout_s: Annotated[Limit | None, _doc("From the request's first byte to the reply's last.")] = None
    upload_s: Annotated[Limit | None, _doc("For the request's body. timeout starts when it ends.")] = None
    stream: Annotated[Streaming | None, _doc("Whether timeout stops at the reply's head.")] = None
    idle_s: Annotated[Limit | None, _doc("The longest silence on a stream.")] = None
    margin_s: Annotated[Duration | None, _doc("Taken off the forwarded budget.")] = None
    grace_s: Annotated[Duration | None, _doc("How long after a 504 to watch for the late reply.")] = None
    inherit: Annotated[Flag | None, _doc("Whether the caller's header may shorten the limit.")] = None
    idempotent: Annotated[Flag | None, _doc("Whether the request may be repeated.")] = None
    propagate: Annotated[Flag | None, _doc("Whether the deadline binds the calls that it causes.")] = None
    retry: Annotated[Retrying | None, _doc("Whether a failed try is followed by another.")] = None
    hedge_s: Annotated[Hedge | None, _doc("After how long with no reply a second try starts.")] = None
    detached_s: Annotated[Detached | None, _doc("How long the work may outlive its caller.")] = None
    server_cap: Annotated[Cap | None, _doc("Tells the server to stop just after the sidecar does.")] = None
    reveal_calls: Annotated[Flag | None, _doc("Whether replies may name dependencies.")] = None
    mode: Annotated[Mode | None, _doc("observe counts what would time out, and cuts nothing.")] = None


class RouteKeys(PolicyKeys):
    name: Annotated[Name | None, _doc("The route's label, in place of its key.")] = None
    concurrency: Annotated[RouteConcurrency | None, _doc("The most that it may have at the upstream.")] = None
    priority: Annotated[Priority | None, _doc("A lower one waits while it slows a higher one.")] = None


class LimitKeys(Section):
    memory_bytes: Annotated[MemorySize | None, _doc("The most that the whole process may take.")] = None
    head_bytes: Annotated[Size | None, _doc("The largest head of a request or a reply.")] = None
    head_timeout_s: Annotated[Limit | None, _doc("How long a caller may take to send a head.")] = None
    handshake_timeout_s: Annotated[Limit | None, _doc("How long a caller's TLS handshake may take.")] = None
    caller_idle_s: Annotated[Limit | None, _doc("How long a caller's unused connection stays open.")] = None
    connections: Annotated[Connections | None, _doc("The most callers' connections.")] = None
    watches: Annotated[Count | None, _doc("The most requests watched for a late reply.")] = None
    detached: Annotated[Count | None, _doc("The most detached requests that may be running.")] = None
    connection_age_s: Annotated[Limit | None, _doc("The age after which a connection is not reused.")] = None


class DrainKeys(Section):
    delay_s: Annotated[Duration | None, _doc("How long after SIGTERM new connections are accepted.")] = None
    timeout_s: Annotated[Duration | None, _doc("How long requests then have to finish.")] = None


class TracingKeys(Section):
    endpoint: Annotated[CollectorUrl | None, _doc("The collector's port for OTLP over HTTP.")] = None
    sample: Annotated[Sample | None, _doc("Of the requests in no trace, those that begin one.")] = None


class PairKeys(Section):
    cert_file: Annotated[FilePath | None, _doc("The PEM certificate to present, then its chain.")] = None
    key_file: Annotated[FilePath | None, _doc("Its PEM private key, not encrypted.")] = None


class ListenTlsKeys(PairKeys):
    client_ca_file: Annotated[FilePath | None, _doc("Callers need a certificate from one of these.")] = None
    alpn: Annotated[list[Alpn] | None, _doc("The protocols to offer, the preferred one first.")] = None


class TlsKeys(PairKeys):
    ca_file: Annotated[FilePath | None, _doc("PEM authorities to trust, in place of the system's.")] = None
    server_name: Annotated[Host | None, _doc("The name to ask for and verify, if not the URL's.")] = None
    verify: Annotated[Flag | None, _doc("Whether the certificate is checked.")] = None


class OwnHeader(Section):
    name: Annotated[HeaderName | None, _doc("The header's name.")] = None
    unit: Annotated[Unit | None, _doc("What its number counts.")] = None


Headers = list[HeaderName | OwnHeader]
Routes = dict[str, Limit | RouteKeys]


class HeaderKeys(Section):
    read: Annotated[Headers | None, _doc("The headers that may shorten a limit.")] = None
    write: Annotated[Headers | None, _doc("The headers that the upstream always gets.")] = None


class ReachKeys(PolicyKeys):
    """What every way through the sidecar has."""

    connect_s: Annotated[Limit | None, _doc("How long a connection to the upstream may take.")] = None
    keepalive_s: Annotated[Duration | None, _doc("The idle life of a pooled connection.")] = None
    concurrency: Annotated[Concurrency | None, _doc("How many requests the upstream has at once.")] = None
    retry_budget: Annotated[Share | None, _doc("What retries and hedges may add to its requests.")] = None
    deadline_headers: Annotated[HeaderKeys | None, _doc("The headers that carry a budget.")] = None


class UpstreamKeys(ReachKeys):
    upstream: Annotated[Url | None, _doc("http://host:port, https://host:port or unix:/path.")] = None
    routes: Annotated[Routes | None, _doc("From `[METHOD ]/path` to a limit, or to policy keys.")] = None
    fair_by: Annotated[FairBy | None, _doc("A header whose values share the places equally.")] = None
    tls: Annotated[TlsKeys | None, _doc("For an https upstream.")] = None


class DependencyKeys(UpstreamKeys):
    """Something that the service calls."""

    listen: Annotated[Listen | None, _doc("A port of its own, for clients that ignore http_proxy.")] = None
    hosts: Annotated[list[Alias] | None, _doc("More names by which the service calls it.")] = None
    keep_host: Annotated[Flag | None, _doc("Whether it gets the client's own Host.")] = None
    proxy: Annotated[ProxyUrl | None, _doc("The HTTP proxy to go through. none goes direct.")] = None


class OutboundKeys(ReachKeys):
    """The calls that the service makes."""

    listen: Annotated[Listen | None, _doc("Where the service's http_proxy points.")] = None
    proxy: Annotated[ProxyUrl | None, _doc("The HTTP proxy that calls go through.")] = None
    link_by: Annotated[list[LinkBy] | None, _doc("Ids that tie a call to its parent, beside baggage.")] = None
    dependencies: Annotated[dict[str, DependencyKeys] | None, _doc("By name.")] = None


class File(UpstreamKeys):
    """The config of deadline-sidecar."""

    service: Annotated[Name | None, _doc("The name in errors, logs and metrics.")] = None
    listen: Annotated[Listen | None, _doc("Where callers connect.")] = None
    listen_tls: Annotated[ListenTlsKeys | None, _doc("Makes callers connect with TLS.")] = None
    admin: Annotated[Listen | None, _doc("Where probes and metrics are served.")] = None
    connect_from: Annotated[ConnectFrom | None, _doc("loopback makes every caller look local.")] = None
    cors_origins: Annotated[list[Origin] | None, _doc("Whose pages may read the sidecar's replies.")] = None
    outbound: Annotated[OutboundKeys | None, _doc("The calls that the service makes.")] = None
    limits: Annotated[LimitKeys | None, _doc("What protects the sidecar itself.")] = None
    drain: Annotated[DrainKeys | None, _doc("What follows SIGTERM.")] = None
    access_log: Annotated[Flag | None, _doc("Whether every request is logged.")] = None
    tracing: Annotated[TracingFlag | TracingKeys | None, _doc("Whether spans are exported, and where.")] = (
        None
    )


def given(section: Section | None, among: Container[str] | None = None) -> dict[str, Any]:
    """The keys that were given, by attribute."""
    keys = {} if section is None else msgspec.structs.asdict(section)
    wanted = keys if among is None else among
    return {name: value for name, value in keys.items() if value is not None and name in wanted}


def _as_written(node: Any) -> Any:
    """msgspec describes what a value is read into. The file holds the forms that `_value` lists."""
    if isinstance(node, list):
        return [_as_written(item) for item in node]
    if not isinstance(node, dict):
        return node
    if _FORMS in node:
        return {"anyOf": node[_FORMS]}
    # An editor would offer a default of null as the value to write.
    written = {key: _as_written(value) for key, value in node.items() if (key, value) != ("default", None)}
    if entry := written.get("additionalProperties"):  # `null` takes an entry out of a map
        forms = [form for form in entry.get("anyOf", [entry]) if form != {"type": "null"}]
        written["additionalProperties"] = {"anyOf": [*forms, {"type": "null"}]}
    if "anyOf" in written:
        written["anyOf"] = [form for each in written["anyOf"] for form in each.get("anyOf", [each])]
    return written


def json_schema() -> dict[str, Any]:
    definitions = msgspec.json.schema(File)["$defs"]
    for read_into, meta in map(get_args, (Listen, Url)):  # msgspec drops a struct's Meta
        definitions[read_into.__name__] = meta.extra_json_schema
    definitions = _as_written(definitions)
    for key, default in policy_keys(Policy()).items():  # further in, a key's default is what stands outside
        if default is not None:
            definitions[File.__name__]["properties"][key]["default"] = default
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **definitions.pop(File.__name__),
        "title": "deadline-sidecar",
        "patternProperties": {f"^{EXTENSION_PREFIX}": True},
        "$defs": definitions,
    }
