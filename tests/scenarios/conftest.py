import pytest

from tests.support.callers import CALLERS
from tests.support.upstreams import Upstream


class Scene:
    """The real process, between a caller and an upstream that speak one version of HTTP."""

    def __init__(self, protocol, start):
        self.protocol, self.upstream, self._start = protocol, Upstream(protocol), start

    def begin(self, config="", **options):
        self.sidecar = self._start(config, self.upstream.url, **options)
        self.caller = self.new_caller()
        return self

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

    def new_caller(self, *address, authority=None, **source):
        return CALLERS[self.protocol](lambda: self.sidecar.connect(*address, **source), authority)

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
