"""Runs `remote_callers.py` in a network of its own, where this machine has addresses other than loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.interop.clients import program

SET_UP = """
    ip link set lo up
    ip link add eth0 type veth peer name eth1
    ip link set eth0 up
    for address in 192.0.2.1 192.0.2.2 192.0.2.9; do ip address add $address/32 dev eth0; done
    ip address add 2001:db8::1/128 dev eth0 nodad
    exec "$@"
"""


@pytest.mark.parametrize("part", ["http1", "http2", "gunicorn"])
def test_in_a_network_of_its_own(part):
    program("ip")
    tests = [sys.executable, "-m", "pytest", Path(__file__).with_name("remote_callers.py"), "-k", part]
    command = [program("unshare"), "-rn", "sh", "-ec", SET_UP, "-", *tests, "-n0", "-p", "no:cacheprovider"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
