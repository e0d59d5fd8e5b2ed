"""Helm, Podman and curl, as a user runs them."""

import json
import os
import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.interop.clients import program
from tests.support.process import COMMAND

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm/deadline-sidecar"
LIBRARY = ROOT / "helm/deadline-sidecar-lib"
OWN_IMAGE = {"image": {"repository": "orders", "tag": "1"}}


def from_the_page(file):
    page = (ROOT / "docs/kubernetes.md").read_text()
    return re.search(rf"```yaml\n# {re.escape(file)}\n(.*?)```", page, re.DOTALL)[1]


def outbound(**inventory):
    return {"dependencies": {"inventory": {"upstream": "http://inventory:8800"} | inventory}}


def attempt(name, *arguments, given=None, **variables):
    environment = os.environ | {"KUBECONFIG": os.devnull} | variables  # never the user's cluster
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, input=given or "", capture_output=True, text=True, env=environment)


def run(*arguments, **options):
    result = attempt(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_for(probe, what, patience_s=90):
    gives_up_at = time.monotonic() + patience_s
    while not (result := probe()):
        assert time.monotonic() < gives_up_at, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


@contextmanager
def server(name, *arguments, **variables):
    with tempfile.TemporaryFile("w+") as log:
        command = [program(name), *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables)
        try:
            yield
        finally:
            process.kill()
            process.wait()
            log.seek(0)
            print(log.read()[-3000:])


def curl(url, *options):
    """The status, which is 0 if there was no reply, and the body."""
    text = attempt(
        "curl", "-s", "--noproxy", "*", "--max-time", 20, "-w", "%{http_code}", *options, url
    ).stdout
    return int(text[-3:]), text[:-3]


def image():
    program("podman")
    if "TEST_IMAGE" not in os.environ:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("TEST_IMAGE does not name a built image")
    return os.environ["TEST_IMAGE"]


def events(container, event):
    lines = run("podman", "logs", container).splitlines()
    return [e for e in (json.loads(line) for line in lines if line.startswith("{")) if e["event"] == event]


def see_a_200_a_504_and_a_late_reply(container, url="http://127.0.0.1:8800"):
    wait_for(lambda: curl(f"{url}/fast")[0] == 200, "a 200")
    status, body = curl(f"{url}/slow")
    problem = json.loads(body)
    assert (status, problem["cause"]) == (504, "response_timeout")
    late = wait_for(lambda: events(container, "late_reply"), "the late reply")
    assert (problem["request_id"], 200) in [(event["request_id"], event["status"]) for event in late]


class Manifest(list):
    def all(self, kind):
        return [item for item in self if item["kind"] == kind]

    def one(self, kind):
        [item] = self.all(kind)
        return item

    @property
    def pod(self):
        return self.one("Deployment")["spec"]["template"]["spec"]

    @property
    def service(self):
        return self.pod["containers"][0]

    @property
    def sidecar(self):
        return self.pod.get("initContainers", self.pod["containers"])[-1]

    @property
    def file(self):
        [text] = [m["data"]["sidecar.yaml"] for m in self.all("ConfigMap") if "sidecar.yaml" in m["data"]]
        return text

    @property
    def config(self):
        return yaml.safe_load(self.file)


def _template(flags, chart, helm):
    return helm, "template", "orders", chart, "--namespace", "shop", "--values", "-", *flags


def render(values=None, *flags, chart=CHART, helm="helm"):
    text = run(*_template(flags, chart, helm), given=json.dumps(values or {}))
    return Manifest(filter(None, yaml.safe_load_all(text)))


def inject(text, *flags):
    command = [*COMMAND, "inject", *map(str, flags), "-"]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return Manifest(filter(None, yaml.safe_load_all(result.stdout)))


def refusal(values, *flags, chart=CHART, helm="helm"):
    result = attempt(*_template(flags, chart, helm), given=json.dumps(values))
    assert result.returncode, "it rendered"
    return result.stderr


def sidecar(**keys):
    return {"sidecar": keys}


def variables_of(container):
    return {variable["name"]: variable.get("value") for variable in container.get("env", [])}
