import pytest

from tests.functional.conftest import NO_NAMESPACES
from tests.helpers import cannot_run
from tests.neutron.stack import running
from tests.uml.machine import KERNEL, UmlStack


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    if NO_NAMESPACES:
        cannot_run(NO_NAMESPACES)
    if not KERNEL.exists():
        cannot_run("VLANs, bonds and the legacy tables need Debian's user-mode-linux.")
    with running(tmp_path_factory.mktemp("uml"), UmlStack) as stack:
        yield stack


@pytest.fixture(scope="package")
def compute(stack):
    return stack.compute


@pytest.fixture(scope="package")
def vlan(stack):
    return stack.add_vlan()


@pytest.fixture(scope="package")
def vm(vlan):
    """A running port for the tests to share."""
    return vlan.booted()
