"""The admin port."""

import os
from importlib import import_module

# On import, aiohttp loads the system's authorities for its client. That costs 2 MB and a fifth of the start,
# and the admin port has no use for them.
_own_file = os.environ.get("SSL_CERT_FILE")
os.environ["SSL_CERT_FILE"] = os.devnull
import_module("aiohttp")
if _own_file is None:
    del os.environ["SSL_CERT_FILE"]
else:
    os.environ["SSL_CERT_FILE"] = _own_file
