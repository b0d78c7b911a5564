"""The scan, beside a sysfs scan of Neutron's kind and `IPRoute().get_links()`."""

import gc
import itertools
import queue
import statistics
import threading
import time
import tracemalloc

from pyroute2 import IPRoute

from benchmarks import measure
from benchmarks.measure import SysfsPoller, host_with, median_seconds, ms
from scanner import DeviceScanner
from scanner.agent import Agent


def costs(host):
    poller, mtus = SysfsPoller(), itertools.cycle((1400, 1500))
    names = map("tapmore{}".format, itertools.count())
    with DeviceScanner() as devices, IPRoute() as ipr:
        last = [devices.scan_devices()]

        def scan():
            last[0] = devices.scan_devices(last[0])

        def first_scan():
            with DeviceScanner() as new:
                new.scan_devices()

        def lose_events():
            devices._feeds.last.source.needs_dump = True

        return {
            "sysfs scan": median_seconds(poller.poll, 21),
            "IPRoute().get_links()": median_seconds(lambda: list(ipr.get_links()), 3),
            "nothing changed": median_seconds(scan, 501),
            "after one MTU change": median_seconds(
                scan, 201, lambda: host.set("tap0", mtu=next(mtus))
            ),
            "after one rebuild": median_seconds(scan, 21, lambda: host.rebuild("tap1")),
            "after one new tap": median_seconds(scan, 21, lambda: host.add_tap(next(names))),
            "first scan": median_seconds(first_scan, 21),
            "resync": median_seconds(scan, 21, lose_events),
        }


def switches(threads):
    fields = "voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"
    return sum(measure.proc_status(t.native_id, field) for t in threads for field in fields)


def loop_figures(host):
    arrivals, delays = queue.SimpleQueue(), []
    with Agent() as agent:
        agent.start()
        agent.subscribe(lambda event: arrivals.put(time.perf_counter()))
        for number in range(200):
            time.sleep(0.01)
            start = time.perf_counter()
            host.add_tap(f"tapnew{number}")
            delays.append(arrivals.get(timeout=10) - start)
        time.sleep(0.5)
        threads = set(threading.enumerate()) - {threading.current_thread()}
        before = switches(threads)
        time.sleep(5)
        return statistics.median(delays), switches(threads) - before


def memory(host):
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    def change(devices, info, rounds):
        for number in range(rounds):  # 1,000 changes, ten of them to names that never return
            names = [host.add_tap(f"tapx{number}-{each}").name for each in range(5)]
            host.flood("tap0", 990)
            info = devices.scan_devices(info)
            host.delete_all(names)
            info = devices.scan_devices(info)
        return info

    tracemalloc.start()
    empty = held()
    with DeviceScanner() as devices:
        info = devices.scan_devices()
        each = (held() - empty) / len(info["current"])
        info = change(devices, info, 100)  # Python's tables grow to a fixed size under churn
        warm = held()
        info = change(devices, info, 100)
        growth = held() - warm
        most = (held() - empty) / len(info["current"])
    tracemalloc.stop()
    return each, most, growth


def main():
    by_size = {}
    for size in (100, 5000, 1000):
        with host_with(size) as host:
            by_size[size] = costs(host)
            if size == 1000:
                each, most, growth = memory(host)
                delay, wake_ups = loop_figures(host)
    sizes, cost = sorted(by_size), by_size[1000]
    rows = [(what, *(ms(by_size[size][what]) for size in sizes)) for what in cost]
    measure.show("The median cost of one scan", ("taps", *map(str, sizes)), rows)

    def cheaper(what, target):
        ratio = cost["sysfs scan"] / cost[what]
        return what, f"{ratio:.3g} times cheaper than sysfs", f"{target} times", ratio >= target

    measure.show_targets(
        "At 1,000 taps",
        [
            cheaper("nothing changed", 300),
            cheaper("after one MTU change", 100),
            cheaper("after one new tap", 100),
            cheaper("after one rebuild", 50),
            cheaper("first scan", 1),
            cheaper("resync", 1),
            ("tap created -> subscriber", ms(delay), "under 5 ms", delay < 0.005),
            ("wake-ups in 5 idle seconds", wake_ups, "none", wake_ups == 0),
            (
                "memory for a device",
                f"{each:.0f} B, {most:.0f} B after churn",
                "under 1 KB",
                most < 1000,
            ),
            (
                "growth over a second 100,000 changes",
                f"{growth} B",
                "flat (under 10 KB)",
                growth < 10_000,
            ),
        ],
    )
