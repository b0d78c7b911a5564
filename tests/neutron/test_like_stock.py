import collections
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from neutron.agent.securitygroups_rpc import SecurityGroupAgentRpc
from neutron.plugins.ml2.drivers.agent import _agent_manager_base
from neutron.plugins.ml2.drivers.agent._common_agent import CommonAgentLoop
from neutron_lib.callbacks import registry
from oslo_config import cfg

from scanner.neutron import ScannerLoopMixin
from scanner.neutron.daemon import Daemon
from scanner.neutron.firewall import groupagent
from scanner.neutron.pipeline import foreign
from tests.functional.processes import run
from tests.helpers import Clock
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


PORT = {"port_id": "port", "network_id": "net", "physical_network": "phys", "device_owner": "x"}


def calls_of_a_life(loop_class, details, is_plugged, mocker):
    """Return what a device's coming, update and going ask of the loop's collaborators."""
    parts, devices, updated = mock.Mock(), set(), set()
    with mock.patch.object(loop_class, "_validate_manager_class"):
        loop = loop_class(parts.mgr, 0, 10, "type", "binary")
    vars(loop).update(context="context", agent_id="id", fullsync=False)
    loop.network_ports, loop.agent_state = collections.defaultdict(list), {"configurations": {}}
    for name in ("plugin_rpc", "sg_plugin_rpc", "sg_agent", "rpc_callbacks", "ext_manager"):
        setattr(loop, name, getattr(parts, name))
    loop.sg_agent.firewall, loop.sg_agent.devices_to_refilter = None, set()
    loop.sg_agent.firewall_refresh_needed, loop.ext_manager.names = bool, list
    loop.mgr.get_all_devices, loop.mgr.get_devices_modified_timestamps = devices.copy, dict.fromkeys
    loop.rpc_callbacks.get_and_clear_updated_devices = lambda: {updated.pop()} if updated else set()
    loop.mgr.plug_interface.return_value = is_plugged
    loop.plugin_rpc.get_devices_details_list.return_value = [{"device": "tap0", **details}]
    loop.plugin_rpc.update_device_down.return_value = {"exists": True}
    mocker.patch.object(_agent_manager_base, "NetworkSegment", lambda *fields: fields)
    mocker.patch.object(
        registry,
        "publish",
        lambda *what, payload: parts.publish(*what[:2], payload.resource_id, payload.states),
    )
    mocker.patch.object(cfg, "CONF", mock.Mock(host="here"))
    clock, previous, lives = Clock(), None, []
    daemon = Daemon(loop, clock)
    for change in (devices.add, updated.add, devices.remove):
        change("tap0")
        if loop_class is Loop:
            for seconds in [0.45] if devices else [0.45, 10]:
                clock.now += seconds
                daemon.make_pass()
        else:
            previous = loop.scan_devices(previous, sync=False)
            loop.process_network_devices(previous)
        calls = [(name, [as_set(a) for a in args], how) for name, args, how in parts.mock_calls]
        lives.append([call for call in calls if "00:00:00" not in str(call)])  # the outage check
        parts.reset_mock()
    return lives


def as_set(argument):
    return set(argument) if isinstance(argument, list) else argument


@pytest.mark.parametrize(
    ("details", "is_plugged"),
    [
        ({**PORT, "admin_state_up": True, "mtu": 1400, "network_type": "flat"}, True),
        ({**PORT, "admin_state_up": True}, False),
        ({**PORT, "admin_state_up": False}, True),
        ({"no_active_binding": True}, True),
        ({}, True),
    ],
)
def test_our_steps_make_neutrons_calls_in_neutrons_order(details, is_plugged, mocker):
    *wanted, removal = calls_of_a_life(CommonAgentLoop, details, is_plugged, mocker)
    # The one difference: a gone device keeps its filters for a while, and none are set.
    no_filters, unfilter, *reports, unprotect = removal
    wanted.append([*reports, unfilter, unprotect])

    assert no_filters == ("sg_agent.setup_port_filters", [set(), set()], {})
    ours = calls_of_a_life(Loop, details, is_plugged, mocker)
    if not is_plugged:  # then we try again, and it stays a new device
        del ours[1], wanted[1]
    assert ours == wanted


def test_we_know_the_steps_of_this_release():
    assert foreign.is_known_loop(object.__new__(Loop))
    assert groupagent.is_known_sg_agent(object.__new__(SecurityGroupAgentRpc))
