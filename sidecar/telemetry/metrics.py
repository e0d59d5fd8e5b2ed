"""Turns the core's plain numbers into Prometheus's text, in pieces small enough not to delay a deadline."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

from msgspec import Struct
from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.process_collector import ProcessCollector
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sidecar import __version__
from sidecar.core.lifecycle.cluster_info import OUTBOUND, ClusterInfo
from sidecar.core.lifecycle.stats_registry import StatsRegistry
from sidecar.core.network import KeyPair
from sidecar.core.stats.counts import Histogram, RouteCounts

SAMPLES_IN_A_PIECE = 40  # about a third of a millisecond

_Subject = TypeVar("_Subject")


class _Family(Struct, Generic[_Subject]):
    kind: type[CounterMetricFamily | GaugeMetricFamily | HistogramMetricFamily]
    name: str
    more_labels: tuple[str, ...]
    help: str
    read: Callable[[_Subject], Mapping[Any, Any]]  # the value for each set of further labels
    labels: tuple[str, ...] = ("direction", "upstream", "route")


def _if_used(histogram: Histogram) -> dict[tuple[()], Histogram]:
    """Unused routes would otherwise cost fifty series each."""
    return {(): histogram} if any(histogram.buckets) else {}


def _by_status(every: Mapping[int, int], grpc: Mapping[tuple[int, int], int]) -> dict[tuple[str, ...], int]:
    """Only a reply that has a gRPC status has that label."""
    series: dict[tuple[str, ...], int] = {(str(status),): count for status, count in every.items()}
    for (status, grpc_status), count in grpc.items():
        series[str(status),] -= count
        series[str(status), str(grpc_status)] = count
    return {labels: count for labels, count in series.items() if count}


_STATUSES = ("code", "grpc_status")
_COUNTER, _GAUGE, _HISTOGRAM = CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
_FAMILIES: list[_Family[RouteCounts]] = [
    _Family(
        _COUNTER,
        "requests",
        _STATUSES,
        "Requests, by the status sent.",
        lambda c: _by_status(c.requests, c.grpc_statuses),
    ),
    _Family(_COUNTER, "timeouts", ("cause", "source", "mode"), "Limits that passed.", lambda c: c.timeouts),
    _Family(_COUNTER, "inner_timeouts", (), "The upstream's own 504s.", lambda c: {(): c.inner_timeouts}),
    _Family(
        _COUNTER,
        "call_timeouts",
        (),
        "Its other errors after a call timed out.",
        lambda c: {(): c.call_timeouts},
    ),
    _Family(_COUNTER, "failures", ("cause",), "Failures other than timeouts.", lambda c: c.failures),
    _Family(
        _COUNTER,
        "late_replies",
        _STATUSES,
        "Replies that came after a 504.",
        lambda c: _by_status(c.late_replies, c.late_grpc_statuses),
    ),
    _Family(_COUNTER, "abandoned", (), "Response timeouts with no late reply.", lambda c: {(): c.abandoned}),
    _Family(
        _COUNTER, "ignored_headers", ("header",), "Malformed deadline headers.", lambda c: c.ignored_headers
    ),
    _Family(_COUNTER, "retries", ("reason",), "Tries that followed a failed one.", lambda c: c.retries),
    _Family(_COUNTER, "hedges", ("result",), "Tries that raced a slow one.", lambda c: c.hedges),
    _Family(
        _COUNTER, "retries_denied", ("reason",), "Retries and hedges not made.", lambda c: c.denied_retries
    ),
    _Family(_GAUGE, "in_flight", (), "Requests being served.", lambda c: {(): c.in_flight}),
    _Family(_GAUGE, "watching", (), "Requests watched for a late reply.", lambda c: {(): c.watching}),
    _Family(
        _GAUGE, "queued", (), "Requests that wait for a place at the upstream.", lambda c: {(): c.queued}
    ),
    _Family(_HISTOGRAM, "queue_seconds", (), "How long those waited.", lambda c: _if_used(c.waits.histogram)),
    _Family(
        _GAUGE, "route_timeout_seconds", (), "The limit.", lambda c: {(): c.timeout_s} if c.timeout_s else {}
    ),
    _Family(
        _HISTOGRAM,
        "request_duration_seconds",
        (),
        "To a reply's end, or a stream's head.",
        lambda c: _if_used(c.duration),
    ),
    _Family(
        _HISTOGRAM,
        "late_reply_seconds",
        (),
        "How long after the limit.",
        lambda c: _if_used(c.lateness.histogram),
    ),
    _Family(
        _HISTOGRAM,
        "budget_used_ratio",
        (),
        "Time taken over the route's limit.",
        lambda c: _if_used(c.budget_used),
    ),
]
_CALLS: _Family[RouteCounts] = _Family(
    _COUNTER,
    "calls",
    ("linked",),
    "Calls, by whether the request that caused them was found.",
    lambda c: {"true": c.linked, "false": c.begun - c.linked} if c.begun else {},
)
_CONCURRENCY_LIMIT: _Family[ClusterInfo] = _Family(
    _GAUGE,
    "concurrency_limit",
    (),
    "How many requests the upstream may have at once.",
    lambda cluster: {(): cluster.admission.limit},
    ("direction", "upstream"),
)


class ProcessFacts(Struct, kw_only=True):
    config_digest: str
    reloads: Mapping[str, int]
    loop_lag_s: float
    log_dropped: int
    spans_exported: int
    spans_dropped: int
    connections: int
    connection_limit: int
    detached: int
    links: int
    memory_limit_bytes: int
    buffered_bytes: int
    certificates: Mapping[str, KeyPair]  # by the config's key


class _Ready(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def _process_families(facts: ProcessFacts) -> Iterator[Metric]:
    reloads = _COUNTER("sidecar_config_reloads", "Reloads, by result.", labels=["result"])
    for result, count in facts.reloads.items():
        reloads.add_metric([result], count)
    yield reloads
    info = _GAUGE("sidecar_config_info", "The config in force.", labels=["digest", "version"])
    info.add_metric([facts.config_digest, __version__], 1)
    yield info
    yield _GAUGE("sidecar_loop_lag_seconds", "The worst recent delay of a timer.", facts.loop_lag_s)
    yield _COUNTER("sidecar_log_dropped", "Log lines that nobody read in time.", facts.log_dropped)
    yield _COUNTER("sidecar_spans_exported", "Spans that the collector took.", facts.spans_exported)
    yield _COUNTER("sidecar_spans_dropped", "Spans that it did not take in time.", facts.spans_dropped)
    yield _GAUGE("sidecar_connections", "Callers' open connections.", facts.connections)
    yield _GAUGE("sidecar_connection_limit", "The most callers' connections.", facts.connection_limit)
    yield _GAUGE("sidecar_detached", "Detached requests that are running.", facts.detached)
    yield _GAUGE("sidecar_links", "Requests to which a call can be linked.", facts.links)
    yield _GAUGE(
        "sidecar_memory_limit_bytes", "The most that the process may take.", facts.memory_limit_bytes
    )
    yield _GAUGE(
        "sidecar_buffered_bytes", "What traffic holds, here and in the kernel.", facts.buffered_bytes
    )
    expiry = _GAUGE("sidecar_certificate_expiry_timestamp_seconds", "When it expires.", labels=["key"])
    lifetime = _GAUGE("sidecar_certificate_lifetime_seconds", "How long it was issued for.", labels=["key"])
    for key, pair in facts.certificates.items():
        expiry.add_metric([key], pair.valid_until)
        lifetime.add_metric([key], pair.valid_until - pair.valid_from)
    yield from (expiry, lifetime)
    yield from ProcessCollector(registry=None).collect()


def _add(metric: Metric, labels: list[str], value: float | Histogram) -> None:
    if isinstance(metric, HistogramMetricFamily) and isinstance(value, Histogram):
        buckets = zip(map(floatToGoString, value.bounds), accumulate(value.buckets), strict=True)
        metric.add_metric(labels, list(buckets), value.total)
    elif isinstance(metric, CounterMetricFamily | GaugeMetricFamily) and not isinstance(value, Histogram):
        metric.add_metric(labels, value)


def _pieces_of(
    family: _Family[_Subject], subjects: Sequence[tuple[Sequence[str], _Subject]]
) -> Iterator[bytes]:
    metric = family.kind(f"sidecar_{family.name}", family.help, labels=[*family.labels, *family.more_labels])
    heading = generate_latest(_Ready([metric]))
    yield heading
    for position, (series, subject) in enumerate(subjects, 1):
        for more, value in family.read(subject).items():
            _add(metric, [*series, *(more if isinstance(more, tuple) else [str(more)])], value)
        if len(metric.samples) >= SAMPLES_IN_A_PIECE or (len(subjects) - position) % SAMPLES_IN_A_PIECE == 0:
            yield generate_latest(_Ready([metric])).removeprefix(heading)
            metric.samples.clear()


def exposition(stats: StatsRegistry, clusters: Sequence[ClusterInfo], facts: ProcessFacts) -> Iterator[bytes]:
    """The caller lets the loop run between pieces."""
    routes = list(stats.routes.items())
    for family in _FAMILIES:
        yield from _pieces_of(family, routes)
    yield from _pieces_of(_CALLS, [(series, counts) for series, counts in routes if series[0] == OUTBOUND])
    yield from _pieces_of(
        _CONCURRENCY_LIMIT, [((each.direction, each.upstream_name), each) for each in clusters]
    )
    yield generate_latest(_Ready(_process_families(facts)))
