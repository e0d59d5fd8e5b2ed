"""What a running sidecar does not need stays out of its memory, and can still be had."""

import subprocess
import sys

CODE = """
import sys, sidecar.cli.run
unneeded = {"aiohttp.client", "aiohttp.web_app", "prometheus_client.metrics", "ruamel.yaml", "difflib", "jh2"}
assert not unneeded & set(sys.modules), unneeded & set(sys.modules)
from aiohttp import ClientSession, __version__, web
from prometheus_client import Counter
assert __version__ and web.Application and ClientSession and Counter
"""


def test_unneeded_modules_are_loaded_only_when_asked_for():
    subprocess.run([sys.executable, "-c", CODE], check=True)
