"""`list` and `watch`. Both only read."""

from __future__ import annotations

import argparse
import json
import sys
from datetime import datetime
from typing import Any

from scanner import DeviceInfo, DeviceScanner
from scanner.agent import Agent
from scanner.cli.supervisor import Supervisor
from scanner.cli.terminal import painted, table
from scanner.config.loading import Config
from scanner.config.options import GROUP
from scanner.core.errors import ScannerError
from scanner.core.text import describe, listing, printable
from scanner.notify import Event
from scanner.notify.jsonlines import write_all


def list_devices(config: Config, args: argparse.Namespace) -> int:
    with DeviceScanner(**_scope(config, args)) as devices:
        links = sorted(devices.scan_devices().links.values())
    if args.json:
        print(json.dumps([link._asdict() for link in links], indent=2))
        return 0
    with DeviceScanner(None, netns=config.scanner.netns) as everything:
        names = {link.ifindex: name for name, link in everything.scan_devices().links.items()}
    rows = (
        (name, ifindex, mac, kind, names.get(master or 0, master), mtu, "up" if up else "down")
        for name, ifindex, mac, kind, master, mtu, up, _ in links
    )
    print(table(("DEVICE", "IFINDEX", "MAC", "KIND", "MASTER", "MTU", "STATE"), rows))
    return 0


def watch(config: Config, args: argparse.Namespace) -> int:
    supervisor: Supervisor = args.supervisor
    supervisor.stop_with_stdout()
    errors: list[OSError] = []

    def say(line: str) -> None:
        try:
            write_all(1, f"{line}\n".encode(sys.stdout.encoding, "backslashreplace"))
        except OSError as error:
            errors.append(error)
            supervisor.stop()

    def on_scan(info: DeviceInfo) -> None:
        agent.flush(timeout=1)  # the last scan's events are printed first
        say(f"{_clock(datetime.now())} {painted('scan', 9)} {_summary(info)}")

    with Agent(**_scope(config, args), on_scan=None if args.json else on_scan) as agent:
        agent.subscribe(lambda event: say(event.to_json() if args.json else _line(event)))
        supervisor.start(agent)
        while not supervisor.stopping:
            supervisor.wait()
    if errors and not isinstance(errors[0], BrokenPipeError):
        raise ScannerError(f"cannot write to stdout: {describe(errors[0])}")
    return 0


def _scope(config: Config, args: argparse.Namespace) -> dict[str, Any]:
    scope = {**config.scope, "kinds": args.kind}
    if args.kind and not args.prefix and (GROUP, "prefixes") not in config.entries:
        scope["prefixes"] = None
    return scope


def _clock(moment: datetime) -> str:
    return moment.astimezone().time().isoformat("milliseconds")


def _summary(info: DeviceInfo) -> str:
    groups = {
        "added": info["added"],
        "replugged": info.replugged,
        "updated": info["updated"] - info.replugged,
        "removed": info["removed"],
        "changed": info.changed,
    }
    parts = [f"{word} {listing(devices)}" for word, devices in groups.items() if devices]
    return "; ".join(parts) or ("no change" if info["current"] else "no devices yet")


def _line(event: Event) -> str:
    when, device = _clock(datetime.fromisoformat(event.time)), printable(event.device)
    return f"{when} {painted(event.event, 9)} {device} ({event.reason}, ifindex {event.ifindex})"
