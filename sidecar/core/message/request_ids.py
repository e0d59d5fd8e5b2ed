"""Request ids: random ones of 32 hexadecimal digits, and those of calls, which extend their parent's."""

import os
from binascii import hexlify
from collections import OrderedDict
from typing import Final

LONGEST_ID: Final = 200
MOST_NUMBERED_IDS: Final = 10_000

_stock: Final[list[bytes]] = []


def new_request_id() -> bytes:
    if not _stock:  # in bulk: a system call for each would cost more than matching the route
        _stock.extend(hexlify(os.urandom(16 * 256), b" ", 16).split())
    return _stock.pop()


def child_id(parent_id: bytes, number: int) -> bytes:
    """A parent's id that leaves no room may have been cut short, so a number would not make it unique."""
    numbered = b"%s.%d" % (parent_id, number)
    if len(numbered) <= LONGEST_ID:
        return numbered
    return parent_id[: LONGEST_ID - 33] + b"." + new_request_id()


class CallNumbers:
    """Callers repeat ids. The numbers of calls then go on, since an id may be an idempotency key."""

    def __init__(self) -> None:
        self._last: OrderedDict[int, int] = OrderedDict()  # by hash: a collision only skips some numbers

    def next_for(self, parent_id: bytes, after: int) -> int:
        key = hash(parent_id)
        number = self._last[key] = max(self._last.pop(key, 0), after) + 1
        if len(self._last) > MOST_NUMBERED_IDS:
            self._last.popitem(last=False)
        return number
