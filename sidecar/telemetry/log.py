"""JSON lines on stdout, or text on a terminal.

A thread does the writing, so a reader that stalls costs log lines and never traffic.
"""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from sidecar.core.failure.reply import describe_crash

MOST_QUEUED_BYTES = 8 * 1024 * 1024
GATHER_S = 0.02  # a burst of timeouts wakes the writer once
CLOSE_WITHIN_S = 1.0

_LEVELS = {
    **dict.fromkeys(["timeout", "failure", "late_reply", "abandoned", "cut"], "warning"),
    **dict.fromkeys(
        ["restart_needed", "tunnelled", "goaway", "dead_connection", "overload_began", "shed"], "warning"
    ),
    **dict.fromkeys(["call_timeout", "inner_timeout", "calls_not_linked", "export_failed"], "warning"),
    **dict.fromkeys(["error", "config_rejected", "certificate_invalid"], "error"),
}
_TEXT_OMITS = ("direction", "cut", "mode", "address")


def _as_json(event: str, fields: Mapping[str, object]) -> bytes:
    line = {"time": datetime.now(UTC), "level": _LEVELS.get(event, "info"), "event": event, **fields}
    return msgspec.json.encode(line) + b"\n"


def _as_text(event: str, fields: Mapping[str, object]) -> bytes:
    words = [f"{datetime.now():%H:%M:%S.%f}"[:-3], event]
    for name, value in fields.items():
        if name not in _TEXT_OMITS or value is True or value == "observe":
            text = str(value)
            words.append(f"{name}={text if text.isprintable() and ' ' not in text else repr(text)}")
    return " ".join(words).encode() + b"\n"


class Log:
    def __init__(self, descriptor: int = 1) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._format = _as_text if os.isatty(descriptor) else _as_json
        # No lock: each count of bytes has one thread that adds to it, and a deque is safe between threads.
        self._lines: deque[bytes] = deque()
        self._emitted_bytes = self._written_bytes = 0
        self._has_work = threading.Event()
        threading.Thread(target=self._write_for_ever, name="log", daemon=True).start()

    def emit(self, event: str, fields: Mapping[str, object]) -> None:
        line = self._format(event, fields)
        if self._emitted_bytes - self._written_bytes + len(line) > MOST_QUEUED_BYTES:
            self.dropped += 1
            return
        self._emitted_bytes += len(line)
        self._lines.append(line)
        if not self._has_work.is_set():
            self._has_work.set()

    def close(self) -> None:
        gives_up_at = time.monotonic() + CLOSE_WITHIN_S
        while self._written_bytes < self._emitted_bytes and time.monotonic() < gives_up_at:
            time.sleep(GATHER_S / 4)

    def _write_for_ever(self) -> None:
        while self._has_work.wait():
            time.sleep(GATHER_S)
            self._has_work.clear()
            batch = b"".join([self._lines.popleft() for _ in range(len(self._lines))])
            if unwritten := self._write(batch):
                self.dropped += unwritten.count(b"\n")
            self._written_bytes += len(batch)

    def _write(self, batch: bytes) -> bytes:
        """Return what could not be written, as when the reader has gone."""
        rest = memoryview(batch)
        with suppress(OSError):
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:  # whoever shares the pipe has made it non-blocking
                    select.select([], [self._descriptor], [])
        return bytes(rest)


class LibraryLogHandler(logging.Handler):
    """Libraries would otherwise write to stderr from the loop, and could block it."""

    def __init__(self, log: Log) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        fields = {"logger": record.name, "detail": record.getMessage().partition("\n")[0]}
        self._log.emit("error", fields | (describe_crash(error) if error else {}))
