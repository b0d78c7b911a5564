"""A host with 200 ports on four VXLAN networks. It draws docs/burst.svg."""

import concurrent.futures
import contextlib
import os
import statistics
import time

import psutil

from benchmarks import chart, measure, repairs
from benchmarks.turns import taking_turns
from tests.helpers import ROOT
from tests.neutron.flows import are_joined
from tests.neutron.frames import Wire, arp_request
from tests.neutron.stack import sql

BURST, VNIS = 200, (1, 2, 3, 4)
IDLE_CPU = "idle CPU, with privsep and its programs, %"
# Of the stock agent's. Neutron's listeners and the looks that send no notice need 0.4 of it, and
# so little CPU differs by a third between runs.
IDLE_LIMIT = 0.55


def tap(turns, vms):
    """One tap at a time, at each phase of the poll."""
    stack = turns.stack
    for agent in turns:
        turns.start(agent)
        seconds = []
        for number, vm in enumerate(vms[:9]):
            time.sleep(2 + number / 4)  # until the server holds back no event
            seconds += plugged_times(stack, [vm], vm.boot)
            vm.unplug()
            vm.hears(1)
        turns.note(
            agent, {"one tap, s": statistics.median(seconds[1:])}
        )  # the first starts privsep


def burst(turns, vms):
    stack, lines = turns.stack, {}
    for agent in turns:
        turns.start(agent)
        time.sleep(3)
        before = server_cpu(stack)
        times = plugged_times(stack, vms, lambda: [vm.boot() for vm in vms])
        lines.setdefault(agent, []).append(times)
        figures = {"the first of 200, s": times[0], "the last of 200, s": times[-1]}
        figures["the server's CPU for each core, s"] = (server_cpu(stack) - before) / os.cpu_count()
        figures["the agent's CPU, with privsep, s"] = sum(turns.agent_cpu())
        turns.note(agent, {**figures, "200 taps go, s": removal(stack, vms)})
    middle = {name: sorted(runs, key=max)[len(runs) // 2] for name, runs in lines.items()}
    title = f"Ports that Nova has heard are plugged, after {BURST} taps come at once"
    drawn = {"stock agent": middle["stock"], "l2-scanner": middle["ours"]}
    (ROOT / "docs/burst.svg").write_text(chart.draw_counts(drawn, title, "l2-scanner"))


def restart(turns, vms):
    """A restart under running VMs."""
    stack = turns.stack
    listener = stack.booted(network_id=vms[0].network, port_security_enabled=False)
    senders = [vm for vm in vms if vm.network == listener.network]
    stack.until(lambda: all(are_joined(vm, listener) for vm in senders))
    for agent in turns:
        with sending(senders, listener) as harmed:
            times = plugged_times(stack, [*vms, listener], lambda agent=agent: turns.start(agent))
        figures = {
            "a restart, s": times[-1],
            f"VMs of {len(senders)} that lose frames in it": len(harmed),
            "peak memory, MB": measure.proc_status(stack.processes["agent"].pid, "VmHWM") / 1024,
        }
        turns.note(agent, figures)
    listener.unplug()
    listener.hears(1)


def full_host(turns, vms):
    for agent in turns:
        plugged_times(turns.stack, vms, lambda agent=agent: turns.start(agent))
        turns.note(agent, {"one tap on the full host, s": one_more(turns, vms[-1])})


def one_more(turns, vm, times=4):
    """Return the median time to plug a tap that has been away long enough to lose its filters."""
    stack, seconds = turns.stack, []
    for number in range(times):
        vm.unplug()
        stack.until(lambda: vm.name not in stack.run("ebtables-save"), 300, every=1)
        turns.rest()
        time.sleep(2 * number / times)  # each phase of the poll
        seconds += plugged_times(stack, [vm], vm.boot)
        turns.rest()
    return statistics.median(seconds)


def idle(turns, vms):
    for agent in turns:
        plugged_times(turns.stack, vms, lambda agent=agent: turns.start(agent))
        turns.note(agent, {IDLE_CPU: turns.idle_share()})
    measure.show_targets("An idle host", [turns.target(IDLE_CPU, IDLE_LIMIT)])


def firewall(turns, vms):
    plugged_times(turns.stack, vms, lambda: turns.start("ours"))
    repairs.openings(turns, vms[0])


def catch_up(turns, vms):
    """What the server pays for our catch-up, and for the restart that a stock agent needs."""
    stack = turns.stack
    (group,) = stack.api("GET", f"ports/{vms[0].id}")["port"]["security_groups"]
    stack.start_empty("linuxbridge")
    for vm in vms:
        stack.api("PUT", f"ports/{vm.id}", {"port": {"security_groups": []}})
    networks = [stack.add_network(network_type="vxlan", segmentation_id=100 + n) for n in range(20)]
    vms = [vm for n in networks for vm in stack.ports(10, network_id=n, security_groups=[group])]
    turns.start("ours")
    plugged_times(stack, vms, lambda: [vm.boot() for vm in vms])
    for agent in turns:
        before, events = server_cpu(stack), len(stack.nova.events)
        plugged_times(stack, vms, lambda agent=agent: turns.start(agent))
        if agent == "ours":
            stack.stop("rabbitmq")
            stack.start_rabbitmq()
            stack.until(lambda: "Catching up" in stack.log(), every=0.02)
            before, events = server_cpu(stack), len(stack.nova.events)
            stack.until(lambda: "Caught up" in stack.log())
            time.sleep(2.5)  # for any event
        figures = {"the server's CPU, s": server_cpu(stack) - before}
        turns.note(agent, {**figures, "events for Nova": len(stack.nova.events) - events})


def repair(turns, vms):
    plugged_times(turns.stack, vms, lambda: turns.start("ours"))
    repairs.main(turns, dict(zip(VNIS, vms[:: BURST // len(VNIS)])))


@contextlib.contextmanager
def sending(vms, listener):
    """Each VM sends 20 frames a second. Yield the set of those that lose any."""
    harmed, is_over = set(), False

    def send():
        while not is_over:
            time.sleep(0.05)
            for vm in vms:
                if not Wire(vm.guest, listener.guest).passed(arp_request(vm.mac, vm.address)):
                    harmed.add(vm)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        sender = thread.submit(send)
        try:
            yield harmed
        finally:
            is_over = True
        sender.result()


def server_cpu(stack):
    parents = [psutil.Process(stack.processes[n].pid) for n in ("server", "mariadb", "rabbitmq")]
    processes = (p for parent in parents for p in (parent, *parent.children(recursive=True)))
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def patience(vms):
    return max(900, 10 * len(vms))


def plugged_times(stack, vms, action):
    """Do `action`, and return the seconds until Nova hears of each of `vms`."""
    for vm in vms:
        vm.news()
    heard, start = len(stack.nova.events), time.monotonic()
    action()
    stack.until(lambda: len(stack.nova.events) >= heard + len(vms), patience(vms), every=0.25)
    assert all(vm.news() == ["plugged"] for vm in vms)
    return [at - start for at in stack.nova.times[heard:]]


def removal(stack, vms):
    def has_rules():
        return "tap" in stack.run("ebtables-save") or "tap" in stack.run("iptables-save")

    start = time.monotonic()
    stack.host.delete_all([vm.name for vm in vms])
    stack.until(
        lambda: not sql("SELECT 1 FROM neutron.ports WHERE status != 'DOWN'"), patience(vms), 0.25
    )
    stack.until(lambda: not has_rules(), patience(vms), every=0.5)
    seconds = time.monotonic() - start
    time.sleep(2.5)  # for the last events
    return seconds


WITH_RUNNING_VMS = restart, full_host, idle, firewall, repair
ROWS = tap, burst, *WITH_RUNNING_VMS, catch_up


def main(options, rows):
    with taking_turns(options) as turns:
        stack = turns.stack
        networks = [stack.add_network(network_type="vxlan", segmentation_id=n) for n in VNIS]
        group = stack.add_group()  # like a project's default one
        for version in (4, 6):
            stack.allow(group, None, version, remote_group_id=group)
        vms = [
            vm
            for network in networks
            for vm in stack.ports(BURST // len(VNIS), network_id=network, security_groups=[group])
        ]
        for row in rows:
            if row in WITH_RUNNING_VMS and not stack.host.writer.find(vms[0].name):
                turns.start("ours")
                plugged_times(stack, vms, lambda: [vm.boot() for vm in vms])
            row(turns, vms)
            turns.show(f"Neutron's linuxbridge agent: {row.__name__}")
