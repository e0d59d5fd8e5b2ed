"""The harness must fail a test whose sidecar went wrong, however shortly before the end."""

import pytest

from tests.support.process import ANY_PORTS, Sidecar, patched

BROKEN = """
    import sidecar.app
    real = sidecar.app.App.metrics
    def metrics(app):
        {fault}
        return real(app)
    sidecar.app.App.metrics = metrics
"""


@pytest.mark.parametrize(
    "fault",
    [
        "app.registries.emit('error', {})",
        "import os; os.write(2, b'complaint')",
        "import os, signal; signal.signal(signal.SIGINT, lambda *_: os._exit(0))",
    ],
    ids=["logged error", "stderr", "lost log"],
)
def test_a_fault_at_the_very_end_fails_the_test(service, fault):
    command = patched(BROKEN.format(fault=fault))
    sidecar = Sidecar(["run", "--upstream", service.url, *ANY_PORTS], command)
    assert sidecar.admin("/metrics").status == 200
    with pytest.raises(AssertionError):
        sidecar.stop()
