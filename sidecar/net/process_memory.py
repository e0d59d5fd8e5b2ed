"""What the system says of this process's memory, which keeps the account's budget true."""

import asyncio
import mmap
from contextlib import suppress
from pathlib import Path

from sidecar.core.network import USUAL_MEMORY_BYTES
from sidecar.net.memory import memory

LOOK_EVERY_S = 0.25
LOOK_EVERY_S_WHEN_TIGHT = 0.05
WORTH_TRIMMING_BYTES = 2 << 20
NO_LIMIT_FROM = 1 << 60  # as cgroup v1 says that there is none


def cgroup_limit(root: Path = Path("/")) -> int:
    """The least of those on its cgroup and on the cgroups around that."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
                group = Path(own.lstrip("/"))
                limits += [
                    _number_in(root / "sys/fs/cgroup" / mount / each / name)
                    for each in (group, *group.parents)
                ]
    return min((limit for limit in limits if 0 < limit < NO_LIMIT_FROM), default=USUAL_MEMORY_BYTES)


def _number_in(path: Path, position: int = 0) -> int:
    with suppress(OSError, ValueError):
        return int(path.read_bytes().split()[position])
    return 0


def _resident_bytes() -> int:
    return _number_in(Path("/proc/self/statm"), 1) * mmap.PAGESIZE


def _trim() -> None:
    """glibc keeps what is freed in the middle of its heap, until it is asked."""
    import ctypes  # only now, since it takes memory too

    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class ProcessMemory:
    def __init__(self, limit: int | None) -> None:
        self._least_bytes = self._other_bytes = _resident_bytes()
        self.configure(limit)

    def configure(self, limit: int | None) -> None:
        memory.fit(limit or cgroup_limit(), self._other_bytes)

    async def watch(self) -> None:
        trimmed_to_bytes = _resident_bytes()
        while True:
            await asyncio.sleep(LOOK_EVERY_S_WHEN_TIGHT if memory.is_tight else LOOK_EVERY_S)
            self._measure()
            if self._other_bytes > trimmed_to_bytes + WORTH_TRIMMING_BYTES:
                _trim()
                self._measure()
                trimmed_to_bytes = self._other_bytes
            trimmed_to_bytes = min(trimmed_to_bytes, self._other_bytes)
            memory.fit(memory.limit, self._other_bytes)

    def _measure(self) -> None:
        self._other_bytes = max(_resident_bytes() - (memory.held - memory.in_kernel), self._least_bytes)
