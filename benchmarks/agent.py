"""The daemon, with its ports on several bridges."""

import contextlib
import os
import socket
import statistics
import time

from benchmarks import measure
from benchmarks.measure import host_with, ms, scratch
from scanner import DeviceScanner
from tests.functional.processes import Daemon
from tests.helpers import make_port, until

SAMPLES = 200


def ports(numbers, **fields):
    return [make_port(number, network_id=f"net{number % 20}", **fields) for number in numbers]


@contextlib.contextmanager
def running(size):
    """Yield a daemon with `size` plugged ports, and 2 * SAMPLES more that lack a device."""
    with host_with() as host, scratch() as folder, contextlib.closing(Daemon(folder)) as daemon:
        daemon.ports = ports(range(size + 2 * SAMPLES), mtu=1450)
        daemon.bind(*daemon.ports)
        for port in daemon.ports[:size]:
            host.add_tap(port.device)
        daemon.start(patience=300)
        daemon.settle()
        yield host, daemon


def plug(host, daemon, fresh):
    """Return the median time from a tap's creation to its line, and the agent's CPU for each."""
    time.sleep(2)
    delays, pid = [], daemon.command.process.pid
    cpu = measure.cpu_seconds(pid)
    with open(daemon.events_file, "rb") as events:
        events.seek(0, os.SEEK_END)
        for port in fresh:
            time.sleep(0.02)
            start = time.perf_counter()
            host.add_tap(port.device)
            line = bytearray()  # a read can fall in the middle of a write
            until(lambda b=line: b.extend(events.read()) or b.endswith(b"\n"), every=0.0001)
            delays.append(time.perf_counter() - start)
            assert port.id.encode() in line and b'"plugged"' in line, line
    return statistics.median(delays), (measure.cpu_seconds(pid) - cpu) / len(fresh)


def restart(daemon):
    """Return the seconds to readiness, and the link messages meanwhile."""
    daemon.stop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, DeviceScanner(None) as links:
        systemd.bind("\0notify")
        start = time.perf_counter()
        daemon.start({"NOTIFY_SOCKET": "@notify"})
        systemd.recv(64)
        seconds = time.perf_counter() - start
        links.scan_devices()
        return seconds, links.stats.events


def main():
    with running(1000) as (host, daemon):
        seconds, writes = restart(daemon)
        time.sleep(3)  # the start's last step is a check of every tap, 2 s after it is ready
        idle = measure.idle_percent(daemon.command.process.pid, 20)
        delay, _ = plug(host, daemon, daemon.ports[1000 : 1000 + SAMPLES])
        failing = ports(range(50_000, 50_100), mtu=100_000)
        # They never run out of attempts, and each is tried every second.
        daemon.configure(retry_delay=1, cooldown=1, max_attempts=10**6)
        daemon.reload()
        daemon.bind(*daemon.ports, *failing)
        for port in failing:
            host.add_tap(port.device)
            time.sleep(0.01)
        daemon.settle()
        troubled, _ = plug(host, daemon, daemon.ports[1000 + SAMPLES :])
        resident = measure.proc_status(daemon.command.process.pid, "VmHWM") / 1024
    by_size = {}
    for size in (100, 10_000):
        with running(size) as (host, daemon):
            by_size[size] = plug(host, daemon, daemon.ports[size : size + SAMPLES])
    more_delay, more_cpu = (large - small for small, large in zip(*by_size.values()))

    ratio = troubled / delay
    measure.show_targets(
        "The agent at 1,000 ports on 20 bridges",
        [
            ("tap created -> plugged in the file", ms(delay), "under 10 ms", delay < 0.01),
            ("the same, 100 ports failing", f"{ratio:.2f} times", "1.5 times", ratio <= 1.5),
            ("restart", ms(seconds), "under 1 s", seconds < 1),
            ("link changes in the restart", writes, "none", writes == 0),
            ("idle CPU", f"{idle:.3f}%", "0.2%", idle <= 0.2),
            ("peak resident memory", f"{resident:.0f} MB", "under 80 MB", resident < 80),
            ("10,000 ports less 100: delay", ms(more_delay), "2 ms", more_delay <= 0.002),
            ("10,000 ports less 100: CPU", ms(more_cpu), "2 ms", more_cpu <= 0.002),
        ],
    )
