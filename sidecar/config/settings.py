"""Turns the keys that were given into settings, and finds the mistakes that lie between keys."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from sidecar.config.addresses import check_listeners, hosts_of, listener, outbound_listener
from sidecar.config.certificates import PemFiles
from sidecar.config.errors import KeyPath, Mistakes
from sidecar.config.headers import build_headers
from sidecar.config.policies import build_routes, refine
from sidecar.config.schema import (
    DependencyKeys,
    File,
    ListenTlsKeys,
    OutboundKeys,
    ReachKeys,
    TlsKeys,
    UpstreamKeys,
    given,
)
from sidecar.config.tracing import build_tracing
from sidecar.config.values import read_name, read_proxy
from sidecar.core.lifecycle.cluster_info import INBOUND, OUTBOUND, ClusterSettings
from sidecar.core.network import Address, EgressProxy, Endpoint, KeyPair, Limits, ListenTls, Tracing, Upstream
from sidecar.core.overload.admission import AUTO, NO_LIMIT
from sidecar.core.retry.budget import USUAL_SHARE
from sidecar.core.routing.policy import Policy

DEFAULT_SERVICE = "service"
OTHER = "other"  # the label of hosts that are no listed dependency
LISTEN_PORT, OUTBOUND_PORT, ADMIN_PORT = 8800, 8801, 8802
OUTBOUND_TIMEOUT_S = 25.0  # below the inbound default, so that a call fails before its parent
MOST_DEPENDENCIES = 1000

NOWHERE = Endpoint(Address("", 0))


class Drain(Struct, frozen=True, kw_only=True):
    delay_s: float = 0.0
    timeout_s: float = 25.0  # inside Kubernetes' 30 s between SIGTERM and SIGKILL


class Outbound(Struct, frozen=True, kw_only=True):
    listen: Address
    link_by: tuple[str, ...]
    dependencies: dict[str, ClusterSettings]
    hosts: dict[Address, str]  # the dependency that each names
    other: ClusterSettings  # its endpoint is whatever a call names


class Settings(Struct, frozen=True, kw_only=True):
    service: str
    inbound: ClusterSettings | None  # a worker has none
    outbound: Outbound | None
    admin: Address
    limits: Limits
    drain: Drain
    access_log: bool
    tracing: Tracing | None
    pairs: dict[KeyPath, KeyPair]  # by the section that names each
    digest: str

    @property
    def clusters(self) -> list[ClusterSettings]:
        calls = [*self.outbound.dependencies.values(), self.outbound.other] if self.outbound else []
        return [self.inbound, *calls] if self.inbound else calls


def build_settings(
    file: File, mistakes: Mistakes, *, bind: str, environ: Mapping[str, str], files: PemFiles, digest: str
) -> Settings:
    """`bind` is the host of a bare port."""
    builder = _Builder(file, mistakes, files)
    service, inbound = file.service or DEFAULT_SERVICE, None
    serves = file.upstream or file.routes or file.tls or file.listen_tls or ("upstream",) in mistakes.unknown
    is_worker = file.outbound is not None and not serves
    if not is_worker:
        builder.listeners["listen",] = listener(file.listen, LISTEN_PORT, bind)
        inbound = builder.cluster(INBOUND, service, [((), file)], Policy())
    admin = builder.listeners["admin",] = listener(file.admin, ADMIN_PORT, bind)
    outbound = None if file.outbound is None else builder.outbound(file.outbound)
    check_listeners(builder.listeners, builder.upstreams, mistakes)
    tracing = build_tracing(file.tracing, environ, files, mistakes)
    mistakes.raise_if_any()
    return Settings(
        service=service,
        inbound=inbound,
        outbound=outbound,
        admin=admin,
        limits=Limits(**given(file.limits)),
        drain=Drain(**given(file.drain)),
        access_log=bool(file.access_log),
        tracing=tracing,
        pairs=files.pairs,
        digest=digest,
    )


class _Builder:
    def __init__(self, file: File, mistakes: Mistakes, files: PemFiles) -> None:
        self._file = file
        self._mistakes = mistakes
        self._files = files
        self.listeners: dict[KeyPath, Address] = {}
        self.upstreams: dict[KeyPath, Endpoint | None] = {}

    def outbound(self, keys: OutboundKeys) -> Outbound:
        mistakes, place = self._mistakes, ("outbound",)
        base = Policy(timeout_s=OUTBOUND_TIMEOUT_S, observe=self._file.mode == "observe")
        other = self.cluster(OUTBOUND, OTHER, [(place, keys)], base)
        listen = self._listen_on_loopback(keys.listen or Address("", OUTBOUND_PORT), place)
        dependencies = []
        if len(keys.dependencies or ()) > MOST_DEPENDENCIES:
            mistakes.add((*place, "dependencies"), f"write at most {MOST_DEPENDENCIES}")
        for name, given_keys in (keys.dependencies or {}).items():
            path = (*place, "dependencies", name)
            own = given_keys or DependencyKeys()  # None is a mistake, already noted
            try:
                if read_name(name) == OTHER:
                    mistakes.add(path, "that is the label of hosts that are not listed: write another name")
            except ValueError as error:
                mistakes.add(path, str(error))
            if own.listen is not None:
                self._listen_on_loopback(own.listen, path)
            dependencies.append((path, own, self.cluster(OUTBOUND, name, [(place, keys), (path, own)], base)))
        return Outbound(
            listen=listen,
            link_by=tuple(keys.link_by or ()),
            dependencies={cluster.name: cluster for _, _, cluster in dependencies},
            hosts=hosts_of(dependencies, mistakes),
            other=other,
        )

    def cluster(
        self, direction: str, name: str, levels: Sequence[tuple[KeyPath, ReachKeys]], policy: Policy
    ) -> ClusterSettings:
        """`levels` are the sections that speak of it, the nearest last."""
        mistakes, (place, own) = self._mistakes, levels[-1]
        reach: dict[str, Any] = {"endpoint": NOWHERE}
        routes, fair_by, concurrency = None, None, AUTO if direction == INBOUND else NO_LIMIT
        retry_share = USUAL_SHARE
        for path, keys in levels:
            policy = refine(policy, keys, path, mistakes)
            reach |= given(keys, Upstream.__struct_fields__)
            concurrency = concurrency if keys.concurrency is None else keys.concurrency
            retry_share = retry_share if keys.retry_budget is None else keys.retry_budget
        if isinstance(own, UpstreamKeys):
            reach, routes, fair_by = reach | self._endpoint(own, place), own.routes, own.fair_by
        reach["proxy"] = self._proxy(reach.get("proxy", ""), own, place)
        origins = own.cors_origins or [] if isinstance(own, File) else []
        return ClusterSettings(
            direction=direction,
            name=name,
            upstream=Upstream(**reach),
            routes=build_routes(routes, policy, place, mistakes),
            deadline_headers=build_headers([((), self._file), *levels], mistakes),
            concurrency=concurrency,
            fair_by=fair_by or "",
            retry_share=retry_share,
            listen=self.listeners.get((*place, "listen")),
            listen_tls=self._listen_tls(own.listen_tls) if isinstance(own, File) else None,
            cors_origins=tuple(origin.encode() for origin in origins if origin),
        )

    def _listen_on_loopback(self, address: Address, place: KeyPath) -> Address:
        path = (*place, "listen")
        self.listeners[path] = outbound_listener(address, path, self._mistakes)
        return self.listeners[path]

    def _endpoint(self, keys: UpstreamKeys, place: KeyPath) -> dict[str, Any]:
        mistakes, tls = self._mistakes, keys.tls or TlsKeys()
        self.upstreams[*place, "upstream"] = keys.upstream
        if given(tls) and keys.upstream and not keys.upstream.secure:
            mistakes.add(
                (*place, "tls"), "the upstream does not use TLS: write https:// there, or remove this"
            )
        if keys.upstream is None and not any(map(mistakes.already_has, [place, (*place, "upstream")])):
            if place:
                mistakes.add(place, f"it has no upstream: write `upstream: http://{place[-1]}` below it")
            else:
                mistakes.add(
                    ("upstream",),
                    "none is given: write `upstream: http://127.0.0.1:8000`, "
                    "or use --upstream or SIDECAR_UPSTREAM",
                )
        return given(tls, Upstream.__struct_fields__) | {
            "endpoint": keys.upstream or NOWHERE,
            "ca_pem": self._files.authorities(tls.ca_file, (*place, "tls", "ca_file")),
            "pair": self._files.pair(tls, (*place, "tls")),
        }

    def _proxy(self, url: str, own: ReachKeys, place: KeyPath) -> EgressProxy | None:
        proxy, is_own = read_proxy(url), "proxy" in given(own)
        if proxy and is_own:
            self.upstreams[*place, "proxy"] = Endpoint(proxy.address)
        if proxy and isinstance(own, DependencyKeys) and own.upstream and own.upstream.authority is None:
            if is_own:
                self._mistakes.add((*place, "proxy"), "no proxy can reach a Unix socket: remove this")
            return None
        return proxy

    def _listen_tls(self, keys: ListenTlsKeys | None) -> ListenTls | None:
        mistakes, place = self._mistakes, ("listen_tls",)
        if keys is None:
            return None
        pair = self._files.pair(keys, place, is_required=True)
        client_ca_pem = self._files.authorities(keys.client_ca_file, (*place, "client_ca_file"))
        if keys.alpn == []:
            mistakes.add((*place, "alpn"), "the list is empty: write http/1.1, h2 or both")
        chosen = {"alpn": tuple(dict.fromkeys(keys.alpn))} if keys.alpn else {}
        return ListenTls(pair=pair, client_ca_pem=client_ca_pem, **chosen) if pair else None
