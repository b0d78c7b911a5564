"""Every other way of following taps, beside ours. It draws docs/peers.svg."""

import collections
import contextlib
import itertools
import math
import os
import signal
import statistics
import subprocess
import sys
import threading
import time

from benchmarks import chart, measure
from benchmarks.measure import MOST_GROWTH, host_with, ms
from tests.helpers import ROOT

OURS = {"ours": "our scan_devices", "our_for": "our for loop", "our_async_for": "our async for"}
PYTHON_PEERS = {
    "sysfs": "sysfs scan",
    "iproute": "IPRoute polling",
    "ndb": "pyroute2 NDB",
    "udev": "pyudev",
}
WAKES = {"our_wake": "our wait() alone", "floor": "bare recv()"}
PEERS = {**OURS, **PYTHON_PEERS, "ip_monitor": "ip monitor link", **WAKES}
SIZES = 100, 1000, 10_000
SAMPLES, REBUILDS, STORM = 200, 20, 500
TURNS = 7
# pyudev only passes an event on, while we drain the socket and keep a table. The sysfs scan looks
# only every 2 s, and imports nothing. Neither can be beaten in these.
KNOWN_LOSSES = {"udev": ("median", "p99", "storm", "memory"), "sysfs": ("storm", "memory")}
# `scan_devices` copies every device for its caller. At 10,000 the bare copies take most of a
# millisecond, so it is held to the sysfs scan's cost, and may be as late as NDB.
CHEAPER_THAN_SYSFS, LOSS_TO_COPIES = 100, ("ours", 10_000, "ndb")
LOOP_TARGETS = {"median": 1.5, "storm": 1.3}  # over pyudev
START_LIMIT, REPORT_LIMIT = 30, 12
NAN = float("nan")
COLUMNS = {
    "scan": ("a scan", ms),
    "start": ("start-up", ms),
    "median": ("report, median", ms),
    "p99": ("99th", ms),
    "storm": ("CPU in a storm", ms),
    "memory": ("memory", "{:.0f} MB".format),
    "missed": (f"missed of {REBUILDS}", str),
}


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


def figures(host, name, samples=SAMPLES):
    result = collections.defaultdict(lambda: NAN)
    with contextlib.closing(Peer(name)) as peer:
        peer.reader.start()
        if not within(START_LIMIT, lambda: peer.ready):
            return result
        time.sleep(0.2)
        made = {}
        for number in range(samples):  # over two of a poller's periods
            time.sleep(0.02)
            made[f"tapnew{number}"] = time.monotonic()
            os.close(host.open_tap(f"tapnew{number}"))
        peer.has("+", made)
        delays = sorted((peer.reports["+", tap] or [math.inf])[0] - at for tap, at in made.items())
        result.update(median=statistics.median(delays), p99=delays[int(0.99 * samples)])
        if name not in WAKES and peer.process.poll() is None:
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
    results, close = {}, []
    for size in SIZES:
        with host_with(size) as host:
            results[size] = {name: figures(host, name) for name in PEERS}
            if size >= 1000:
                close += loops(host, size)
        rows = [
            (
                PEERS[name],
                *(text(got[k]) if got[k] == got[k] else None for k, (_, text) in COLUMNS.items()),
            )
            for name, got in results[size].items()
        ]
        measure.show(f"{size:,} taps", ("", *(title for title, _ in COLUMNS.values())), rows)

    for ours, title in OURS.items():
        scan = beside_sysfs(results) if ours == "ours" else growth(results, ours, "scan")
        start = growth(results, ours, "start")
        measure.show_targets(title, [*losses(results, ours), *scan, *start])
    measure.show_targets("The loops, over pyudev", close)
    measure.show_targets("Waking", list(waking(results)))
    drawn = {PEERS[name]: got for name, got in results[1000].items() if name not in WAKES}
    panels = {"scan": "Cost of a scan", "median": "From a new tap to its report"}
    (ROOT / "docs/peers.svg").write_text(chart.draw(drawn, panels, "1,000 taps", OURS.values()))


def is_known(ours, size, peer, key):
    is_delay = key in ("median", "p99")
    return key in KNOWN_LOSSES.get(peer, ()) or (is_delay and (ours, size, peer) == LOSS_TO_COPIES)


def losses(results, ours):
    for size, got in results.items():
        lost = [
            (f"{title} to {PEERS[peer]}", is_known(ours, size, peer, key))
            for key, (title, _) in COLUMNS.items()
            for peer in PYTHON_PEERS
            if got[peer][key] < got[ours][key]
        ]
        measured = "; ".join(what for what, _ in lost) or "nothing"
        yield f"lost at {size:,}", measured, "only the known", all(known for _, known in lost)


def beside_sysfs(results):
    for size, got in results.items():
        ratio = got["sysfs"]["scan"] / got["ours"]["scan"]
        what, least = f"a scan at {size:,}", CHEAPER_THAN_SYSFS
        yield what, f"{ratio:.0f} times cheaper than sysfs", str(least), ratio >= least


def growth(results, ours, key):
    for small, large in zip(SIZES, SIZES[1:]):
        ratio = results[large][ours][key] / results[small][ours][key]
        what = f"{COLUMNS[key][0]}, {large:,} over {small:,}"
        yield what, f"{ratio:.1f} times", str(MOST_GROWTH), ratio <= MOST_GROWTH


def loops(host, size):
    """These are too close for one run each on a noisy machine, so they take turns."""
    names = "our_for", "udev", "our_async_for", "udev_async"
    turns = [{name: figures(host, name, samples=50) for name in names} for _ in range(TURNS)]
    pairs = [
        (OURS["our_for"], "our_for", "udev"),
        (OURS["our_async_for"], "our_async_for", "udev"),
        ("both under asyncio", "our_async_for", "udev_async"),
    ]
    for (title, ours, peer), (key, most) in itertools.product(pairs, LOOP_TARGETS.items()):
        ratio = statistics.median(turn[ours][key] / turn[peer][key] for turn in turns)
        yield f"{title} at {size:,}: {COLUMNS[key][0]}", f"{ratio:.2f}", most, ratio <= most


def waking(results):
    for size, got in results.items():
        ratio = got["our_wake"]["median"] / got["floor"]["median"]
        yield f"at {size:,}", f"{ratio:.2f} times the floor", "2", ratio <= 2
