"""Says which sockets are ready. It has a descriptor of its own, so the loop can watch it."""

import select
import selectors


class _PortablePoller(selectors.DefaultSelector):
    """For trying the product where there is no epoll."""

    def poll(self, timeout: float, _most: int) -> list[tuple[int, int]]:
        return [(key.fd, events) for key, events in self.select(timeout)]


poller: "select.epoll | _PortablePoller"
if hasattr(select, "epoll"):
    poller, READABLE, WRITABLE = select.epoll(), select.EPOLLIN, select.EPOLLOUT
else:
    poller, READABLE, WRITABLE = _PortablePoller(), selectors.EVENT_READ, selectors.EVENT_WRITE
