"""Something else on the host undoes the agent's work. It puts that right, and does no harm."""

import re

import pytest

from tests.neutron import damage
from tests.neutron.flows import Flow, are_joined
from tests.neutron.other_host import ADDRESS, OtherHost
from tests.neutron.real.conftest import OURS, limit, linuxbridge_only, rules, slow_policy
from tests.neutron.stack import LOCAL_IP, sql

pytestmark = [pytest.mark.timeout(600), pytest.mark.repairs]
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
    server.host.set("switch", up=True)
    server.start_agent(extensions=["qos", *OURS], settings=SETTINGS)
    yield server
    server.stop("agent")
    server.host.delete("wire")


@pytest.fixture(scope="module")
def network(stack):
    return stack.add_network(network_type="vxlan", segmentation_id=VNI)


@pytest.fixture(scope="module")
def other(stack):
    with OtherHost(stack) as other:
        yield other


@pytest.fixture(scope="module")
def theirs(other, network):
    return other.boot(network, port_security_enabled=False)


@pytest.fixture
def vms(stack, network, theirs):
    """Two ports that let in TCP, and ICMP from each other. Nova must hear no unplug of them."""
    group = stack.add_group("tcp")
    stack.allow(group, "icmp", remote_group_id=group)
    damage.hide_the_host(stack, f"brq{network[:11]}")
    vms = [stack.booted(network_id=network, security_groups=[group]) for _ in range(2)]
    stack.until(lambda: all(are_joined(theirs, vm) for vm in vms))
    stack.until(lambda: damage.is_idle(stack), every=0.5)
    yield vms
    assert not any("unplugged" in vm.news() for vm in vms)
    stack.host.delete_all([vm.name for vm in vms])
    stack.until(lambda: not any(vm.name in rules() for vm in vms))


def repairs(stack, start):
    return re.findall("Repairing (.*)", stack.log()[start:])


def group_of(stack, vm):
    return stack.api("GET", f"ports/{vm.id}")["port"]["security_groups"][0]


SWITCH = "sysctl -w net.bridge.bridge-nf-call-iptables"
OPENINGS = {
    "flush all": (damage.FLUSH, "true"),
    "switch": (f"{SWITCH}=0", f"{SWITCH}=1"),
}


@pytest.mark.parametrize(
    "how",
    [h if h == "flush all" else pytest.param(h, marks=pytest.mark.newest_only) for h in OPENINGS],
)
def test_an_opened_firewall_is_closed_and_only_forbidden_flows_are_cut(stack, vms, theirs, how):
    (harm, undo), start = OPENINGS[how], len(stack.log())
    before, allowed = damage.firewall(stack), Flow(theirs, vms[0])
    assert allowed.open() and not Flow(theirs, vms[0], "udp").open()
    with damage.paused(stack):  # or it may be repaired before we have seen the harm
        stack.run("sh", "-ec", harm)
        forbidden = Flow(theirs, vms[0], "udp")
        assert forbidden.open()

    try:
        stack.until(lambda: damage.firewall(stack) == before and not forbidden.passes(), 60, 0.3)
        assert allowed.passes() and Flow(*vms, "icmp").open()
        assert not Flow(theirs, vms[0], "udp").open()
        assert how == "switch" or "last written by iptables (pid " in str(repairs(stack, start))
    finally:
        stack.run("sh", "-ec", undo)


@pytest.mark.newest_only
def test_a_script_that_pauses_after_its_flush_runs_to_its_end(stack, vms):
    before = damage.firewall(stack)
    stack.run("sh", "-ec", "iptables -F; sleep 1; iptables -X")

    stack.until(lambda: damage.firewall(stack) == before, 30)


@pytest.mark.newest_only
def test_a_download_that_went_on_unseen_by_conntrack_outlives_the_repair(stack, network, theirs):
    vm = stack.booted(network_id=network, security_groups=[stack.add_group()])
    stack.until(lambda: are_joined(theirs, vm))
    download = Flow(vm, theirs)
    assert download.open()
    try:
        own_switch = f"ip link set {vm.bridge} type bridge nf_call_iptables"  # of an earlier repair
        stack.run("sh", "-ec", f"{own_switch} 0; {SWITCH}=0")
        download.answered += 10**7
        stack.until(lambda: damage.status(stack) and not Flow(theirs, vm).open(), 60, every=0.5)

        stack.until(download.passes_back, 30)
    finally:
        stack.run("sh", "-ec", f"{SWITCH}=1")
        vm.unplug()
        stack.until(lambda: vm.name not in str(damage.firewall(stack)), every=0.5)


@pytest.mark.newest_only
def test_a_table_that_cannot_be_read_is_not_written(stack, vms):
    def table():
        return stack.run("nft", "--stateless", "list", "table", "ip", "filter")

    stack.run("nft", "add chain ip filter own; add rule ip filter own ct state vmap { new : drop }")
    try:
        before = table()
        stack.until(lambda: "only nft can show" in str(stack.heartbeat()["scanner_damage"]), 60)
        stack.host.delete(vms[0].bridge)
        stack.until(lambda: "waits until its ports' filters" in damage.status(stack).stdout, 30)
        assert table() == before and not stack.host.link(vms[0].name).master
    finally:
        stack.run("nft", "flush chain ip filter own; delete chain ip filter own")
    stack.until(lambda: not damage.named(stack), 30)


@pytest.mark.newest_only
def test_a_set_that_was_swapped_for_a_larger_one_is_mended_in_place(stack, vms):
    name, before = f"NIPv4{group_of(stack, vms[0])}"[:29], damage.firewall(stack)
    swap = f"ipset create big hash:net maxelem 999999; ipset swap big {name}; ipset destroy big"
    stack.run("sh", "-ec", swap)

    stack.until(lambda: damage.firewall(stack) == before, 30, every=0.5)
    assert "maxelem 999999" in stack.run("ipset", "list", name)


@pytest.mark.newest_only
def test_an_address_that_leaves_an_address_group_is_shut_out(stack, vms, theirs):
    addresses = {"addresses": [f"{theirs.address}/32", "203.0.113.0/24"]}
    office = stack.create("address_group", name="office", **addresses)["id"]
    stack.allow(group_of(stack, vms[0]), "udp", remote_address_group_id=office)
    flow = stack.until(lambda: (new := Flow(theirs, vms[0], "udp")).open() and new, 30)
    gone = {"addresses": addresses["addresses"][:1]}
    stack.api("PUT", f"address-groups/{office}/remove_addresses", gone)

    stack.until(lambda: not flow.passes(), 60, every=0.5)
    assert Flow(theirs, vms[0]).open()

    # By now only a push can tell of a change.
    stack.until(lambda: "Subscribed to the changes of address groups" in stack.log())
    for change, is_open in [("add", True), ("remove", False)] * 2:
        stack.api("PUT", f"address-groups/{office}/{change}_addresses", gone)
        stack.until(lambda want=is_open: Flow(theirs, vms[0], "udp").open() == want, 30)

    # A queue that is left behind would collect every push for half an hour.
    queues = stack.queues().count("AddressGroup-1.2_fanout")
    stack.processes["agent"].terminate()
    assert stack.processes["agent"].wait(120) == 0
    with stack.agent_stopped():
        assert stack.queues().count("AddressGroup-1.2_fanout") == queues - 1
    stack.barrier()


@pytest.mark.newest_only
def test_a_rule_that_is_revoked_while_the_agent_is_stopped_loses_its_flows(stack, vms, theirs):
    forbidden, allowed = Flow(theirs, vms[0]), Flow(*vms, "icmp")
    assert forbidden.open() and allowed.open()
    with stack.agent_stopped():
        stack.revoke(group_of(stack, vms[0]), protocol="tcp")

    stack.until(lambda: not forbidden.passes(), 90, every=0.5)
    assert "Cut 1 connections" in stack.until(lambda: "Cut " in stack.log() and stack.log())


def test_a_revoked_rule_cuts_a_flow_to_an_address_pair(stack, vms, theirs):
    vm = vms[0]
    vm.update(allowed_address_pairs=[{"ip_address": "10.7.0.0/24"}])
    stack.until(lambda: "10.7.0.0/24" in stack.run("ebtables-save"))
    vm.addresses[4] = "10.7.0.9"
    flow = Flow(theirs, vm)
    assert flow.open()
    stack.revoke(group_of(stack, vm), protocol="tcp")

    stack.until(lambda: not flow.passes(), 30)


@pytest.mark.newest_only
@pytest.mark.parametrize("harm", [damage.make_the_bridge_again, damage.delete_the_vxlan_device])
def test_a_networks_links_and_forwarding_entries_come_back(stack, vms, theirs, harm):
    before = damage.links(stack, vms[0].bridge, VNI)
    assert f"{theirs.mac} dst {ADDRESS}" in str(before)
    harm(stack, vms[0].bridge, VNI)

    stack.until(lambda: damage.links(stack, vms[0].bridge, VNI) == before, 10)
    stack.until(lambda: all(are_joined(theirs, vm) and Flow(theirs, vm).open() for vm in vms), 10)
    assert not damage.reaches_the_host(stack, vms[0])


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


def test_a_restart_of_rabbitmq_that_loses_nothing_changes_nothing(stack, network, vms):
    def revisions():
        return set(sql("SELECT id, resource_type, revision_number FROM neutron.standardattributes"))

    pair = {"ip_address": "10.7.0.5/24", "mac_address": "FA:16:3E:77:00:01"}
    fields = {"qos_policy_id": slow_policy(stack), "allowed_address_pairs": [pair]}
    others = [stack.booted(network_id=network, **fields), stack.barrier(device_owner="compute:x")]
    stack.until(lambda: "rate 1Mbit" in limit(others[0]))
    stack.until(lambda: damage.is_idle(stack), every=0.5)
    known, start = revisions(), len(stack.log())
    before = len(stack.nova.events), limit(others[0])
    with damage.deaf(stack):
        pass
    stack.until(lambda: "Caught up after a reconnect" in stack.log()[start:])

    assert revisions() == known and (len(stack.nova.events), limit(others[0])) == before
    assert "updated. Details" not in stack.log()[start:] and not repairs(stack, start)
    stack.host.delete_all([vm.name for vm in others])


@pytest.mark.newest_only
def test_a_restart_keeps_all_entries_and_drops_a_tunnel_whose_address_is_gone(stack, other):
    def entries():
        return {
            *stack.forwarding(vni).split(),
            *stack.run("ip", "neigh", "show", "dev", name).split(),
        }

    vni, name = VNI + 3, f"vxlan-{VNI + 3}"
    stack.start_empty("linuxbridge")
    stack.start_agent(extensions=OURS, settings="[vxlan]\narp_responder = true\n")
    network = stack.add_network(network_type="vxlan", segmentation_id=vni)
    stack.create("subnet", network_id=network, cidr="fd00::/64", ip_version=6, enable_dhcp=False)
    vm = stack.booted(network_id=network, port_security_enabled=False)
    theirs = other.boot(network, port_security_enabled=False)
    far = other.boot(network)
    stack.until(lambda: {theirs.address, far.address, far.mac} <= entries())
    stack.run("ip", "neigh", "add", "10.7.0.9", "lladdr", far.mac, "dev", name)  # for a pair
    before = entries()
    with stack.agent_stopped():
        pass
    stack.until(lambda: damage.status(stack, "--check").returncode == 0, every=0.5)
    assert entries() >= before and not repairs(stack, 0)

    with stack.agent_stopped():
        stack.host.delete(name)
        old = f"{name} up master {vm.bridge} type vxlan id {vni} dev lower local 192.0.2.77 proxy"
        stack.run("ip", "link", "add", *old.split())
    stack.until(
        lambda: (
            f"local {LOCAL_IP} "
            in stack.run("ip", "-d", "link", "show", "type", "vxlan", "master", vm.bridge)
        )
    )
    stack.until(lambda: Flow(theirs, vm).open(), 30)
