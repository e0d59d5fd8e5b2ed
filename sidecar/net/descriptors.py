"""How the process's file descriptors are shared out."""

import fcntl
import os
import resource
from contextlib import suppress

MOST_CONNECTIONS = 100_000
MOST_ADMIN_CONNECTIONS = 32
MOST_REFUSALS = 24
# The rest is for the loop, the listeners, standard streams, lookups and the config file.
KEPT_BACK = MOST_ADMIN_CONNECTIONS + MOST_REFUSALS + 24
MOST_MADE_ROOM_FOR = 65536  # at 8 bytes each


def claim_descriptors() -> int:
    """Raise the soft limit. Return how many callers fit, each with a connection to the upstream."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    enough = 2 * MOST_CONNECTIONS + KEPT_BACK
    wanted = enough if hard == resource.RLIM_INFINITY else min(hard, enough)
    if wanted > soft:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], enough)
    _grow_table(min(limit, MOST_MADE_ROOM_FOR))
    return max((limit - KEPT_BACK) // 2, limit // 8)


def _grow_table(size: int) -> None:
    """Otherwise Linux stops a process with threads for some 15 ms, each time that its descriptors double."""
    with suppress(OSError):
        os.close(fcntl.fcntl(1, fcntl.F_DUPFD, size - 1))
