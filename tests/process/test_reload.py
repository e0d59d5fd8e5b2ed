import signal
import threading

import pytest

from tests.support.process import ANY_PORTS
from tests.support.wire import eventually, in_background, reply, request


class Volume:
    """A ConfigMap volume, laid out and updated as the kubelet does it."""

    def __init__(self, folder, text):
        self.folder, self.path, self._versions = folder, folder / "sidecar.yaml", 0
        self.update(text)
        self.path.symlink_to("..data/sidecar.yaml")

    def update(self, text):
        self._versions += 1
        version = self.folder / f"..{self._versions}"
        version.mkdir()
        (version / "sidecar.yaml").write_text(text)
        (self.folder / "..data_tmp").symlink_to(version.name)
        (self.folder / "..data_tmp").rename(self.folder / "..data")
        (self.folder / f"..{self._versions - 1}" / "sidecar.yaml").unlink(missing_ok=True)


def test_reloads_under_load_fail_no_request_and_reset_no_counter(launch, make_service, tmp_path):
    def config(turn):
        return f"upstream: {services[turn % 2].url}\nroutes:\n  /a: {100 * turn}s\n"

    def call():
        caller, budgets = sidecar.connect(), []
        while not enough.is_set():
            message = caller.send(request("POST /a", body=b"x")).read_message()
            assert message.status == 200
            budgets.append(round(int(message.body), -5))
        return budgets

    services, enough = [make_service("http")[0] for _ in range(2)], threading.Event()
    for service in services:
        service.answer_always(lambda asked: reply(asked["X-Deadline-Ms"].encode()))
    volume = Volume(tmp_path, config(1))
    sidecar = launch("run", "--config", volume.path, *ANY_PORTS)
    callers = [in_background(call) for _ in range(8)]
    for turn in (2, 3, 4):
        volume.update(config(turn))
        eventually(lambda turn=turn: sidecar.metric("route_timeout_seconds", route="/a") == 100 * turn)
    sidecar.process.send_signal(signal.SIGHUP)
    eventually(lambda: sidecar.metric("config_reloads_total", result="ok") == 4)
    enough.set()
    budgets = [caller.result() for caller in callers]
    assert all(seen == sorted(seen) and set(seen) == {100_000, 200_000, 300_000, 400_000} for seen in budgets)
    assert sidecar.metric("requests_total", route="/a", code="200") == sum(map(len, budgets))


def test_a_request_in_flight_keeps_its_limit(start, service):
    sidecar = start()
    caller = sidecar.send(request())
    upstream = service.take()
    sidecar.config.write_text("service: orders\nupstream: unix:/no/such.sock\ntimeout: 1ms")
    sidecar.event("config_reloaded")
    upstream.send(reply())
    assert caller.read_message().status == 200
    assert upstream.is_closed()


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (
            lambda path: path.write_text("upstream: http://127.0.0.1:1\ntimeout: 5"),
            ":2: timeout: 5 has no unit",
        ),
        (lambda path: path.write_text(""), "empty"),
        (lambda path: path.unlink(), "cannot read"),
    ],
    ids=["invalid", "empty", "missing"],
)
def test_a_bad_file_keeps_the_last_good_config(start, spoil, error):
    sidecar = start("timeout: 7s")
    good = sidecar.config.read_text()
    spoil(sidecar.config)
    assert error in sidecar.event("config_rejected")["errors"][0]
    assert sidecar.metric("route_timeout_seconds") == 7
    sidecar.config.write_text(good.replace("7s", "8s"))
    eventually(lambda: sidecar.metric("route_timeout_seconds") == 8)
    assert sidecar.metric("config_reloads_total", result="rejected") == 1


def test_a_change_that_needs_a_restart_says_so_and_the_rest_applies(start):
    sidecar = start("listen: 0\nadmin: 0\n", ports=[])
    sidecar.config.write_text(sidecar.config.read_text().replace("listen: 0", "listen: 1") + "timeout: 3s")
    sidecar.event("restart_needed", key="listen")
    assert sidecar.metric("route_timeout_seconds") == 3


def test_sighup_with_no_file_is_harmless(launch, service):
    sidecar = launch("run", "--upstream", service.url, *ANY_PORTS)
    sidecar.process.send_signal(signal.SIGHUP)
    assert service.is_left_alone()
    assert sidecar.admin("/readyz").status == 200
