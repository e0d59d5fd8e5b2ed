"""Each command's arguments, and its help."""

from typing import Any, NamedTuple


class Command(NamedTuple):
    summary: str
    arguments: str
    details: str
    examples: str


def _value(metavar: str, text: str, **more: object) -> dict[str, Any]:
    return {"metavar": metavar, "help": text, **more}


def _repeated(metavar: str, text: str, **more: object) -> dict[str, Any]:
    return _value(metavar, text, action="append", default=[], **more)


# A flag that means something else to one command has a name of its own, before `=`.
ARGUMENTS: dict[str, dict[str, Any]] = {
    "--config": _value("FILE", "the YAML config (default: $SIDECAR_CONFIG)"),
    "--upstream": _value("URL", "the service: http://host:port, https://host:port or unix:/path"),
    "--listen": _value("ADDR", "where callers connect: a port or host:port (default 8800)"),
    "--admin": _value("ADDR", "where the status page, probes and metrics are served (default 8802)"),
    "--timeout": _value("DURATION", "the limit of requests that match no route (default 30s)"),
    "--json": {"action": "store_true", "help": "print JSON, for a script"},
    "-q,--quiet": {"action": "store_true", "help": "do not list the routes"},
    "files": _value("FILE", "a config or a Kubernetes manifest; - is standard input", nargs="+"),
    "method": _value("METHOD", "like GET"),
    "target": _value("PATH_OR_URL", "a path for a request to the service, a URL for a call that it makes"),
    "-H,--header": _repeated("HEADER", "'Name: value', as for curl; may be repeated"),
    "urls": _value("ADMIN_URL", "a sidecar's admin port; give one for each pod", nargs="*"),
    "--write": _repeated("FILE", "put the limits in this config; give one for each service"),
    "--discover": {"action": "store_true", "help": "also propose routes and dependencies for what has none"},
    "--prometheus": _value("URL", "take the counts from this Prometheus, in place of admin ports"),
    "--since": _value("DURATION", "how far back to read Prometheus (default 7d)"),
    "--selector": _value("LABELS", """which of its series to read, like 'namespace="shop"'"""),
    "manifest": _value("FILE", "Kubernetes manifests; - is standard input"),
    "configs=--config": _repeated("FILE", "a config; later ones lie over earlier ones", dest="configs"),
    "--values": _repeated("FILE", "how the sidecar sits in the pod, with the library chart's keys"),
    "--image": _value("IMAGE", "the sidecar's image, in a registry of your own"),
    "--only": _repeated("NAME", "change only the workload of this name; may be repeated"),
    "--remove": {"action": "store_true", "help": "undo what inject did"},
    "--keep-service": {"action": "store_true", "help": "leave the Services as they are, for a second step"},
    "--kube-version": _value("VERSION", "the cluster's version, if it is below 1.30"),
    "--percentile": _value("P", "the share of requests that the limit is based on (default 99.9)"),
    "--headroom": _value("PERCENT", "how much is added to that (default 50)"),
    "--min": _value("DURATION", "the least limit to propose (default 10ms)"),
    "--openapi": _value("FILE", "an OpenAPI description, in JSON or YAML; - is standard input"),
    "--service": _value("NAME", "the name in errors, logs and metrics (default: the description's title)"),
    "--observe": {"action": "store_true", "help": "begin with mode: observe, which cuts nothing"},
}

OVERVIEW = """\
from no limits to the right ones:
  sidecar init --openapi openapi.json --observe > sidecar.yaml
  sidecar run --config sidecar.yaml      # and let traffic pass
  sidecar suggest 127.0.0.1:8802 --write sidecar.yaml
  sidecar check sidecar.yaml             # then write mode: enforce

`sidecar COMMAND --help` has examples. The exit status is 0 if all is well,
1 for findings or a failure, and 2 for bad usage or an invalid config.
"""

COMMANDS = {
    "run": Command(
        "serve",
        "--config --upstream --listen --admin --timeout",
        "An upstream is all that it needs. A changed file applies without a restart.\n"
        "A flag wins over its variable (like SIDECAR_UPSTREAM), and that over the file.",
        """
sidecar run --upstream http://127.0.0.1:8000 --timeout 5s
sidecar run --config sidecar.yaml""",
    ),
    "demo": Command(
        "run the proxy before built-in services, and print requests to try",
        "--listen --admin",
        "",
        """
sidecar demo
sidecar demo --listen 9000 --admin 9002""",
    ),
    "init": Command(
        "print a starter config",
        "--openapi --service --upstream --observe",
        "With --openapi it has a route for each operation, limited by its x-timeout.",
        """
sidecar init > sidecar.yaml
sidecar init --openapi openapi.yaml --observe > sidecar.yaml
curl -s http://127.0.0.1:8000/openapi.json | sidecar init --openapi -""",
    ),
    "inject": Command(
        "add the sidecar to Kubernetes manifests",
        "manifest configs=--config --values --image --only --remove --keep-service --kube-version",
        "It prints them with the sidecar, its ConfigMap, and the Services pointed at it.\n"
        'A workload opts out with the annotation deadline-sidecar/inject: "false".',
        """
sidecar inject --image IMAGE --config defaults.yaml --config orders.yaml app.yaml
kustomize build . | sidecar inject --image IMAGE --keep-service - | kubectl apply -f -
sidecar inject --remove injected.yaml""",
    ),
    "suggest": Command(
        "propose limits from measured latency, late replies included",
        "urls --write --discover --prometheus --since --selector --percentile --headroom --min --json",
        "It prints a routes: map, or edits a config in place. Where too little was seen,\n"
        "a route keeps its limit and a comment says why. The limits of several services nest.",
        """
sidecar suggest 127.0.0.1:8802
sidecar suggest 127.0.0.1:8802 --discover --write sidecar.yaml
sidecar suggest 127.0.0.1:8802 127.0.0.1:9802 --write orders.yaml --write inventory.yaml
sidecar suggest --prometheus http://127.0.0.1:9090 --since 7d
sidecar suggest --percentile 99 --headroom 100 127.0.0.1:8802""",
    ),
    "check": Command(
        "find mistakes in configs, and limits that nest badly",
        "files --upstream -q,--quiet --json",
        "A dependency is paired with the file whose service has its name. A call that\n"
        "waits no longer than that service's own limit is a finding, with exit status 1.",
        """
sidecar check sidecar.yaml
sidecar check orders.yaml inventory.yaml
helm template shop ./chart | sidecar check --quiet -""",
    ),
    "explain": Command(
        "show a request's route, its limit, and what is forwarded",
        "method target --config -H,--header --upstream --timeout --json",
        "Nothing is sent. Each setting comes with the line that gave it.",
        """
sidecar explain --config sidecar.yaml GET /orders/7
sidecar explain --config sidecar.yaml POST /orders -H 'X-Deadline-Ms: 250'
sidecar explain --config sidecar.yaml GET http://inventory/stock/7 --json""",
    ),
    "schema": Command(
        "print the config's JSON Schema",
        "",
        "For completion in an editor, save it, and begin the config with this line:\n"
        "  # yaml-language-server: $schema=sidecar.schema.json",
        """
sidecar schema > sidecar.schema.json""",
    ),
}
