"""Where a config comes from. Lowest first: the defaults, the file, the environment, the flags."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from hashlib import sha256
from pathlib import Path

from sidecar.config.certificates import PemFiles
from sidecar.config.document import compose, value_of
from sidecar.config.errors import ConfigError, Mistakes, UnknownValue
from sidecar.config.files import read_bounded
from sidecar.config.origins import Traced
from sidecar.config.reader import Reader
from sidecar.config.schema import File
from sidecar.config.settings import Settings, build_settings
from sidecar.config.values import read_bind

# No other SIDECAR_* variable is read, or complained about: Kubernetes injects some.
OVERRIDABLE = ("upstream", "listen", "admin", "timeout")
DEFAULT_BIND = "127.0.0.1"


class Source:
    def __init__(
        self, path: str | None, environ: Mapping[str, str], flags: Mapping[str, str | None], here: bool = True
    ) -> None:
        """If it is not to run `here`, `path` is only a name, and the files that it names are not read."""
        self._name = path or environ.get("SIDECAR_CONFIG") or ""
        self.path = Path(self._name) if self._name else None
        self._environ = environ
        self._flags = flags
        self._folder = Path(self._name).parent if here else None
        self.named_files: dict[Path, bytes | None] = {}  # as the last config that was parsed found them

    def read(self) -> bytes:
        try:
            return read_bounded(self.path) if self.path else b""
        except OSError as error:
            raise ConfigError([f"{self._name}: cannot read the file: {error.strerror}"]) from None

    def parse(self, data: bytes) -> Settings:
        return self.trace(data).settings

    def trace(self, data: bytes, within: Sequence[str] = ()) -> Traced:
        """`within` are the keys under which the config stands, as in a chart's values."""
        mistakes = Mistakes(self._name)
        reader = Reader(mistakes, self._environ)
        file = reader.read_file(reduce(value_of, within, compose(data, mistakes))) if self.path else File()
        for key in OVERRIDABLE:
            variable = f"SIDECAR_{key.upper()}"
            try:
                if (flag := self._flags.get(key)) is not None:
                    reader.override(file, key, flag, f"--{key}")
                elif text := self._environ.get(variable):
                    reader.override(file, key, text, variable)
            except UnknownValue:
                mistakes.unknown[key,] = mistakes.places[key,] = variable
        digest = sha256(data).hexdigest()[:12]
        files = PemFiles(self._folder, mistakes)
        self.named_files = files.contents
        settings = build_settings(
            file, mistakes, bind=self._bind(mistakes), environ=self._environ, files=files, digest=digest
        )
        return Traced(self._name, settings, file, mistakes)

    def _bind(self, mistakes: Mistakes) -> str:
        try:
            with suppress(UnknownValue):
                return read_bind(self._environ.get("SIDECAR_BIND", "").strip() or DEFAULT_BIND)
        except ValueError as error:
            mistakes.places["bind",] = "SIDECAR_BIND"
            mistakes.add(("bind",), str(error))
        return DEFAULT_BIND
