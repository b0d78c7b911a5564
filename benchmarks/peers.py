"""Every other way of following taps, beside ours. It draws docs/peers.svg."""

import collections
import contextlib
import math
import os
import signal
import statistics
import subprocess
import sys
import threading
import time

from benchmarks import chart, measure
from benchmarks.measure import host_with, ms
from tests.helpers import ROOT

PEERS = {
    "ours": "l2-scanner",
    "sysfs": "sysfs scan",
    "iproute": "IPRoute polling",
    "ndb": "pyroute2 NDB",
    "udev": "pyudev",
    "ip_monitor": "ip monitor link",
    "our_wake": "our wait() alone",
    "floor": "bare recv()",
}
SIZES = 100, 1000, 10_000
SAMPLES, REBUILDS, STORM = 200, 20, 500
START_LIMIT, REPORT_LIMIT = 30, 12
NAN = float("nan")


class Peer:
    def __init__(self, name):
        command = [sys.executable, "-m", "benchmarks.peer", name]
        how = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        self.process = subprocess.Popen(command, cwd=ROOT, **how)
        self.pid, self.ready = self.process.pid, None
        self.reports = collections.defaultdict(list)
        self.reader = threading.Thread(target=self.read)

    def read(self):
        for sign, *words in map(str.split, self.process.stdout):
            if sign == "pid":
                self.pid = int(words[0])
            elif sign == "ready":
                self.ready = tuple(map(float, words))
            else:
                self.reports[sign, words[0]].append(float(words[1]))

    def has(self, sign, names, seconds=REPORT_LIMIT):
        return within(seconds, lambda: all(self.reports.get((sign, name)) for name in names))

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.reader.join()
        self.process.stdout.close()


def within(seconds, condition):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.05)
    return condition()


def figures(host, name):
    result = collections.defaultdict(lambda: NAN)
    with contextlib.closing(Peer(name)) as peer:
        peer.reader.start()
        if not within(START_LIMIT, lambda: peer.ready):
            return result
        time.sleep(0.2)
        made = {}
        for number in range(SAMPLES):  # over two of a poller's periods
            time.sleep(0.02)
            made[f"tapnew{number}"] = time.monotonic()
            os.close(host.open_tap(f"tapnew{number}"))
        peer.has("+", made)
        delays = sorted((peer.reports["+", tap] or [math.inf])[0] - at for tap, at in made.items())
        result.update(median=statistics.median(delays), p99=delays[int(0.99 * SAMPLES)])
        if name not in ("floor", "our_wake") and peer.process.poll() is None:
            result["start"], result["scan"] = peer.ready
            result["missed"] = missed_rebuilds(host, peer, list(made)[:REBUILDS])
            result["memory"] = measure.proc_status(peer.pid, "VmHWM") / 1024
            storm = [f"tapstorm{number}" for number in range(STORM)]
            before = measure.cpu_seconds(peer.pid)
            for tap in storm:
                host.add_tap(tap)
            seen = peer.has("+", storm)
            host.delete_all(storm)
            if seen and peer.has("-", storm):
                result["storm"] = measure.cpu_seconds(peer.pid) - before
    host.delete_all(made)
    return result


def missed_rebuilds(host, peer, taps):
    for number, tap in enumerate(taps):
        host.rebuild(tap, same_ifindex=number % 2)
    host.rebuild(f"tapnew{REBUILDS}")
    within(REPORT_LIMIT, lambda: len(peer.reports["+", f"tapnew{REBUILDS}"]) > 1)
    return sum(not peer.reports["-", tap] or len(peer.reports["+", tap]) < 2 for tap in taps)


def main():
    results = {}
    columns = {
        "scan": ("a scan", ms),
        "start": ("start-up", ms),
        "median": ("report, median", ms),
        "p99": ("99th", ms),
        "storm": ("CPU in a storm", ms),
        "memory": ("memory", "{:.0f} MB".format),
        "missed": (f"missed of {REBUILDS}", str),
    }
    for size in SIZES:
        with host_with(size) as host:
            results[size] = {name: figures(host, name) for name in PEERS}
        rows = [
            (
                PEERS[name],
                *(text(got[k]) if got[k] == got[k] else None for k, (_, text) in columns.items()),
            )
            for name, got in results[size].items()
        ]
        measure.show(f"{size:,} taps", ("", *(title for title, _ in columns.values())), rows)

    targets = []
    for size, got in results.items():
        ratio = got["our_wake"]["median"] / got["floor"]["median"]
        targets.append((f"wake at {size:,}", f"{ratio:.2f} times the floor", "2", ratio <= 2))
        lost = [
            f"{title} to {PEERS[peer]}"
            for key, (title, _) in columns.items()
            for peer in ("sysfs", "iproute", "ndb", "udev")
            if got[peer][key] < got["ours"][key]
        ]
        targets.append((f"lost at {size:,}", "; ".join(lost) or "nothing", "nothing", not lost))
    for key in ("scan", "start"):
        for small, large in zip(SIZES, SIZES[1:]):
            ratio = results[large]["ours"][key] / results[small]["ours"][key]
            what = f"{columns[key][0]}, {large:,} over {small:,}"
            targets.append((what, f"{ratio:.1f} times", "12", ratio <= 12))
    measure.show_targets("Ours", targets)
    drawn = {PEERS[name]: results[1000][name] for name in list(PEERS)[:6]}
    panels = {"scan": "Cost of a scan", "median": "From a new tap to its report"}
    (ROOT / "docs/peers.svg").write_text(chart.draw(drawn, panels, "1,000 taps"))
