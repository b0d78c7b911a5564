"""What one host costs the server with MariaDB and RabbitMQ. Each network has ten ports."""

import time

from benchmarks import cuts, measure
from benchmarks.neutron import plugged_times, server_cpu
from benchmarks.turns import taking_turns

IDLE = 120  # seconds: four heartbeats
ADDRESSES, AT_A_TIME = 5000, 500


def share_of_a_core(stack):
    return measure.share_of_a_core(lambda: server_cpu(stack), lambda: time.sleep(IDLE))


def idle(turns, vms, group):
    """The servers also work with no host at all, so that is measured too."""
    stack, what = turns.stack, "idle, % of a core"
    stack.stop("agent")
    alone = share_of_a_core(stack)
    for agent in turns:
        start(turns, agent, vms)
        share = share_of_a_core(stack)
        turns.note(agent, {what: share, "less what they take with no host": share - alone})
    return [turns.target(what, 1.2)]


def restart(turns, vms, group):
    what = "a restart, CPU s"
    for agent in turns:
        before = server_cpu(turns.stack)
        start(turns, agent, vms)
        turns.note(agent, {what: server_cpu(turns.stack) - before})
    return [turns.target(what, 1.2)]


def reconnect(turns, vms, group):
    """It has no target, since the stock agent makes up for no lost message."""
    stack = turns.stack
    for agent in turns:
        start(turns, agent, vms)
        before, events = server_cpu(stack), len(stack.nova.events)
        cuts.from_rabbitmq(stack)
        time.sleep(40)  # a catch-up starts within 20 s
        assert agent != "ours" or "Caught up" in stack.log()
        figures = {"the 40 s after a reconnect, CPU s": server_cpu(stack) - before}
        turns.note(agent, {**figures, "events for Nova": len(stack.nova.events) - events})
    return []


def address_group(turns, vms, group):
    stack, what = turns.stack, f"idle with a group of {ADDRESSES:,} addresses, % of a core"
    addresses = [f"172.16.{n // 250}.{n % 250 + 1}/32" for n in range(ADDRESSES)]
    office = stack.create("address_group", name="office")["id"]

    def change(verb, some):
        stack.api("PUT", f"address-groups/{office}/{verb}_addresses", {"addresses": some})

    def until_admitted(is_admitted):
        began = time.monotonic()
        change("add" if is_admitted else "remove", ["192.0.2.77/32"])
        stack.until(lambda: ("192.0.2.77" in stack.run("ipset", "save")) == is_admitted, every=0.25)
        return time.monotonic() - began

    stack.stop("agent")
    for first in range(0, ADDRESSES, AT_A_TIME):
        change("add", addresses[first : first + AT_A_TIME])
    stack.allow(group, "udp", remote_address_group_id=office)
    seconds = []
    for agent in turns:
        start(turns, agent, vms)
        turns.note(agent, {what: share_of_a_core(stack)})
        if agent == "ours":
            seconds += map(until_admitted, (True, False))
    worst = max(seconds)
    bites = "from the API's call until a change bites", f"{worst:.1f} s", "30 s", worst <= 30
    return [turns.target(what, 1.2), bites]


def start(turns, agent, vms):
    plugged_times(turns.stack, vms, lambda: turns.start(agent))
    turns.rest()


ROWS = idle, restart, reconnect, address_group


def main(options, rows):
    with taking_turns(options) as turns:
        stack, vms = turns.stack, []
        group = stack.add_group()
        stack.allow(group, None, remote_group_id=group)
        while left := options.ports - len(vms):
            network = stack.add_network(network_type="vxlan", segmentation_id=len(vms) + 1)
            vms += stack.ports(min(left, 10), network_id=network, security_groups=[group])
        turns.start("ours")
        plugged_times(stack, vms, lambda: [vm.boot() for vm in vms])
        for row in rows:
            targets = row(turns, vms, group)
            turns.show(f"What a host with {len(vms)} ports costs the server: {row.__name__}")
            if targets:
                measure.show_targets("Its targets", targets)
