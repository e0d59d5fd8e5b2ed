"""Runs tests in a network of their own, where this machine has addresses other than loopback."""

import subprocess
import sys

from tests.interop.clients import program

SET_UP = """
    ip link set lo up
    ip link add eth0 type veth peer name eth1
    ip link set eth0 up
    for address in 192.0.2.1 192.0.2.2 192.0.2.9; do ip address add $address/32 dev eth0; done
    ip address add 2001:db8::1/128 dev eth0 nodad
    exec "$@"
"""


def pass_in_own_network(*arguments):
    """They are pytest's."""
    program("ip")
    tests = [sys.executable, "-m", "pytest", *arguments, "-n0", "-p", "no:cacheprovider"]
    command = [program("unshare"), "-rn", "sh", "-ec", SET_UP, "-", *tests]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
