"""One seeded history under each agent, with two hosts. After each event both must look the same.

Ours also meets damage, which it must repair. `HYPOTHESIS_PROFILE=long` plays more, and longer.
"""

import itertools
import os
import random
import re
from functools import partial

import pytest

from tests.neutron import damage
from tests.neutron.flows import SERVICES, Flow, are_joined
from tests.neutron.other_host import OtherHost
from tests.neutron.real.conftest import linuxbridge_only, slow_policy
from tests.neutron.stack import sql

IS_LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"
SEEDS, ROUNDS = (range(5), 3) if IS_LONG else ([0], 1)

pytestmark = [pytest.mark.timeout(1200 * ROUNDS), pytest.mark.newest_only, pytest.mark.traffic]
__test__ = linuxbridge_only


class History:
    def __init__(self, stack, other, seed, vni):
        self.stack, self.other, self.vni = stack, other, vni
        self.random, self.numbers, self.flows = random.Random(seed), itertools.count(10), []
        self.network = stack.add_network(network_type="vxlan", segmentation_id=vni)
        subnet = {"cidr": "2001:db8::/64", "ip_version": 6, "enable_dhcp": False}
        stack.create("subnet", network_id=self.network, **subnet)
        self.groups = [stack.add_group() for _ in range(2)]
        self.policy = slow_policy(stack, 100_000)
        self.names = {
            self.network: "network",
            **{g: f"group{n}" for n, g in enumerate(self.groups)},
        }
        self.vms, self.theirs = [], []
        self.harms, self.reload = [], damage.save(stack)
        self.allow_all()
        self.boot_on_the_other_host()
        self.burst(10)

    def events(self):
        """Each kind of event comes once in each round."""
        events = [
            *(self.burst, self.boot_on_the_other_host, self.delete_members, self.rebuild),
            *(self.revoke, self.revoke, self.regroup, self.disable, self.change_port, self.restart),
        ]
        for _ in range(ROUNDS):
            yield from self.random.sample(events, len(events))
            yield self.allow_all

    def fields(self):
        number = next(self.numbers)
        return {
            "network_id": self.network,
            "mac_address": f"fa:16:3e:00:00:{number:02x}",
            "fixed_ips": [
                {"ip_address": f"10.0.0.{number}"},
                {"ip_address": f"2001:db8::{number}"},
            ],
            "security_groups": [self.groups[number % 2]],
        }

    def named(self, vm):
        self.names[vm.id] = f"port{vm.address}"
        return vm

    def allow_all(self):
        for group, protocol, version in itertools.product(self.groups, SERVICES, (4, 6)):
            remote = self.random.choice([None, *self.groups])
            if not self.stack.ingress_rules(group, protocol=protocol, ethertype=f"IPv{version}"):
                self.stack.allow(group, protocol, version, remote_group_id=remote)

    def burst(self, count=3):
        new = [self.named(self.stack.port(**self.fields())) for _ in range(count)]
        new[-1].update(qos_policy_id=self.policy)
        for vm in new:
            vm.boot()
        self.vms += new

    def boot_on_the_other_host(self):
        self.theirs.append(self.named(self.other.boot(self.network, **self.fields())))

    def delete_members(self):
        for vm in (self.vms.pop(0), self.vms.pop(self.random.randrange(4))):
            vm.unplug()
            self.stack.api("DELETE", f"ports/{vm.id}")

    def rebuild(self):
        """Stock cuts a tap's connections, and sets its limit again, only if it sees it gone."""
        vm = self.random.choice([vm for vm in self.vms[:4] if vm.is_up()])
        vm.unplug()
        vm.becomes("DOWN")
        vm.update(qos_policy_id=self.policy)
        vm.boot()

    def revoke(self):
        group, protocol = self.random.choice(self.groups), self.random.choice(list(SERVICES))
        self.stack.revoke(group, protocol=protocol)
        return protocol

    def regroup(self):
        vm = self.random.choice(self.vms[:4])
        was = self.stack.api("GET", f"ports/{vm.id}")["port"]["security_groups"]
        vm.update(security_groups=[group for group in self.groups if group not in was])

    def disable(self):
        self.random.choice(self.vms[3:6]).update(admin_state_up=False)

    def change_port(self):
        pair = {"ip_address": "10.7.0.0/24", "mac_address": "fa:16:3e:77:00:01"}
        self.random.choice(self.vms).update(allowed_address_pairs=[pair])

    def restart(self):
        with self.stack.agent_stopped():
            self.boot_on_the_other_host()
            protocol = self.revoke()
        # Only we cut the flows of that rule.
        self.flows = [(name, flow) for name, flow in self.flows if protocol not in name]

    def harm(self, chance):
        """Each kind comes in turn. The rules that a reload brings are those of one event ago."""
        reload, self.reload = self.reload, damage.save(self.stack)
        if not self.harms:
            to_links = [*damage.TO_LINKS, damage.delete_the_entries]
            to_links = [partial(h, bridge=self.vms[0].bridge, vni=self.vni) for h in to_links]
            self.harms = [*damage.TO_RULES, *to_links, None, None]
            chance.shuffle(self.harms)
        harm = self.harms.pop()
        harm(self.stack) if harm else reload()
        damage.status(self.stack)  # or what sends no notice would take up to a minute

    def state(self):
        """Return all that can be read without sending a packet, as lines free of ids."""
        stack, table = self.stack, self.stack.run("sh", "-c", "conntrack -L; conntrack -L -f ipv6")
        links, forwarding = damage.links(stack, self.vms[0].bridge, self.vni)
        ports = sql("SELECT id, status FROM neutron.ports WHERE network_id = %s", self.network)
        lines = [
            *without_unused_sets(damage.firewall(stack)),
            *(f"link {name} {link} on {self.network}" for name, link in links.items()),
            *(f"here {line} on {self.network}" for line in (forwarding or "").splitlines()),
            *(
                f"there {line} on {self.network}"
                for line in self.other.forwarding(self.vni).splitlines()
            ),
            *(re.sub(r"\w+: |refcnt \d+", "", q) for q in stack.run("tc", "qdisc").splitlines()),
            *map(str, ports),
            *(
                f"tracked {name} on {self.network}"
                for name, flow in self.flows
                if flow.is_in(table)
            ),
        ]
        text = re.sub(r"zone \d+", "zone", "\n".join(lines)).replace(f"vxlan-{self.vni}", "vxlan")
        for identifier, name in self.names.items():
            # Each kind of name has its own part of an id, and a comment lacks its first character.
            text = re.sub(f"[0-9a-f]?{identifier[1:10]}[-0-9a-f]*", f"<{name}>", text)
        return {line for line in text.splitlines() if re.search("<[png]", line)}

    def traffic(self):
        """Return which of the open flows pass, and which new ones can be opened."""
        alive = [*self.vms, *self.theirs]
        old = [(name, flow) for name, flow in self.flows if {flow.client, flow.server} <= {*alive}]
        pairs = [(c, s) for c in (self.theirs[-1], self.vms[0]) for s in self.vms[1:4]]
        pairs = [pair for pair in pairs if pair[1].is_up() and pair[0].is_up()]
        for pair in pairs:
            self.stack.until(lambda pair=pair: are_joined(*pair), 30)
        passing = {f"open {name}" for name, flow in old if flow.server.is_up() and flow.passes()}
        self.flows = []
        for pair, protocol, version in itertools.product(pairs, SERVICES, (4, 6)):
            if (flow := Flow(*pair, protocol, version)).open():
                self.flows.append(
                    (f"{pair[0].address} {pair[1].address} {protocol}{version}", flow)
                )
        return passing | {f"new {name}" for name, _ in self.flows}

    def end(self):
        self.stack.host.delete_all([vm.name for vm in self.vms])
        for vm in self.theirs:
            vm.unplug()
        for vm in self.vms + self.theirs:
            self.stack.api("DELETE", f"ports/{vm.id}")
        self.stack.api("DELETE", f"networks/{self.network}")


def without_unused_sets(lines):
    """Either agent leaves behind a set whose last rule goes while it is stopped, until a flush."""
    used = set(re.findall(r"--match-set (\S+)", "\n".join(lines)))
    return [line for line in lines if not line.startswith("ipset") or line.split()[2] in used]


def settled(history):
    """Return the stock agent's state, once a whole pass has left it as it was."""
    states = [None]
    while len(states) < 3 or states[-1] != states[-2]:
        history.stack.barrier(port_security_enabled=False).unplug()
        states.append(history.state())
    return states[-1]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_history_ends_the_same_under_both_agents(server, seed):
    stack, seen, chance = server, [], random.Random(seed)
    stack.start_empty("linuxbridge")
    for name in ("udp_timeout", "udp_timeout_stream", "icmp_timeout", "icmpv6_timeout"):
        stack.run("sysctl", f"net.netfilter.nf_conntrack_{name}=600")
    with OtherHost(stack) as other:
        stack.start_agent(extensions=["qos"])
        history = History(stack, other, seed, 400 + 2 * seed)
        for event in itertools.chain([lambda: None], history.events()):
            event()
            seen.append((settled(history), history.traffic()))
        history.end()

        stack.start_agent(extensions=["qos", "l2_scanner"], settings="[scanner]\ncooldown = 1\n")
        history = History(stack, other, seed, 401 + 2 * seed)
        for event, (state, traffic) in zip(itertools.chain([lambda: None], history.events()), seen):
            event()
            stack.until_equal(history.state, state, event.__name__)
            history.harm(chance)
            stack.until_equal(history.state, state, f"damage after {event.__name__}")
            assert history.traffic() == traffic, event.__name__
        history.end()

    text = str(seen)
    assert all(part in text for part in ("tbf", "add NIPv6", "there", "tracked", "icmp6", "open"))
    assert len({len(traffic) for _, traffic in seen}) > 3
