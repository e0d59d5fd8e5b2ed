"""Runs the commands of docs/rollout.md, on free ports, before two FastAPI services."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.interop.clients import program
from tests.interop.servers import serving
from tests.kubernetes.manifests import APP, service, stream, workload
from tests.support.process import environment
from tests.support.wire import connect, eventually, free_port, request

DOCS = Path(__file__).parents[2] / "docs"
INVENTORY = """
import asyncio
from fastapi import FastAPI
app = FastAPI()

@app.get("/stock/{sku}")
async def stock(sku: int):
    await asyncio.sleep(14 if sku == 0 else 0)
"""


def test_the_commands_do_what_the_page_says(tmp_path):
    program("curl")
    ports = {usual: free_port() for usual in ("8000", "8800", "8801", "8802", "9000", "9800", "9802")}
    page = re.sub(
        "|".join(rf"\b{port}\b" for port in ports),
        lambda port: str(ports[port[0]]),
        (DOCS / "rollout.md").read_text(),
    )
    variables = environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", no_proxy="127.0.0.1")
    own_ports = {"SIDECAR_LISTEN": str(ports["8800"]), "SIDECAR_ADMIN": str(ports["8802"])}
    shells, outputs = [], []

    def run(script):
        path = tmp_path / f"said{len(shells)}"
        with path.open("w") as said:  # not a pipe, which the sidecar would hold open
            command = ["bash", "-euo", "pipefail", "-c", script]
            env = variables | (own_ports if "sidecar run" in script else {})
            shells.append(subprocess.Popen(command, cwd=tmp_path, env=env, stdout=said, process_group=0))
        assert shells[-1].wait() == 0, script + path.read_text()
        outputs.append(path.read_text())

    def get(port, path):
        return connect(ports[port]).send(request(f"GET {path}")).read_message()

    remember, *_, copy_baggage = re.findall(
        r"```python\n(.*?)```", (DOCS / "recipes.md").read_text(), re.DOTALL
    )
    (tmp_path / "orders.py").write_text(remember + copy_baggage)
    (tmp_path / "inventory.py").write_text(INVENTORY)
    objects = []
    for name, port in (("orders", ports["8000"]), ("inventory", ports["9000"])):
        objects += [workload(name=name, containers=[APP]), service(name, [{"port": 80, "targetPort": port}])]
    (tmp_path / "app.yaml").write_text(stream(*objects))
    uvicorn = [sys.executable, "-m", "uvicorn", "inventory:app", "--port", ports["9000"]]
    with serving(uvicorn, ports["9000"], tmp_path):
        try:
            for kind, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
                if kind == "sh":
                    run(block)
                elif kind == "yaml":
                    own = block.replace("outbound:\n", f"outbound:\n  listen: {ports['8801']}\n")
                    (tmp_path / "orders.yaml").write_text(own)
                elif block.startswith("-mode"):
                    for file in (tmp_path / "orders.yaml", tmp_path / "inventory.yaml"):
                        file.write_text(file.read_text().replace("mode: observe", "mode: enforce"))
                elif kind == "diff":
                    assert block in outputs[-1]
            _, _, _, suggested, explained, linked, injected = outputs
            assert len(re.findall(r"GET /\w+/\{\w+\}: .*p99.9 is .* 1,0\d\d samples", suggested)) == 3
            assert "payments has had no calls" in suggested and "finding" not in suggested
            assert "https://api.payments.example" in explained
            assert re.search(r'route="GET /stock/\{id\}".* 1000\.0', linked)
            assert injected.count("straight to the service") == 2

            for admin in ("8802", "9802"):
                eventually(lambda admin=admin: get(admin, "/routes").json["routes"][0]["mode"] == "enforce")
            assert get("8800", "/orders/0").status == 504
        finally:
            for shell in shells:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
