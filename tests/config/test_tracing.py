"""The `tracing` key, and OpenTelemetry's variables."""

import pytest

from sidecar.config.errors import ConfigError
from sidecar.config.source import Source


def tracing(text, **variables):
    environ = {
        name if name.startswith("OTEL") else f"OTEL_EXPORTER_OTLP_{name}": value
        for name, value in variables.items()
    }
    source = Source("sidecar.yaml", environ, {"upstream": "http://a"})
    return source.parse(text.encode()).tracing


@pytest.mark.parametrize(
    ("text", "variables", "url"),
    [
        ("service: a", {"ENDPOINT": "http://a:1", "PROTOCOL": "grpc"}, None),
        ("tracing: off", {}, None),
        ("tracing: true", {"OTEL_SDK_DISABLED": "TRUE"}, None),
        ("tracing: true", {"ENDPOINT": ""}, "http://localhost:4318/v1/traces"),
        ("tracing: {}", {"ENDPOINT": "http://a:1/otlp/"}, "http://a:1/otlp/v1/traces"),
        ("tracing: true", {"ENDPOINT": "http://a:1", "TRACES_ENDPOINT": "http://b/in"}, "http://b/in"),
        (
            "tracing: {endpoint: 'http://c/'}",
            {"ENDPOINT": "a:4317", "PROTOCOL": "grpc"},
            "http://c/v1/traces",
        ),
        ("tracing: {endpoint: 'HTTPS://c/v1/traces?key=1'}", {}, "https://c/v1/traces?key=1"),
    ],
)
def test_where_spans_go(text, variables, url):
    found = tracing(text, **variables)
    assert (found and found.url) == url and "key=" not in str(found)


@pytest.mark.parametrize(
    ("text", "variables", "advice"),
    [
        ("tracing: http://a:4318", {}, "sidecar.yaml:1: tracing: write the collector's URL below it"),
        ("tracing: {endpoint: 'a:4318'}", {}, "write one like http://collector:4318"),
        ("tracing: {endpoint: 'http://me:hunter2@a'}", {}, "OTEL_EXPORTER_OTLP_HEADERS"),
        ("tracing: {sample: 0.01}", {}, "write a percentage up to 100%"),
        ("tracing: true", {"PROTOCOL": "grpc"}, "OTEL_EXPORTER_OTLP_PROTOCOL: the sidecar speaks only"),
        ("tracing: true", {"TRACES_HEADERS": "hunter2"}, "OTEL_EXPORTER_OTLP_TRACES_HEADERS: write pairs"),
        ("tracing: true", {"HEADERS": "a=hunter2%0D%0Ab: c"}, "write pairs"),
        ("tracing: true", {"TIMEOUT": "10s"}, "OTEL_EXPORTER_OTLP_TIMEOUT: '10s' does not fit"),
        ("tracing: true", {"CERTIFICATE": "/none"}, "OTEL_EXPORTER_OTLP_CERTIFICATE: cannot read /none"),
    ],
)
def test_mistakes(text, variables, advice):
    with pytest.raises(ConfigError) as error:
        tracing(text, **variables)
    [line] = error.value.lines
    assert advice in line and "hunter2" not in line
