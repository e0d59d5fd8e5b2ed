"""Libraries would otherwise write to stderr from the loop, and could block it."""

import logging

from sidecar.core.failure.reply import describe_crash
from sidecar.core.lifecycle.cluster_info import Emit


class LibraryLogHandler(logging.Handler):
    def __init__(self, emit: Emit) -> None:
        super().__init__(logging.WARNING)
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        fields = {"logger": record.name, "detail": record.getMessage().partition("\n")[0]}
        self._emit("error", fields | (describe_crash(error) if error else {}))
