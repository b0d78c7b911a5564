"""The legacy tables tell nobody of a change, so the agent must find the damage by looking."""

import pytest

from tests.neutron import damage
from tests.uml.ends import End, can_open, can_spoof

pytestmark = pytest.mark.timeout(1800)

ACCEPT_ALL = "FORWARD -m physdev --physdev-is-bridged -j ACCEPT"
BLOCKED = "10.0.200.66"
BLOCK = f"FORWARD -s {BLOCKED}/32 -j DROP"
SWITCH = "/proc/sys/net/bridge/bridge-nf-call-iptables"


@pytest.fixture(autouse=True)
def undo(compute, vm):
    """The agent leaves other programs' rules, and may leave the switch."""
    compute.shell("iptables-save >/run/before")
    yield
    compute.shell(f"iptables-restore -w </run/before; echo 1 >{SWITCH}")


def is_open(vm):
    return can_open(vm.vlan.far, vm.end, "udp")


def is_blocked(vm):
    far = vm.vlan.far
    return not can_open(End(far.wire, far.mac, BLOCKED, vm.vlan.tag), vm.end)


def assert_the_block_holds(vm):
    assert vm.host.shell("iptables -w -S FORWARD 1") == f"-A {BLOCK}\n"
    assert is_blocked(vm) and can_open(vm.vlan.far, vm.end)


def assert_repaired(vm, script, is_harmed=is_open):
    stack = vm.stack
    assert not is_harmed(vm)
    with damage.paused(stack):  # or it may be repaired before we have seen the harm
        stack.compute.shell(script)
        assert is_harmed(vm)

    stack.until(lambda: not is_harmed(vm))
    stack.until(lambda: can_open(vm.vlan.far, vm.end, "tcp"))


def test_a_flush_of_everything(stack, compute, vm):
    before = damage.firewall(compute)

    assert_repaired(vm, damage.FLUSH.replace("$program -t", "$program -w -t"))

    stack.until(lambda: damage.firewall(compute) == before, every=2)


def test_a_flush_of_ebtables(vm):
    flush = "ebtables --concurrent -t nat -F"

    assert_repaired(vm, flush, is_harmed=lambda vm: can_spoof(vm.end, vm.vlan.far))


def test_a_rule_that_is_replaced_in_place_while_an_operator_blocks_an_address(compute, vm):
    chain = f"neutron-linuxbri-i{vm.id[:10]}"
    number = (
        compute.shell(f"iptables -w -S {chain}").splitlines().index(f"-A {chain} -p tcp -j RETURN")
    )

    compute.shell(f"iptables -w -I {BLOCK}")

    assert_repaired(vm, f"iptables -w -R {chain} {number} -p udp -j RETURN")

    assert_the_block_holds(vm)


def test_a_rule_that_lets_guests_skip_neutrons_chains(compute, vm):
    assert_repaired(vm, f"iptables -w -I {ACCEPT_ALL}")

    assert f"-A {ACCEPT_ALL}" in compute.shell("iptables -w -S FORWARD")


def test_such_a_rule_below_an_operators_block(vm):
    assert_repaired(vm, f"iptables -w -I {ACCEPT_ALL}; iptables -w -I {BLOCK}")

    assert_the_block_holds(vm)


def test_bridges_that_no_longer_call_iptables(vm):
    assert_repaired(vm, f"echo 0 >{SWITCH}")


def test_a_reload_of_rules_that_were_saved_before_a_vm_was_made(compute, vlan):
    compute.shell("iptables-save >/run/saved")
    newer = vlan.booted()
    compute.shell("iptables-save >/run/before")

    assert_repaired(newer, "iptables-restore -w </run/saved")


def test_a_healthy_host_is_left_alone_and_so_is_an_operators_block(stack, compute, vm):
    def traces():
        return stack.next_heartbeat()["scanner_repairs"], stack.log().count("was shortened")

    assert not is_blocked(vm)
    stack.wait_for_looks(0)  # by then the last test's repair is counted
    before = traces()

    compute.shell(f"iptables -w -I {BLOCK}")
    stack.wait_for_looks(2)

    assert_the_block_holds(vm)
    assert traces() == before
