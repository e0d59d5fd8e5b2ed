"""How one upstream is reached. It outlives a reload that changes none of that, and so do its connections."""

from msgspec import structs

from sidecar.core.network import Endpoint, Upstream
from sidecar.net.dial import Dialer
from sidecar.net.source_address import LOCAL
from sidecar.upstream.pool import Pool
from sidecar.upstream.quota import ConnectionQuota


class Connector:
    def __init__(
        self,
        upstream: Upstream,
        quota: ConnectionQuota,
        age_s: float,
        source: str = LOCAL,
        listed: bool = True,
        ends_at_proxy: bool = False,
    ) -> None:
        self.upstream = upstream
        self.dialer = Dialer(upstream, source, listed, ends_at_proxy)
        self.ends_at_proxy = ends_at_proxy
        # A proxy that reads a request makes its Host agree with its URL.
        self.proxy_may_read = upstream.proxy is not None and not (
            upstream.endpoint.secure or upstream.keep_host
        )
        self.quota = quota
        self._listed = listed
        self.age_s = age_s
        self.shared_pool: Pool | None = None  # for a protocol whose connections serve any caller
        self._by_source: dict[str, Connector] = {}
        self._to_proxy: Connector | None = None

    def reaches(self, upstream: Upstream, age_s: float) -> bool:
        return (self.upstream, self.age_s) == (upstream, age_s)

    def to(self, endpoint: Endpoint, listed: bool) -> "Connector":
        return Connector(
            structs.replace(self.upstream, endpoint=endpoint), self.quota, self.age_s, listed=listed
        )

    def for_source(self, source: str) -> "Connector":
        """Its twin, whose connections come from this address. It is closed along with this one."""
        if source not in self._by_source:
            self._by_source[source] = Connector(self.upstream, self.quota, self.age_s, source)
        return self._by_source[source]

    def to_proxy(self) -> "Connector":
        """Its twin, whose connections are no tunnels. Most proxies allow those only to port 443."""
        if self._to_proxy is None:
            self._to_proxy = Connector(
                self.upstream, self.quota, self.age_s, listed=self._listed, ends_at_proxy=True
            )
        return self._to_proxy

    def close(self) -> None:
        if self._to_proxy is not None:
            self._to_proxy.close()
        if self.shared_pool is not None:
            self.shared_pool.close()
        for twin in self._by_source.values():
            twin.close()
