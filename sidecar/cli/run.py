"""`sidecar run`."""

import os
import signal
from argparse import Namespace
from collections.abc import Awaitable, Callable

import uvloop

from sidecar.app import App
from sidecar.cli.main import EXIT_FAILURE, CommandError
from sidecar.config.source import Source
from sidecar.net.listener import ListenError
from sidecar.net.reactor import reactor
from sidecar.telemetry.log import Log


def run_until_stopped(serve: Callable[[Log], Awaitable[None]]) -> int:
    for number in (signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # until the loop takes them over
    log, loop = Log(), uvloop.new_event_loop()
    reactor.attach(loop)
    try:
        loop.run_until_complete(serve(log))
    except ListenError as error:
        raise CommandError(
            f"{error}: choose another address with --listen or --admin", EXIT_FAILURE
        ) from None
    finally:
        log.close()
    return 0


def execute(arguments: Namespace) -> int:
    source = Source(arguments.config, os.environ, vars(arguments))
    return run_until_stopped(lambda log: App(source, log).serve())
