"""Says which descriptors are ready."""

import select
import selectors
from collections.abc import Callable


class _PortablePoller(selectors.DefaultSelector):
    """For trying the product where there is no epoll."""

    def poll(self, timeout: float, _most: int) -> list[tuple[int, int]]:
        return [(key.fd, events) for key, events in self.select(timeout)]


poller: "select.epoll | _PortablePoller"
if hasattr(select, "epoll"):
    poller, READABLE, WRITABLE = select.epoll(), select.EPOLLIN, select.EPOLLOUT
else:
    poller, READABLE, WRITABLE = _PortablePoller(), selectors.EVENT_READ, selectors.EVENT_WRITE

# What to call for each descriptor that is no transport.
readers: dict[int, Callable[[], object]] = {}


def add_reader(descriptor: int, reader: Callable[[], object]) -> None:
    poller.register(descriptor, READABLE)
    readers[descriptor] = reader


def remove_reader(descriptor: int) -> None:
    if readers.pop(descriptor, None) is not None:
        poller.unregister(descriptor)


_one = select.poll()


def has_input(descriptor: int) -> bool:
    """Or an end. This costs far less than the exception of a read that finds nothing."""
    _one.register(descriptor, select.POLLIN)
    ready = _one.poll(0)
    _one.unregister(descriptor)
    return len(ready) > 0
