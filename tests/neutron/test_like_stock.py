import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from neutron.plugins.ml2.drivers.agent._common_agent import CommonAgentLoop

from scanner.neutron import ScannerLoopMixin
from tests.functional.processes import run
from tests.neutron.stack import RELEASE
from tests.unit.test_diff import DEVICES, STAMPS

pytestmark = pytest.mark.each_release


class Loop(ScannerLoopMixin, CommonAgentLoop):
    pass


def test_neutrons_own_tests_pass_on_the_mixin():
    result = run("-m", "tests.neutron.their_tests", program=[sys.executable])

    assert result.returncode == 0, result.stderr
    count = 32 if RELEASE >= 23 else 31
    assert result.stdout == f"ran {count}, skipped 0, on the mixin {count}\n"


def scan(loop_class, previous, current, stamps, marks, sync):
    with mock.patch.object(loop_class, "_validate_manager_class"):
        loop = loop_class(mock.Mock(), 2, 10, "type", "binary")
    loop.rpc_callbacks = mock.Mock(get_and_clear_updated_devices=lambda: set(marks))
    loop.mgr.get_all_devices.return_value = set(current)
    loop.mgr.get_devices_modified_timestamps.return_value = dict(stamps)
    return loop.scan_devices(previous, sync), loop.mgr.mock_calls


@given(st.lists(st.tuples(DEVICES, STAMPS, DEVICES, st.booleans()), max_size=5))
def test_scans_agree_with_the_stock_ones_but_for_the_two_fixes(history):
    previous = None
    for current, stamps, marks, sync in history:
        stock, stock_calls = scan(CommonAgentLoop, previous, current, stamps, marks, sync)
        ours, our_calls = scan(Loop, previous, current, stamps, marks, sync)
        if sync:
            stock["removed"] -= current  # a device that is back is not removed again
            stock["updated"] &= current  # and one that is gone is not updated again

        assert ours == stock
        assert sorted(map(str, our_calls)) == sorted(map(str, stock_calls))
        previous = ours
