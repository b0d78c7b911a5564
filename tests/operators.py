"""Random work of operators and their tools, for any host that runs `ip` commands.

Each piece is a script that stops at its first error, with pauses in seconds between its steps.
"""

import random

OWN_BRIDGE, UPLINK = "theirs", "eth1"
ADDRESSES = "192.0.2.9", "2001:db8:9::9"
HIDING = "disable_ipv6", "arp_ignore"


class Operator:
    """Its choices follow from the seed alone, and not from what the agent does."""

    def __init__(self, seed, flat_bridge, tenant_bridge, vxlan, taps, pauses=(0, 0, 0.2, 1, 3)):
        self.random = random.Random(seed)
        self.flat, self.tenant, self.vxlan, self.taps = flat_bridge, tenant_bridge, vxlan, taps
        self.pauses = pauses
        self.addresses = self.random.choice([(), (), ADDRESSES[:1], ADDRESSES[1:], ADDRESSES])
        self.holder = flat_bridge  # of those. Neutron has moved them there from the uplink.

    def scripts(self, rounds):
        kinds = [getattr(self, name) for name in vars(Operator) if name.startswith("work_")]
        for _ in range(rounds):
            for work in self.random.sample(kinds, len(kinds)):
                steps = [(step, self.random.choice(self.pauses)) for step in work()]
                yield work.__name__, steps

    def give_addresses_to(self, link):
        self.holder = link
        return [f"address replace {address} dev {link}" for address in self.addresses]

    def take_apart(self):
        if self.holder == UPLINK:
            return [
                f"address flush dev {UPLINK}",
                f"link set {UPLINK} down",
                f"link set {UPLINK} up",
            ]
        return [f"-link delete {self.holder}"]

    def work_restart_the_network(self):
        """The config has the addresses on the uplink, or on a bridge of its own."""
        if self.holder == OWN_BRIDGE:
            return [*self.take_apart(), *self.own_bridge()]
        return [*self.take_apart(), *self.give_addresses_to(UPLINK)]

    def work_move_the_uplink(self):
        if self.holder == OWN_BRIDGE:
            return [*self.take_apart(), *self.give_addresses_to(UPLINK)]
        leave = [f"-address flush dev {self.holder}", f"link set {UPLINK} nomaster"]
        return [*leave, *self.own_bridge()]

    def own_bridge(self):
        make = [f"link add {OWN_BRIDGE} type bridge", f"link set {OWN_BRIDGE} up"]
        join = f"link set {UPLINK} master {OWN_BRIDGE}"
        return [*make, join, *self.give_addresses_to(OWN_BRIDGE)]

    def work_give_the_host_an_address(self):
        if self.addresses:
            return self.give_addresses_to(self.holder)
        self.addresses = (self.random.choice(ADDRESSES),)
        if self.holder == self.flat:
            return [f"link set {UPLINK} nomaster", *self.give_addresses_to(UPLINK)]
        return self.give_addresses_to(self.holder)

    def work_make_a_bridge_again(self):
        make = [f"-link add {self.tenant} type bridge", f"link set {self.tenant} up"]
        return [f"-link delete {self.tenant}", *make[: self.random.choice([0, 2, 2])]]

    def work_on_the_tunnel(self):
        return [self.random.choice([f"link delete {self.vxlan}", f"link set {self.vxlan} down"])]

    def work_isolate_a_tap(self):
        return [f"link set {self.random.choice(self.taps)} down"]

    def work_reload_the_firewall(self):
        return ["reload"]

    def work_restart_rabbitmq(self):
        return ["reconnect"]
