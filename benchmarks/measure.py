import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

from scanner.cli.demo.poller import Poller
from scanner.cli.terminal import table
from tests.functional.host import Host, unmount

# For ten times the devices. In step with them is 10, and with their square 100. Runs give up to 16,
# partly since only the larger host has full garbage collections.
MOST_GROWTH = 20


class SysfsPoller(Poller):
    """The linuxbridge agent's scan: list /sys/class/net, then read each tap's ifindex."""

    def names(self):
        return [name for name in os.listdir("/sys/class/net") if name.startswith("tap")]

    def stamp(self, name):
        try:
            with open(os.path.join("/sys/class/net", name, "ifindex")) as file:
                return int(file.read().strip())
        except (OSError, ValueError):
            return None


@contextlib.contextmanager
def host_with(taps=0):
    with contextlib.closing(Host()) as host:
        host.mount_sysfs()
        for number in range(taps):
            host.add_tap(f"tap{number}")
        yield host
        # Now, or the kernel would do it during the next measurement.
        if names := SysfsPoller().names():
            host.delete_all(names)
        unmount("/sys")


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def median_seconds(action, rounds, before=lambda: None):
    samples = []
    for _ in range(rounds):
        before()
        start = time.perf_counter()
        action()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def cpu_seconds(pid):
    """Return the CPU time of all of a process's threads, dead ones included."""
    return time.clock_gettime((~pid << 3) | 2)  # what clock_getcpuclockid(3) makes


def proc_status(pid, field):
    """Return a number from /proc/PID/status; sizes are in KiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def share_of_a_core(cpu, action):
    """Return how fast the seconds that `cpu` counts grow during `action`, in percent."""
    before, start = cpu(), time.monotonic()
    action()
    return 100 * (cpu() - before) / (time.monotonic() - start)


def idle_percent(pid, seconds):
    return share_of_a_core(lambda: cpu_seconds(pid), lambda: time.sleep(seconds))


def ms(seconds):
    value = seconds * 1000
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def median_and_range(values):
    spread = f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""
    return f"{statistics.median(values):.3g}{spread}"


def show(title, header, rows):
    print(f"\n{title}\n{table(header, rows)}", flush=True)


def show_targets(title, rows):
    """Each row is (what, measured, target, whether it is met)."""
    cells = [(*row[:3], "met" if row[3] else "MISSED") for row in rows]
    show(title, ("", "measured", "target", ""), cells)
