import json
import os
import pty
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from sidecar.cli.main import parse_arguments
from sidecar.cli.usage import COMMANDS
from tests.support.process import ANY_PORTS, COMMAND, environment, sidecar_command
from tests.support.wire import connect, reply, request

SAMPLES = sorted((Path(__file__).parents[2] / "config").glob("*.yaml"))


def test_check_shows_what_it_understood():
    result = sidecar_command("check", *SAMPLES, EXPORT_TIMEOUT="90s")
    assert (result.returncode, result.stderr) == (0, "")
    assert "800ms  GET /orders/{id}" in result.stdout
    assert "90s  /exports/*" in result.stdout


@pytest.mark.parametrize("command", [["check"], ["run", "--config"]])
def test_a_mistake_gets_file_line_and_fix_with_exit_2(tmp_path, command):
    path = tmp_path / "bad.yaml"
    path.write_text("upstream: http://127.0.0.1:8000\nroutes:\n  /a: 30\n")
    result = sidecar_command(*command, path)
    assert (result.returncode, result.stderr) == (
        2,
        f"{path}:3: routes > /a: 30 has no unit: write 30s or 30ms\n",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage:"),
        (["run"], "use --upstream"),
        (["run", "--upstream", "http://127.0.0.1:1", "--timeout", "5"], "--timeout: 5 has no unit"),
        (["demo", "--listen", "x"], "--listen: 'x' is not an address"),
        (["check", "/no/such.yaml"], "/no/such.yaml: cannot read"),
        (["check", "/"], "/: cannot read"),
        (["chek"], "did you mean check?"),
        (["check", "--jsno", "x"], "did you mean --json?"),
        (["run", "sidecar.yaml"], "did you mean --config sidecar.yaml?"),
        (["explain", "GET", "/"], "write --config FILE"),
        (["init", "--openapi", SAMPLES[0]], "this is not an OpenAPI description"),
        (["init", "--openapi", "http://127.0.0.1:1/"], "| sidecar init --openapi -"),
        (["init", "--upstream", "8000"], "--upstream: an upstream needs a scheme"),
        (["init", "--service", "a\nb"], "--service: write a name"),
        (["suggest", "ftp://127.0.0.1:1"], "is not an admin port's URL"),
        (["suggest", "127.0.0.1:99999"], "is not an admin port's URL"),
        (["suggest", "1", "--percentile", "0.999"], "like 99.9"),
        (["suggest", "1", "--headroom", "0.5"], "like 50"),
        (["suggest", "1", "--min", "5"], "--min: 5 has no unit"),
    ],
)
def test_bad_usage_has_no_traceback(arguments, message):
    result = sidecar_command(*arguments)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_port_in_use_is_a_failure_with_its_cause(service):
    result = sidecar_command(
        "run", "--upstream", "http://127.0.0.1:1", "--listen", "0", "--admin", service.port
    )
    assert result.returncode == 1
    assert f"cannot listen on 127.0.0.1:{service.port}: Address already in use" in result.stderr


def test_schema_prints_json():
    assert "routes" in json.loads(sidecar_command("schema").stdout)["properties"]


def test_the_environment_alone_is_enough(launch, service):
    variables = {"UPSTREAM": service.url, "LISTEN": "0", "ADMIN": "0", "TIMEOUT": "9s", "SERVICE_PORT": "80"}
    sidecar = launch("run", variables={f"SIDECAR_{name}": value for name, value in variables.items()})
    caller = sidecar.send(request())
    assert int(service.take().send(reply()).request["X-Deadline-Ms"]) <= 8990
    assert caller.read_message().status == 200
    assert sidecar.log[0]["listen"].startswith("127.0.0.1:")


def test_a_terminal_gets_text_and_no_escape_codes_from_a_caller(service):
    master, slave = pty.openpty()
    with subprocess.Popen([*COMMAND, "run", "--upstream", service.url, *ANY_PORTS], stdout=slave) as process:
        try:
            with os.fdopen(master) as terminal:
                port = re.findall(r" started .*listen=127.0.0.1:(\d+)", terminal.readline())[0]
                caller = connect(int(port)).send(
                    request("GET /", "X-Deadline-Ms: 0", "X-Request-Id: a\x1b[2J")
                )
                line = terminal.readline()
                caller.close()
        finally:
            process.kill()
            os.close(slave)
    assert " timeout request_id='a\\x1b[2J' " in line
    assert " cause=deadline_expired " in line


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name):
    examples = sidecar_command("help", name).stdout.partition("examples:")[2]
    lines = re.findall(r"sidecar ([^|>\n]+)", examples)
    assert {parse_arguments(shlex.split(line)).command for line in lines} == {name}


@pytest.mark.parametrize(
    ("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_colour_is_only_for_a_terminal(variables, coloured):
    master, slave = pty.openpty()
    variables = {"TERM": "xterm", "NO_COLOR": ""} | variables
    subprocess.run(
        [*COMMAND, "check", "-q", SAMPLES[-1]], stdout=slave, env=environment(**variables), check=True
    )
    assert (b"\x1b[" in os.read(master, 1000)) == coloured
    assert "\x1b" not in sidecar_command("check", *SAMPLES, **variables).stdout
    os.close(master)
    os.close(slave)


def test_the_starter_config_runs_and_so_do_its_examples(tmp_path, launch, service):
    path, text = tmp_path / "s.yaml", sidecar_command("init", "--upstream", service.url).stdout
    path.write_text(text)
    caller = launch("run", "--config", path, *ANY_PORTS).send(request())
    service.take().send(reply())
    assert caller.read_message().status == 200
    path.write_text(re.sub(r"(?m)^#(?! \w)", "", text))
    assert "300ms  GET /stock/{sku}" in sidecar_command("check", path).stdout


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], "yaml msgspec asyncio"),
        (["check", SAMPLES[0]], "aiohttp asyncio"),
        (["init"], "aiohttp asyncio"),
        (["explain", "--config", SAMPLES[0], "GET", "/"], "aiohttp"),
        (["run"], "sidecar.advice"),
    ],
)
def test_a_command_imports_only_what_it_needs(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *map(str, arguments)]
    said = subprocess.run(command, capture_output=True, text=True, env=environment()).stderr
    imported = set(re.findall(r"\| +(\S+)\n", said))
    assert "argparse" in imported and not imported & set(unwanted.split())
