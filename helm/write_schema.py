"""Writes each chart's values.schema.json: `make chart-schema`.

Helm checks `sidecar:` against the library's schema in every chart that depends on it. The config's
part is the product's own. The rest follows values.yaml, so that a misspelt key is an error.
"""

import json
from pathlib import Path
from typing import Any

import yaml

from sidecar.config.schema import json_schema

HERE = Path(__file__).parent
Schema = dict[str, Any]

_TYPES = {bool: "boolean", str: "string", list: "array", dict: "object"}
_OPEN = {"type": "object"}
_PORT_OR_NONE = {"type": "integer", "minimum": 0, "maximum": 65535}
_COUNT_OR_NULL = {"type": ["integer", "null"], "minimum": 0}
_TEXTS = {"type": "array", "items": {"type": "string"}}
_LABELS = {"type": "object", "additionalProperties": {"type": "string"}}
_IMAGE = {
    "image.digest": {"type": "string", "pattern": "^(sha256:[0-9a-f]{64})?$"},
    "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
}
_LIBRARY = _IMAGE | {
    "image.pullSecrets": _TEXTS,
    "servicePort": _PORT_OR_NONE,
    "shutdownDelaySeconds": {"type": "integer", "minimum": 0},
    "proxyEnv.noProxy": _TEXTS,
    "resources": _OPEN,
    "securityContext": _OPEN,
    "podMonitor.labels": _LABELS,
    "podMonitor.interval": {"type": "string", "pattern": "^([0-9]+(h|m|s))+$"},
    "alerts.labels": _LABELS,
    "alerts.alertLabels": _LABELS,
    "alerts.timeoutRatio": {"type": "number", "minimum": 0, "maximum": 1},
    "alerts.shedRatio": {"type": "number", "minimum": 0, "maximum": 1},
    "alerts.loopLagSeconds": {"type": "number", "minimum": 0},
    "alerts.certificateDays": {"type": "number", "minimum": 0},
    "dashboard.labels": _LABELS,
}
_APPLICATION = _IMAGE | {
    "sidecar": _OPEN,
    "containerPort": _PORT_OR_NONE,
    "replicaCount": _COUNT_OR_NULL,
    "terminationGracePeriodSeconds": _COUNT_OR_NULL,
    "service.type": {"enum": ["ClusterIP", "NodePort", "LoadBalancer"]},
    "service.port": _PORT_OR_NONE | {"minimum": 1},
    "podLabels": _LABELS,
    "podAnnotations": _LABELS,
    "podSecurityContext": _OPEN,
    "securityContext": _OPEN,
    "test.path": {"type": "string", "pattern": "^(/|$)"},
}


def _describe(default: Any, exact: dict[str, Schema], path: str = "") -> Schema:
    if path in exact:
        return exact[path]
    if not (isinstance(default, dict) and default):
        return {"type": _TYPES[type(default)]}
    keys = {key: _describe(value, exact, f"{path}.{key}".lstrip(".")) for key, value in default.items()}
    return {"type": "object", "additionalProperties": False, "properties": keys}


def _chart_schema(chart: str, exact: dict[str, Schema]) -> Schema:
    defaults = yaml.safe_load((HERE / chart / "values.yaml").read_text())
    # Helm gives `global` to every chart that is a dependency. Before 3.18 it reads no later draft.
    schema = _describe(defaults | {"global": {}}, exact)
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema}


def schemas() -> dict[str, Schema]:
    config = json_schema()
    del config["$schema"]
    definitions = {"$defs": config.pop("$defs")}
    return {
        "deadline-sidecar-lib": _chart_schema("deadline-sidecar-lib", _LIBRARY | {"config": config})
        | definitions,
        "deadline-sidecar": _chart_schema("deadline-sidecar", _APPLICATION),
    }


if __name__ == "__main__":
    for name, content in schemas().items():
        (HERE / name / "values.schema.json").write_text(json.dumps(content, indent=2) + "\n")
