"""10,000 rebuilds across 1,000 ports, with a fault in most rounds. It exits 1 if a check fails."""

import collections
import contextlib
import itertools
import os
import random
import resource
import signal
import sqlite3
import sys
import time

from benchmarks import measure
from benchmarks.measure import SysfsPoller, host_with, scratch
from tests.fake_nova import FakeNova, nova_section
from tests.functional.host import mount, unmount
from tests.functional.processes import Daemon
from tests.helpers import make_port, until, vm_port

PORTS, ROUNDS, EACH_ROUND = 1000, 100, 100
FAULTS = None, "sigstop", "overflow", "kill", "disk", "nova", "descriptors", "sighup", "lock"
SMALL_JOURNAL = 5000  # so that the state file reaches its steady size within the run


class Soak:
    def __init__(self, host, folder, daemon, nova):
        self.host, self.daemon, self.nova = host, daemon, nova
        self.disk = daemon.state_file.parent
        self.ports = [vm_port(n, network_id=f"net{n % 10}", mtu=1450) for n in range(PORTS)]
        self.chance, self.poller = random.Random(1), SysfsPoller()
        self.counts = collections.Counter()
        self.ifindexes = {}
        self.events, self.heard = {}, collections.Counter()
        self.disk.mkdir()
        mount("none", self.disk, "tmpfs", options="size=32m")
        (folder / "sitecustomize.py").write_text(
            f"from scanner.agent.journal import store\nstore.JOURNAL_EVENTS = {SMALL_JOURNAL}\n"
        )
        self.env = {"PYTHONPATH": os.pathsep.join([str(folder), os.getcwd()])}
        daemon.configure(nova_section(nova), receive_buffer=4 << 20)
        daemon.bind(*self.ports)
        daemon.start(self.env)
        host.add("noise", "bridge")
        self.boot(self.ports, {})
        self.settle()
        self.poller.poll()

    def boot(self, ports, ifindexes):
        for port in ports:
            link = self.host.boot(port.device, port.bridge, ifindexes.get(port.device, 0))
            self.ifindexes[port.device] = link.ifindex

    def play(self, fault):
        victims, before = self.chance.sample(self.ports, EACH_ROUND), self.heard.copy()
        # Nobody can see an ifindex being used again while no agent runs.
        reused = [] if fault == "kill" else victims[::2]
        ifindexes = {port.device: self.ifindexes[port.device] for port in reused}
        kill_at = self.chance.randrange(EACH_ROUND)
        if fault in ("sigstop", "overflow"):
            self.daemon.signal(signal.SIGSTOP)
            os.waitpid(self.daemon.command.process.pid, os.WUNTRACED)
        if fault == "overflow":
            self.host.flood("noise", 5000)
        if fault == "disk":
            self.fill_the_disk()
        if fault == "descriptors":
            self.change_the_ports_without_descriptors()
        if fault == "sighup":
            for _ in range(300):
                self.daemon.signal(signal.SIGHUP)
        if fault == "lock":
            self.disk.joinpath("state.db.lock").unlink(missing_ok=True)
            assert "another agent is running" in self.daemon.run("agent").stderr
        self.nova.fault = lambda events: fault == "nova" and 503

        self.host.delete_all([port.device for port in victims])
        self.boot(victims[:kill_at], ifindexes)
        if fault == "kill":
            self.daemon.stop(signal.SIGKILL)
        self.boot(victims[kill_at:], ifindexes)

        if fault == "kill":
            self.daemon.start(self.env)
        self.daemon.signal(signal.SIGCONT)
        if fault == "disk":
            until(lambda: self.daemon.status()["unsaved_events"])
            (self.disk / "filler").unlink()
            until(lambda: not self.daemon.status()["errors"])
        if fault == "nova":
            until(lambda: self.daemon.status()["sinks"][1]["error"])
            self.nova.fault = lambda events: None
        if fault == "overflow":
            until(lambda: self.daemon.status()["scanner"]["overflows"])
        self.settle()
        for port, event in itertools.product(victims, ("plugged", "unplugged")):
            if self.heard[port.device, event] == before[port.device, event]:
                # A reused ifindex leaves no trace of an unplug once the kernel drops the messages.
                unknowable = fault == "overflow" and port in reused and event == "unplugged"
                self.counts["unknowable" if unknowable else f"no {event}"] += 1
        scan = self.poller.poll()
        self.counts["poller missed"] += EACH_ROUND - len(scan["updated"] | scan["added"])
        self.counts[fault or "none"] += 1

    def fill_the_disk(self):
        # The space that SQLite's log already holds too, or a full disk would not bite.
        with contextlib.closing(sqlite3.connect(self.daemon.state_file)) as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        with contextlib.suppress(OSError), open(self.disk / "filler", "ab", 0) as filler:
            while True:
                filler.write(bytes(1 << 20))

    def change_the_ports_without_descriptors(self):
        pid, daemon = self.daemon.command.process.pid, self.daemon
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        extra = make_port(PORTS + self.counts["descriptors"])
        daemon.bind(*self.ports, extra)
        time.sleep(0.6)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        until(lambda: extra.id in (row["port_id"] for row in daemon.status()["ports"]), every=0.1)

    def settle(self):
        self.daemon.settle()
        self.rotate()

    def rotate(self):
        for event in self.daemon.events():
            if event["seq"] not in self.events:
                self.heard[event["device"], event["event"]] += 1
            assert self.events.setdefault(event["seq"], event) == event
        self.daemon.events_file.unlink(missing_ok=True)

    def sample(self):
        time.sleep(0.1)  # for our own connections' threads to end
        pid = self.daemon.command.process.pid
        return {
            "resident KiB": measure.proc_status(pid, "VmRSS"),
            "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
            "threads": measure.proc_status(pid, "Threads"),
            "state file KiB": self.daemon.state_file.stat().st_size // 1024,
        }

    def verdicts(self, early, late):
        kernel = self.host.kernel()
        last = {event["device"]: event for event in self.events.values()}
        wrong = sum(
            (last[d]["event"], last[d]["ifindex"]) != ("plugged", kernel[d]) for d in kernel
        )
        heard = dict(self.nova.events)
        stale = sum(heard[port.id] != "plugged" for port in self.ports)
        gaps = max(self.events) - len(self.events)
        no_plug, no_unplug = self.counts["no plugged"], self.counts["no unplugged"]
        return [
            ("last events that disagree with the kernel", wrong, "none", not wrong),
            ("ports whose last event at Nova is wrong", stale, "none", not stale),
            ("rebuilds without a plugged", no_plug, "none", not no_plug),
            ("rebuilds without an unplugged", no_unplug, "none", not no_unplug),
            (f"gaps in {len(self.events):,} seqs", gaps, "none", not gaps),
            *(
                (
                    what,
                    f"{early[what]:,} -> {late[what]:,}",
                    "within 10%",
                    late[what] <= 1.1 * early[what],
                )
                for what in early
            ),
        ]


def main():
    with contextlib.ExitStack() as stack:
        host, folder = stack.enter_context(host_with()), stack.enter_context(scratch())
        stack.callback(unmount, folder / "state")
        daemon, nova = (
            stack.enter_context(contextlib.closing(x)) for x in (Daemon(folder), FakeNova())
        )
        soak = Soak(host, folder, daemon, nova)
        early = None
        for number in range(ROUNDS):
            fault = FAULTS[number % len(FAULTS)]
            # One process lives through the last 70 rounds, so that a leak has time to show.
            soak.play(None if fault == "kill" and number > 30 else fault)
            if number == 45:
                early = soak.sample()
        verdicts = soak.verdicts(early, soak.sample())
    measure.show_targets(f"{ROUNDS * EACH_ROUND:,} rebuilds across {PORTS:,} ports", verdicts)
    print("Rounds by fault:", ", ".join(f"{f} {soak.counts[f]}" for f in ("none", *FAULTS[1:])))
    print(f"No unplugged either for {soak.counts['unknowable']} ifindexes reused in an overflow.")
    print(f"A polling scan after each round saw nothing of {soak.counts['poller missed']:,}.")
    if not all(row[3] for row in verdicts):
        sys.exit(1)
