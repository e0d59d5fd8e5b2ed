"""Random ids of 32 hexadecimal digits."""

import os
from binascii import hexlify
from typing import Final

_stock: Final[list[bytes]] = []


def new_request_id() -> bytes:
    if not _stock:  # in bulk: a system call for each would cost more than matching the route
        _stock.extend(hexlify(os.urandom(16 * 256), b" ", 16).split())
    return _stock.pop()
