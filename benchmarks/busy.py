"""Security groups on a host with 100 ports, all in one group that has a remote-group rule."""

import subprocess
import time

from benchmarks.neutron import plugged_times
from benchmarks.turns import taking_turns
from tests.neutron.flows import Flow, are_joined

PORTS, OTHER_CONNECTIONS = 100, 100_000
ASKED = "Get security group information for devices"


class BusyHost:
    def __init__(self, turns):
        stack = self.stack = turns.stack
        self.turns, self.group = turns, stack.add_group()
        stack.allow(self.group, "icmp", remote_group_id=self.group)
        self.network = stack.add_network(network_type="vxlan", segmentation_id=1)
        self.peer = stack.port(network_id=self.network, port_security_enabled=False)
        self.vms, self.spent = self.members(PORTS), []
        turns.start("ours")
        plugged_times(stack, self.all, lambda: [vm.boot() for vm in self.all])

    @property
    def all(self):
        return [self.peer, *self.vms]

    def members(self, count, **fields):
        fields.update(network_id=self.network, security_groups=[self.group])
        return self.stack.ports(count, **fields)

    def start(self, agent):
        self.stack.stop("agent")  # or the stock one would clean up after each of those
        while self.spent:
            self.stack.api("DELETE", f"ports/{self.spent.pop().id}")
        time.sleep(3)  # for the last events
        plugged_times(self.stack, self.all, lambda: self.turns.start(agent))

    def revoke(self, leaving):
        """Return the seconds until an open flow is cut, and the CPU seconds of all clean-ups."""
        stack = self.stack
        stack.allow(self.group, "tcp")
        members = self.members(leaving, **{"binding:host_id": ""}) if leaving else []
        ends = self.peer, self.vms[PORTS // 2]
        stack.until(lambda: are_joined(*ends) and Flow(*ends).open())
        self.turns.rest()
        flow = Flow(*ends)
        assert flow.open()
        before = self.turns.agent_cpu()[1]
        for member in members:
            stack.api("DELETE", f"ports/{member.id}")
        stack.revoke(self.group, protocol="tcp")
        start = time.monotonic()
        stack.until(lambda: not flow.passes(), 3600, every=0.02)
        seconds = time.monotonic() - start
        self.turns.rest()
        return seconds, self.turns.agent_cpu()[1] - before


def revocation(host, more=""):
    seconds, cpu = host.revoke(leaving=10)
    return {
        f"10 members go, then a rule: its flow is cut{more}, s": seconds,
        f"the CPU of privsep and its programs for that{more}, s": cpu,
        f"one rule goes: its flow is cut{more}, s": host.revoke(leaving=0)[0],
    }


def storm(host):
    """A tap comes while 20 members join."""
    stack, (vm,) = host.stack, host.members(1)
    host.turns.rest()
    calls, members = stack.log().count(ASKED), []
    for number in range(20):
        if number == 10:
            start = time.monotonic()
            vm.boot()
        members += host.members(1, **{"binding:host_id": ""})
    vm.hears(1)
    seconds = stack.nova.times[-1] - start
    host.turns.rest()
    calls = stack.log().count(ASKED) - calls
    vm.unplug()
    host.spent += [vm, *members]
    return {"a tap comes while 20 members join, s": seconds, "calls for security groups": calls}


def large_table(host):
    entries = "".join(
        f"-I -s 10.99.{n >> 15}.1 -d 10.98.0.1 -p udp --sport {n % 2**15 + 1} --dport 53 -t 9000\n"
        for n in range(OTHER_CONNECTIONS)
    )
    subprocess.run(["conntrack", "-R", "-"], input=entries, text=True, capture_output=True)
    assert int(host.stack.run("conntrack", "-C")) >= OTHER_CONNECTIONS
    figures = revocation(host, f", beside {OTHER_CONNECTIONS:,} connections")
    host.stack.run("conntrack", "-F")
    return figures


def lost_call(host):
    """The server takes a call and dies. Another tap comes once it is back."""
    stack = host.stack
    lost, vm = host.members(2)
    host.turns.rest()
    stack.lose_the_call_about(lost)
    start = time.monotonic()
    vm.boot()
    stack.until(lambda: vm.status() == "ACTIVE", 600)
    seconds = time.monotonic() - start
    stack.stop("agent")
    for port in (lost, vm):
        port.unplug()
    host.spent += [lost, vm]
    return {"a tap comes after the server has lost a call, s": seconds}


ROWS = revocation, storm, large_table, lost_call


def main(options, rows):
    with taking_turns(options) as turns:
        host = BusyHost(turns)
        for agent in turns:
            host.start(agent)
            for row in rows:
                turns.note(agent, row(host))
        turns.show("A busy host")
