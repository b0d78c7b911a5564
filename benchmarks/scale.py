"""A large host: 1,000 ports on 300 VXLAN networks, with l2population, groups and QoS.

`--ports` sets the size. The rows for a small or a slow server take a fifth of those ports.
"""

import contextlib
import re
import signal
import statistics
import threading
import time

from benchmarks import measure
from benchmarks.neutron import one_more, plugged_times, removal, server_cpu
from benchmarks.turns import taking_turns
from tests.neutron import damage
from tests.neutron.real.conftest import slow_policy
from tests.neutron.stack import sql

SETTINGS = "[DEFAULT]\nservice_plugins = qos\n[ml2]\nextension_drivers = port_security,qos\n"
NETWORKS_PER_PORT, PORTS_PER_GROUP = 0.3, 50
PAUSE, BETWEEN_PAUSES = 2.0, 0.5  # seconds; a slow server works a fifth of the time


def burst(turns, vms):
    """Our agent alone: a tenth of the taps come, then all, and then it is restarted under them."""
    stack, tenth = turns.stack, vms[: max(1, len(vms) // 10)]
    figures = {"a tenth: " + what: n for what, n in plug_all(turns, "ours", tenth).items()}
    removal(stack, tenth)
    figures.update(plug_all(turns, "ours", vms))
    figures["one tap on the full host, s"] = one_more(turns, vms[-1], times=2)
    figures.update(longest_steps(stack))
    figures["a restart, s"] = plugged_times(stack, vms, lambda: turns.start("ours"))[-1]
    figures.update({f"in it, {what}": n for what, n in longest_steps(stack).items()})
    turns.rest()
    began = time.monotonic()
    assert damage.status(stack, "--check").stdout == "sound\n"
    figures["status, s"] = time.monotonic() - began
    show(f"Our agent with {len(vms)} ports", figures)

    # It would take hours to finish.
    restart, last = figures["a restart, s"], figures[f"the last of {len(vms)}, s"]
    plugged = {"a restart": count_plugged(stack, lambda: turns.start("stock"), restart)}
    stack.start_empty("linuxbridge")
    sql("UPDATE neutron.ports SET status = 'DOWN'")
    turns.start("stock")
    plugged["the burst"] = count_plugged(stack, lambda: [vm.boot() for vm in vms], last)
    show("Ports that the stock agent has plugged in the same time", plugged)
    stack.start_empty("linuxbridge")
    sql("UPDATE neutron.ports SET status = 'DOWN'")


def count_plugged(stack, action, seconds):
    heard, end = len(stack.nova.events), time.monotonic() + seconds
    action()
    time.sleep(max(0, end - time.monotonic()))
    return len(stack.nova.events) - heard


def longest_steps(stack):
    """The log leaves out those under half a second."""
    longest = {"a firewall update": 0, "any other step": 0}
    for seconds, what in re.findall(r"The loop spent (\S+) s in (.*)", stack.log()):
        kind = "a firewall update" if re.search("FILTER|REFRESH", what) else "any other step"
        longest[kind] = max(longest[kind], float(seconds))
    return {f"the longest time in {kind}, s": seconds for kind, seconds in longest.items()}


def show(title, figures):
    measure.show(title, ("", ""), [(what, f"{value:.5g}") for what, value in figures.items()])


def one_worker(turns, vms):
    """A small cloud, whose server has one RPC worker."""
    with serving(turns.stack, workers=1):
        for agent in turns:
            turns.note(agent, plug_all(turns, agent, a_fifth(vms)))
            removal(turns.stack, a_fifth(vms))


def slow_server(turns, vms):
    for agent in turns:
        turns.note(agent, plug_all(turns, agent, a_fifth(vms), pausing(turns.stack)))
        removal(turns.stack, a_fifth(vms))


def unfiltered(turns, vms):
    """How long a new tap is on its bridge without rules, while a slow server takes a burst."""
    stack, crowd, late = turns.stack, a_fifth(vms)[:-1], vms[-3:]

    def has_rules(vm):
        return re.search(rf"--physdev-in {vm.name}\b", stack.run("iptables-save", "-t", "filter"))

    def boot_all():
        with pausing(stack):
            for vm in crowd:
                vm.boot()
            stack.until(lambda: has_rules(crowd[-1]), 900, every=0.25)
            for vm in late:
                began = time.monotonic()
                vm.boot()
                stack.until(lambda vm=vm: has_rules(vm), 900)
                seconds.append(time.monotonic() - began)

    for agent in turns:
        seconds = []
        turns.start(agent)
        plugged_times(stack, crowd + late, boot_all)
        figures = {"a new tap is unfiltered, s": statistics.median(seconds)}
        turns.note(agent, {**figures, "at the longest, s": max(seconds)})
        removal(stack, crowd + late)


def plug_all(turns, agent, vms, meanwhile=None):
    stack = turns.stack
    turns.start(agent)
    turns.rest()
    server, own = server_cpu(stack), sum(turns.agent_cpu())
    with meanwhile or contextlib.nullcontext():
        times = plugged_times(stack, vms, lambda: [vm.boot() for vm in vms])
    turns.rest()  # the stock agent sets the last port's limit after its report
    server, own = server_cpu(stack) - server, sum(turns.agent_cpu()) - own
    return {
        f"the first of {len(vms)}, s": times[0],
        f"the last of {len(vms)}, s": times[-1],
        "the agent's CPU for each port, with its children, ms": 1000 * own / len(vms),
        "the server's CPU for each port, ms": 1000 * server / len(vms),
        "peak memory, MB": measure.proc_status(stack.processes["agent"].pid, "VmHWM") / 1024,
    }


def a_fifth(vms):
    return vms[: max(2, len(vms) // 5)]


@contextlib.contextmanager
def serving(stack, workers):
    before = stack.config.read_text()
    stack.config.write_text(f"{before}[DEFAULT]\nrpc_workers = {workers}\n")
    stack.start_server()
    yield
    stack.config.write_text(before)
    stack.start_server()


@contextlib.contextmanager
def pausing(stack):
    """Stop the server's processes again and again."""
    is_over = threading.Event()

    def pause():
        while not is_over.wait(BETWEEN_PAUSES):
            stack.signal("server", signal.SIGSTOP)
            is_over.wait(PAUSE)
            stack.signal("server", signal.SIGCONT)

    thread = threading.Thread(target=pause)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def add_ports(stack, count):
    """Each has a bandwidth limit, and is in a group whose members may reach each other."""
    policy, groups = slow_policy(stack), []
    for _ in range(max(1, count // PORTS_PER_GROUP)):
        groups.append(group := stack.add_group("tcp"))
        stack.allow(group, None, remote_group_id=group)
    vms, networks = [], round(count * NETWORKS_PER_PORT)
    for number in range(networks):
        vms += stack.ports(
            len(range(number, count, networks)),
            network_id=stack.add_network(network_type="vxlan", segmentation_id=number + 1),
            security_groups=[groups[number % len(groups)]],
            qos_policy_id=policy,
        )
    return vms


ROWS = burst, one_worker, slow_server, unfiltered


def main(options, rows):
    with taking_turns(options, SETTINGS, extensions=["qos"]) as turns:
        vms = add_ports(turns.stack, options.ports)
        for row in rows:
            row(turns, vms)
            turns.show(f"A host with {options.ports} ports: {row.__name__}")
