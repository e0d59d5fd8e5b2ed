"""The admin port.

It uses aiohttp's low-level server. The package's own `__init__` would also load its client, its framework and
the system's authorities, which take over 4 MB in every pod. So that file runs only when it is needed.
"""

import sys
from importlib.util import find_spec, module_from_spec


def _defer_aiohttp() -> None:
    spec = find_spec("aiohttp")
    assert spec is not None
    package, loader = module_from_spec(spec), spec.loader

    def load_the_rest(name: str) -> object:
        if loader is None or name.startswith("_") or find_spec(f"aiohttp.{name}"):
            raise AttributeError(name)
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, name)

    vars(package).update(__getattr__=load_the_rest, __version__="")  # its modules put that in `Server`
    sys.modules["aiohttp"] = package


if "aiohttp" not in sys.modules:
    _defer_aiohttp()
