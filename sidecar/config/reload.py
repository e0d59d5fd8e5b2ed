"""Notices that the config has changed.

It compares contents, so it needs to know nothing of how they changed: an editor's rename, or the swap of
a ConfigMap's `..data` link. Reading and parsing are done in a thread, where they delay no deadline.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from time import time

from sidecar.config.certificates import untimely
from sidecar.config.errors import ConfigError, KeyPath
from sidecar.config.files import read_bounded
from sidecar.config.settings import Settings
from sidecar.config.source import Source
from sidecar.core.network import KeyPair

POLL_S = 0.4

# The file's bytes (or why there are none), and those of the certificates and keys that it names.
Snapshot = tuple[bytes | list[str], dict[Path, bytes | None]]


class Reloader:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._pairs: dict[KeyPath, KeyPair] = {}  # in force
        self._again_at = inf  # in Unix time, when a certificate that came early becomes valid
        # A pipe, as from `--config <(…)`, can be read only once.
        self._watchable = source.path is not None and source.path.is_file()
        self._previous: Snapshot | None = None
        self._loaded: Snapshot | None = None

    def first_settings(self) -> Settings:
        data = self._source.read()
        settings = self._source.parse(data)
        self._pairs = settings.pairs
        self._loaded = self._previous = (data, self._source.named_files)
        return settings

    def insist(self) -> None:
        """Load the file even if it has not changed."""
        self._loaded = None

    async def watch(
        self,
        prepare: Callable[[Settings], None],
        apply: Callable[[Settings], None],
        reject: Callable[[ConfigError], None],
    ) -> None:
        """`prepare` runs in the thread; the other two, on the loop."""
        while self._watchable:
            await asyncio.sleep(POLL_S)
            try:
                settings = await asyncio.to_thread(self.poll)
                if settings is not None:
                    await asyncio.to_thread(prepare, settings)
                    apply(settings)
            except ConfigError as error:
                reject(error)
            except Exception as error:  # the next change must still be noticed
                reject(ConfigError([f"{self._source.path}: cannot be applied: {error!r}"]))

    def poll(self) -> Settings | None:
        """A half-written file can be valid YAML, so a change counts only once two reads agree."""
        snapshot = self._snapshot()
        steady, self._previous = snapshot == self._previous, snapshot
        if not steady or (snapshot == self._loaded and time() < self._again_at):
            return None
        self._loaded, self._again_at = snapshot, inf
        data = snapshot[0]
        if isinstance(data, list):
            raise ConfigError(data)
        try:
            settings = self._source.parse(data)
        finally:  # a file that is missing is watched too
            self._loaded = (data, self._source.named_files)
        self._refuse_worse_pairs(settings.pairs, time())
        self._pairs = settings.pairs
        return settings

    def _refuse_worse_pairs(self, pairs: dict[KeyPath, KeyPair], now: float) -> None:
        """A certificate that is not valid now never replaces one that is."""
        good = [place for place, pair in self._pairs.items() if not untimely(pair, now)]
        worse = {place: pairs[place] for place in good if place in pairs and untimely(pairs[place], now)}
        self._again_at = min(
            (pair.valid_from for pair in worse.values() if pair.valid_from > now), default=inf
        )
        if worse:
            raise ConfigError(
                [f"{' > '.join(place)}: {untimely(pair, now)}" for place, pair in worse.items()]
            )

    def _snapshot(self) -> Snapshot:
        try:
            return self._source.read(), {path: _read_if_there(path) for path in self._source.named_files}
        except ConfigError as error:
            return error.lines, {}


def _read_if_there(path: Path) -> bytes | None:
    with suppress(OSError):
        return read_bounded(path)
    return None
