"""A signal handler may run between any two lines, so these tests try each."""

import contextlib
import itertools
import select
import sys

import pytest

from scanner import DeviceScanner, ScannerError
from tests.functional.processes import python
from tests.helpers import PATIENCE, AsleepError, interrupted

READERS = "scanner.core.tracker", "scanner.netlink.monitor"


@pytest.mark.parametrize("handler", [lambda d: d.mark_updated("tap0"), DeviceScanner.close])
def test_a_wait_never_sleeps_through_a_mark_or_a_close(host, mocker, handler):
    def sleep(fds, timeout):
        if not select.select(fds, (), (), 0)[0]:
            sys.settrace(None)
            raise AsleepError

    host.add_tap("tap0")
    mocker.patch("scanner.netlink.waker.wait_readable", sleep)
    for line in itertools.count():
        with DeviceScanner() as devices:
            devices.scan_changes()
            result, handled = interrupted(devices.wait, line, lambda: handler(devices))
        assert isinstance(result, AsleepError) != handled, line
        if not handled:
            break


def test_a_handler_that_reads_is_refused_or_harmless(host):
    def read():
        host.delete("tap0")
        with contextlib.suppress(ScannerError):
            devices.get_all_devices()

    with DeviceScanner() as devices:
        for line in itertools.count():
            host.add_tap("tap0")
            _, handled = interrupted(devices.scan_changes, line, read)
            assert devices.get_all_devices() == set(host.kernel()), line
            if not handled:
                break


def test_an_exception_from_a_handler_hides_no_rebuild(host):
    def give_up():
        raise AsleepError

    host.add_tap("tap0")
    host.add_tap("tap1")
    with DeviceScanner() as devices:
        info = devices.scan_devices()
        for line in itertools.count():
            host.rebuild("tap0")
            _, handled = interrupted(devices.get_all_devices, line, give_up, READERS)
            info = devices.scan_devices(info)
            assert (info["current"], info.replugged) == ({"tap0", "tap1"}, {"tap0"}), line
            assert info.links["tap0"] == host.link("tap0"), line
            if not handled:
                break


def test_a_loop_goes_on_after_a_timeout_of_eventlets(host):
    output = python("""
import eventlet; eventlet.monkey_patch()
from scanner import DeviceScanner
from scanner.cli.demo.links import LinkMaker

loop = iter(DeviceScanner())
next(loop)
with eventlet.Timeout(0.01, False):
    next(loop)
LinkMaker().add_tap("tap0")
print(*next(loop).added)
""")

    assert output == "tap0\n"


def test_a_handler_closes_a_background_scanner_under_eventlet(host):
    output = python(f"""
import eventlet; eventlet.monkey_patch()
import signal
from scanner import DeviceScanner

devices = DeviceScanner(background=True)
signal.signal(signal.SIGALRM, lambda *_: devices.close())
eventlet.spawn(signal.setitimer, signal.ITIMER_REAL, 0.01)  # once the wait is asleep
print(devices.wait({PATIENCE}))
""")

    assert output == "False\n"
