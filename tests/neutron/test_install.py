"""tox installs a release's pins, and then this package with its dependencies."""

from importlib.metadata import version

import pytest

from tests.helpers import ROOT
from tests.neutron.stack import RELEASE


@pytest.mark.each_release
def test_installing_moved_none_of_neutrons_libraries():
    lines = (ROOT / f"tests/neutron/pins/neutron{RELEASE}.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))

    assert {"neutron", "oslo-config", "oslo-log", "pyroute2"} <= pins.keys()
    assert {name: version(name) for name in pins} == pins
