"""Reads the files that a config is made of."""

import errno
from pathlib import Path

MOST_FILE_BYTES = 1024 * 1024  # a ConfigMap holds no more


def read_bounded(path: Path) -> bytes:
    with path.open("rb") as file:
        data = file.read(MOST_FILE_BYTES + 1)
    if len(data) > MOST_FILE_BYTES:
        raise OSError(errno.EFBIG, "it is larger than 1 MiB")
    return data
