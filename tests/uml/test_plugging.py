"""A port of a VLAN network on a bond, with nothing damaged."""

import re

import pytest

from tests.neutron import damage
from tests.neutron.frames import arp_request
from tests.uml.ends import can_open, can_spoof, finds_the_host, heard_with
from tests.uml.machine import BOND
from tests.uml.vlan import ARP_IGNORE

pytestmark = pytest.mark.timeout(1800)


def test_the_host_is_the_one_that_these_tests_are_for(compute, vlan, vm):
    assert compute.link(BOND).kind == "bond"
    assert compute.link(vlan.device).kind == "vlan" and BOND not in vlan.device
    assert vm.name in compute.shell("iptables-legacy -S")
    assert vm.name in compute.shell("ebtables-legacy -t nat -L")


def test_a_port_passes_only_what_its_rules_allow(vlan, vm):
    assert vm.hears(1)[0] == "plugged"
    assert can_open(vlan.far, vm.end, "tcp") and can_open(vm.end, vlan.far, "udp")
    assert not can_open(vlan.far, vm.end, "udp")
    assert not can_spoof(vm.end, vlan.far)


def test_an_update_leaves_anti_spoofing_that_is_right_in_place(stack, compute, vlan):
    vm = vlan.booted()
    vm.hears(1)
    assert can_open(vm.end, vlan.far, "udp")

    vm.update(security_groups=[stack.group, stack.add_group()])
    assert vm.hears(1)[0] == "plugged"

    counted = compute.shell(f"ebtables -t nat --concurrent -L neutronMAC-{vm.name} --Lc")
    assert re.search("RETURN , pcnt = [1-9]", counted)


def test_a_frame_leaves_once_and_with_its_networks_tag(vlan, vm):
    frame = arp_request(vm.mac, vm.address)

    copies = [each for each in heard_with(frame, vm.end, vlan.far) if each.endswith(frame[12:])]

    assert copies == [frame[:12] + bytes([0x81, 0, 0, vlan.tag]) + frame[12:]]


def test_only_its_bridges_setting_hides_the_host_from_a_guest(compute, vlan, vm):
    assert not finds_the_host(vm.end, vlan.far)

    with damage.paused(vlan.stack):
        compute.write(vlan.sysctl(ARP_IGNORE), "0")
        is_found = finds_the_host(vm.end, vlan.far)
        compute.write(vlan.sysctl(ARP_IGNORE), "1")

    assert is_found
