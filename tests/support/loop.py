import asyncio
from functools import wraps

import uvloop

from sidecar.net.reactor import reactor


def on_our_loop(test):
    """Makes a plain test of a coroutine that needs transports or alarms."""

    @wraps(test)
    def run(*arguments, **keywords):
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            reactor.attach(runner.get_loop())
            runner.run(test(*arguments, **keywords))

    return run
