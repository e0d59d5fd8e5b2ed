"""Starts a sidecar by a fork, from a server that has already imported it, which is much quicker."""

import multiprocessing
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["sidecar.cli.run", "sidecar.http2.caller", __name__])


def _run(arguments, environment, stdout, stderr):
    from sidecar.cli.main import main
    from sidecar.net.poller import poller

    with select.epoll() as own:  # the one from the import is shared with every other fork
        os.dup2(own.fileno(), poller.fileno())
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    sys.stdout, sys.stderr = (open(number, "w", 1, closefd=False) for number in (1, 2))  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["sidecar", *arguments]
    main()


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, environment):
        (stdout, own_stdout), (stderr, own_stderr) = _context.Pipe(False), _context.Pipe(False)
        with stdout, own_stdout, stderr, own_stderr:
            self._process = _context.Process(
                target=_run, args=(arguments, environment, own_stdout, own_stderr)
            )
            self._process.start()
            self.stdout, self.stderr = (os.fdopen(os.dup(each.fileno()), "rb") for each in (stdout, stderr))
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("sidecar", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.join()
        self.stdout.close()
        self.stderr.close()
