"""The stock linuxbridge agent beside ours, each on a fresh stack."""

import contextlib
import random
import re
import statistics
import time
from datetime import datetime

from benchmarks import measure
from benchmarks.measure import ms, scratch
from tests.functional.host import Host, unmount
from tests.neutron.stack import Stack

BURST = 200


def first_rpc_after(stack, moment):
    """The agent logs this line right before the RPC for a new device's filters."""
    stamps = re.findall(r"^(\S+ \S+) .* Preparing filters for devices", stack.log(), re.MULTILINE)
    times = (datetime.fromisoformat(stamp).timestamp() for stamp in stamps)
    return next(at - moment for at in times if at >= moment)


def figures(stack, ours):
    stack.start()
    stack.start_agent(ours)
    chance, plugged, first_rpc = random.Random(1), [], []
    for _ in range(16):
        vm = stack.port()
        time.sleep(0.5 + chance.uniform(0, 2))  # at any phase of the poll
        wall, start = time.time(), time.monotonic()
        vm.boot()
        vm.hears(1)
        plugged.append(stack.nova.times[-1] - start)
        first_rpc.append(first_rpc_after(stack, wall))
        stack.host.delete(vm.name)
        vm.hears(1)

    vms = [stack.port() for _ in range(BURST)]
    time.sleep(5 + chance.uniform(0, 2))
    heard, start = len(stack.nova.events), time.monotonic()
    for vm in vms:
        vm.boot()
    stack.until(lambda: all(stack.nova.of(vm.id) for vm in vms), 900, every=0.5)
    burst = [at - start for at in stack.nova.times[heard:]]
    time.sleep(10)
    return {
        "plugged": statistics.median(plugged[1:]),  # the first starts privsep
        "rpc": statistics.median(first_rpc[1:]),
        "first": burst[0],
        "last": burst[-1],
        "idle": measure.idle_percent(stack.processes["agent"].pid, 60),
    }


def run(ours):
    with contextlib.closing(Host()) as host, scratch() as folder:
        with contextlib.closing(Stack(host, folder, "linuxbridge", report_interval=30)) as stack:
            result = figures(stack, ours)
        unmount("/sys")
    return result


def main():
    stock, ours = run(False), run(True)

    def row(what, key, most, unit=ms):
        ratio = ours[key] / stock[key]
        measured = f"{unit(ours[key])}, stock {unit(stock[key])}: {ratio:.2f}"
        return what, measured, f"{most:.2g} of stock", ratio <= most

    rpc = f"{ms(ours['rpc'])}, stock {ms(stock['rpc'])}"
    measure.show_targets(
        "Neutron's linuxbridge agent",
        [
            row("device -> plugged at Nova", "plugged", 1 / 2),
            ("device -> first RPC", rpc, "under 50 ms", ours["rpc"] < 0.05),
            row(f"first of {BURST}", "first", 1 / 3),
            row(f"last of {BURST}", "last", 1),
            row(f"idle CPU at {BURST} taps", "idle", 1 / 2, "{:.2f}%".format),
        ],
    )
