"""`sidecar suggest`."""

from argparse import Namespace
from collections.abc import Iterator
from math import nan
from time import time

from sidecar.advice.discovery import discover
from sidecar.advice.fleet import nest
from sidecar.advice.printed import as_config
from sidecar.advice.prometheus import queries, suggest_from
from sidecar.advice.suggestion import Proposal, Wishes, propose
from sidecar.cli.console import printable, show_json, show_yaml
from sidecar.cli.fetch import admin_url, ask_prometheus, prometheus_url, read_pods
from sidecar.cli.main import EXIT_FAILURE, CommandError
from sidecar.config.values import read_limit
from sidecar.core.durations import parse_duration

USUAL_SINCE = "7d"


def execute(arguments: Namespace) -> int:
    wishes = _wishes(arguments)
    if bool(arguments.urls) == (arguments.prometheus is not None):
        raise CommandError("give either ADMIN_URL, like 127.0.0.1:8802, or --prometheus URL")
    proposals = _from_pods(arguments, wishes) if arguments.urls else _from_prometheus(arguments, wishes)
    if arguments.write:
        from sidecar.cli.write_back import write_back  # nothing else needs its library

        proposals = write_back(proposals, arguments.write, quiet=arguments.json)
    else:
        nest(proposals)
    if arguments.json:
        show_json(proposals[0] if len(proposals) == 1 else {"services": proposals})
    elif not arguments.write:
        show_yaml(_documents(proposals, is_whole=bool(arguments.urls)))
    return 0


def _documents(proposals: list[Proposal], is_whole: bool) -> Iterator[str]:
    for proposal in proposals:
        yield from ["---"] * (len(proposals) > 1)
        yield from (f"# {printable(note)}" for note in proposal.notes)
        if not is_whole:
            yield "# Metrics do not show a route's other keys, so use --write rather than pasting this."
        yield from map(printable, as_config(proposal.routes))


def _from_pods(arguments: Namespace, wishes: Wishes) -> list[Proposal]:
    if arguments.since or arguments.selector:
        raise CommandError("--since and --selector need --prometheus: a pod counts from its start")
    answers = read_pods([admin_url(text) for text in arguments.urls], arguments.discover)
    distinct, proposals = {pod.instance: (pod, kinds) for pod, kinds in answers}.values(), []
    for service in sorted({pod.service for pod, _ in distinct}):
        pods = [pod for pod, _ in distinct if pod.service == service]
        if any(pod.bounds_ms != pods[0].bounds_ms for pod in pods):
            raise CommandError(
                "these sidecars' versions measure differently: give the pods of one", EXIT_FAILURE
            )
        proposal = propose(pods, wishes)
        if len(pods) < sum(pod.service == service for pod, _ in answers):
            proposal.notes.append("Some of the addresses lead to one pod, which is counted once.")
        if arguments.discover:
            discover(proposal, [kind for pod, kinds in distinct if pod.service == service for kind in kinds])
        proposals.append(proposal)
    return proposals


def _from_prometheus(arguments: Namespace, wishes: Wishes) -> list[Proposal]:
    if arguments.discover:
        raise CommandError("--discover needs admin ports, since no path ever reaches Prometheus")
    url, since = prometheus_url(arguments.prometheus), arguments.since or USUAL_SINCE
    try:
        since_s = parse_duration(since)
    except ValueError as error:
        raise CommandError(f"--since: {error}") from None
    selector = (arguments.selector or "").strip().removeprefix("{").removesuffix("}")
    answers, warnings = ask_prometheus(url, queries(since_s, selector), time())
    proposals = suggest_from(answers, since_s, wishes)
    if not proposals:
        among = f" with {selector}" * bool(selector)
        problem = f"{url.with_user(None)} has no sidecar's metrics{among} from the last {since}"
        raise CommandError(printable(f"{problem}: does it scrape the admin ports?"), EXIT_FAILURE)
    for proposal in proposals:
        proposal.notes += [f"Prometheus warns: {warning}" for warning in warnings]
    return proposals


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
