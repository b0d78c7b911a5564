"""Seeded histories, after which the host must be what a fresh stock agent would make of it."""

import os
import random
import re

import pytest

from tests.model.netfilter import PROGRAMS
from tests.model.server import FLOODING

SEEDS = range(1000 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 40)


class History:
    def __init__(self, cloud, seed):
        self.cloud, self.server, self.kernel = cloud, cloud.server, cloud.kernel
        self.random = random.Random(seed)
        random.seed(seed)  # the agent's own
        self.may_restart, self.saved = True, cloud.kernel.netfilter.snapshot()
        cloud.kernel.netfilter.is_nft = seed % 4 != 3
        cloud.calls.delay = self.delay
        cloud.restart()

    def play(self):
        events = [getattr(self, name) for name in vars(History) if name.startswith("event_")]
        self.event_rules()
        self.cloud.boot(10)
        for _ in range(40):
            self.cloud.run(self.random.choice([0, 0, 0.03, 0.1, 0.3, 1, 4, 8]))
            self.cloud.message_delay = self.random.choice([0.001, 0.01, 0.5])
            event = self.random.choice(events)
            print(f"{self.cloud.clock.now:.2f} {event.__name__}")
            event()
        if not self.some():  # an agent that starts without taps leaves iptables as it is
            self.cloud.boot()

    def delay(self, call):
        return self.random.choices([0.01, 0.05, 0.3, 9], [50, 30, 10, 1])[0]

    def some(self, most=1, has_tap=True):
        ports = [
            p for p in self.server.ports.values() if has_tap == (p.device in self.kernel.links)
        ]
        return self.random.sample(ports, min(len(ports), self.random.randint(1, most)))

    def groups(self):
        return self.random.sample(list(self.server.rules), self.random.randint(1, 2))

    def network(self):
        return self.random.choice(self.server.tunnels())

    def event_boot(self):
        self.cloud.boot(self.random.choice([1, 1, 3, 12]), self.network(), self.groups())

    def event_delete(self):
        for port in self.some(12):
            self.kernel.delete(port.device)
            self.server.delete(port)

    def event_rebuild(self):
        for port in self.some(10):
            self.kernel.delete(port.device)
            self.kernel.plug(port)

    def event_tap_goes(self):
        for port in self.some(3):
            self.kernel.delete(port.device)

    def event_tap_returns(self):
        for port in self.some(3, has_tap=False):
            owner = self.random.choice(["compute:nova", "network:dhcp"])
            self.server.update(port, owner=owner, groups=self.groups())
            self.kernel.plug(port)

    def event_groups(self):
        for port in self.some(10):
            self.server.update(port, groups=self.groups())

    def event_admin_state(self):
        for port in self.some(2):
            self.server.update(port, is_enabled=not port.is_enabled)

    def event_rules(self):
        rules = [(22, None), (80, None), (443, "web"), (3306, "db")]
        group = self.random.choice(["web", "db"])
        self.server.set_rules(group, self.random.sample(rules, self.random.randint(0, 3)))

    def event_revocation_and_fault(self):
        self.event_rules()
        self.server.fails["groups"] = 1

    def event_remote_port(self):
        number = next(self.cloud.numbers)
        self.server.add_far_port(number, self.network(), f"198.51.100.{2 + number % 3}")

    def event_remote_port_goes(self):
        for port in self.random.sample(self.server.far_ports, min(2, len(self.server.far_ports))):
            if port.network not in self.cloud.loop.rpc_callbacks.network_map:  # Neutron ignores it
                self.cloud.unheard |= {(port.mac, port.host), (FLOODING[0], port.host)}
            self.server.delete_far_port(port)

    def event_restart(self):
        if self.may_restart:
            self.cloud.restart(self.random.choice([self.event_remote_port, self.event_rules]))
            self.cloud.run(0.001)
            for port in self.server.ports.values():
                if port.device not in self.kernel.links:  # a new agent cannot know of it
                    self.server.set_status(port, "DOWN")

    def event_sync(self):
        self.cloud.loop.fullsync = True

    def event_server_fault(self):
        self.server.fails[self.random.choice(["groups", "details", "up", "down"])] += 1

    def event_host_fault(self):
        self.kernel.fails[self.random.choice(["iptables", "ebtables", "plug"])] += 1

    def event_flush(self):
        self.kernel.netfilter.flush(self.random.choice([*PROGRAMS, "ipsets"]))

    def event_reload(self):
        saved, self.saved = self.saved, self.kernel.netfilter.snapshot()
        self.kernel.netfilter.reload(saved)

    def event_rule_changes_in_place(self):
        program = self.random.choice(PROGRAMS)
        table = "nat" if program == "ebtables" else "filter"
        chains = self.kernel.netfilter.tables[program][table]
        if own := [chain for chain in chains if chains[chain] and re.search(r"-[io]0|-tap", chain)]:
            chain = self.random.choice(own)
            self.kernel.netfilter.change(program, table, f"-R {chain} 1 -j ACCEPT")

    def event_entry_is_deleted(self):
        for table in filter(None, self.kernel.forwarding.values()):
            table.remove(self.random.choice(sorted(table)))

    def event_link_damage(self):
        """An agent puts a tap back only on the bridge that it has seen it on."""
        self.cloud.run(0.01)
        names = [name for name in self.kernel.links if name.startswith(("brq", "vxlan"))]
        if not names:
            return
        name = self.random.choice(names)
        if self.random.random() < 0.5:
            self.kernel.set(name, up=False)
        else:
            self.kernel.delete(name)
            self.may_restart &= name.startswith("vxlan")

    def event_mtu(self):
        self.server.set_mtu(self.network(), self.random.choice([1300, 1400, 1450]))

    def event_lost_message(self):
        lost = self.event_rules, self.event_groups, self.event_admin_state, self.event_remote_port
        lost += self.event_mtu, self.event_remote_port_goes
        self.cloud.lose_messages(self.random.choice(lost))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_port_ends_right(cloud, seed):
    History(cloud, seed).play()
    cloud.run(200)

    cloud.assert_all_is_right()
    assert cloud.calls.most_in_flight <= 10  # two of them about security groups
