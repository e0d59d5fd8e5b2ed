"""How long each command takes with 1,000 routes, from its start to its exit, and `run` until it is ready."""

import http.client
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from textwrap import indent

from bench.processes import START_WITHIN_S, free_port, print_table, running
from bench.setup import WORK, program
from bench.upstreams import web_server

ROUTES = 1000
WORKLOADS = 200
ROUNDS = 7
MOST_S = 1.0

_OPERATION = """\
    get:
      operationId: getResource{number}
      summary: Read one resource
      x-timeout: {limit}ms
      parameters:
        - {{name: id, in: path, required: true, schema: {{type: string, format: uuid}}}}
        - {{name: fields, in: query, description: The fields to return, schema: {{type: string}}}}
      responses:
        "200":
          description: The resource
          content:
            application/json:
              schema:
                type: object
                properties:
                  id: {{type: string, description: Its id}}
                  created: {{type: string, format: date-time}}
        "404": {{description: There is none}}
"""

_WORKLOAD = """\
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app{number}
  labels: {{app: app{number}, team: shop, app.kubernetes.io/version: "1.{number}"}}
spec:
  replicas: 3
  selector:
    matchLabels: {{app: app{number}}}
  template:
    metadata:
      labels: {{app: app{number}}}
    spec:
      containers:
        - name: app
          image: registry.example.com/app{number}:1
          ports: [{{name: http, containerPort: 3000}}]
          env:
            - {{name: MODE, value: live}}
            - {{name: PASSWORD, valueFrom: {{secretKeyRef: {{name: app{number}, key: password}}}}}}
          readinessProbe: {{httpGet: {{path: /ready, port: http}}}}
          resources: {{requests: {{cpu: 100m, memory: 128Mi}}, limits: {{memory: 256Mi}}}}
---
apiVersion: v1
kind: Service
metadata: {{name: app{number}}}
spec:
  selector: {{app: app{number}}}
  ports: [{{port: 80, targetPort: http}}]
"""


def _path(number: int) -> str:
    return f"/api/v{number % 3}/resource{number}/{{id}}"


def _words(number: int) -> str:
    """No segment has so many siblings that it would be taken for an id."""
    return "/".join(f"part{digit}" for digit in f"{number:04o}")


def _write_inputs(upstream: int) -> None:
    def routes(more_ms: int) -> str:
        return "routes:\n" + "".join(f"  GET {_path(n)}: {100 + n + more_ms}ms\n" for n in range(ROUTES))

    at = f"upstream: http://127.0.0.1:{upstream}\n"
    calls = indent(f"upstream: http://stock\n{routes(100)}", " " * 6)
    configs = {
        "stock": f"service: stock\n{at}{routes(0)}",
        "orders": f"service: orders\n{at}outbound:\n  dependencies:\n    stock:\n{calls}",
    }
    for name, text in configs.items():
        (WORK / f"{name}.yaml").write_text(text)
    maps = [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"sidecar.yaml": text}}
        for name, text in configs.items()
    ]
    (WORK / "manifest.yaml").write_text("\n---\n".join(map(json.dumps, maps)))
    (WORK / "workloads.yaml").write_text("".join(_WORKLOAD.format(number=n) for n in range(WORKLOADS)))
    (WORK / "defaults.yaml").write_text("timeout: 5s\nroutes: {GET /ready: 1s}\noutbound: {timeout: 4s}\n")
    paths = (f"  {_path(n)}:\n{_OPERATION.format(number=n, limit=100 + n)}" for n in range(ROUTES))
    (WORK / "openapi.yaml").write_text(f"openapi: 3.1.0\ninfo: {{title: Stock}}\npaths:\n{''.join(paths)}")


def _get(connection: http.client.HTTPConnection, path: str) -> int:
    connection.request("GET", path)
    reply = connection.getresponse()
    reply.read()
    return reply.status


def _connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5))


@contextmanager
def _ready(config: str, port: int, admin_port: int) -> Iterator[float]:
    """Gives the seconds from its start until /readyz answered."""
    command = [
        program("sidecar"),
        "run",
        "--config",
        config,
        "--listen",
        str(port),
        "--admin",
        str(admin_port),
    ]
    began_at = time.monotonic()
    with subprocess.Popen(command, cwd=WORK, stdout=subprocess.DEVNULL) as process:
        try:
            while True:
                with suppress(OSError), _connect(admin_port) as admin:
                    if _get(admin, "/readyz") == 200:
                        break
                if process.poll() is not None or time.monotonic() > began_at + START_WITHIN_S:
                    raise SystemExit("the sidecar did not start")
                time.sleep(0.005)
            yield time.monotonic() - began_at
        finally:
            process.kill()


def _time_start() -> float:
    with _ready("stock.yaml", free_port(), free_port()) as took_s:
        return took_s


def _time_command(line: str) -> float:
    """What it prints goes to the file after `>`, and what it edits is a fresh copy."""
    words, _, output = line.partition(" > ")
    shutil.copy(WORK / "stock.yaml", WORK / "edited.yaml")
    with (WORK / (output or "printed")).open("w") as file:
        began_at = time.monotonic()
        command = [program("sidecar"), *words.split()]
        result = subprocess.run(command, cwd=WORK, stdout=file, stderr=subprocess.PIPE, text=True)
    if result.returncode:
        raise SystemExit(f"{line}: {result.stderr}")
    return time.monotonic() - began_at


@contextmanager
def _prometheus(port: int, admin_port: int) -> Iterator[None]:
    """It has scraped that admin port a few times."""
    job = {"job_name": "pods", "static_configs": [{"targets": [f"127.0.0.1:{admin_port}"]}]}
    (WORK / "prometheus.yaml").write_text(
        json.dumps({"global": {"scrape_interval": "5s"}, "scrape_configs": [job]})
    )
    command = [
        program("prometheus"),
        "--config.file=prometheus.yaml",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with (
        tempfile.TemporaryDirectory() as data,
        subprocess.Popen(
            [*command, f"--storage.tsdb.path={data}"], cwd=WORK, stderr=subprocess.DEVNULL
        ) as process,
    ):
        try:
            time.sleep(20)
            yield
        finally:
            process.kill()


def run(names: list[str]) -> dict[str, bool]:
    if "sidecar" not in names:
        return {}
    port, admin_port, web = free_port(), free_port(), web_server()
    _write_inputs(web.port)
    lines = {
        "`check`": "check stock.yaml",
        "`check`, a caller and its service": "check orders.yaml stock.yaml",
        "`check`, the same in a manifest": "check manifest.yaml",
        "`explain`": "explain --config stock.yaml GET /api/v0/resource999/7",
        "`suggest`, every route used": f"suggest --percentile 50 127.0.0.1:{admin_port}",
        "`suggest --write`, every limit changed": f"suggest --percentile 50 {admin_port} --write edited.yaml",
        "`suggest --discover --write`, 1,000 more": f"suggest --discover {admin_port} --write edited.yaml",
        f"`inject`, {WORKLOADS} workloads": "inject --config defaults.yaml workloads.yaml > injected.yaml",
        "`inject` again": "inject --config defaults.yaml injected.yaml",
        "`inject --remove`": "inject --remove injected.yaml",
        "`check`, those workloads": "check injected.yaml",
        "`init --openapi`, in YAML": "init --openapi openapi.yaml",
        "`schema`": "schema",
    }
    timers: dict[str, Callable[[], float]] = {"`run`, until ready": _time_start}
    timers |= {title: partial(_time_command, line) for title, line in lines.items()}
    with running(web), _ready("stock.yaml", port, admin_port):
        with _connect(port) as caller:
            for number in [*range(ROUTES)] * 3:
                _get(caller, f"{_path(number).format(id=7)}?reply=small")
                _get(caller, f"/{_words(number)}/7?reply=small")
        times_s = {title: [timer() for _ in range(ROUNDS)] for title, timer in timers.items()}
        with _prometheus(port := free_port(), admin_port):
            line = f"suggest --percentile 50 --prometheus 127.0.0.1:{port}"
            times_s["`suggest --prometheus`"] = [_time_command(line) for _ in range(ROUNDS)]
    rows = [
        [title, f"{statistics.median(s) * 1000:.0f}", f"{max(s) * 1000:.0f}"] for title, s in times_s.items()
    ]
    print_table([f"With {ROUTES:,} routes", "Median ms", "Most ms"], rows)
    medians = {title: statistics.median(each) for title, each in times_s.items()}
    return {
        f"run is ready within {MOST_S:g} s": medians.pop("`run`, until ready") < MOST_S,
        f"each command answers within {MOST_S:g} s": max(medians.values()) < MOST_S,
    }
