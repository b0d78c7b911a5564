"""How long a host's only port on a VXLAN network hears no broadcast after a rebuild.

A second host with the stock agent sends them. Its flood entry for us goes when our port is DOWN.
"""

import contextlib
import os
import select
import socket
import statistics
import time

from benchmarks import measure
from scanner.netlink import namespace
from tests.functional.host import Neighbour
from tests.neutron.stack import L2POPULATION, LOCAL_IP, running
from tests.neutron.vm import Vm

OTHER_IP = "198.51.100.2"
AGENTS = {"stock": [], "ours": ["l2_scanner"]}
AWAY = (0, 1)  # seconds without a tap
ROUNDS = 8


def start_other_host(stack, other):
    stack.host.move("veth0", other.name)
    inside = "ip", "netns", "exec", other.name
    stack.run(*inside, "ip", "address", "add", f"{OTHER_IP}/24", "dev", "veth0")
    other.host.set("veth0", up=True)
    settings = (
        f"[DEFAULT]\nhost = other\ntransport_url = rabbit://guest:guest@{LOCAL_IP}/\n"
        f"[vxlan]\nlocal_ip = {OTHER_IP}\n"
    )
    stack.spawn("other", *inside, *stack.agent_command(settings=settings))
    stack.until(lambda: stack.heartbeat("other"))


def arp_request(sender, target):
    mac = bytes.fromhex(sender.mac.replace(":", ""))
    addresses = mac + socket.inet_aton(sender.address) + bytes(6) + socket.inet_aton(target.address)
    return b"\xff" * 6 + mac + bytes.fromhex("0806 0001 0800 0604 0001") + addresses


def silence(stack, vm, sender, frame, away):
    """Rebuild `vm`, and return the seconds from its new tap to the last frame that it missed."""
    stack.host.delete(vm.name)
    time.sleep(away)
    vm.boot()
    start = last_missed = time.monotonic()
    with open(stack.host.open_tap(vm.name), "rb", buffering=0) as guest:
        while time.monotonic() - last_missed < 3:  # so that a late DOWN is seen too
            assert time.monotonic() - start < 60, "the broadcasts never came back"
            os.write(sender, frame)
            heard = False
            while select.select([guest], [], [], 0.01)[0]:
                heard |= guest.read(2048).startswith(frame)
            if not heard:
                last_missed = time.monotonic()
    return last_missed - start


def main():
    with (
        measure.scratch() as folder,
        running(folder, settings=L2POPULATION) as stack,
        contextlib.closing(Neighbour("other")) as other,
    ):
        start_other_host(stack, other)
        network = stack.add_network(network_type="vxlan", segmentation_id=7)
        port = stack.create("port", network_id=network, **{"binding:host_id": "other"})
        sender, vm, rows = Vm(stack, port), stack.port(network_id=network), []
        guest = namespace.inside(other.path, lambda: other.host.open_tap(sender.name))
        sender.becomes("ACTIVE")
        for agent, extensions in AGENTS.items():
            stack.start_agent(extensions=extensions)
            vm.boot()
            vm.becomes("ACTIVE")
            for away in AWAY:
                gaps = []
                for number in range(ROUNDS):
                    time.sleep(2 * number / ROUNDS)  # at any phase of the poll
                    gaps.append(silence(stack, vm, guest, arp_request(sender, vm), away))
                figures = statistics.mean(gaps), max(gaps)
                rows.append((agent, f"{away} s", *map(measure.ms, figures)))
            stack.host.delete(vm.name)
            vm.becomes("DOWN")
        os.close(guest)
    header = "agent", "tap away for", "mean", "longest"
    measure.show(f"Broadcasts missed after a rebuild, over {ROUNDS} rebuilds", header, rows)
