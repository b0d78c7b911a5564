import contextlib

import pytest

from scanner import DeviceScanner, ScannerError
from tests.functional.host import Host, Neighbour, isolate
from tests.functional.processes import Command, Daemon
from tests.helpers import cannot_run

try:
    isolate()  # now, while the process has a single thread
    NO_NAMESPACES = None
except (ScannerError, OSError) as error:
    NO_NAMESPACES = f"The tests on the real kernel need namespaces: {error}"


@pytest.fixture(autouse=True)
def host():
    if NO_NAMESPACES:
        cannot_run(NO_NAMESPACES)
    with contextlib.closing(Host()) as host:
        yield host


@pytest.fixture
def real_taps(host):
    if not host.real_taps:
        cannot_run("They need /dev/net/tun, and this user may not open it.")


@pytest.fixture
def neighbour(host):
    with contextlib.closing(Neighbour("other")) as neighbour:
        yield neighbour


@pytest.fixture
def devices(host):
    with DeviceScanner() as devices:
        yield devices


@pytest.fixture
def spawn(host):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **how: stack.enter_context(contextlib.closing(Command(*args, **how)))


@pytest.fixture
def daemon(host, tmp_path):
    with contextlib.closing(Daemon(tmp_path)) as daemon:
        yield daemon
