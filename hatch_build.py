"""Compiles the request path with mypyc when a wheel is built. The source is the same, and runs without it.

SIDECAR_COMPILE=0 never compiles, and SIDECAR_COMPILE=1 fails the build if it cannot.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Modules that define a msgspec Struct cannot be among these.
COMPILED = {
    "core": "durations permits",
    "core/deadlines": "caller_time calls deadline parents",
    "core/failure": "causes proxy_status reply",
    "core/lifecycle": "admit cluster_info edits exchange late observer outcome tracing tries watch_list",
    "core/message": "baggage deadline_headers dialects paths request request_ids trace_context",
    "core/overload": "admission auto_limit controller hogs place queue route_load",
    "core/retry": "budget hedge_delay",
    "core/routing": "policy table",
    "core/stats": "activity counts health incident spans totals unrouted",
    "downstream": "hold port relay",
    "http1": "attempt bodies caller heads layout pool proxy_form relay replies reply_shape "
    "request_shape requests templates",
    "http2": "attempt caller compression connection frames heads pool relay requests stream writer",
    "listeners": "accept handshake",
    "net": "addresses alarm footprint memory pending_connect reactor sockets tls transport",
    "telemetry": "log",
    "tracing": "otlp",
    "upstream": "attempt cluster cluster_map connector dispatch gate kept_reply pool quota "
    "replay retrier watch",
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
        # Calls within the library are then direct, and can be inlined.
        usual = os.environ.get("CFLAGS", sysconfig.get_config_var("CFLAGS"))
        environment = os.environ | {"CFLAGS": f"{usual} -fno-semantic-interposition -fno-plt"}
        environment.setdefault("MYPYC_OPT_LEVEL", "2")  # as fast as 3, and a tenth smaller
        if subprocess.run(command, cwd=work, env=environment, check=wish == "1").returncode:
            self.app.display_warning("mypyc could not compile, so this build is plain Python")
            return
        libraries = [*work.glob("*.so"), *work.glob("sidecar/**/*.so")]
        build_data["force_include"] |= {str(path): str(path.relative_to(work)) for path in libraries}
        build_data |= {"pure_python": False, "infer_tag": True}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._work.cleanup()
