"""Nova's operations over the stock linuxbridge agent and over ours, in turns, in one cloud."""

import collections
import statistics
import time

from benchmarks import measure
from tests.cloud.cloud import Cloud
from tests.cloud.server import Server
from tests.neutron.stack import running

OPERATIONS = "create", "rebuild", "hard_reboot"
AGENTS = {"stock": [], "ours": ["l2_scanner"]}
SERVERS = 4  # for each agent in each turn
POLL = BATCHING = 2  # Neutron's defaults, in seconds
AIM = 0.8  # of the stock agent's time, most of which is Nova's and QEMU's own
NOVAS_PART = 0.5  # seconds, from a plugged event until the server is active


def timed(server, operation, phase):
    """Time one operation, begun when the cloud is quiet and at `phase` of the stock poll.

    Return its seconds, and those until the agent reported its tap gone, or None.
    """
    time.sleep(BATCHING + 1)
    time.sleep((phase * POLL + last_poll(server.cloud) - time.time()) % POLL)
    start = time.time()
    getattr(server, operation)()
    seconds = time.time() - start
    assert server.state() == "active", operation
    gone = [at - start for at in server.cloud.logged_times(r"Attachment \S+ removed") if at > start]
    return seconds, min(gone, default=None)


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
                for operation in OPERATIONS:
                    found[agent, operation].append(timed(server, operation, phase))
                server.delete()
            first.delete()
    return found


def report(title, found, batching):
    """The server holds a plugged event back for `batching` seconds after an unplugged one."""
    rows = []
    for operation in OPERATIONS:
        stock, ours = (statistics.mean(s for s, _ in found[agent, operation]) for agent in AGENTS)
        gone = [at for _, at in found["ours", operation] if at]
        limit = statistics.mean(gone) + batching + NOVAS_PART if gone and batching else 0
        measured = f"{ours:.2f} s, stock {stock:.2f} s: {ours / stock:.2f}"
        target = (
            f"{limit:.2f} s, the server's limit" if limit > AIM * stock else f"{AIM} of stock's"
        )
        rows.append((operation, measured, target, ours <= max(AIM * stock, limit)))
    measure.show_targets(f"{title}; means of {len(found['ours', 'create'])}", rows)


def main():
    with measure.scratch() as folder, running(folder, Cloud, settings="") as cloud:
        report("Nova and libvirt, with Neutron's defaults", times(cloud, turns=2), BATCHING)
        cloud.configure("[DEFAULT]\nsend_events_interval = 0\n")
        cloud.start_server()
        report("With send_events_interval = 0", times(cloud, turns=2), 0)
