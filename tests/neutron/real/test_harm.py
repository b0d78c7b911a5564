"""The same work of an operator with repair on and with it off. On must never be the worse.

`HYPOTHESIS_PROFILE=long` plays more seeds.
"""

import contextlib
import errno
import os
import socket
import subprocess
import time

import pytest

from scanner.netlink import namespace
from tests.functional.host import Neighbour
from tests.neutron import damage
from tests.neutron.flows import Flow, are_joined
from tests.neutron.real.conftest import OURS, linuxbridge_only
from tests.neutron.stack import sql
from tests.operators import OWN_BRIDGE, UPLINK, Operator

SEEDS = range(6) if os.environ.get("HYPOTHESIS_PROFILE") == "long" else [5]
SETTINGS = f"[linux_bridge]\nphysical_interface_mappings = harm:{UPLINK}\n[scanner]\ncooldown = 1\n"
VNI = 501

pytestmark = [pytest.mark.timeout(900), pytest.mark.newest_only, pytest.mark.repairs]
__test__ = linuxbridge_only


def with_prefix(words):
    """The operator's scripts give bare addresses."""
    if words[:2] == ["address", "replace"]:
        return [*words[:2], f"{words[2]}/{64 if ':' in words[2] else 24}", *words[3:], "nodad"]
    return words


@pytest.fixture(scope="module")
def outside(server):
    """A machine on the uplink's wire."""
    server.start_empty("linuxbridge")
    with contextlib.closing(Neighbour("outside")) as outside:
        server.run("sh", "-ec", f"""
            ip link add {UPLINK} up type veth peer name switch netns outside
            ip -n outside link set switch up
            ip -n outside address add 192.0.2.1/24 dev switch
            ip -n outside address add 2001:db8:9::1/64 dev switch nodad
        """)  # fmt: skip
        yield outside
        server.stop("agent")
        server.host.delete(UPLINK)


@pytest.fixture(scope="module")
def networks(server):
    flat = server.add_network(network_type="flat", physical_network="harm")
    return flat, server.add_network(network_type="vxlan", segmentation_id=VNI)


class Play:
    def __init__(self, stack, outside, networks, seed, repairs):
        self.stack, self.outside = stack, outside
        self.bridges = [f"brq{network[:11]}" for network in networks]
        self.operator = Operator(seed, *self.bridges, f"vxlan-{VNI}", taps := [], (0, 0, 0.2, 1))
        stack.start_agent(extensions=OURS, settings=SETTINGS)
        stack.host.add(self.bridges[0], "bridge")
        damage.hide_the_host(stack, self.bridges[1])
        for step in self.operator.give_addresses_to(UPLINK):
            assert self.do(step)
        self.operator.holder = self.bridges[0]
        group = stack.add_group("tcp")
        self.vms = [stack.booted(network_id=n, security_groups=[group]) for n in networks * 2]
        taps += [vm.name for vm in self.vms]
        damage.set_repair(stack, repairs)

    def states(self):
        yield "the start", self.reach()
        for name, steps in self.operator.scripts(rounds=1):
            is_running = True
            for step, pause in steps:
                is_running = is_running and (self.do(step.lstrip("-")) or step.startswith("-"))
                time.sleep(pause)  # the operator's own
            self.stack.until(lambda: "being repaired" not in damage.status(self.stack).stdout)
            yield name, self.reach()

    def do(self, step):
        stack, start = self.stack, len(self.stack.log())
        if step == "reload":
            damage.flush_all(stack)
        elif step == "reconnect":
            with damage.deaf(stack):
                pass
            ends = "Caught up after", "Not repairing after a reconnect"
            stack.until(lambda: any(end in stack.log()[start:] for end in ends))
        else:
            return subprocess.run(["ip", *with_prefix(step.split())]).returncode == 0
        return True

    def reach(self):
        """Return the host addresses that answer, what guests reach, and what the server has."""
        stack, vms = self.stack, self.vms
        stack.run("sh", "-c", "ip neigh flush all; ip -n outside neigh flush all")
        host = set(filter(self.answers, self.operator.addresses))
        guests = {(n, "the host") for n, vm in enumerate(vms) if damage.reaches_the_host(stack, vm)}
        for one, other in ((0, 2), (1, 3), (0, 1)):
            if are_joined(vms[one], vms[other]):
                guests.add((one, other))
                guests |= (
                    {(one, other, "udp")} if Flow(vms[one], vms[other], "udp").open() else set()
                )
        revision = "SELECT revision_number FROM neutron.standardattributes a, neutron.ports p"
        revision += " WHERE a.id = p.standard_attr_id AND p.id = %s"
        return host, guests, [(sql(revision, vm.id), stack.nova.of(vm.id)) for vm in vms]

    def answers(self, address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with namespace.inside(self.outside.path, lambda: socket.socket(family)) as sock:
            sock.settimeout(4)  # a new bridge port may drop the first request
            return sock.connect_ex((address, 9)) == errno.ECONNREFUSED

    def end(self):
        self.stack.start_empty("linuxbridge")
        for vm in self.vms:
            self.stack.api("DELETE", f"ports/{vm.id}")
        for link in (*self.bridges, OWN_BRIDGE, f"vxlan-{VNI}"):
            self.do(f"link delete {link}")
        self.do(f"address flush dev {UPLINK} scope global")


@pytest.mark.parametrize("seed", SEEDS)
def test_repair_does_no_harm(server, outside, networks, seed):
    seen = {}
    for repairs in (False, True):
        play = Play(server, outside, networks, seed, repairs)
        seen[repairs] = list(play.states())
        play.end()

    _, (_, at_first, ports) = seen[True][0]
    for (work, (host, guests, now)), (_, without) in zip(seen[True], seen[False]):
        print(work, host, guests, without[:2])
        assert host >= without[0], work
        assert guests <= at_first | without[1], work
        assert now == ports, work
    assert any(on[1] - off[1] for (_, on), (_, off) in zip(seen[True], seen[False]))
    assert any(state[0] for _, state in seen[False])
