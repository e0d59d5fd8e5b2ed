import io
import sys
from typing import NamedTuple

import pytest
import yaml

from sidecar.cli import inject as command
from sidecar.cli.main import parse_arguments


class Printed(NamedTuple):
    text: str
    notes: str

    @property
    def objects(self):
        return [each for each in yaml.safe_load_all(self.text) if each]

    def one(self, kind, name="orders"):
        [found] = (each for each in self.objects if (each["kind"], each["metadata"]["name"]) == (kind, name))
        return found

    def pod(self, name="orders"):
        return self.one("Deployment", name)["spec"]["template"]["spec"]

    def config(self, name="orders"):
        return yaml.safe_load(self.one("ConfigMap", f"{name}-sidecar")["data"]["sidecar.yaml"])


@pytest.fixture
def inject(capsys, monkeypatch, tmp_path):
    """The command, in this process. A flag in braces, or of several lines, is the text of a file."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def inject(manifest, *flags):
        words = list(flags)
        for at, word in enumerate(words):
            if "\n" in word or word.startswith("{"):
                words[at] = str(tmp_path / f"file{at}.yaml")
                (tmp_path / f"file{at}.yaml").write_text(word)
        data = manifest if isinstance(manifest, bytes) else manifest.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        command.execute(parse_arguments(["inject", *words, "-"]))
        return Printed(*capsys.readouterr())

    return inject
