"""Seeded churn, damage and reconnects on two hosts with our agent, while real packets flow.

Each round plays every event once, in another order. Damage is done to the first host.
"""

import collections
import concurrent.futures
import contextlib
import copy
import itertools
import math
import random
import re
import statistics
import time

import psutil

from benchmarks import cuts, measure
from tests.neutron import damage, other_host
from tests.neutron.flows import Flow, are_joined
from tests.neutron.other_host import OtherHost
from tests.neutron.stack import L2POPULATION, running

SEED, CROWD, DAMAGED_VNI = 1, 12, 2
AGENTS = "agent", other_host.NAME
TRACEBACK = re.compile(r"^.*\n.*Traceback \(most.*\n(?:.*  .*\n){1,80}.*", re.MULTILINE)
STALL = 2.0  # seconds
# The seconds for which a harm may leave a port open, as docs/neutron.md states them.
HOLES = {damage.flush_all: 3, damage.change_a_rule_in_place: 3, damage.swap_a_member: 15}
REPAIR = 30  # seconds, for anything else
HAS_HELD = 27  # seconds; the fifth harm to a network without such a pause is taken for a fight


class Traffic:
    """Sends allowed and forbidden packets to one VM, from its own host and from the other."""

    def __init__(self, stack, server, clients):
        self.server, self.clients = server, clients
        self.hole_ends_at, self.is_over = 0.0, False
        self.probes, self.longest_stall, self.leaks, self.in_holes = 0, 0.0, [], 0
        for client in clients:
            stack.until(lambda client=client: are_joined(client, server))
        self.passed_at = {Flow(client, server): 0.0 for client in clients}
        self.forbidden = [Flow(client, server, "udp") for client in clients]
        assert all(flow.open() for flow in self.passed_at)

    def run(self):
        self.passed_at = dict.fromkeys(self.passed_at, time.monotonic())
        for number in itertools.cycle(range(1024, 20000)):
            if self.is_over:
                return
            time.sleep(0.1)
            for flow, last in self.passed_at.items():
                if flow.passes() and flow.passes_back():
                    self.passed_at[flow] = time.monotonic()
                self.longest_stall = max(self.longest_stall, time.monotonic() - last)
            for old in self.forbidden:
                new = copy.copy(old)  # a Flow of its own would use up their numbers
                new.number = number
                for flow in (old, new):
                    self._probe(flow)

    def _probe(self, flow):
        self.probes += 1
        is_in_hole = time.monotonic() < self.hole_ends_at
        if flow.passes():
            flow.passes_back()  # so that it is established, and stays open unless it is cut
            if is_in_hole or time.monotonic() < self.hole_ends_at:
                self.in_holes += 1
            else:
                self.leaks.append(time.strftime("%X"))


class Cloud:
    def __init__(self, stack, other):
        self.stack, self.other, self.random = stack, other, random.Random(SEED)
        self.networks = [stack.add_network(network_type="vxlan", segmentation_id=n) for n in (1, 2)]
        self.group = stack.add_group()
        self.office = stack.create("address_group", name="a", addresses=["192.0.2.1/32"])["id"]
        stack.allow(self.group, "tcp", port_range_min=22, port_range_max=22)
        stack.allow(self.group, "icmp", remote_group_id=self.group)
        stack.allow(self.group, "udp", remote_address_group_id=self.office)
        server, *clients = (self.boot(self.networks[0], host) for host in (None, None, other))
        self.traffic = Traffic(stack, server, clients)
        self.ends = [self.boot(self.networks[1], host) for host in (None, other)]
        self.crowd = [self.boot_anywhere() for _ in range(CROWD)]
        self.repairs = collections.defaultdict(list)  # seconds, by harm
        self.repaired_at = 0.0

    def boot(self, network, host):
        fields = {"security_groups": [self.group]}
        if host:
            return host.boot(network, **fields)
        return self.stack.booted(network_id=network, **fields)

    def boot_anywhere(self):
        return self.boot(self.random.choice(self.networks), self.random.choice([None, self.other]))

    def play_round(self):
        events = [self.replace_vms, self.rebuild, self.update] * 3 + [self.rule, self.address]
        events += [lambda agent=agent: self.reconnect(agent) for agent in AGENTS]
        events += [lambda harm=harm: self.harm_rules(harm) for harm in HOLES]
        events += [lambda harm=harm: self.harm_links(harm) for harm in damage.TO_LINKS]
        for event in self.random.sample(events, len(events)):
            event()
        self.stack.until(lambda: all(vm.status() == "ACTIVE" for vm in self.crowd), 2 * REPAIR)
        self.stack.until(lambda: not damage.status(self.stack, "--check").returncode, REPAIR, 2)

    def replace_vms(self):
        for vm in self.random.sample(self.crowd, 2):
            self.crowd.remove(vm)
            vm.unplug()
            self.stack.api("DELETE", f"ports/{vm.id}")
            self.crowd.append(self.boot_anywhere())

    def rebuild(self):
        vm = self.random.choice(self.crowd)
        vm.news()
        vm.rebuild(same_ifindex=self.random.random() < 0.5)
        self.stack.until(lambda: vm.news()[-1:] == ["plugged"])

    def update(self):
        vm = self.random.choice([*self.crowd, self.traffic.server])
        pair = {"ip_address": f"10.9.0.{self.random.randint(1, 250)}"}
        vm.update(allowed_address_pairs=[pair])

    def rule(self):
        self.stack.allow(self.group, "tcp", port_range_min=4242, port_range_max=4242)
        self.await_text("iptables-save", "--dport 4242", True)
        self.stack.revoke(self.group, port_range_min=4242)
        self.await_text("iptables-save", "--dport 4242", False)

    def address(self):
        for verb in ("add", "remove"):
            addresses = {"addresses": ["192.0.2.77/32"]}
            self.stack.api("PUT", f"address-groups/{self.office}/{verb}_addresses", addresses)
            self.await_text("ipset save", "192.0.2.77", verb == "add")

    def reconnect(self, agent):
        count = self.stack.log(agent).count("Caught up")
        cuts.from_rabbitmq(self.stack, agent)
        self.stack.until(lambda: self.stack.log(agent).count("Caught up") > count, every=1)

    def harm_rules(self, harm):
        time.sleep(3)  # the stated times are for a repair that nothing has just undone
        self.traffic.hole_ends_at = math.inf
        harm(self.stack)
        self.traffic.hole_ends_at = time.monotonic() + HOLES[harm]
        time.sleep(HOLES[harm])

    def harm_links(self, harm):
        self.stack.until(lambda: are_joined(*self.ends), REPAIR)
        if not sum(map(len, self.repairs.values())) % len(damage.TO_LINKS):
            time.sleep(max(0, self.repaired_at + HAS_HELD - time.monotonic()))
        harm(self.stack, self.ends[0].bridge, DAMAGED_VNI)
        began = time.monotonic()
        self.stack.until(lambda: are_joined(*self.ends) and Flow(*self.ends).open(), 4 * REPAIR)
        self.repaired_at = time.monotonic()
        self.repairs[harm.__name__].append(self.repaired_at - began)

    def await_text(self, command, text, is_there):
        for inside in ((), other_host.INSIDE):
            show = *inside, *command.split()
            self.stack.until(lambda s=show: (text in self.stack.run(*s)) == is_there, REPAIR, 0.5)


def sample(stack, agent):
    process = psutil.Process(stack.processes[agent].pid)
    return process.memory_info().rss / 2**20, process.num_fds(), stack.log(agent).count("\n")


def flatness(agent, samples):
    """Compare the two halves of the second half. There is a sample after each round."""
    middle = len(samples) // 2
    memory, descriptors, lines = zip(*samples[max(0, middle - 1) :])
    rates = [after - before for before, after in zip(lines, lines[1:])]
    if len(rates) < 2:
        return [(f"{agent}: flat from halfway on", "too few rounds to tell", "three rounds", False)]
    rates = statistics.mean(rates[: len(rates) // 2]), statistics.mean(rates[len(rates) // 2 :])
    limits = {
        "resident MB": (memory[0], memory[-1], memory[0] * 1.02),
        "descriptors": (descriptors[0], descriptors[-1], descriptors[0] + 4),  # one connection
        "log lines in a round": (*rates, rates[0] * 1.25),
    }
    return [
        (f"{agent}: {what}", f"{first:.0f}, then {last:.0f}", f"{most:.0f}", last <= most)
        for what, (first, last, most) in limits.items()
    ]


def soak(cloud, minutes):
    stack, traffic, samples = cloud.stack, cloud.traffic, collections.defaultdict(list)
    end = time.monotonic() + 60 * minutes
    with concurrent.futures.ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as at_last:
        sender = thread.submit(traffic.run)
        at_last.callback(setattr, traffic, "is_over", True)
        while time.monotonic() < end and not sender.done():
            cloud.play_round()
            for agent in AGENTS:
                samples[agent].append(sample(stack, agent))
            print("MB, descriptors and log lines:", [s[-1] for s in samples.values()], flush=True)
    sender.result()
    stall, repair = traffic.longest_stall, max(map(max, cloud.repairs.values()))
    leaks = f"{len(traffic.leaks)} of {traffic.probes:,} {' '.join(traffic.leaks[:5])}"
    tracebacks = [text for agent in AGENTS for text in TRACEBACK.findall(stack.log(agent))]
    print(*tracebacks, sep="\n")
    errors = sum(stack.log(agent).count("Traceback") for agent in AGENTS)
    return [
        ("the longest stall of an allowed flow", f"{stall:.1f} s", f"{STALL} s", stall <= STALL),
        ("forbidden packets that pass outside a hole", leaks, "none", not traffic.leaks),
        ("those that pass in one", traffic.in_holes, "some", traffic.in_holes > 0),
        ("a damaged network is back", f"{repair:.1f} s", f"{REPAIR} s", repair <= REPAIR),
        ("tracebacks in the agents' logs", errors, "none", not errors),
        *(row for agent in AGENTS for row in flatness(agent, samples[agent])),
    ]


ROWS = (soak,)


def main(options, _):
    with measure.scratch() as folder, running(folder, settings=L2POPULATION) as stack:
        stack.start_agent(extensions=["l2_scanner"])
        with OtherHost(stack, extensions=["l2_scanner"]) as other:
            targets = soak(Cloud(stack, other), options.minutes)
    measure.show_targets(f"A soak of {options.minutes:g} minutes under Neutron", targets)
