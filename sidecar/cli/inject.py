"""`sidecar inject`."""

import re
import sys
from argparse import Namespace

from sidecar.cli.console import name_of, printable, read_input, show
from sidecar.cli.main import CommandError
from sidecar.config.document import compose
from sidecar.config.errors import ConfigError, Mistakes
from sidecar.config.plain import map_at
from sidecar.config.reader import Reader
from sidecar.config.variables import PodEnvironment
from sidecar.kubernetes.injection import Injection, Layer, Options, read_layer
from sidecar.kubernetes.pod import FIRST_WITH_SLEEP
from sidecar.kubernetes.stream import Stream
from sidecar.kubernetes.values import Image


def execute(arguments: Namespace) -> int:
    if arguments.remove and (arguments.configs or arguments.values or arguments.image):
        raise CommandError("--remove takes no --config, --values or --image")
    if arguments.image is not None and not re.fullmatch(r"\S+", arguments.image):
        raise CommandError("--image: write a name like registry.example.com/deadline-sidecar:0.1.0")
    options = Options(
        configs=[_read_config(name_of(path)) for path in arguments.configs],
        values=[_read_values(name_of(path)) for path in arguments.values],
        image=arguments.image,
        only=arguments.only,
        keep_service=arguments.keep_service,
        version=_version(arguments.kube_version),
    )
    name = name_of(arguments.manifest)
    stream = Stream(name, read_input(name))
    if not any("kind" in each for each in stream):
        raise ConfigError([f"{name}: it has no Kubernetes object: did the command that made it fail?"])
    injection = Injection(stream, options)
    injection.remove() if arguments.remove else injection.add()
    if injection.errors:
        raise ConfigError([printable(line) for line in dict.fromkeys(injection.errors)])
    text, notes = str(stream), injection.notes or ["there is no workload in these manifests"]
    if f"image: {Image()}\n" in text and not (arguments.image or arguments.remove):
        notes.append(f"no image is published as {Image()}: build it, push it, and name it with --image")
    print("\n".join(map(printable, notes)), file=sys.stderr)
    show([text.removesuffix("\n")] if text else [])
    return 0


def _read_config(name: str) -> Layer:
    """It may be only part of a config, so here only its keys and values are judged."""
    data, mistakes = read_input(name), Mistakes(name)
    Reader(mistakes, PodEnvironment({}, whole=False)).read_file(compose(data, mistakes))
    mistakes.raise_if_any()
    return name, read_layer(name, data)


def _read_values(name: str) -> Layer:
    """A chart's values have them under `sidecar`."""
    values = read_layer(name, read_input(name))
    return name, map_at(values, "sidecar") if "sidecar" in values else values


def _version(text: str | None) -> tuple[int, int]:
    found = re.match(r"v?([0-9]{1,4})\.([0-9]{1,4})", text or "")
    if text is not None and not found:
        raise CommandError("--kube-version: write a version like 1.29")
    return (int(found[1]), int(found[2])) if found else FIRST_WITH_SLEEP
