"""How the loop's own CPU time grows with the host, when the server and the wiring take none."""

import logging
import statistics
import time
from types import SimpleNamespace

from benchmarks import measure
from benchmarks.measure import MOST_GROWTH
from tests.helpers import until
from tests.neutron.world import World

SIZES = 1000, 10_000
ROUNDS = 11


def first_sync(host, size):
    world, reported = World(host), []
    world.loop.ext_manager = SimpleNamespace(names=list, handle_port=lambda *_: None)
    world.loop.mgr.ensure_port_admin_state = lambda *_: None
    world.hooks["up"] = reported.append
    start = time.process_time()
    world.thread.start()
    until(lambda: len(reported) == size, 600, every=0.05)
    used = time.process_time() - start
    world.loop.stop()
    world.thread.join()
    world.loop.mgr.device_scanner.close()
    return used


def main():
    logging.disable(logging.INFO)
    seconds = []
    for size in SIZES:
        with measure.host_with(size) as host:
            seconds.append(statistics.median(first_sync(host, size) for _ in range(ROUNDS)))
    small, large = seconds
    measured = f"{measure.ms(small)} and {measure.ms(large)}: {large / small:.1f} times"
    what = f"CPU at {SIZES[0]:,} and {SIZES[1]:,} devices"
    row = what, measured, f"{MOST_GROWTH} times", large / small <= MOST_GROWTH
    measure.show_targets("A first sync", [row])
