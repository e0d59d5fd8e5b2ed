"""From the `tracing` key, and OpenTelemetry's usual variables, to where spans go. The file comes first."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from sidecar.config import values
from sidecar.config.certificates import PemFiles
from sidecar.config.errors import KeyPath, Mistakes, UnknownValue
from sidecar.config.schema import PairKeys, TracingKeys
from sidecar.core.network import Tracing
from sidecar.core.routing.keys import HEADER_NAME

USUAL_ENDPOINT = "http://localhost:4318"
TRACES_PATH = "/v1/traces"
USUAL_TIMEOUT_MS = 10_000
MOST_TIMEOUT_MS = 600_000

_PLACE = ("tracing",)
_Value = TypeVar("_Value")


def _with_traces_path(endpoint: str) -> str:
    url = urlsplit(endpoint)
    return url._replace(path=url.path.rstrip("/").removesuffix(TRACES_PATH) + TRACES_PATH).geturl()


def _read_headers(text: str) -> tuple[tuple[str, str], ...]:
    """No message quotes them, since they usually hold a key."""
    members = [member.partition("=") for member in text.split(",") if member.strip()]
    headers = tuple((name.strip(), unquote(value.strip())) for name, equals, value in members if equals)
    if len(headers) < len(members) or not all(
        HEADER_NAME.fullmatch(name) and value.isprintable() for name, value in headers
    ):
        raise ValueError("write pairs like api-key=secret,tenant=7, with %2C for a comma in a value")
    return headers


def _read_protocol(text: str) -> None:
    if text.lower() != "http/protobuf":
        raise ValueError(
            "the sidecar speaks only http/protobuf: write the collector's HTTP port in `tracing.endpoint`"
        )


class _Variables:
    """Those of the OTLP exporter. One for traces outranks the general one."""

    def __init__(self, environ: Mapping[str, str], mistakes: Mistakes) -> None:
        self._environ = environ
        self._mistakes = mistakes

    def text(self, name: str) -> str:
        with suppress(UnknownValue):
            return self._environ.get(name, "").strip()
        return ""

    def name_of(self, suffix: str) -> str:
        own = f"OTEL_EXPORTER_OTLP_TRACES_{suffix}"
        return own if self.text(own) else f"OTEL_EXPORTER_OTLP_{suffix}"

    def read(self, suffix: str, read: Callable[[str], _Value], key: KeyPath = ()) -> _Value | None:
        """Mistakes at `key` are then laid at the variable's door."""
        name, key = self.name_of(suffix), key or (*_PLACE, suffix)
        self._mistakes.places[key] = name
        try:
            return read(text) if (text := self.text(name)) else None
        except ValueError as error:
            self._mistakes.add(key, str(error))
            return None


def build_tracing(
    given: bool | TracingKeys | None, environ: Mapping[str, str], files: PemFiles, mistakes: Mistakes
) -> Tracing | None:
    variables = _Variables(environ, mistakes)
    if given in (None, False) or variables.text("OTEL_SDK_DISABLED").lower() == "true":
        return None
    keys = given if isinstance(given, TracingKeys) else TracingKeys()
    if keys.endpoint or mistakes.already_has((*_PLACE, "endpoint")):
        url = _with_traces_path(keys.endpoint or USUAL_ENDPOINT)
    else:
        variables.read("PROTOCOL", _read_protocol)
        url = variables.read("ENDPOINT", values.read_collector_url) or USUAL_ENDPOINT
        url = url if "TRACES" in variables.name_of("ENDPOINT") else _with_traces_path(url)
    pair = PairKeys(
        cert_file=variables.read("CLIENT_CERTIFICATE", values.read_path, (*_PLACE, "cert_file")),
        key_file=variables.read("CLIENT_KEY", values.read_path, (*_PLACE, "key_file")),
    )
    pair.key_file = pair.key_file or pair.cert_file
    ca_file = variables.read("CERTIFICATE", values.read_path, (*_PLACE, "ca_file"))
    return Tracing(
        url=url,
        sample_share=keys.sample or 0.0,
        headers=variables.read("HEADERS", _read_headers) or (),
        timeout_s=(variables.read("TIMEOUT", values.whole_number(1, MOST_TIMEOUT_MS)) or USUAL_TIMEOUT_MS)
        / 1000,
        gzip=variables.read("COMPRESSION", values.one_of("gzip", "none")) == "gzip",
        ca_pem=files.authorities(ca_file, (*_PLACE, "ca_file")),
        pair=files.pair(pair, _PLACE) if pair.cert_file else None,
    )
