"""The real `sidecar` process."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

from prometheus_client.parser import text_string_to_metric_families

from tests.support.forked import Forked
from tests.support.wire import PATIENCE_S, connect, eventually, in_background, request

COMMAND = [sys.executable, "-m", "sidecar"]
ANY_PORTS = ["--listen", "0", "--admin", "0"]


def environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("SIDECAR_")} | variables


def sidecar_command(*arguments, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(**variables), timeout=30)


def patched(code):
    """A command that runs this code first, to bring about what a test cannot from outside."""
    return [sys.executable, "-c", f"{dedent(code)}\nfrom sidecar.cli.main import main\nmain()"]


def _port_of(address):
    return address and int(address.rpartition(":")[2])


class Sidecar:
    def __init__(self, arguments, command=COMMAND, read_log=True, variables=None):
        """With no `command`, it is forked."""
        arguments, variables = [*map(str, arguments)], environment(**variables or {})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = (
            subprocess.Popen([*command, *arguments], env=variables, **pipes)
            if command
            else Forked(arguments, variables)
        )
        self.log, self.text, self._wires = [], [], []
        while not self.log:
            line = self.process.stdout.readline()
            assert line, self.process.stderr.read().decode()
            self._note(line)
        started = self.log[0]
        self.port, self.admin_port, self.outbound_port = (
            _port_of(started.get(key)) for key in ("listen", "admin", "outbound")
        )
        self.ports = {name: _port_of(address) for name, address in started.get("ports", {}).items()}
        self.url = f"http://127.0.0.1:{self.port}"
        self._read_log = read_log
        self._reader = in_background(lambda: read_log and [self._note(line) for line in self.process.stdout])

    def _note(self, line):
        if line.startswith(b"{"):
            self.log.append(json.loads(line))
        else:
            self.text.append(line.decode())

    def connect(self, port=None, host="127.0.0.1", source=None):
        self._wires.append(connect(port or self.port, host, source))
        return self._wires[-1]

    def send(self, data):
        return self.connect().send(data)

    def ask(self, *arguments, **keywords):
        return self.send(request(*arguments, **keywords)).read_message()

    def call(self, *arguments, **keywords):
        """Send a request to the outbound port, and return the connection."""
        return self.connect(self.outbound_port).send(request(*arguments, **keywords))

    def admin(self, path, method="GET"):
        wire = self.connect(self.admin_port).send(request(f"{method} {path}"))
        message = wire.read_message()
        wire.close()
        return message

    def samples(self):
        families = text_string_to_metric_families(self.admin("/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        samples = [sample for sample in self.samples() if sample.name == f"sidecar_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def events(self, event, **fields):
        return [line for line in self.log if (fields | {"event": event}).items() <= line.items()]

    def event(self, event, **fields):
        return eventually(lambda: self.events(event, **fields), f"{event} {fields}")[-1]

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        eventually(lambda: ") T " in Path(f"/proc/{self.process.pid}/stat").read_text())
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def hang_up(self, abort=False):
        """A close waits for any thread that is reading, and an abort does not."""
        while self._wires:
            wire = self._wires.pop()
            wire.abort() if abort else wire.close()

    def wait(self):
        status = self.process.wait(PATIENCE_S)
        self._reader.result(PATIENCE_S)
        return status

    def errors_so_far(self):
        """The log is written in order, so once a later line has come no earlier one is on its way."""
        self.event("timeout", request_id=self.ask("GET /", "X-Deadline-Ms: 0")["X-Request-Id"])
        return self.events("error")

    def stop(self, may_crash=False):
        """Let it flush its log and exit. Fail if it wrote to stderr, or logged an error of its own."""
        self.hang_up()
        if self.process.stderr.closed:
            return
        with self.process:
            try:  # a second interrupt skips the drain
                eventually(lambda: self.process.send_signal(signal.SIGINT) or self.process.poll() is not None)
            finally:
                self.process.kill()
            status, stderr = self.wait(), self.process.stderr.read().decode()
        assert (status, stderr) == (0, "")
        assert self.events("stopped") or not self._read_log, "the end of its log was lost"
        assert may_crash or self.events("error") == []
