"""The waiter, the Nova sink and the hot-plug reconciler."""

import contextlib
import heapq
import json
import logging
import statistics
import subprocess
import threading
import time
from datetime import datetime

from keystoneauth1 import adapter, session, token_endpoint

from benchmarks import measure
from benchmarks.measure import host_with, ms, scratch
from scanner.agent import Agent
from scanner.hotplug import HotplugReconciler
from scanner.notify.nova import NovaSink
from tests.fake_nova import FakeNova
from tests.functional.processes import L2_SCANNER, Daemon
from tests.helpers import SERVER, make_event


def age(event_time):
    return time.time() - datetime.fromisoformat(event_time).timestamp()


def in_process(host):
    delays = []
    with Agent() as agent:
        agent.start()
        for number in range(200):
            with agent.waiter.expect(f"tap{number}") as events:
                host.add_tap(f"tap{number}")
            delays.append(age(events[0].time))
    return statistics.median(delays)


def bare_thread_wake():
    delays = []
    for _ in range(200):
        event, times = threading.Event(), []
        threading.Timer(0.002, lambda e=event, t=times: (t.append(time.time()), e.set())).start()
        event.wait()
        delays.append(time.time() - times[0])
    return statistics.median(delays)


def through_the_command(host):
    delays = []
    with scratch() as folder, contextlib.closing(Daemon(folder)) as daemon:
        daemon.configure(ports_file=None)
        daemon.start()
        for number in range(21):
            flags = "--config-file", daemon.config, "--device", f"tapw{number}", "--", "echo"
            with subprocess.Popen([*L2_SCANNER, "wait", *flags], stdout=subprocess.PIPE) as wait:
                wait.stdout.readline()
                host.add_tap(f"tapw{number}")
                line = wait.stdout.readline()
                wait.wait()
                delays.append(age(json.loads(line)["time"]))
    return statistics.median(delays)


def to_nova(one_by_one):
    with contextlib.closing(FakeNova()) as nova:
        auth = token_endpoint.Token(nova.url, "token")
        sink = NovaSink(adapter.Adapter(session.Session(auth), service_type="compute"))
        start = time.perf_counter()
        for number in range(1000):
            port = {"port_id": str(number), "server_id": SERVER}
            sink.deliver([make_event("unplugged", **port), make_event("plugged", **port)])
            if one_by_one:
                sink.flush()
        sink.flush()
        seconds = time.perf_counter() - start
        sink.close()
        assert len(nova.events) == 2000
    return seconds


def converge(healthy, failing):
    """One worker; a call takes 0.2 ms, and a device shows up 50 ms after it."""
    wanted = ["02:00:00:00:00:01", "02:00:00:00:00:02"]

    def appliance(works):
        ready_at = {}

        def attach(mac):
            time.sleep(0.0002)
            if not works:
                raise RuntimeError("no slot")
            ready_at[mac] = time.monotonic() + 0.05

        def found():
            return [mac for mac, at in ready_at.items() if at <= time.monotonic()]

        return HotplugReconciler(found, attach, print, poll_interval=0.05, retry_delay=0.05)

    every = (healthy + failing) // failing if failing else 0
    due = [(0, n, appliance(not every or n % every)) for n in range(healthy + failing)]
    start = time.perf_counter()
    while healthy:
        at, number, reconciler = heapq.heappop(due)
        if (rest := at - time.monotonic()) > 0:
            time.sleep(rest)
        progress = reconciler.reconcile(wanted)
        if progress.converged:
            healthy -= 1
        else:
            heapq.heappush(due, (time.monotonic() + progress.next_in, number, reconciler))
    return time.perf_counter() - start


def main():
    logging.getLogger("scanner.hotplug").disabled = True
    with host_with() as host:
        local, floor, command = in_process(host), bare_thread_wake(), through_the_command(host)
        batched, single = to_nova(False), to_nova(True)
    alone, mixed = (statistics.median(converge(900, n) for _ in range(3)) for n in (0, 100))
    measure.show_targets(
        "Waiting, Nova and hot-plug",
        [
            (
                "event -> waiter released",
                f"{ms(local)} (a bare threading.Event: {ms(floor)})",
                "under 1 ms",
                local < 0.001,
            ),
            ("event -> `wait` has exited", ms(command), "under 25 ms", command < 0.025),
            (
                "1,000 ports' events to a local server",
                f"{ms(batched)} (a request for each port: {ms(single)})",
                "under 2 s",
                batched < 2,
            ),
            (
                "900 appliances beside 100 failing",
                f"{mixed / alone:.2f} times their {ms(alone)} alone",
                "1.5 times",
                mixed <= 1.5 * alone,
            ),
        ],
    )
