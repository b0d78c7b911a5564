"""The stock linuxbridge agent beside ours, each on a fresh stack. It draws docs/burst.svg."""

import contextlib
import os
import statistics
import time

import psutil

from benchmarks import chart, measure
from benchmarks.measure import ms, scratch
from tests.helpers import ROOT
from tests.neutron.stack import L2POPULATION, running, sql

BURST = 200
AGENTS = {"stock": [], "ours": ["l2_scanner"]}


def alone(stack):
    """One tap at a time, at each phase of the poll."""
    vms, plugged, first_rpc = stack.ports(16), [], []
    for number, vm in enumerate(vms):
        time.sleep(2 + number / 8)  # until the server holds back no event
        wall, start = time.time(), time.monotonic()
        vm.boot()
        vm.hears(1)
        plugged.append(stack.nova.times[-1] - start)
        # The agent logs this line right before the RPC for a new device's filters.
        times = stack.logged_times("Preparing filters for devices")
        first_rpc.append(next(at - wall for at in times if at >= wall))
        stack.host.delete(vm.name)
        vm.hears(1)
    # The first one starts privsep.
    return {"plugged": statistics.median(plugged[1:]), "rpc": statistics.median(first_rpc[1:])}


def cpu_seconds(stack, *names):
    """Return the CPU time of those programs and of all their children, dead ones too."""
    parents = [psutil.Process(stack.processes[name].pid) for name in names]
    total = 0
    for process in (p for parent in parents for p in (parent, *parent.children(recursive=True))):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def plugged_times(stack, vms, action):
    """Do `action`, and return the seconds until Nova hears of each of `vms`."""
    heard, start = len(stack.nova.events), time.monotonic()
    action()
    stack.until(lambda: len(stack.nova.events) >= heard + len(vms), 900, every=0.25)
    assert all(vm.news() == ["plugged"] for vm in vms)
    return [at - start for at in stack.nova.times[heard:]]


def burst(stack, vms):
    time.sleep(5)
    server = "server", "mariadb", "rabbitmq"
    before = cpu_seconds(stack, *server)
    times = plugged_times(stack, vms, lambda: [vm.boot() for vm in vms])
    used = cpu_seconds(stack, *server) - before
    return {"times": times, "first": times[0], "last": times[-1], "server": used}


def restart(stack, vms):
    command = stack.processes["agent"].args
    stack.stop("agent")
    return plugged_times(stack, vms, lambda: stack.spawn("agent", *command))[-1]


def removal(stack, vms):
    def has_rules():
        return "tap" in stack.run("ebtables-save") or "tap" in stack.run("iptables-save")

    start = time.monotonic()
    stack.host.delete_all([vm.name for vm in vms])
    stack.until(lambda: not sql("SELECT 1 FROM neutron.ports WHERE status != 'DOWN'"), 900, 0.25)
    stack.until(lambda: not has_rules(), 900, every=0.5)
    return time.monotonic() - start


@contextlib.contextmanager
def stack_with(agent, workers, settings=""):
    settings += f"[DEFAULT]\nrpc_workers = {workers}\n"
    with scratch() as folder, running(folder, settings=settings) as stack:
        stack.start_agent(extensions=AGENTS[agent])
        yield stack


def everything(agent):
    with stack_with(agent, workers=2) as stack:
        figures = alone(stack)
        vms = stack.ports(BURST)
        figures.update(burst(stack, vms))
        time.sleep(5)
        pid = stack.processes["agent"].pid
        figures["idle"] = measure.idle_percent(pid, 60)
        figures["memory"] = measure.proc_status(pid, "VmHWM") / 1024
        figures["restart"] = restart(stack, vms)
        time.sleep(5)
        figures["removal"] = removal(stack, vms)
    with stack_with(agent, workers=1) as stack:
        figures["one worker"] = burst(stack, stack.ports(BURST))["last"]
    with stack_with(agent, 2, L2POPULATION) as stack:
        networks = [
            stack.add_network(network_type="vxlan", segmentation_id=n) for n in (1, 2, 3, 4)
        ]
        vms = [vm for network in networks for vm in stack.ports(BURST // 4, network_id=network)]
        figures["l2population"] = burst(stack, vms)["last"]
    return figures


def main():
    stock, ours = map(everything, AGENTS)

    def row(what, key, most, unit="{:.1f} s".format):
        ratio = ours[key] / stock[key]
        measured = f"{unit(ours[key])}, stock {unit(stock[key])}: {ratio:.2f}"
        return what, measured, f"{most:.2g} of stock", ratio <= most

    measure.show_targets(
        "Neutron's linuxbridge agent",
        [
            row("one tap -> plugged at Nova", "plugged", 0.5, ms),
            row("one tap -> first RPC", "rpc", 0.05, ms),
            row(f"first of {BURST}", "first", 0.05),
            row(f"last of {BURST}", "last", 0.4),
            row("the same with one RPC worker", "one worker", 0.6),
            row("the same on four VXLAN networks with l2population", "l2population", 0.6),
            row(f"a restart with {BURST} ports", "restart", 0.5),
            row(f"{BURST} taps go", "removal", 0.5),
            row(f"idle CPU at {BURST} taps", "idle", 0.5, "{:.2f}%".format),
            row("peak memory", "memory", 1.1, "{:.0f} MB".format),
        ],
    )
    limit = ours["server"] / os.cpu_count()
    print(f"\nIn our burst the server, MariaDB and RabbitMQ used {ours['server']:.1f} s of CPU.")
    print(f"So {limit:.1f} s is the limit here, and we took {ours['last'] / limit:.2f} times that.")
    lines = {"stock agent": stock["times"], "l2-scanner": ours["times"]}
    title = f"Ports that Nova has heard are plugged, after {BURST} taps come at once"
    (ROOT / "docs/burst.svg").write_text(chart.draw_counts(lines, title, "l2-scanner"))
