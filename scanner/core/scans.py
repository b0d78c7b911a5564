"""Takes scans from a tracker. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from scanner.core.diff import DeviceInfo, diff_devices
from scanner.core.link import Link
from scanner.core.tracker import Tracker


class Changes(NamedTuple):
    """What happened since the last scan, with the meanings that `DeviceInfo` gives these names."""

    added: set[str]
    updated: set[str]
    removed: set[str]
    replugged: set[str]
    changed: set[str]
    links: Mapping[str, Link]  # of the devices that are added, updated or changed
    timestamps: Mapping[str, int]  # of the same
    removed_links: Mapping[str, Link]  # the last link of each removed device

    def __bool__(self) -> bool:
        return bool(self.added or self.updated or self.removed or self.changed)


def changes(tracker: Tracker, marks: set[str], all_as_added: bool = False) -> Changes:
    """Return the changes, at a cost that does not grow with the number of devices."""
    added, removed, replugged = set(), set(), set()
    for device, old_stamp in tracker.stamps_at_scan.items():
        if old_stamp is None:
            added.add(device)
        elif device in tracker.current:
            replugged.add(device)
        else:
            removed.add(device)
    updated = replugged | (marks & tracker.current)
    if tracker.events_lost_at > tracker.scanned_at:
        updated |= tracker.current - added
    changed = tracker.changed_since(tracker.scanned_at) - added - replugged
    if all_as_added:
        added = set(tracker.current)
    links, stamps = {}, {}
    for device in (*added, *updated, *changed):
        links[device], stamps[device] = tracker.links[device], tracker.stamps[device]
    removed_links = {device: tracker.removed_links[device] for device in removed}
    return Changes(added, updated, removed, replugged, changed, links, stamps, removed_links)


def whole(
    tracker: Tracker, marks: set[str], previous: Mapping[str, Any] | None, sync: bool
) -> DeviceInfo:
    """Return the scan that follows `previous`, which need not be the last one."""
    since = min(getattr(previous, "_tick", tracker.scanned_at), tracker.scanned_at)
    before = () if previous is None else previous["current"]
    updated = marks.union(before) if tracker.events_lost_at > since else marks
    info = diff_devices(previous, tracker.current, tracker.stamps, updated, sync)
    info.changed = {d for d in tracker.changed_since(since) if d in before} - info.replugged
    info._links, info._tick = tracker.links.copy(), tracker.tick
    return info
