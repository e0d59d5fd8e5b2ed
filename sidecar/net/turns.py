"""Long work on the loop is done in slices, so that none of it delays a deadline."""

import asyncio
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TypeVar

from sidecar.core.permits import Permit
from sidecar.net.reactor import reactor

SLICE_S = 0.0003

_Item = TypeVar("_Item")


def in_slices(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """Each has the items that could be made in a slice of time. The last may be empty."""
    made, due_at = [], monotonic() + SLICE_S
    for item in items:
        made.append(item)
        if monotonic() >= due_at:
            yield made
            made, due_at = [], monotonic() + SLICE_S
    yield made


async def let_traffic_run() -> None:
    with Permit(reactor.tasks):
        await asyncio.sleep(0)
