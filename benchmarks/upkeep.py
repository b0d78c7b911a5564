"""What a full host costs between plugs: 1,000 filtered ports on 300 VXLAN networks.

The agent, its firewall and the kernel are real, and the server is a stand-in that takes no time.
The stock agent takes no turn: it looks for no damage, and needs hours to wire such a host.
"""

import contextlib
import statistics
import subprocess
import sys
import time

from benchmarks import measure, repairs, standin
from benchmarks.turns import AGENT_SETTINGS, Turns
from scanner.core.ports import bridge_of, device_of
from scanner.neutron.pipeline.backlog import FEW
from tests.neutron import damage
from tests.neutron.stack import L2POPULATION, LOCAL_IP, Stack, running

ROUTES, AT_ONCE = 200_000, 300


class Serverless(Stack):
    def start(self):
        self.host.mount_sysfs()
        self.host.add("lower", "veth")
        for name in ("lower", "veth0"):
            self.host.set(name, up=True)
        self.run("ip", "address", "add", f"{LOCAL_IP}/24", "dev", "lower")

    def start_agent(self):
        self.stop("agent")
        for name in ("reports", "agent.out"):
            (self.folder / name).write_text("")
        _, *flags = self.agent_command(extensions=["l2_scanner"], settings=AGENT_SETTINGS)
        self.spawn("agent", sys.executable, "-m", "benchmarks.standin", *flags)
        self.until(lambda: "on l2-scanner" in self.log())

    def reports(self):
        return (self.folder / "reports").read_text().splitlines()


class FullHost:
    def __init__(self, stack, size):
        self.stack, self.size, self.turns = stack, size, Turns(stack, 1, None)
        stack.start_agent()
        self.empty_host = self.one_more()
        for number in range(size):
            self.boot(number)
        self.await_reports(size)

    def boot(self, number):
        bridge = bridge_of(standin.uuid_of(standin.network_of(number)))
        with contextlib.suppress(FileExistsError):
            self.stack.host.add(bridge, "bridge")
        return self.stack.host.boot(device_of(standin.uuid_of(number)), bridge).name

    def await_reports(self, count):
        def devices():
            return {line.split()[0] for line in self.stack.reports()}

        self.stack.until(lambda: len(devices()) >= count, 3600, every=1)
        self.turns.rest()

    def one_more(self, times=3):
        """Return the medians of a tap's time, and of its CPU with all that follows."""
        stack, seconds, cpu = self.stack, [], []
        for _ in range(times):
            count, before, start = len(stack.reports()), self.cpu(), time.monotonic()
            tap = self.boot(self.size)
            stack.until(lambda count=count: len(stack.reports()) > count)
            seconds.append(float(stack.reports()[count].split()[1]) - start)
            self.turns.rest()
            cpu.append(self.cpu() - before)
            stack.host.delete(tap)
            stack.until(lambda tap=tap: tap not in stack.run("ebtables-save"), every=1)
            self.turns.rest()
        (stack.folder / "reports").write_text("")
        return statistics.median(seconds), statistics.median(cpu)

    def cpu(self):
        return sum(self.turns.agent_cpu())

    def longest_hold(self, action):
        """Return the longest time for which looks kept the loop from its ports."""
        holds = self.stack.folder / "holds"
        holds.write_text("")
        action()
        return max(map(float, holds.read_text().split()), default=0)


def idle(host):
    share = host.turns.idle_share()
    return [("idle, with privsep and its programs", f"{share:.2f}%", "2% of a core", share <= 2)]


def look(host):
    def ask_status():
        for _ in range(3):
            damage.status(host.stack, "--check")
            host.turns.rest()

    actions = {
        "on its timers": lambda: time.sleep(55),
        "for status": ask_status,
        "after a tap has come or gone": lambda: host.one_more(times=1),
    }
    holds = {when: host.longest_hold(action) for when, action in actions.items()}
    return [
        (f"a look holds the loop, {when}", f"{seconds:.2f} s", "0.5 s", seconds <= 0.5)
        for when, seconds in holds.items()
    ]


def status(host):
    """A restart is a burst of all ports, and with this server the agent never waits in it."""
    stack, seconds = host.stack, []
    stack.start_agent()
    while True:
        began = time.monotonic()
        is_answered = damage.status(stack).returncode == 0
        if len(stack.reports()) >= host.size - FEW:
            break
        seconds += [time.monotonic() - began] if is_answered else []
        time.sleep(1)
    host.turns.rest()
    measured = f"{statistics.median(seconds):.2f} s, and {max(seconds):.2f} s at most"
    return [(f"status in a burst, {len(seconds)} times", measured, "1 s", max(seconds) <= 1)]


def busy_writer(host):
    """Five runs, of which the last three each follow a flush and its repair."""
    stack, shares = host.stack, []
    whole = damage.firewall(stack)
    for run in range(5):
        if run >= 2:
            damage.flush_all(stack)
            stack.until(lambda: damage.firewall(stack) == whole, every=2)
        host.turns.rest()
        shares.append(host.turns.share_of_a_core(repairs.write_own_rules))
    measured = ", ".join(f"{share:.1f}%" for share in shares)
    return [("beside a program that writes ten rules a second", measured, "5%", max(shares) < 5)]


def routes(host):
    """BGP to the host: each route has two next hops, and 300 go or come twice a second."""
    stack = host.stack
    hops = "nexthop via 198.51.100.8 dev lower nexthop via 203.0.113.8 dev lower2"
    stack.host.add("lower2", "macvlan", link=stack.host.link("veth0").ifindex)
    stack.host.set("lower2", up=True)
    stack.run("ip", "address", "add", "203.0.113.1/24", "dev", "lower2")

    def commands(verb, count):
        return "".join(
            f"route {verb} {16 + (n >> 16)}.{n >> 8 & 255}.{n & 255}.0/24 proto bgp {hops}\n"
            for n in range(count)
        )

    def load():
        subprocess.run(["ip", "-batch", "-"], input=commands("add", ROUTES), text=True, check=True)
        host.turns.rest()

    loading = host.longest_hold(load)
    for verb in ("del", "add"):
        (stack.folder / verb).write_text(commands(verb, AT_ONCE))
    churn = f"cd {stack.folder}; while :; do ip -b del; sleep .5; ip -b add; sleep .5; done"
    stack.spawn("router", "sh", "-ec", churn)
    shares, share_of = [], host.turns.share_of_a_core
    hold = host.longest_hold(lambda: shares.append(share_of(lambda: time.sleep(78))))
    stack.until(lambda: True)  # the router has not failed
    stack.stop("router")
    stack.host.delete("lower2")
    stack.run("ip", "route", "flush", "proto", "bgp")
    return [
        (f"{ROUTES:,} routes in churn", f"{shares[0]:.1f}%", "5% of a core", shares[0] < 5),
        ("the loop's longest hold in that", f"{hold:.2f} s", "0.5 s", hold <= 0.5),
        ("and while they all come", f"{loading:.2f} s", "2 s, for one dump", loading <= 2),
    ]


def one_more(host):
    """It has no target: what is left is Neutron's update, which writes every port's rules anew."""
    figures = {"an empty host": host.empty_host, "the full host": host.one_more()}
    rows = [(where, *map(measure.ms, pair)) for where, pair in figures.items()]
    measure.show("One more tap", ("on", "until it is reported", "CPU, with all that follows"), rows)
    return []


ROWS = one_more, idle, look, busy_writer, routes, status


def main(options, rows):
    with measure.scratch() as folder, running(folder, Serverless, settings=L2POPULATION) as stack:
        host = FullHost(stack, options.ports)
        for row in rows:
            if targets := row(host):
                measure.show_targets(f"A host with {options.ports} ports: {row.__name__}", targets)
