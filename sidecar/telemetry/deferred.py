"""Imports single modules of a package without the rest, which every pod would hold in memory for nothing."""

import sys
from importlib.util import find_spec, module_from_spec


def defer(name: str) -> None:
    """The package's `__init__` then runs only when one of its own names is first asked for."""
    spec = None if name in sys.modules else find_spec(name)
    if spec is None or (loader := spec.loader) is None:
        return
    package = sys.modules[name] = module_from_spec(spec)

    def load_the_rest(attribute: str) -> object:
        if attribute.startswith("_") or find_spec(f"{name}.{attribute}"):
            raise AttributeError(attribute)
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package).update(__getattr__=load_the_rest, __version__="")  # aiohttp's modules import that
