import pytest

from tests.support.callers import CALLERS
from tests.support.tls import ALPN, caller_context, secured
from tests.support.upstreams import Upstream


class Scene:
    """The real process, between a caller and an upstream that speak one version of HTTP."""

    def __init__(self, protocol, start):
        self.protocol, self.upstream, self._start = protocol, Upstream(protocol), start
        self.listen_tls, self.tls = "", None  # the keys of the first, and the callers' context

    def begin(self, config="", **options):
        config += f"\nlisten_tls: {{{self.listen_tls}}}" * bool(self.listen_tls)
        self.sidecar = self._start(config, self.upstream.url, **options)
        self.caller = self.new_caller()
        return self

    def use_tls(self, secret, authority):
        self.listen_tls, self.tls = secret.keys, caller_context(authority, ALPN[self.protocol])
        return self

    def connect(self, *address, tls=None, **source):
        wire, tls = self.sidecar.connect(*address, **source), tls or self.tls
        return secured(wire, tls) if tls else wire

    def begin_calling(self, keys, url=None, name="far", **options):
        """The caller is a service, and calls the dependency `name`, which has these keys."""
        dependency = f"{name}: {{upstream: '{url or self.upstream.url}', listen: 0, {keys}}}"
        self.begin(f"outbound: {{listen: 0, dependencies: {{{dependency}}}}}", **options)
        self.caller = self.new_caller(self.sidecar.ports[name])
        return self

    def counts(self, metric):
        """By its `reason` or its `result`."""
        samples = [each for each in self.sidecar.samples() if each.name == f"sidecar_{metric}_total"]
        return {each.labels.get("reason") or each.labels["result"]: each.value for each in samples}

    def new_caller(self, *address, authority=None, **options):
        return CALLERS[self.protocol](lambda: self.connect(*address, **options), authority)

    def send(self, *arguments, **keywords):
        """Return both ends of a request."""
        return self.caller.request(*arguments, **keywords), self.upstream.take()

    def warm_up(self):
        """The next request goes on a connection that has been used."""
        call, received = self.send("GET /warm")
        received.answer()
        assert call.result().status == 200


@pytest.fixture(params=CALLERS)
def protocol(request):
    return request.param


@pytest.fixture
def scene(protocol, start):
    scene = Scene(protocol, start)
    yield scene
    scene.upstream.close()


@pytest.fixture(params=["plain", "tls"])
def either_scene(request, scene, secret, authority):
    """Its callers connect in plain text, and then with TLS."""
    return scene.use_tls(secret, authority) if request.param == "tls" else scene
