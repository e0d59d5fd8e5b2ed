"""`sidecar suggest`."""

import asyncio
import os
import re
import socket
from argparse import Namespace
from collections.abc import Iterator
from math import nan

import aiohttp
import msgspec
from yarl import URL

from sidecar.advice.suggestion import HIDDEN, Suggestion, Wishes, as_config, suggest
from sidecar.cli.console import MOST_INPUT_BYTES, printable, show_json, show_yaml
from sidecar.cli.main import EXIT_FAILURE, CommandError
from sidecar.config.settings import ADMIN_PORT
from sidecar.config.values import read_limit
from sidecar.core.stats.status import Status
from sidecar.pki.contexts import client_context

CONNECT_S, ANSWER_S = 5.0, 20.0
MOST_AT_ONCE = 16


def execute(arguments: Namespace) -> int:
    wishes, urls = _wishes(arguments), [_base_url(text) for text in arguments.urls]
    pods = list({pod.instance: pod for pod in asyncio.run(_fetch_all(urls))}.values())
    services = sorted({pod.service for pod in pods})
    if len(services) > 1:
        raise CommandError(
            printable(f"these are different services ({', '.join(services)}): give the pods of one")
        )
    if any(pod.bounds_ms != pods[0].bounds_ms for pod in pods):
        raise CommandError("these sidecars' versions measure differently: give the pods of one", EXIT_FAILURE)
    suggestions = suggest(pods, wishes)
    if arguments.json:
        show_json(
            {
                "service": services[0],
                "pods": len(pods),
                "percentile": wishes.percentile,
                "routes": suggestions,
            }
        )
    else:
        heading = map(printable, _heading(pods, len(urls), wishes, suggestions))
        show_yaml([*heading, *as_config(suggestions)])
    return 0


def _heading(pods: list[Status], asked: int, wishes: Wishes, suggestions: list[Suggestion]) -> Iterator[str]:
    since = min(pod.started for pod in pods)
    yield (
        f"# {pods[0].service}: p{wishes.percentile:g} plus {wishes.headroom * 100:g}%, late replies too, "
        f"from {len(pods)} pod{'s' * (len(pods) > 1)} since {since:%Y-%m-%d %H:%M} UTC."
    )
    if len(pods) < asked:
        yield "# Some of the addresses lead to one pod, which is counted once."
    if len({pod.config.digest for pod in pods}) > 1:
        yield "# The pods' configs differ. These are the routes of the one that was loaded last."
    if any(each.verdict == HIDDEN for each in suggestions):
        yield "# A hidden tail shows with `mode: observe` or a longer `grace`, here and further in."


def _wishes(arguments: Namespace) -> Wishes:
    usual = Wishes()
    percentile = _number(arguments.percentile, usual.percentile)
    headroom = _number(arguments.headroom, usual.headroom * 100)
    if not 50 <= percentile <= 99.9999:
        raise CommandError("--percentile: write a number from 50 to 99.9999, like 99.9")
    if not (headroom == 0 or 1 <= headroom <= 10_000):
        raise CommandError("--headroom: write a percentage up to 10000, like 50 for half as much again")
    try:
        least_s = usual.least_s if arguments.min is None else read_limit(arguments.min)
    except ValueError as error:
        raise CommandError(f"--min: {error}") from None
    return Wishes(percentile=percentile, headroom=headroom / 100, least_s=least_s)


def _number(text: str | None, default: float) -> float:
    try:
        return default if text is None else float(text.lower().removeprefix("p").removesuffix("%"))
    except ValueError:
        return nan


def _base_url(text: str) -> URL:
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


async def _fetch_all(urls: list[URL]) -> list[Status]:
    """Proxy variables are ignored: in a pod they name the sidecar itself."""
    turn = asyncio.Semaphore(MOST_AT_ONCE)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(ANSWER_S, connect=CONNECT_S)) as session:

        async def fetch(url: URL) -> Status:
            async with turn:
                return await _fetch(session, url)

        return await asyncio.gather(*map(fetch, urls))


async def _fetch(session: aiohttp.ClientSession, url: URL) -> Status:
    shown = url.with_user(None)
    not_ours = f"{shown} is not a sidecar's admin port (usually {ADMIN_PORT})"
    trust = client_context(verify=True, ca_pem=None, pair=None) if url.scheme == "https" else True
    try:
        async with session.get(url / "status", allow_redirects=False, ssl=trust) as reply:
            if reply.status != 200:
                raise CommandError(f"{not_ours}: /status answered {reply.status}", EXIT_FAILURE)
            body = bytearray()
            async for piece in reply.content.iter_any():
                body += piece
                if len(body) > MOST_INPUT_BYTES:
                    raise CommandError(f"{not_ours}: /status is larger than 64 MiB", EXIT_FAILURE)
        return msgspec.json.decode(body, type=Status)
    except (msgspec.DecodeError, aiohttp.ClientResponseError):
        problem = f"{not_ours}: /status gave something else"
    except TimeoutError:
        problem = f"cannot reach {shown}: it did not answer in time"
    except aiohttp.ClientSSLError as error:
        problem = (
            f"cannot reach {shown}: TLS failed ({error.os_error.strerror}): the admin port itself is http://"
        )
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
    raise CommandError(printable(problem), EXIT_FAILURE)
