"""Reads single values from their text. A reader raises a ValueError that says what to write.

YAML's own types play no part: it would read `1:30` as 90 and `off` as false.
"""

import ipaddress
import re
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated
from urllib.parse import unquote_to_bytes, urlsplit

import msgspec

from sidecar.core.durations import parse_duration
from sidecar.core.network import EVERY_ADDRESS, Address, EgressProxy, Endpoint
from sidecar.core.overload.admission import AUTO, NO_LIMIT
from sidecar.core.routing.keys import HEADER_NAME
from sidecar.core.routing.policy import AUTO_HEDGE, NO_HEDGE
from sidecar.core.routing.server_cap import PLACEHOLDERS, PRESETS

USUAL_PORTS = {"http": 80, "https": 443}
LONGEST_NAME = 200
LONGEST_SOCKET_PATH = 107
MOST_CONCURRENCY = 1_000_000
LEAST_MEMORY_BYTES = 64_000_000  # so that 64M passes, as well as 64Mi
MOST_RETRY_PERCENT = 1000

_BOOLEANS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)
_NONE = ("none", "false", "no", "off")
_PLACEHOLDER = re.compile(r"\{\s*\w+\s*\}")
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?(?:e\+?0?[0-9])?)\s*(?:([km])i?)?b?")
# Not `isprintable`, which refuses some emoji.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_HOST_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?")
_RESERVED_HEADERS = (
    "authorization connection content-length expect host keep-alive te transfer-encoding upgrade "
    "proxy-connection http2-settings x-forwarded-for x-request-id baggage correlation-context x-deadline-try"
)


def read_limit(text: str) -> float:
    seconds = 0.0 if text.lower() in ("0", "none", "off", "never", "infinite") else parse_duration(text)
    if not seconds:
        raise ValueError(
            "every wait has a limit: write a duration above zero (for an endless reply, stream: true)"
        )
    return seconds


def read_detached(text: str) -> float:
    """0 takes back a duration that was set further out."""
    if _BOOLEANS.get(text.lower()):
        raise ValueError("every wait has a limit: write how long the work may outlive its caller, like 6h")
    return 0.0 if text.lower() in _NONE else parse_duration(text)


def read_preset(text: str) -> str:
    return "" if text.lower() in _NONE else one_of(*PRESETS, "none")(text)


def read_cap_value(text: str) -> str:
    if _UNPRINTABLE.search(text):
        raise ValueError("write printable text on one line")
    for placeholder in _PLACEHOLDER.findall(text):
        if placeholder not in PLACEHOLDERS:
            raise ValueError(f"{placeholder} is not known: write {' or '.join(PLACEHOLDERS)}")
    return text


def read_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{text!r} is neither true nor false: write one of those")
    return _BOOLEANS[text.lower()]


def read_stream(text: str) -> str | float:
    if text.lower() in _BOOLEANS:
        return str(read_boolean(text)).lower()
    if text[:1].isdigit() or text[:1] == ".":
        return read_limit(text)
    if text.lower() != "auto":
        raise ValueError(f"{text!r} is not a choice: write auto, true, false, or a duration like 10m")
    return "auto"


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not a choice: write {' or '.join(choices)}")
        return text.lower()

    return read


def whole_number(least: int, most: int) -> Callable[[str], int]:
    bounded = Annotated[int, msgspec.Meta(ge=least, le=most)]

    def read(text: str) -> int:
        try:  # not strict, so it takes Helm's 1e+06
            return int(msgspec.convert(text.replace("_", ""), bounded, strict=False))
        except msgspec.ValidationError:
            raise ValueError(f"{text!r} does not fit: write a whole number from {least} to {most}") from None

    return read


def read_concurrency(text: str) -> int:
    if text.lower() == "auto":
        return AUTO
    return _read_places(text, "auto, none")


def read_route_concurrency(text: str) -> int:
    if text.lower() == "auto":
        raise ValueError("auto belongs to the whole upstream: write it beside `routes`, or a number here")
    return _read_places(text, "none")


def read_fair_by(text: str) -> str:
    if not HEADER_NAME.fullmatch(text):
        raise ValueError(f"{text!r} is not the name of a header: write one, like X-Tenant, or none")
    return "" if text.lower() in _NONE else text


def _read_places(text: str, words: str) -> int:
    try:
        return NO_LIMIT if text.lower() in _NONE else whole_number(1, MOST_CONCURRENCY)(text)
    except ValueError:
        raise ValueError(
            f"{text!r} does not fit: write {words} or a whole number from 1 to {MOST_CONCURRENCY}"
        ) from None


def read_retry(text: str) -> bool:
    if text.isdigit():  # some count the first try, and some do not
        raise ValueError(f"write true, or the number of tries with the first, like {{tries: {text}}}")
    return text.lower() not in _NONE and read_boolean(text)


def read_hedge(text: str) -> float:
    if text.lower() in _NONE:
        return NO_HEDGE
    if text.lower() == "auto" or _BOOLEANS.get(text.lower()):
        return AUTO_HEDGE
    if not re.match(r"[0-9.]", text):
        raise ValueError(f"{text!r} is not a choice: write auto, none, or a duration like 50ms")
    if seconds := parse_duration(text):
        return seconds
    raise ValueError("that would send every request twice: write auto, none, or a duration above zero")


def percentage(most: int) -> Callable[[str], float]:
    def read(text: str) -> float:
        match = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]{1,4})?)\s*%|0", text)
        if not match or float(match[1] or 0) > most:
            raise ValueError(f"{text!r} does not fit: write a percentage up to {most}%, like 10%")
        return float(match[1] or 0) / 100

    return read


def read_failing_status(text: str) -> int:
    if not re.fullmatch(r"[45][0-9][0-9]", text):
        raise ValueError(f"{text!r} does not fit: list HTTP statuses from 400 to 599, like [502, 503]")
    return int(text)


def read_head_size(text: str) -> int:
    match = _SIZE.fullmatch(text.lower())
    size = int(float(match[1]) * {None: 1, "k": 1024, "m": 1024 * 1024}[match[2]]) if match else 0
    if not 1024 <= size <= 1024 * 1024:
        raise ValueError(f"{text!r} does not fit: write a size from 1KiB to 1MiB")
    return size


def read_memory(text: str) -> int:
    """As Kubernetes counts: 128M is a little less than 128Mi."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?(?:e\+?[0-9]{1,2})?)\s*(?:([kmgt])(i?))?b?", text.lower())
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ") if match else 0
    size = int(float(match[1]) * unit) if match else 0
    if not LEAST_MEMORY_BYTES <= size <= 1 << 50:
        raise ValueError(f"{text!r} does not fit: write a size of at least 64MiB, like 128MiB or 1GiB")
    return size


def read_name(text: str) -> str:
    if not (0 < len(text) <= LONGEST_NAME) or _UNPRINTABLE.search(text):
        raise ValueError(f"write a name of 1 to {LONGEST_NAME} printable characters")
    return text


def read_path(text: str) -> str:
    if not (text and text.isprintable()):
        raise ValueError("write the path of a file")
    return text


def read_header_name(text: str) -> str:
    if not HEADER_NAME.fullmatch(text) or text.lower() in _RESERVED_HEADERS.split():
        raise ValueError(f"{text!r} cannot carry a deadline: write the name of a header, like X-Timeout-Ms")
    return text


def read_host(text: str) -> str:
    host = text.removeprefix("[").removesuffix("]").lower()
    with suppress(ValueError):
        return str(ipaddress.ip_address(host))
    with suppress(UnicodeError):
        host = host.encode("idna").decode()
    if not _HOST_NAME.fullmatch(host) or host.replace(".", "").isdigit():
        raise ValueError(f"{text!r} is not a host: write a name or an address, like 127.0.0.1 or [::1]")
    return host


def read_bind(text: str) -> str:
    return text if text == EVERY_ADDRESS else read_host(text)


def read_listen(text: str) -> Address:
    """The host is empty for a bare port."""
    host, _, port = text.rpartition(":")
    with suppress(ValueError):
        if ":" not in host or host.startswith("["):
            return Address(host and read_bind(host), whole_number(0, 65535)(port))
    raise ValueError(f"{text!r} is not an address: write a port, like 8800, or 127.0.0.1:8800 or [::1]:8800")


def read_alias(text: str) -> Address:
    """The port is 0 if none is named."""
    host, colon, port = text.rpartition(":")
    with suppress(ValueError):
        if colon and (":" not in host or host.endswith("]")):
            return Address(read_host(host), whole_number(1, 65535)(port))
        return Address(read_host(text), 0)
    raise ValueError(f"{text!r} is not a host: write a name, like db.internal, or db.internal:8123")


def read_endpoint(text: str) -> Endpoint:
    if text.lower().startswith("unix:"):
        path = "/" + text[5:].lstrip("/")
        if not (text[5:6] == "/" and path.isprintable() and 1 < len(path.encode()) <= LONGEST_SOCKET_PATH):
            raise ValueError(
                f"write a whole path of at most {LONGEST_SOCKET_PATH} bytes, like unix:/run/app.sock"
            )
        return Endpoint(path)
    if "@" in text:
        raise ValueError("an upstream takes no credentials: write only the scheme, host and port")
    if "://" not in text:
        meant = f"127.0.0.1:{text.lstrip(':')}" if text.lstrip(":").isdigit() else text or "127.0.0.1:8000"
        raise ValueError(f"an upstream needs a scheme: write http://{meant}")
    try:
        url = urlsplit(text)
        port = USUAL_PORTS[url.scheme] if url.port is None else url.port
        if url.scheme not in ("http", "https") or not port:
            raise ValueError
        address = Address(read_host(url.hostname or ""), port)
    except (KeyError, ValueError):
        raise ValueError(
            f"{text!r} is not an upstream: write http://host:port, https://… or unix:/path"
        ) from None
    if url.path.strip("/") or url.query or url.fragment:
        raise ValueError(f"an upstream has no path or query: write {url.scheme}://{url.netloc}")
    return Endpoint(address, secure=url.scheme == "https")


def read_proxy(text: str) -> EgressProxy | None:
    """No message quotes it, since it may hold a password."""
    if text.lower() in ("", *_NONE):  # empty, as from ${HTTPS_PROXY:-}
        return None
    url = re.fullmatch(r"(?:([A-Za-z0-9]+)://)?(?:(.*)@)?([^@]*?)/*", text)
    if url and (url[1] or "http").lower() != "http":
        raise ValueError("only a plain HTTP proxy can be used: write http://host:port")
    with suppress(ValueError):
        if url and text.lower() not in _BOOLEANS:
            address, (user, _, password) = read_alias(url[3]), (url[2] or "").partition(":")
            credentials = b"Basic " + b64encode(unquote_to_bytes(f"{user}:{password}")) if url[2] else b""
            return EgressProxy(Address(address.host, address.port or 80), credentials)
    raise ValueError("that is not a proxy: write http://host:port, with any credentials before an @, or none")


def read_proxy_url(text: str) -> str:
    read_proxy(text)
    return text


def read_tracing(text: str) -> bool:
    if "://" in text:
        raise ValueError("write the collector's URL below it, as `endpoint: http://collector:4318`")
    return text.lower() not in _NONE and read_boolean(text)


def read_collector_url(text: str) -> str:
    """No message quotes it, since its query may hold a key."""
    with suppress(ValueError):
        url = urlsplit(text)
        if "@" not in url.netloc and url.scheme in ("http", "https") and url.port != 0:
            read_host(url.hostname or "")
            return text
    raise ValueError(
        "that is not a collector's URL: write one like http://collector:4318, "
        "and put any credentials in OTEL_EXPORTER_OTLP_HEADERS"
    )


def read_origin(text: str) -> str:
    """As a browser sends it."""
    if text == "*":
        return text
    if "*" in text or "," in text or " " in text:
        raise ValueError(
            "list each origin by itself and in full, like [https://a.example, https://b.example]"
        )
    try:
        url = urlsplit(text if "://" in text else f"https://{text}")
        host, port = read_host(url.hostname or ""), url.port
    except ValueError:
        raise ValueError(f"{text!r} is not an origin: write one like https://shop.example, or '*'") from None
    usual_port = USUAL_PORTS.get(url.scheme)
    origin = f"{url.scheme}://{Address(host, port or 0)}"
    origin = origin.rpartition(":")[0] if port in (None, usual_port) else origin
    if "://" not in text or not url.scheme or url.path.strip("/") or url.query or url.fragment or "@" in text:
        raise ValueError(f"an origin is a scheme, a host and at most a port: write {origin}")
    return origin
