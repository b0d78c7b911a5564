"""How long a host's only port on a VXLAN network hears no broadcast after a rebuild.

A second host with the stock agent sends them. Its flood entry for us goes when our port is DOWN.
"""

import select
import statistics
import time

from benchmarks import measure
from tests.neutron.frames import arp_request, guest
from tests.neutron.other_host import OtherHost
from tests.neutron.stack import L2POPULATION, running

AGENTS = {"stock": [], "ours": ["l2_scanner"]}
AWAY = (0, 1)  # seconds without a tap
ROUNDS = 8


def silence(stack, vm, sender, frame, away):
    """Rebuild `vm`, and return the seconds from its new tap to the last frame that it missed."""
    stack.host.delete(vm.name)
    time.sleep(away)
    vm.boot()
    start = last_missed = time.monotonic()
    with guest(stack.host, vm.name) as listener:
        while time.monotonic() - last_missed < 3:  # so that a late DOWN is seen too
            assert time.monotonic() - start < 60, "the broadcasts never came back"
            sender.write(frame)
            heard = False
            while select.select([listener], [], [], 0.01)[0]:
                heard |= listener.read(2048).startswith(frame)
            if not heard:
                last_missed = time.monotonic()
    return last_missed - start


def main():
    with (
        measure.scratch() as folder,
        running(folder, settings=L2POPULATION) as stack,
        OtherHost(stack) as other,
    ):
        network = stack.add_network(network_type="vxlan", segmentation_id=7)
        theirs = other.boot(network)
        vm, rows = stack.port(network_id=network), []
        frame = arp_request(theirs.mac, theirs.address, vm.address)
        for agent, extensions in AGENTS.items():
            stack.start_agent(extensions=extensions)
            vm.boot()
            vm.becomes("ACTIVE")
            for away in AWAY:
                gaps = []
                for number in range(ROUNDS):
                    time.sleep(2 * number / ROUNDS)  # at any phase of the poll
                    gaps.append(silence(stack, vm, theirs.guest, frame, away))
                figures = statistics.mean(gaps), max(gaps)
                rows.append((agent, f"{away} s", *map(measure.ms, figures)))
            stack.host.delete(vm.name)
            vm.becomes("DOWN")
    header = "agent", "tap away for", "mean", "longest"
    measure.show(f"Broadcasts missed after a rebuild, over {ROUNDS} rebuilds", header, rows)
