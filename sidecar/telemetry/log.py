"""JSON lines on stdout, or text on a terminal.

A thread does the writing, so a reader that stalls costs log lines and never traffic.
"""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Final

import msgspec

MOST_QUEUED_BYTES: Final = 8 * 1024 * 1024
GATHER_S: Final = 0.02  # a burst of timeouts wakes the writer once
CLOSE_WITHIN_S: Final = 1.0

_STDOUT: Final = 1
_encode: Final = msgspec.json.Encoder().encode
_now: Final = datetime.now
_LEVELS: Final = {
    **dict.fromkeys(["timeout", "failure", "late_reply", "abandoned", "cut"], "warning"),
    **dict.fromkeys(
        ["restart_needed", "tunnelled", "goaway", "dead_connection", "overload_began", "shed"], "warning"
    ),
    **dict.fromkeys(["call_timeout", "inner_timeout", "calls_not_linked", "export_failed"], "warning"),
    **dict.fromkeys(["error", "config_rejected", "certificate_invalid"], "error"),
}
_TEXT_OMITS: Final = ("direction", "cut", "mode", "address")


def _as_json(event: str, fields: Mapping[str, object]) -> bytes:
    beginning: bytes = _encode({"time": _now(UTC), "level": _LEVELS.get(event, "info"), "event": event})
    own: bytes = _encode(fields)  # apart, since to merge the two would cost more than to encode them
    return b"".join((beginning[:-1], b"," if fields else b"", own[1:], b"\n"))


def _as_text(event: str, fields: Mapping[str, object]) -> bytes:
    words = [f"{datetime.now():%H:%M:%S.%f}"[:-3], event]
    for name, value in fields.items():
        if name not in _TEXT_OMITS or value is True or value == "observe":
            text = str(value)
            words.append(f"{name}={text if text.isprintable() and ' ' not in text else repr(text)}")
    return " ".join(words).encode() + b"\n"


class Log:
    def __init__(self) -> None:
        self.dropped = 0
        self._format = _as_text if os.isatty(_STDOUT) else _as_json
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
                    rest = rest[os.write(_STDOUT, rest) :]
                except BlockingIOError:  # whoever shares the pipe has made it non-blocking
                    select.select([], [_STDOUT], [])
        return bytes(rest)
