"""What happens to ports under our agents, with a real server over a real RabbitMQ."""

import re
import signal
import subprocess
import time

import pytest

from tests.neutron.real.conftest import limit, only, rules, slow_policy
from tests.neutron.stack import HOST

pytestmark = pytest.mark.timeout(600)

BOTH = ["unplugged", "plugged"]


def anti_spoofing():
    return subprocess.check_output(["ebtables-save"], text=True)


def test_boot_and_delete(stack):
    vm = stack.booted()
    assert vm.is_up()

    stack.host.delete(vm.name)
    assert vm.hears(1) == ["unplugged"]
    stack.barrier()
    assert vm.news() == [] and vm.status() == "DOWN"


@pytest.mark.parametrize("same_ifindex", [False, True])
def test_a_rebuild_reaches_nova_as_unplugged_then_plugged(stack, same_ifindex):
    vm = stack.booted()
    start = len(stack.log())
    vm.rebuild(same_ifindex)

    assert vm.hears(2) == BOTH
    stack.barrier()
    assert vm.news() == [] and vm.status() == "ACTIVE" and vm.is_up()
    assert not re.search(f"Remove device filter.*{vm.device}", stack.log()[start:])


def test_a_port_that_is_bound_here_while_its_device_is_there(stack):
    vm = stack.port(**{"binding:host_id": ""})
    vm.boot()
    stack.barrier()
    assert vm.status() == "DOWN"
    vm.update(**{"binding:host_id": HOST})

    assert vm.hears(1) == ["plugged"]
    vm.becomes("ACTIVE")


def test_an_admin_down_port_stays_down(stack):
    vm = stack.port(admin_state_up=False)
    vm.boot()
    stack.barrier()
    stack.until(lambda: not vm.is_up())
    stack.host.set(vm.name, up=True)  # libvirt, late

    stack.until(lambda: not vm.is_up())
    assert vm.news() == [] and vm.status() == "DOWN"
    vm.update(admin_state_up=True)
    assert vm.hears(1) == ["plugged"] and vm.is_up()


def test_a_security_group_change_is_applied(stack):
    group = stack.create("security_group", name="web")["id"]
    vm = stack.booted(security_groups=[group])
    rule = {"direction": "ingress", "protocol": "tcp", "port_range_min": 8443}
    stack.create("security_group_rule", security_group_id=group, port_range_max=8443, **rule)

    if stack.kind == "linuxbridge":  # macvtap has no firewall
        stack.until(lambda: "--dport 8443" in rules())
    stack.barrier()
    assert vm.news() == [] and vm.status() == "ACTIVE"


@only("linuxbridge")
@pytest.mark.newest_only
def test_filters_and_anti_spoofing_outlast_their_tap_by_over_five_seconds(stack):
    vm = stack.booted()
    assert vm.name in rules() and vm.name in anti_spoofing()
    gone_at = time.time()
    stack.host.delete(vm.name)

    stack.until(lambda: vm.name not in rules() + anti_spoofing())
    (unfiltered,) = stack.logged_times(f"Remove device filter .*{vm.name}")
    assert unfiltered - gone_at > 5


@only("linuxbridge")
@pytest.mark.parametrize("away", [False, True], ids=["at once", "after its unplug"])
def test_a_new_tap_gets_its_bandwidth_limit_again(stack, away):
    vm = stack.booted(qos_policy_id=slow_policy(stack))
    stack.until(lambda: limit(vm))
    stack.host.delete(vm.name)
    if away:
        vm.becomes("DOWN")
    vm.boot()
    assert vm.hears(2) == BOTH
    stack.barrier()
    assert limit(vm)


@only("linuxbridge")
@pytest.mark.newest_only
def test_a_tap_is_plugged_while_qos_waits_for_another_ports_policy(stack):
    waiting, next_one = stack.port(qos_policy_id=slow_policy(stack)), stack.port()
    with stack.hanging_call(waiting, "qos_bandwidth_limit_rules"):
        next_one.boot()

        assert next_one.hears(1) == ["plugged"] and waiting.news() == []
        assert "Timeout in RPC method pull" not in stack.log()
    assert waiting.hears(1) == ["plugged"] and limit(waiting)


@only("linuxbridge")
@pytest.mark.parametrize("meanwhile", ["nothing", "a flush", "a new address"])
@pytest.mark.newest_only
def test_a_re_created_tap_has_the_right_anti_spoofing(stack, meanwhile):
    vm = stack.booted()

    def its_rules():
        return {line for line in anti_spoofing().splitlines() if vm.name in line}

    wanted = its_rules()
    stack.signal("agent", signal.SIGSTOP)
    stack.host.delete(vm.name)
    if meanwhile == "a flush":
        stack.run("ebtables", "-t", "nat", "-F", "PREROUTING")
    elif meanwhile == "a new address":
        vm.update(allowed_address_pairs=[{"ip_address": "10.9.9.9"}])
        wanted.add(f"-A neutronARP-{vm.name} -p ARP --arp-ip-src 10.9.9.9 -j ACCEPT")
    vm.boot()
    stack.signal("agent", signal.SIGCONT)

    assert vm.hears(2)[:2] == BOTH
    stack.until(lambda: its_rules() == wanted, patience=30)


@only("macvtap")
def test_a_second_link_with_a_running_ports_mac_unplugs_nothing(stack):
    vm = stack.booted()
    stack.host.add("macvtapstray", "macvtap", link=stack.lower, address=vm.mac)
    stack.barrier()
    stack.host.delete("macvtapstray")
    stack.barrier()

    assert vm.news() == [] and vm.status() == "ACTIVE" and vm.is_up()


@pytest.mark.newest_only
def test_an_active_ports_device_that_is_cut_off_is_logged_and_a_deleted_one_is_not(stack):
    deleted, cut_off = stack.booted(), stack.booted()
    stack.barrier()
    stack.host.delete(deleted.name)
    if stack.kind == "linuxbridge":
        stack.host.attach(cut_off.name, None)
    else:
        stack.host.set(cut_off.name, up=False)

    what = "left its bridge" if stack.kind == "linuxbridge" else "was set down"
    stack.until(lambda: f"Device {cut_off.device} {what}, though its port is ACTIVE" in stack.log())
    assert not re.search(f"Device {deleted.device} .*though its port", stack.log())
