import socket
import ssl
import tempfile
from contextlib import ExitStack
from textwrap import dedent

import pytest
import trustme

from tests.support.process import ANY_PORTS, Sidecar
from tests.support.tls import Secret
from tests.support.wire import Service, eventually


@pytest.fixture
def service():
    service = Service()
    yield service
    service.close()


@pytest.fixture
def launch():
    """Starts processes. None may write to stderr, or log an error of its own unless that is the test."""
    with ExitStack() as stack:

        def launch(*arguments, may_crash=False, **options):
            sidecar = Sidecar(arguments, **options)
            stack.callback(sidecar.stop, may_crash)
            return sidecar

        yield launch


@pytest.fixture
def start(launch, service, tmp_path_factory, request):
    """Starts a sidecar with this config, before `service` unless told otherwise."""

    def start(config="", upstream=None, ports=ANY_PORTS, name="orders", **options):
        path = tmp_path_factory.mktemp("config") / "sidecar.yaml"
        path.write_text(f"service: {name}\nupstream: {upstream or service.url}\n{dedent(config)}")
        if request.path.parent.name != "process":  # those are about the process itself
            options.setdefault("command", None)
        sidecar = launch("run", "--config", path, *ports, **options)
        sidecar.config = path
        return sidecar

    return start


@pytest.fixture(scope="session")
def _shared():
    service = Service()
    sidecar = Sidecar(["run", "--upstream", service.url, *ANY_PORTS])
    yield sidecar, service
    sidecar.stop()
    service.close()


@pytest.fixture
def pair(_shared):
    """A sidecar with the default config, and its service. Tests share the process, but no connection."""
    sidecar, service = _shared
    errors = len(sidecar.events("error"))
    yield sidecar, service
    sidecar.hang_up()
    service.hang_up()
    eventually(lambda: not sidecar.metric("connections"), "connections to close")
    assert sidecar.metric("in_flight") == 0
    assert sidecar.errors_so_far()[errors:] == []
    sidecar.hang_up()
    service.sock.setblocking(False)
    with pytest.raises(BlockingIOError):
        service.sock.accept()  # the test has accounted for every connection


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """Its `path` is a PEM file, and `server(name)` gives a context that serves that name."""
    authority = trustme.CA()
    authority.path = tmp_path_factory.mktemp("tls") / "ca.pem"
    authority.cert_pem.write_to_path(authority.path)

    def server(name="127.0.0.1"):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(name).configure_cert(context)
        return context

    authority.server = server
    return authority


@pytest.fixture
def secret(authority, tmp_path):
    return Secret(tmp_path / "secret", authority)


@pytest.fixture
def make_service(authority):
    """Returns a service on "http", "https" or "unix", and the config that trusts it."""
    services = []
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path

        def make_service(scheme, **options):
            if scheme == "unix":
                options |= {"address": f"{folder}/{len(services)}.sock", "family": socket.AF_UNIX}
            if scheme == "https":
                options.setdefault("tls", authority.server())
            services.append(Service(**options))
            return services[-1], f"tls: {{ca_file: {authority.path}}}\n" if scheme == "https" else ""

        yield make_service
    for service in services:
        service.close()
