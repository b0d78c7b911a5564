"""Takes scans from a tracker. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from scanner.core.diff import DeviceInfo, diff_devices
from scanner.core.link import Link
from scanner.core.tracker import Tracker


class Changes(NamedTuple):
    """The news since the last scan, with the meanings that `DeviceInfo` gives these names.

    `links` and `timestamps` hold the devices that are added, updated or changed.
    """

    added: set[str]
    updated: set[str]
    removed: set[str]
    replugged: set[str]
    changed: set[str]
    links: Mapping[str, Link]
    timestamps: Mapping[str, int]


def changes(tracker: Tracker, marks: set[str]) -> Changes:
    """Return the news, at a cost that does not grow with the number of devices."""
    added, removed, replugged = set(), set(), set()
    for device, old_stamp in tracker.moved.items():
        if old_stamp is None:
            added.add(device)
        elif device in tracker.current:
            replugged.add(device)
        else:
            removed.add(device)
    updated = replugged | (marks & tracker.current)
    if tracker.lost_at > tracker.scanned_at:
        updated |= tracker.current - added
    changed = tracker.changed_since(tracker.scanned_at) - added - replugged
    links, stamps = {}, {}
    for device in (*added, *updated, *changed):
        links[device], stamps[device] = tracker.links[device], tracker.stamps[device]
    return Changes(added, updated, removed, replugged, changed, links, stamps)


def whole(
    tracker: Tracker, marks: set[str], previous: Mapping[str, Any] | None, sync: bool
) -> DeviceInfo:
    """Return the scan that follows `previous`."""
    tick = getattr(previous, "_tick", None)
    since = tracker.scanned_at if tick is None else min(tick, tracker.scanned_at)
    info = None
    if previous is not None and since == tracker.scanned_at and not sync:
        info = _after_the_last_scan(tracker, marks, previous)
    if info is None:
        before = () if previous is None else previous["current"]
        updated = marks.union(before) if tracker.lost_at > since else marks
        info = diff_devices(previous, tracker.current, tracker.stamps, updated, sync)
        info.changed = {d for d in tracker.changed_since(since) if d in before} - info.replugged
    info._links, info._tick = tracker.freeze_links(), tracker.tick
    return info


def _after_the_last_scan(
    tracker: Tracker, marks: set[str], previous: Mapping[str, Any]
) -> DeviceInfo | None:
    """The diff's result without its loop over every stamp; None if `previous` is another scan.

    The caller may have edited `previous`, so the proof is that it and the news add up to now.
    """
    current, stamps = previous["current"], previous["timestamps"]
    if type(current) is not set or type(stamps) is not dict:
        return None
    current, stamps = current.copy(), stamps.copy()
    for device, old_stamp in tracker.moved.items():
        existed = old_stamp is not None
        if (device in current, device in stamps) != (existed, existed):
            return None
        if stamps.get(device) != old_stamp:
            return None
        if device in tracker.current:
            current.add(device)
            stamps[device] = tracker.stamps[device]
        else:
            current.remove(device)
            del stamps[device]
    if current != tracker.current or stamps != tracker.stamps:
        return None
    news = changes(tracker, marks)
    info = DeviceInfo(
        current=current,
        added=news.added,
        updated=news.updated,
        removed=news.removed,
        timestamps=stamps,
    )
    info.replugged, info.changed = news.replugged, news.changed
    return info
