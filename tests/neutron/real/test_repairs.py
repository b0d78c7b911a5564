"""Something else on the host undoes the agent's work, and the agent puts it right."""

import re

import pytest

from tests.neutron import damage
from tests.neutron.flows import Flow, are_joined
from tests.neutron.other_host import ADDRESS, OtherHost
from tests.neutron.real.conftest import OURS, limit, linuxbridge_only, rules, slow_policy

pytestmark = [pytest.mark.timeout(600), pytest.mark.traffic]
__test__ = linuxbridge_only

VNI = 301
SETTINGS = (
    "[linux_bridge]\nphysical_interface_mappings = wire:wire\n"
    "[scanner]\nmax_attempts = 100\ncooldown = 1\n"  # as one test's damage follows another's
)


@pytest.fixture(scope="module")
def stack(server):
    server.start_empty("linuxbridge")
    damage.flush_all(server)  # what earlier agents have left would not come back
    server.run("ip", "link", "add", "wire", "up", "type", "veth", "peer", "name", "switch")
    server.start_agent(extensions=["qos", *OURS], settings=SETTINGS)
    yield server
    server.stop("agent")
    server.host.delete("wire")


@pytest.fixture(scope="module")
def network(stack):
    return stack.add_network(network_type="vxlan", segmentation_id=VNI)


@pytest.fixture(scope="module")
def theirs(stack, network):
    with OtherHost(stack) as other:
        yield other.boot(network, port_security_enabled=False)


@pytest.fixture
def vms(stack, network, theirs):
    """Two ports that let in TCP, and ICMP from each other. Nova must hear no unplug of them."""
    group = stack.add_group("tcp")
    stack.allow(group, "icmp", remote_group_id=group)
    vms = [stack.booted(network_id=network, security_groups=[group]) for _ in range(2)]
    stack.until(lambda: all(are_joined(theirs, vm) for vm in vms))
    yield vms
    assert not any("unplugged" in vm.news() for vm in vms)
    stack.host.delete_all([vm.name for vm in vms])
    stack.until(lambda: not any(vm.name in rules() for vm in vms))


def repairs(stack, start):
    return re.findall("Repairing (.*)", stack.log()[start:])


def test_a_flushed_firewall_is_restored(stack, vms, theirs):
    def state():
        return damage.firewall(stack)

    before, start = state(), len(stack.log())
    assert not Flow(theirs, vms[0], "udp").open()
    with damage.paused(stack):  # or it may be repaired before we have seen the harm
        damage.flush_all(stack)
        assert Flow(theirs, vms[0], "udp").open()

    stack.until(lambda: state() == before, 60, every=0.5)
    assert not Flow(theirs, vms[0], "udp").open() and Flow(*vms, "icmp").open()
    assert 2 <= len(repairs(stack, start)) <= 4  # a look may fall in the middle of the damage
    stack.until(lambda: stack.heartbeat()["scanner_repairs"] >= 2)


@pytest.mark.newest_only
@pytest.mark.parametrize("harm", damage.TO_LINKS)
def test_a_networks_links_and_forwarding_entries_come_back(stack, vms, theirs, harm):
    before = damage.links(stack, vms[0].bridge, VNI)
    assert f"{theirs.mac} dst {ADDRESS}" in str(before)
    harm(stack, vms[0].bridge, VNI)

    stack.until(lambda: damage.links(stack, vms[0].bridge, VNI) == before, 10)
    stack.until(lambda: all(are_joined(theirs, vm) and Flow(theirs, vm).open() for vm in vms), 10)


@pytest.mark.newest_only
def test_no_tap_is_on_a_bridge_again_before_its_filters_are(stack, vms):
    before = damage.firewall(stack)
    damage.flush_all(stack)
    stack.host.delete(vms[0].bridge)

    stack.until(lambda: any(stack.host.link(vm.name).master for vm in vms), 30, every=0.002)
    assert damage.firewall(stack) == before


@pytest.mark.newest_only
def test_a_port_gets_its_limit_though_qos_meets_a_flushed_firewall(stack, network, vms):
    vm = stack.port(network_id=network, qos_policy_id=slow_policy(stack))
    with stack.hanging_call(vm, "qos_bandwidth_limit_rules"):
        damage.flush_all(stack)  # QoS applies all of iptables, and the rules of `vms` need a set

    stack.until(lambda: "rate 1Mbit" in limit(vm), 60, every=0.5)
    stack.host.delete(vm.name)


@pytest.mark.newest_only
def test_taps_that_a_person_has_isolated_stay_so(stack, network, vms):
    off, down = vms
    disabled = stack.booted(network_id=network)
    disabled.update(admin_state_up=False)
    stack.host.attach(off.name, None)
    stack.host.set(down.name, up=False)
    stack.until(lambda: f"Device {off.name} left its bridge" in stack.log())
    witness = stack.booted(network_id=network)
    stack.host.delete(off.bridge)
    stack.until(lambda: stack.host.link(witness.name).master, 10)
    stack.barrier()

    assert not (stack.host.link(off.name).master or down.is_up() or disabled.is_up())
    disabled.update(admin_state_up=True)
    stack.until(lambda: stack.host.link(disabled.name).master and disabled.is_up(), 30)
    stack.host.delete_all([witness.name, disabled.name])


@pytest.mark.newest_only
def test_the_links_follow_the_networks_mtu(stack, network, vms):
    stack.host.set(vms[0].bridge, mtu=1449)  # as Nova does, so that it no longer follows its ports
    names = vms[0].bridge, f"vxlan-{VNI}", *(vm.name for vm in vms)
    for mtu in (1400, 1450):
        stack.api("PUT", f"networks/{network}", {"network": {"mtu": mtu}})
        stack.until(lambda mtu=mtu: {stack.host.link(name).mtu for name in names} == {mtu}, 30)


@pytest.mark.newest_only
def test_a_flat_networks_uplink_goes_back_until_the_network_is_deleted(stack):
    network = stack.add_network(network_type="flat", physical_network="wire")
    vm, start = stack.booted(network_id=network), len(stack.log())
    stack.host.attach("wire", None)
    stack.until(lambda: stack.host.link("wire").master == stack.host.link(vm.bridge).ifindex, 10)
    assert repairs(stack, start) == [f"{vm.bridge}: wire is off its bridge"]

    stack.api("DELETE", f"ports/{vm.id}")
    stack.api("DELETE", f"networks/{network}")
    stack.until(lambda: not stack.host.writer.find(vm.bridge))
    stack.barrier()
    stack.barrier()
    assert not stack.host.writer.find(vm.bridge) and len(repairs(stack, start)) == 1


def test_messages_that_are_lost_in_a_restart_of_rabbitmq_are_made_up_for(stack, network, theirs):
    group = stack.add_group("tcp")
    peer = stack.booted(network_id=network, port_security_enabled=False)
    vm, disabled = (stack.booted(network_id=network, security_groups=[group]) for _ in range(2))
    stack.until(lambda: are_joined(peer, vm))
    flow = Flow(peer, vm)
    assert flow.open()
    entry = f"{theirs.mac} dst {ADDRESS}"
    stack.until(lambda: entry in stack.forwarding(VNI))
    stack.run("bridge", "fdb", "del", theirs.mac, "dev", f"vxlan-{VNI}", "self")  # as if lost
    with damage.deaf(stack):
        stack.revoke(group)
        disabled.update(admin_state_up=False)
    stack.until(lambda: not flow.passes() and not disabled.is_up(), 90, every=0.5)
    stack.until(lambda: entry in stack.forwarding(VNI), 30)

    assert "unplugged" not in vm.news() + peer.news()


@pytest.mark.newest_only
def test_lost_changes_to_qos_are_made_up_for(stack, network):
    changed, kept = slow_policy(stack), slow_policy(stack)
    # The first port of a network is fetched anyway, for the forwarding entries.
    unharmed = stack.booted(network_id=network, qos_policy_id=kept)
    own = [stack.booted(network_id=network, qos_policy_id=changed) for _ in range(2)]
    other = stack.add_network(network_type="vxlan", segmentation_id=VNI + 1)
    inheriting = [stack.booted(network_id=other) for _ in range(2)]
    stack.until(lambda: all("rate 1Mbit" in limit(vm) for vm in (*own, unharmed)))
    before, path = limit(unharmed), f"qos/policies/{changed}/bandwidth_limit_rules"
    (rule,) = stack.api("GET", path)["bandwidth_limit_rules"]
    with damage.deaf(stack):
        stack.api("PUT", f"{path}/{rule['id']}", {"bandwidth_limit_rule": {"max_kbps": 2000}})
        stack.api("PUT", f"networks/{other}", {"network": {"qos_policy_id": kept}})

    stack.until(lambda: all("rate 2Mbit" in limit(vm) for vm in own), 90, every=0.5)
    stack.until(lambda: all("rate 1Mbit" in limit(vm) for vm in inheriting), 30, every=0.5)
    assert limit(unharmed) == before
    assert not any("unplugged" in vm.news() for vm in (*own, *inheriting, unharmed))
