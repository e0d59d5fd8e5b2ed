"""How the sidecar sits in a pod: the library chart's values, with the same names and defaults."""

from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct, field

from sidecar import __version__
from sidecar.config.errors import ConfigError
from sidecar.config.plain import Map, written


class _Keys(Struct, forbid_unknown_fields=True, rename="camel"):
    pass


class Image(_Keys):
    repository: str = "deadline-sidecar"
    tag: str = ""
    digest: str = ""
    pull_policy: str = "IfNotPresent"
    pull_secrets: list[str] = []

    def __str__(self) -> str:
        return self.repository + (f"@{self.digest}" if self.digest else f":{self.tag or __version__}")


class Tls(_Keys):
    secret_name: str = ""
    listen: bool = True
    require_client_certificate: bool = False


class ProxyEnv(_Keys):
    enabled: bool = True
    no_proxy: list[str] = []


class Values(_Keys):
    enabled: bool = True
    image: Image = field(default_factory=Image)
    service_container: str = ""
    service_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    native: bool = True
    shutdown_delay_seconds: Annotated[int, Meta(ge=0)] = 5
    tls: Tls = field(default_factory=Tls)
    proxy_env: ProxyEnv = field(default_factory=ProxyEnv)
    resources: dict[str, Any] = {}
    security_context: dict[str, Any] = {}
    env: list[dict[str, Any]] = []
    volume_mounts: list[dict[str, Any]] = []


_USUAL: Map = {
    "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "128Mi"}},
    "securityContext": {
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}


def _over(lower: Any, upper: Any) -> Any:
    """As in Helm: maps are merged, and null takes a key out."""
    if not (isinstance(lower, dict) and isinstance(upper, dict)):
        return upper
    merged = lower | {key: _over(lower.get(key), value) for key, value in upper.items()}
    return {key: value for key, value in merged.items() if value is not None}


def read_values(layers: list[tuple[str, Map]]) -> Values:
    """Each layer has the name of its place. The last wins."""
    merged, values = _USUAL, msgspec.convert(_USUAL, Values)
    for place, layer in layers:
        try:
            own = {key: value for key, value in layer.items() if key != "config"}
            merged = _over(merged, yaml.load(written(own), yaml.CSafeLoader))
            values = msgspec.convert(merged, Values, strict=False)
        except (msgspec.ValidationError, yaml.YAMLError, ValueError) as error:
            raise ConfigError([f"{place}: {error}"]) from None
    return values
