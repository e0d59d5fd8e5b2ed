"""What `suggest` reads: the sidecars' admin ports, or Prometheus."""

import asyncio
import os
import re
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

import aiohttp
import msgspec
from msgspec import Struct
from yarl import URL

from sidecar.advice.prometheus import Sample
from sidecar.cli.console import MOST_INPUT_BYTES, printable
from sidecar.cli.main import EXIT_FAILURE, CommandError
from sidecar.config.settings import ADMIN_PORT
from sidecar.core.stats.status import Status, Unrouted, UnroutedKind
from sidecar.pki.contexts import client_context

CONNECT_S, ANSWER_S, QUERY_S = 5.0, 20.0, 130.0  # Prometheus gives a query two minutes, and then says why
MOST_AT_ONCE = 16

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _Vector(Struct):
    result: list[Sample] = []


class _Answer(Struct):
    status: str
    data: _Vector = msgspec.field(default_factory=_Vector)
    error: str = ""
    warnings: list[str] = []


def admin_url(text: str) -> URL:
    """A port, a host, both, or a URL, even that of one of the admin port's pages."""
    whole = "://" in text
    try:
        url = URL(text if whole else "http://" + re.sub(r"^:?(?=[0-9]+$)", "127.0.0.1:", text))
        if url.scheme in ("http", "https") and url.host:
            url = url if whole or url.explicit_port else url.with_port(ADMIN_PORT)
            return url.with_path(re.sub(r"/(status|metrics|routes|healthz|readyz)?/?$", "", url.path))
    except ValueError:
        pass
    raise CommandError(f"{text!r} is not an admin port's URL: write http://HOST:{ADMIN_PORT}")


def prometheus_url(text: str) -> URL:
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host:
            return url.with_path(re.sub(r"(/(graph|query|api/v1(/query)?))?/?$", "", url.path))
    except ValueError:
        pass
    raise CommandError("--prometheus: write a URL like http://127.0.0.1:9090")


def _failure(problem: str) -> CommandError:
    return CommandError(printable(problem), EXIT_FAILURE)


def _for_each(
    items: Sequence[_Item],
    fetch: Callable[[aiohttp.ClientSession, _Item], Awaitable[_Result]],
    limit_s: float,
) -> list[_Result]:
    """Proxy variables are ignored: in a pod they name the sidecar itself."""

    async def fetch_all() -> list[_Result]:
        turn, limits = asyncio.Semaphore(MOST_AT_ONCE), aiohttp.ClientTimeout(limit_s, connect=CONNECT_S)
        async with aiohttp.ClientSession(timeout=limits) as session:

            async def in_turn(item: _Item) -> _Result:
                async with turn:
                    return await fetch(session, item)

            return await asyncio.gather(*map(in_turn, items))

    return asyncio.run(fetch_all())


def read_pods(urls: Sequence[URL], discover: bool) -> list[tuple[Status, list[UnroutedKind]]]:
    async def read(session: aiohttp.ClientSession, url: URL) -> tuple[Status, list[UnroutedKind]]:
        ours = f"a sidecar's admin port (usually {ADMIN_PORT})"
        status = await _fetch(session, url, "status", Status, ours)
        if discover and not status.local:
            raise _failure(
                f"{url.with_user(None)} shows paths to loopback only: for --discover, "
                "reach it with `kubectl port-forward`, or run this inside the pod"
            )
        ours = "the admin port of a sidecar that has --discover"
        return status, (await _fetch(session, url, "unrouted", Unrouted, ours)).requests if discover else []

    return _for_each(urls, read, ANSWER_S)


def ask_prometheus(
    url: URL, queries: Mapping[str, str], now: float
) -> tuple[dict[str, list[Sample]], list[str]]:
    """Return the answers by name, and its warnings, such as of partial data."""

    async def ask(session: aiohttp.ClientSession, query: str) -> _Answer:
        form = {"query": query, "time": f"{now:.3f}"}
        answer = await _fetch(session, url, "api/v1/query", _Answer, "Prometheus", form)
        if answer.status != "success":
            raise _failure(f"{url.with_user(None)} refused a query: {answer.error[:300]}")
        return answer

    answers = dict(zip(queries, _for_each(list(queries.values()), ask, QUERY_S), strict=True))
    warnings = dict.fromkeys(warning for answer in answers.values() for warning in answer.warnings)
    return {name: answer.data.result for name, answer in answers.items()}, list(warnings)


async def _fetch(
    session: aiohttp.ClientSession,
    url: URL,
    path: str,
    kind: type[_Result],
    what: str,
    form: dict[str, str] | None = None,
) -> _Result:
    shown, body, status = url.with_user(None), bytearray(), 200
    trust = client_context(verify=True, ca_pem=None, pair=None) if url.scheme == "https" else True
    try:
        method = "POST" if form else "GET"
        async with session.request(method, url / path, data=form, allow_redirects=False, ssl=trust) as reply:
            status = reply.status
            async for piece in reply.content.iter_any():
                body += piece
                if len(body) > MOST_INPUT_BYTES:
                    raise _failure(f"cannot read {shown}: /{path} is larger than 64 MiB")
        return msgspec.json.decode(body, type=kind, strict=False)
    except (msgspec.DecodeError, aiohttp.ClientResponseError):
        problem = f"{shown} is not {what}: /{path} "
        problem += "gave something else" if status == 200 else f"answered {status}"
        if status in (401, 403):
            problem = f"{shown} answered {status}: if it takes a password, write http://USER:PASSWORD@HOST"
    except TimeoutError:
        problem = f"cannot reach {shown}: it did not answer in time"
    except aiohttp.ClientSSLError as error:
        problem = f"cannot reach {shown}: TLS failed ({error.os_error.strerror})"
        problem += "" if form else ": the admin port itself is http://"
    except aiohttp.ClientConnectorError as error:
        cause = error.os_error
        why = (
            cause.strerror
            if isinstance(cause, socket.gaierror) or not cause.errno
            else os.strerror(cause.errno)
        )
        problem = f"cannot reach {shown}: {why or cause}"
    except (aiohttp.ClientError, UnicodeError) as error:
        problem = f"cannot read {shown}: {error}"
    raise _failure(problem)
