"""A network node: DHCP and router ports on VXLAN networks, with l2population.

Such ports are trusted, the agent itself puts them on their bridges, and Nova hears of none.
"""

import os
import statistics
import time

from benchmarks import measure
from benchmarks.neutron import patience, server_cpu
from benchmarks.scale import NETWORKS_PER_PORT
from benchmarks.turns import RPC_WORKERS, taking_turns
from tests.neutron.stack import sql

RESTART, FLOOR, ONE_MORE = "a restart, s", "its floor, s", "one more port, s"
AIM = 0.4  # of the stock agent's time
ABOVE_THE_FLOOR = 1.25  # the agent needs some of the same cores


def until_active(stack, ports, action):
    """Do `action`, and return the seconds until the server has set each of `ports` ACTIVE anew."""

    def revisions(status):
        joined = "neutron.ports p JOIN neutron.standardattributes a ON a.id = p.standard_attr_id"
        where = "status LIKE %s AND p.id IN %s"
        ids = [port.id for port in ports]
        return dict(sql(f"SELECT p.id, revision_number FROM {joined} WHERE {where}", status, ids))

    def is_done():
        return sum(now > before[port] for port, now in revisions("ACTIVE").items()) == len(ports)

    before, start = revisions("%"), time.monotonic()
    action()
    stack.until(is_done, patience(ports), every=0.02 if len(ports) == 1 else 0.5)
    return time.monotonic() - start


def restart(turns, agent, ports, spare):
    """Its floor is the start, and then the server's work on all the cores that it can use."""
    stack, before, began, start = turns.stack, server_cpu(turns.stack), time.monotonic(), 0

    def start_agent():
        nonlocal start
        turns.start(agent)
        start = time.monotonic() - began

    seconds = until_active(stack, ports, start_agent)
    server = server_cpu(stack) - before
    turns.rest()
    return {
        RESTART: seconds,
        "the server's CPU in it, s": server,
        "the agent's, with its children, s": sum(turns.agent_cpu()),
        FLOOR: start + server / min(RPC_WORKERS, os.cpu_count()),
    }


def one_more(turns, agent, ports, spare):
    stack, seconds = turns.stack, []
    for number in range(4):
        time.sleep(number / 2)  # each phase of the poll
        seconds.append(until_active(stack, [spare], lambda: stack.host.add_tap(spare.name)))
        turns.rest()
        spare.unplug()
        spare.becomes("DOWN")
        time.sleep(7)  # until our agent has let go of it
        turns.rest()
    return {ONE_MORE: statistics.median(seconds)}


ROWS = restart, one_more


def main(options, rows):
    with taking_turns(options) as turns:
        stack, ports, networks = turns.stack, [], round(options.ports * NETWORKS_PER_PORT)
        for number in range(networks):
            network = stack.add_network(network_type="vxlan", segmentation_id=number + 1)
            routers = len(range(number, options.ports, networks)) - 1
            ports += stack.ports(1, network_id=network, device_owner="network:dhcp")
            ports += stack.ports(routers, network_id=network, device_owner="network:router_gateway")
        spare = stack.port(network_id=network, device_owner="network:router_interface")
        turns.start("ours")
        until_active(stack, ports, lambda: [stack.host.add_tap(port.name) for port in ports])
        for agent in turns:
            turns.note(agent, restart(turns, agent, ports, spare))  # it also starts that agent
            if one_more in rows:
                turns.note(agent, one_more(turns, agent, ports, spare))
        floor = turns.median(FLOOR, "ours") / turns.median(RESTART, "stock")
        targets = [turns.target(RESTART, max(AIM, round(ABOVE_THE_FLOOR * floor, 2)))]
        targets += [turns.target(ONE_MORE, AIM)] if one_more in rows else []
        turns.show(f"A network node with {len(ports)} ports")
        measure.show_targets("Its targets", targets)
