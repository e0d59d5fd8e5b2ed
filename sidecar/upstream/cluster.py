"""An upstream under the config in force: its routes, the edits to its requests, and how it is reached."""

from typing import Final

from msgspec import structs

from sidecar.core.lifecycle.cluster_info import ClusterInfo
from sidecar.core.lifecycle.edits import HeaderEdits
from sidecar.net.source_address import ANY_OWN
from sidecar.upstream.connector import Connector

MOST_SOURCES: Final = 64


class Cluster:
    def __init__(
        self, info: ClusterInfo, connector: Connector, remote: bool = False, tls: bool = False
    ) -> None:
        """The last two speak of its callers."""
        self.info = info
        self.connector = connector
        self.edits = HeaderEdits(info, connector.upstream, remote, tls)
        self._remote = remote
        self._over_tls: Cluster | None = None
        self._without_tls: Cluster | None = None
        self._by_source: dict[str, Cluster] = {}

    def called_from(self, source: str) -> "Cluster":
        """For a caller that is not local. No connection serves two source addresses."""
        found = self._by_source.get(source)
        if found is not None:
            return found
        if self.connector.upstream.connect_from == "loopback":
            return self
        if len(self._by_source) >= MOST_SOURCES and source != ANY_OWN:
            return self.called_from(ANY_OWN)
        found = self._by_source[source] = Cluster(self.info, self.connector.for_source(source), remote=True)
        return found

    def called_over_tls(self) -> "Cluster":
        if self._over_tls is None:
            self._over_tls = Cluster(self.info, self.connector, self._remote, tls=True)
        return self._over_tls

    def without_tls(self) -> "Cluster":
        """For a tunnel whose client brings its own."""
        if self._without_tls is None:
            plain = structs.replace(self.connector.upstream.endpoint, secure=False)
            self._without_tls = Cluster(self.info, self.connector.to(plain, self.info.listed))
        return self._without_tls
