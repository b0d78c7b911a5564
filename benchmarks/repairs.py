"""Times each kind of repair. The stock agent makes none, so it takes no turn."""

import collections
import concurrent.futures
import functools
import subprocess
import time

from benchmarks import measure
from tests.neutron import damage
from tests.neutron.flows import Flow, are_joined
from tests.neutron.other_host import OtherHost


def main(turns, vms):
    """`vms` has a running VM by each of four VNIs. All ports are in one group."""
    stack, count, seconds = turns.stack, turns.count, collections.defaultdict(list)
    with OtherHost(stack) as other:
        for vni, vm in vms.items():
            theirs = other.boot(vm.network, port_security_enabled=False)
            stack.until(lambda vni=vni, mac=theirs.mac: mac in stack.forwarding(vni))
        for _ in range(count):
            for harm in (links, mtu, lost_message, lost_calls):
                turns.rest()
                for what, value in harm(stack, vms).items():
                    seconds[what].append(value)
    rows = [(what, measure.median_and_range(values)) for what, values in seconds.items()]
    measure.show(f"Repairs, over {count} turns", ("", "seconds until it is put right"), rows)


def waited_for(stack, condition):
    start = time.monotonic()
    stack.until(condition, 120, every=0.1)
    return time.monotonic() - start


def time_open(harm, is_open):
    """From the first packet that passes to the last. A repair may end before a long harm does."""
    passed = []
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        harming = thread.submit(harm)
        while True:
            is_over = harming.done()
            if is_open():
                passed.append(time.monotonic())
            elif is_over:
                break
            time.sleep(0.02)
        harming.result()
    return passed[-1] - passed[0] if passed else 0


def openings(turns, vm):
    """How long a new port passes a forbidden packet, ten times after each harm."""
    stack, seconds = turns.stack, collections.defaultdict(list)
    (group,) = stack.api("GET", f"ports/{vm.id}")["port"]["security_groups"]
    no_members_address = [{"ip_address": "10.0.250.1"}]  # the networks share one range
    peer = stack.booted(
        network_id=vm.network, port_security_enabled=False, fixed_ips=no_members_address
    )
    harms = {
        "a reload of older rules": damage.save(stack),
        "iptables -F": lambda: stack.run("iptables", "-F"),
    }
    harms["a flush of all tables and sets"] = lambda: damage.flush_all(stack)
    new = stack.booted(network_id=vm.network, security_groups=[group])
    stack.until(lambda: are_joined(peer, new))
    assert not Flow(peer, new, "udp").open()
    for what, harm in harms.items():
        for _ in range(10):
            turns.rest()
            time.sleep(3)  # or it counts as a program that keeps undoing the repair
            seconds[what].append(time_open(harm, lambda: Flow(peer, new, "udp").passes()))
        assert any(seconds[what]), f"{what} never opened the port"
    rows = [
        (what, f"{max(values):.2f}", measure.median_and_range(values))
        for what, values in seconds.items()
    ]
    measure.show("Seconds for which a port is open", ("after", "worst of ten", "median"), rows)
    stack.host.delete_all([peer.name, new.name])


def write_own_rules():
    """For 40 s, another program changes its own rule at the top of FORWARD ten times a second."""
    start, rule = time.monotonic(), "FORWARD -s 203.0.113.66 -j DROP"
    for number in range(400):
        time.sleep(max(0, start + number / 10 - time.monotonic()))
        subprocess.run(["iptables", "-D" if number % 2 else "-I", *rule.split()], check=True)


def links(stack, vms):
    """Each harm gets its own network, as the repairs of one slow down when they come often."""
    figures = {}
    for harm, (vni, vm) in zip(damage.TO_LINKS, vms.items()):
        look = functools.partial(damage.links, stack, vm.bridge, vni)
        before = look()
        harm(stack, vm.bridge, vni)
        seconds = waited_for(stack, lambda look=look, before=before: look() == before)
        figures[harm.__name__.replace("_", " ")] = seconds
    return figures


def change_mtu(stack, vm):
    """Give the network of `vm` another MTU, and return it."""
    wanted = 1400 if stack.host.link(vm.name).mtu == 1450 else 1450
    stack.api("PUT", f"networks/{vm.network}", {"network": {"mtu": wanted}})
    return wanted


def mtu(stack, vms):
    vni, vm = next(iter(vms.items()))
    wanted = change_mtu(stack, vm)
    names = vm.bridge, f"vxlan-{vni}"
    seconds = waited_for(stack, lambda: {stack.host.link(n).mtu for n in names} == {wanted})
    return {"the network's MTU changes": seconds}


def lost_message(stack, vms, first=lambda: None):
    def has_rule():
        return "--dport 4242" in stack.run("iptables-save")

    vm = next(iter(vms.values()))
    (group,) = stack.api("GET", f"ports/{vm.id}")["port"]["security_groups"]
    stack.allow(group, "tcp", port_range_min=4242, port_range_max=4242)
    stack.until(has_rule, 120, every=1)
    first()
    with damage.deaf(stack):
        stack.revoke(group, protocol="tcp")
    return {"a rule is revoked while RabbitMQ is away": waited_for(stack, lambda: not has_rule())}


def lost_calls(stack, vms):
    """RabbitMQ goes while the agent is in the middle of updating a network's ports."""

    def update():
        vm, logged = next(iter(vms.values())), len(stack.log())
        change_mtu(stack, vm)
        stack.until(lambda: stack.log()[logged:].count("updated. Details") > 16, 60)

    (seconds,) = lost_message(stack, vms, update).values()
    # The lost calls hold their ports until they time out.
    stack.until(lambda: damage.is_idle(stack), 600, every=2)
    return {"the same, with calls in flight": seconds}
