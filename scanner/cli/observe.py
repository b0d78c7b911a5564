"""`list` and `watch`. Both only read."""

from __future__ import annotations

import argparse
import collections
import json
import sys
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from scanner import DeviceInfo, DeviceScanner, Link
from scanner.agent import Agent
from scanner.cli.supervisor import Supervisor
from scanner.cli.terminal import painted, table
from scanner.config.loading import Config
from scanner.config.options import GROUP
from scanner.core.errors import ScannerError
from scanner.core.scope import DEFAULT_PREFIXES
from scanner.core.text import describe, listing, printable
from scanner.notify import Event
from scanner.notify.event import timestamp
from scanner.notify.jsonlines import write_all

_WATCHED_FIELDS = ("master", "mtu", "up")

_Change = dict[str, tuple[Any, Any]]  # by field, the old value and the new


def list_devices(config: Config, args: argparse.Namespace) -> int:
    with DeviceScanner(**_scope(config, args)) as devices:
        links = sorted(devices.scan_devices().links.values())
    if args.json:
        print(json.dumps([link._asdict() for link in links], indent=2))
        return 0
    with DeviceScanner(None, netns=config.scanner.netns) as everything:
        names = _names(everything)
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
    links: Mapping[str, Link] = {}  # at the last scan
    names: dict[int, str] = {}
    seq = 0

    def say(line: str) -> None:
        try:
            write_all(1, f"{line}\n".encode(sys.stdout.encoding, "backslashreplace"))
        except OSError as error:
            errors.append(error)
            supervisor.stop()

    def on_event(event: Event) -> None:
        nonlocal seq
        seq = event.seq
        say(event.to_json() if args.json else _line(event))

    def on_scan(info: DeviceInfo) -> None:
        nonlocal links, names
        changes = {name: _change(links[name], info.links[name]) for name in sorted(info.changed)}
        links = info.links
        agent.flush(timeout=1)  # the last scan's events are printed first
        if args.json:
            for name, change in changes.items():
                say(_change_as_json(links[name], change, seq))
        else:
            old_names, names = names, _names(everything)  # a bridge may have just gone
            summary = _summary(info, changes, {**old_names, **names})
            say(f"{_clock(datetime.now())} {painted('scan', 9)} {summary}")

    everything = DeviceScanner(None, netns=config.scanner.netns)
    with everything, Agent(**_scope(config, args), on_scan=on_scan) as agent:
        agent.subscribe(on_event)
        supervisor.start(agent)
        while not supervisor.stopping:
            supervisor.wait()
    if errors and not isinstance(errors[0], BrokenPipeError):
        raise ScannerError(f"cannot write to stdout: {describe(errors[0])}")
    return 0


def _scope(config: Config, args: argparse.Namespace) -> dict[str, Any]:
    scope = {**config.scope, "kinds": args.kind}
    if not args.prefix and (GROUP, "prefixes") not in config.entries:
        scope["prefixes"] = DEFAULT_PREFIXES
    return scope


def _names(everything: DeviceScanner) -> dict[int, str]:
    return {link.ifindex: name for name, link in everything.scan_devices().links.items()}


def _change(old: Link, new: Link) -> _Change:
    """It is empty if the link changed back before the scan."""
    pairs = {field: (getattr(old, field), getattr(new, field)) for field in _WATCHED_FIELDS}
    return {field: pair for field, pair in pairs.items() if pair[0] != pair[1]}


def _change_as_json(link: Link, change: _Change, last_seq: int) -> str:
    """It has an event's keys, so that one reader serves for both."""
    event = Event(last_seq, timestamp(), "changed", link.name, link.ifindex, None, "changed")
    return json.dumps({**json.loads(event.to_json()), "changes": change})


def _change_in_words(change: _Change, names: Mapping[int, str]) -> str:
    words = []
    for field, (old, new) in change.items():
        if field == "up":
            words.append("down -> up" if new else "up -> down")
        elif field == "master":
            old, new = (printable(names.get(each, each or "none")) for each in (old, new))
            words.append(f"master {old} -> {new}")
        else:
            words.append(f"{field} {old} -> {new}")
    return ", ".join(words) or "and changed back"


def _clock(moment: datetime) -> str:
    return moment.astimezone().time().isoformat("milliseconds")


def _summary(info: DeviceInfo, changes: Mapping[str, _Change], names: Mapping[int, str]) -> str:
    groups = {
        "added": info["added"],
        "replugged": info.replugged,
        "updated": info["updated"] - info.replugged,
        "removed": info["removed"],
    }
    parts = [f"{word} {listing(devices)}" for word, devices in groups.items() if devices]
    alike = collections.defaultdict(list)
    for device, change in changes.items():
        alike[_change_in_words(change, names)].append(device)
    parts += [f"changed {listing(devices)} ({words})" for words, devices in alike.items()]
    return "; ".join(parts) or ("no change" if info["current"] else "no devices yet")


def _line(event: Event) -> str:
    when, device = _clock(datetime.fromisoformat(event.time)), printable(event.device)
    return f"{when} {painted(event.event, 9)} {device} ({event.reason}, ifindex {event.ifindex})"
