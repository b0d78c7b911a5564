"""`demo`: plays the known races for real, in a namespace that ends with the process."""

from __future__ import annotations

import argparse
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from scanner import DeviceScanner, diff_devices
from scanner.agent import Agent, Port
from scanner.cli.demo.links import LinkMaker
from scanner.cli.demo.poller import Poller
from scanner.cli.terminal import table
from scanner.config.loading import Config
from scanner.hotplug import HotplugReconciler
from scanner.netlink import namespace
from scanner.notify import Event, WaitTimeoutError, split_vifs

Rows = list[tuple[str, str, str]]

_TAP = "tap0"
_SCANS = ("", "polling, as Neutron does today", "l2-scanner")


def demo(config: Config, args: argparse.Namespace) -> int:
    namespace.unshare()
    logging.getLogger("scanner.hotplug").disabled = not config.conf.debug  # it fails on purpose
    plays: list[tuple[str, tuple[str, str, str], Callable[[LinkMaker], Rows]]] = [
        ("A VM is rebuilt between two polls: its tap is deleted and made again.", _SCANS, _rebuild),
        (
            "The same, and the new tap has the old ifindex.",
            _SCANS,
            lambda maker: _rebuild(maker, same_ifindex=True),
        ),
        (
            "The tap goes in the middle of a poll, so its ifindex reads as None.",
            _SCANS,
            _stamp_from_none,
        ),
        (
            "One port is plugged as soon as it is bound, the other when its tap comes.",
            ("", "waiting after the action", "l2-scanner's waiter"),
            _event_before_the_waiter,
        ),
        (
            "MACs A, B and C are expected, only A is there, and attaching B always fails.",
            ("", "retrying until it works", "l2-scanner's reconciler"),
            _endless_hotplug,
        ),
    ]
    with contextlib.closing(LinkMaker()) as maker:
        links = "taps" if maker.real_taps else "veths named as taps, since only root may make taps"
        print(f"In a throwaway network namespace, with real {links}.")
        for number, (story, header, play) in enumerate(plays, 1):
            print(f"\n{number}. {story}")
            print("   " + table(header, play(maker)).replace("\n", "\n   "), flush=True)
    print('\nThe poller\'s "events" are those that Neutron sends to Nova after such a scan.')
    return 0


@contextlib.contextmanager
def _watched_tap(maker: LinkMaker) -> Iterator[tuple[Poller, Callable[[], str]]]:
    """Yield a poller that has seen the tap, and a call for our loop's events since."""
    maker.add_tap(_TAP)
    poller = Poller()
    poller.poll()
    events: list[Event] = []
    with Agent() as agent:
        agent.start()
        agent.subscribe(events.append)

        def heard() -> str:
            agent.flush(timeout=5)
            return ", then ".join(event.event for event in events) or "nothing"

        yield poller, heard
    maker.delete(_TAP)


def _reported(scan: Mapping[str, Any]) -> str:
    words = [word for word in ("added", "updated", "removed") if scan[word]]
    return ", ".join(words + ["replugged"] * bool(getattr(scan, "replugged", ()))) or "nothing"


def _neutron_sends(poller: Poller, scan: Mapping[str, Any]) -> list[str]:
    wired = [name for name in scan["added"] | scan["updated"] if poller.stamps[name] is not None]
    return ["unplugged"] * len(scan["removed"]) + ["plugged"] * len(wired)


def _rebuild(maker: LinkMaker, same_ifindex: bool = False) -> Rows:
    with _watched_tap(maker) as (poller, heard), DeviceScanner() as devices:
        before = devices.scan_devices()
        maker.rebuild(_TAP, same_ifindex)
        polled = poller.poll()
        return [
            ("scan", _reported(polled), _reported(devices.scan_devices(before))),
            ("events", ", then ".join(_neutron_sends(poller, polled)) or "nothing", heard()),
        ]


def _stamp_from_none(maker: LinkMaker) -> Rows:
    rows, sent = [], []
    with _watched_tap(maker) as (poller, heard):
        # Our scanner never yields None, so our diff is given the poller's stamps.
        ours = diff_devices(None, poller.stamps, poller.stamps)
        names = poller.names()
        for change in (maker.delete, maker.add_tap):
            old = poller.stamps[_TAP]
            change(_TAP)
            polled = poller.poll(names)
            ours = diff_devices(ours, poller.stamps, poller.stamps)
            rows.append((f"{old} -> {poller.stamps[_TAP]}", _reported(polled), _reported(ours)))
            sent += _neutron_sends(poller, polled)
        return [*rows, ("events", ", then ".join(sent) or "nothing", heard())]


def _event_before_the_waiter(maker: LinkMaker) -> Rows:
    early, late = Port("early", "net"), Port("late", "net")
    bind_time, plug_time = split_vifs(
        [{"id": early.id, "type": "ovs", "details": {"ovs_hybrid_plug": True}}, {"id": late.id}]
    )
    maker.add_tap(early.device)
    with Agent(ports=[early]) as agent:
        agent.start()

        def outcome(ports: list[str], action: Callable[[], object], timeout: float = 5) -> str:
            try:
                with agent.waiter.expect(ports, timeout=timeout) as events:
                    action()
            except WaitTimeoutError:
                return "timed out"
            return f"got {events[0].event} ({events[0].reason})"

        def leave() -> None:
            agent.set_ports([])
            agent.flush(timeout=5)

        def bind() -> None:
            agent.set_ports([early, late])

        def plug() -> None:
            maker.add_tap(late.device)

        leave()
        bind()
        after = outcome(bind_time, lambda: None, timeout=0.2), outcome(plug_time, plug)
        maker.delete(late.device)
        leave()
        around = outcome(bind_time, bind), outcome(plug_time, plug)
    return [("bind-time port", after[0], around[0]), ("plug-time port", after[1], around[1])]


def _endless_hotplug(maker: LinkMaker) -> Rows:
    macs = {f"02:00:00:00:00:0{letter}": f"nic{letter}" for letter in "abc"}
    a, b, c = macs
    attempts: list[str] = []

    def attach(mac: str) -> None:
        attempts.append(mac)
        if mac == b:
            raise RuntimeError("no free PCI slot")
        maker.add(macs[mac], "veth", address=mac)

    attach(a)
    with DeviceScanner(["nic"], key="mac") as found:

        def results() -> tuple[int, str]:
            return attempts.count(b), "attached" if c in found.get_all_devices() else "not attached"

        end = time.monotonic() + 0.2  # or it would never return
        while (missing := sorted(macs.keys() - found.get_all_devices())) and time.monotonic() < end:
            with contextlib.suppress(RuntimeError):
                attach(missing[0])
            time.sleep(0.002)
        theirs = results()
        attempts.clear()
        reconciler = HotplugReconciler(
            found, attach, lambda mac: maker.delete(macs[mac]), max_attempts=3, retry_delay=0.01
        )
        while not (progress := reconciler.reconcile(macs)).failed and progress.next_in is not None:
            time.sleep(progress.next_in)
        ours = results()
    return [
        ("attempts at B", f"{theirs[0]}, until cut off", f"{ours[0]}, then a cooldown"),
        ("B", "nobody is told", f"failed: {progress.failed.get(b)}"),
        ("C", theirs[1], ours[1]),
    ]
