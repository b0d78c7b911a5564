"""Nova's operations over the stock linuxbridge agent and over ours, in turns, in one cloud."""

import collections
import statistics
import time

from benchmarks import measure
from tests.cloud.cloud import Cloud
from tests.cloud.server import Server
from tests.neutron.stack import running

TARGETS = {"create": 0.7, "rebuild": 1.05, "hard_reboot": 1.05}
AGENTS = {"stock": [], "ours": ["l2_scanner"]}
SERVERS = 4  # for each agent in each turn
POLL = BATCHING = 2  # Neutron's defaults, in seconds


def timed(server, operation, phase):
    """Time one operation, begun when the cloud is quiet and at `phase` of the stock poll."""
    time.sleep(BATCHING + 1)
    time.sleep((phase * POLL + last_poll(server.cloud) - time.time()) % POLL)
    start = time.monotonic()
    getattr(server, operation)()
    seconds = time.monotonic() - start
    assert server.state() == "active", operation
    return seconds


def last_poll(cloud):
    return max(cloud.logged_times("Agent loop - iteration:\\d+ started"), default=0)


def times(cloud, turns):
    found = collections.defaultdict(list)
    for turn in range(turns):
        for agent, extensions in AGENTS.items():
            cloud.start_agent(extensions=extensions)
            # The first server starts the agent's privsep daemons, and keeps the bridge there.
            first = Server(cloud)
            first.create()
            for number in range(SERVERS):
                server, phase = Server(cloud), (number + turn / turns) / SERVERS
                for operation in TARGETS:
                    found[agent, operation].append(timed(server, operation, phase))
                server.delete()
            first.delete()
    return found


def report(title, found):
    rows = []
    for operation, most in TARGETS.items():
        stock, ours = (statistics.mean(found[agent, operation]) for agent in AGENTS)
        measured = f"{ours:.2f} s, stock {stock:.2f} s: {ours / stock:.2f}"
        rows.append((operation, measured, f"{most} of stock", ours / stock <= most))
    measure.show_targets(f"{title}; means of {len(found['ours', 'create'])}", rows)


def main():
    with measure.scratch() as folder, running(folder, Cloud, settings="") as cloud:
        report("Nova and libvirt, with Neutron's defaults", times(cloud, turns=2))
        cloud.configure("[DEFAULT]\nsend_events_interval = 0\n")
        cloud.start_server()
        report("With send_events_interval = 0", times(cloud, turns=1))
