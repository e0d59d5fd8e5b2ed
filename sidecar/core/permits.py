"""Counts what is in use. Whoever uses one holds a permit, and releases it."""


class Usage:
    taken = 0


class Permit:
    def __init__(self, usage: Usage) -> None:
        usage.taken += 1
        self._usage: Usage | None = usage

    def release(self) -> None:
        """Only the first call counts."""
        if self._usage is not None:
            self._usage.taken -= 1
            self._usage = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()
