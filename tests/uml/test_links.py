"""What happens to a VLAN network's links is put right, and the operator's are left alone."""

import pytest

from tests.neutron import damage
from tests.uml.ends import can_open, finds_the_host
from tests.uml.machine import BOND, BOND_MTU, MAKE_BOND
from tests.uml.vlan import DISABLE_IPV6

pytestmark = pytest.mark.timeout(1800)

HARMS = {
    "device deleted": "ip link delete {device}",
    "device down": "ip link set {device} down",
    "device off its bridge": "ip link set {device} nomaster",
    "bridge deleted": "ip link delete {bridge}",
    "bridge made again": "ip link delete {bridge}; ip link add {bridge} up type bridge",
    "bond made again": f"ip link delete {BOND}; {MAKE_BOND}",
}


@pytest.fixture(scope="module")
def vlan(stack):
    """One of their own, so that a failure here leaves the other tests a working one."""
    return stack.add_vlan()


@pytest.fixture(scope="module")
def vm(vlan):
    return vlan.booted()


def assert_it_works_again(vlan, vm):
    vlan.stack.until(lambda: vlan.is_wired(vm))
    assert can_open(vlan.far, vm.end, "tcp") and not can_open(vlan.far, vm.end, "udp")
    assert "unplugged" not in vm.news()


@pytest.mark.parametrize("harm", HARMS)
def test_tagged_frames_pass_again_and_the_host_stays_hidden(stack, compute, vlan, vm, harm):
    with damage.paused(stack):
        compute.shell(HARMS[harm].format(device=vlan.device, bridge=vlan.bridge))
        assert not vlan.is_wired(vm)

    assert_it_works_again(vlan, vm)
    assert compute.read(vlan.sysctl(DISABLE_IPV6)) == "1\n"
    assert not finds_the_host(vm.end, vlan.far)


def test_a_bond_that_is_set_down_stays_down(stack, compute, vlan, vm):
    compute.shell(f"ip link set {BOND} down; ip link delete {vlan.device}")
    stack.wait_for_looks(1)
    was_set_up = compute.link(BOND).up
    compute.set(BOND, up=True)

    assert not was_set_up
    assert_it_works_again(vlan, vm)


def test_a_device_on_the_operators_bridge_is_left_there_and_named(stack, compute, vlan, vm):
    theirs = compute.add("br-operator", "bridge")
    compute.attach(vlan.device, theirs.name)
    stack.wait_for_looks(1)
    master, named = compute.link(vlan.device).master, stack.next_heartbeat()["scanner_damage"]
    compute.attach(vlan.device, vlan.bridge)
    compute.delete(theirs.name)

    assert master == theirs.ifindex
    assert vlan.device in str(named) and theirs.name in str(named)
    assert_it_works_again(vlan, vm)


def test_the_links_follow_the_networks_mtu_as_far_as_the_bond_allows(stack, compute, vlan, vm):
    def mtu(name):
        return compute.link(name).mtu

    vlan.set_mtu(BOND_MTU - 100)
    stack.until(lambda: mtu(vm.name) == mtu(vlan.bridge) == BOND_MTU - 100)
    assert mtu(vlan.device) >= BOND_MTU - 100  # a larger one does no harm

    vlan.set_mtu(BOND_MTU + 100)
    stack.until(lambda: mtu(vlan.device) == mtu(vlan.bridge) == BOND_MTU)
    assert mtu(BOND) == BOND_MTU

    compute.set(BOND, mtu=BOND_MTU + 50)  # the kernel leaves its VLAN devices as they are
    stack.until(lambda: mtu(vlan.device) == mtu(vlan.bridge) == BOND_MTU + 50)

    vlan.set_mtu(BOND_MTU)
    stack.until(lambda: mtu(vm.name) == mtu(vlan.bridge) == BOND_MTU)
    assert mtu(BOND) == BOND_MTU + 50
    compute.set(BOND, mtu=BOND_MTU)
    assert_it_works_again(vlan, vm)
