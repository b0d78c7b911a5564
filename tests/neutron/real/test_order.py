"""What leans on the order of Neutron's steps, on real traffic."""

import signal
import threading

import pytest

from tests.neutron.damage import paused
from tests.neutron.flows import Flow, are_joined
from tests.neutron.frames import Wire, arp_request
from tests.neutron.other_host import ADDRESS, NAME, OtherHost
from tests.neutron.real.conftest import OURS, linuxbridge_only, rules
from tests.neutron.stack import HOST, LOCAL_IP, sql

pytestmark = [pytest.mark.timeout(600), pytest.mark.traffic]
__test__ = linuxbridge_only


@pytest.fixture(scope="module")
def stack(server):
    server.start_empty("linuxbridge")
    server.start_agent(extensions=OURS, settings="[DEFAULT]\nrpc_response_timeout = 120\n")
    return server


@pytest.fixture(scope="module")
def other(stack):
    with OtherHost(stack) as other:
        yield other


@pytest.fixture
def peer(stack):
    return stack.booted(port_security_enabled=False)


def open_flow(stack, client, server):
    stack.until(lambda: are_joined(client, server))
    flow = Flow(client, server)
    assert flow.open()
    return flow


def boot_all(stack, count, **fields):
    vms = stack.ports(count, **fields)
    for vm in vms:
        vm.boot()
    for vm in vms:
        vm.becomes("ACTIVE")
    return vms


def test_a_restart_brings_the_whole_table_and_loses_no_frame(stack, other):
    network = stack.add_network(network_type="vxlan", segmentation_id=201)
    listener = stack.booted(network_id=network, port_security_enabled=False)
    vms, outcomes, ended = boot_all(stack, 20, network_id=network), set(), threading.Event()
    for vm in vms:
        stack.until(lambda vm=vm: are_joined(vm, listener))

    def send_frames():
        while not ended.wait(0.002):
            for vm in vms:
                good, spoofed = arp_request(vm.mac, vm.address), arp_request(vm.mac, "10.0.66.66")
                outcomes.add(Wire(vm.guest, listener.guest).passed(good, spoofed) == [good])

    sender = threading.Thread(target=send_frames)
    sender.start()
    try:
        with stack.agent_stopped():
            theirs = other.boot(network)
            assert ADDRESS not in stack.forwarding(201)
        for vm in vms:
            assert vm.hears(2) == ["plugged"] * 2
    finally:
        ended.set()
        sender.join()

    assert outcomes == {True} and "epairing" not in stack.log()
    for mac in ("00:00:00:00:00:00", theirs.mac):
        stack.until(lambda mac=mac: f"{mac} dst {ADDRESS} " in stack.forwarding(201), 30)


@pytest.mark.newest_only
@pytest.mark.parametrize("when", ["its tap is away", "the first sync"])
def test_a_flow_is_cut_when_its_group_is_taken_off_the_port(stack, peer, when):
    vm = stack.booted(security_groups=[stack.add_group("tcp")])
    flow, closed = open_flow(stack, peer, vm), stack.add_group()
    if when == "its tap is away":
        vm.unplug()
        vm.becomes("DOWN")
        vm.update(security_groups=[closed])
        vm.boot()
    else:
        with stack.agent_stopped():
            for newcomer in stack.ports(20):
                newcomer.boot()
        stack.until(lambda: "Port tap" in stack.log(), every=0.01)
        with paused(stack):
            vm.update(security_groups=[closed])
    stack.until(lambda: are_joined(peer, vm) and not flow.passes(), 30)


@pytest.mark.newest_only
def test_a_rule_that_is_revoked_in_a_burst_goes_though_the_next_call_fails(stack, peer):
    group = stack.add_group("tcp")
    vms, start = stack.ports(30, security_groups=[group]), len(stack.log("server"))
    for vm in vms:
        vm.boot()
    stack.until(lambda: all(vm.name in saved for saved in [rules()] for vm in vms))
    with paused(stack):
        flow = open_flow(stack, peer, vms[-1])
        stack.revoke(group)
        sql("RENAME TABLE neutron.securitygrouprules TO neutron.away")
    try:
        stack.until(lambda: "in security_group_info_for_devices" in stack.log("server")[start:])
    finally:
        sql("RENAME TABLE neutron.away TO neutron.securitygrouprules")

    stack.until(lambda: not flow.passes(), 60)
    stack.host.delete_all([vm.name for vm in vms])


@pytest.mark.newest_only
def test_old_flows_do_not_reach_a_server_that_takes_a_deleted_ones_address(stack, peer):
    old, closed = stack.booted(security_groups=[stack.add_group("tcp")]), stack.add_group()
    flow = open_flow(stack, peer, old)
    stack.api("DELETE", f"ports/{old.id}")
    new = stack.port(fixed_ips=[{"ip_address": old.address}], security_groups=[closed])
    old.unplug()
    new.boot()
    new.becomes("ACTIVE")
    flow.server = new

    assert not flow.passes() and are_joined(peer, new)


@pytest.mark.newest_only
@pytest.mark.parametrize(
    "change",
    [{"device_owner": "network:dhcp"}, {"allowed_address_pairs": [{"ip_address": "0.0.0.0/0"}]}],
)
def test_a_tap_that_returns_has_the_rules_of_a_new_one(stack, change):
    def its_rules():
        text = rules() + stack.run("ebtables-save")
        return sorted(line for line in text.splitlines() if vm.id[:10] in line)

    vm = stack.booted()
    vm.unplug()
    vm.becomes("DOWN")
    vm.update(**change)
    vm.boot()
    vm.becomes("ACTIVE")
    after_a_return = its_rules()
    vm.unplug()
    stack.until(lambda: not its_rules())
    vm.boot()
    vm.becomes("ACTIVE")

    assert after_a_return == its_rules() != []


@pytest.mark.newest_only
def test_a_port_migrates_from_our_host_to_a_stock_one_and_back(stack, other):
    """The test makes Nova's calls, and moves the tap as libvirt does."""
    network = stack.add_network(network_type="vxlan", segmentation_id=202)
    open_to_all = {"port_security_enabled": False}
    peers = [stack.booted(network_id=network, **open_to_all), other.boot(network, **open_to_all)]
    vm = stack.booted(network_id=network, security_groups=[stack.add_group("tcp")])
    bindings = f"ports/{vm.id}/bindings"
    for source, target, address in [(HOST, NAME, ADDRESS), (NAME, HOST, LOCAL_IP)]:
        old_host = vm.host
        stack.api("POST", bindings, {"binding": {"host": target}})
        vm.update(**{"binding:profile": {"migrating_to": target}})
        vm.move_to(other if target == NAME else None)
        vm.boot()
        stack.api("PUT", f"{bindings}/{target}/activate")
        stack.until(lambda host=old_host: not host.link(vm.name).master)
        old_host.delete(vm.name)
        vm.update(**{"binding:profile": {}})
        stack.api("DELETE", f"{bindings}/{source}")

        table = stack.forwarding if target == NAME else other.forwarding
        stack.until(lambda t=table, address=address: f"{vm.mac} dst {address} " in t(202))
        vm.becomes("ACTIVE")
        for peer in peers:
            stack.until(lambda peer=peer: are_joined(peer, vm) and Flow(peer, vm).open(), 30)
            assert not Flow(peer, vm, "udp").open()


@pytest.mark.newest_only
def test_a_call_that_the_server_takes_to_its_grave_holds_up_no_other_tap(stack):
    lost, next_one = stack.ports(2)
    stack.until(lambda: stack.heartbeat()["scanner_waiting"] == 0)
    stack.lose_the_call_about(lost)
    next_one.boot()

    assert next_one.hears(1) == ["plugged"]
    assert lost.status() == "DOWN" and "Timeout in RPC method security" not in stack.log()


@pytest.mark.newest_only
def test_a_tap_that_comes_while_the_agent_closes_its_connections_is_plugged(stack):
    stack.start_agent(extensions=OURS)
    vm, agent = stack.port(), stack.processes["agent"]
    stack.barrier()
    agent.send_signal(signal.SIGTERM)
    stack.until(lambda: "Stopping Linux bridge agent" in stack.log(), every=0.01)
    vm.boot()

    assert agent.wait(120) == 0
    stack.stop("agent")
    assert vm.hears(1) == ["plugged"]
