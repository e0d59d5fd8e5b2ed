"""Runs `remote_callers.py`, which needs a network of its own."""

from pathlib import Path

import pytest

from tests.support.own_network import pass_in_own_network


@pytest.mark.parametrize("part", ["http1", "http2", "gunicorn"])
def test_in_a_network_of_its_own(part):
    pass_in_own_network(Path(__file__).with_name("remote_callers.py"), "-k", part)
