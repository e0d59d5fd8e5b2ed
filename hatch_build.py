"""Compiles the request path with mypyc when a wheel is built. The source is the same, and runs without it.

SIDECAR_COMPILE=0 never compiles, and SIDECAR_COMPILE=1 fails the build if it cannot.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Modules that define a msgspec Struct cannot be among these.
COMPILED = {
    "core": "aftermath baggage caller_time calls counts deadline deadline_headers dialects durations "
    "exchange lane links paths report request_ids routes watches",
    "gateway": "destination directory gateway",
    "http1": "bodies caller heads layout pool proxy_form relay replies reply_shape request_shape requests "
    "upstream watch",
    "http2": "caller compression connection frames heads relay requests stream upstream watch",
    "net": "alarm hold link tls turns watch",
}


class Compile(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._work = tempfile.TemporaryDirectory()
        wish = os.environ.get("SIDECAR_COMPILE")
        if version == "editable" or wish == "0":
            return
        work = Path(self._work.name)
        shutil.copytree(Path(self.root, "sidecar"), work / "sidecar")
        files = [
            f"sidecar/{folder}/{name}.py" for folder, names in COMPILED.items() for name in names.split()
        ]
        command = [sys.executable, "-m", "mypyc", "--ignore-missing-imports", *files]
        if subprocess.run(command, cwd=work, check=wish == "1").returncode:
            self.app.display_warning("mypyc could not compile, so this build is plain Python")
            return
        libraries = [*work.glob("*.so"), *work.glob("sidecar/*/*.so")]
        build_data["force_include"] |= {str(path): str(path.relative_to(work)) for path in libraries}
        build_data |= {"pure_python": False, "infer_tag": True}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._work.cleanup()
