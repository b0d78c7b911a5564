"""The stock linuxbridge agent beside ours, each on a fresh stack."""

import random
import statistics
import time

from benchmarks import measure
from benchmarks.measure import ms, scratch
from tests.neutron.stack import running

BURST = 200


def first_rpc_after(stack, moment):
    """The agent logs this line right before the RPC for a new device's filters."""
    times = stack.logged_times("Preparing filters for devices")
    return next(at - moment for at in times if at >= moment)


def figures(stack, ours):
    stack.start_agent(extensions=["l2_scanner"] if ours else [])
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
    settings = "[DEFAULT]\nsend_events_interval = 0\n"  # or the server's batching would hide ours
    with scratch() as folder, running(folder, settings=settings) as stack:
        return figures(stack, ours)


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
