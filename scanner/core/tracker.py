"""Link messages in, a table of devices and their stamps out. No I/O."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from scanner.core.link import Link


class Tracker:
    """The devices that exist, and what became of them since the last scan.

    A device is known by its `key`, a name or a MAC. So a new key is one device
    going and another coming. Where several links have one key, one of them is
    the device and the others are duplicates. A stray link with a running
    port's MAC must not unplug that port, so a duplicate becomes the device only
    when the device's link goes, or is down as the duplicate is reported up. A
    device gets a new stamp whenever another link becomes it.

    `also_report` names fields of a link that count as a change, beside the
    bridge, the MTU and the up flag.
    """

    def __init__(self, key: str = "name", also_report: Iterable[str] = ()) -> None:
        self.by_index: dict[int, Link] = {}  # duplicates too
        self.links: dict[str, Link] = {}
        self.stamps: dict[str, int] = {}
        self.current: set[str] = set()  # kept, since a set is copied faster than it is built
        # A tick is one change to the table. These say when things last happened.
        self.tick = 0
        self.scanned_at = 0
        self.events_lost_at = 0
        self._changed_at: dict[str, int] = {}  # oldest first
        # The devices that came, went or were re-created since the last scan, each with
        # the stamp that it had then. None means that it did not exist.
        self.stamps_at_scan: dict[str, int | None] = {}
        self.removed_links: dict[str, Link] = {}  # of those that went
        self._key = operator.attrgetter(key)
        self._reported_fields = operator.attrgetter("master", "mtu", "up", *also_report)
        self._duplicates: dict[str, set[int]] = {}
        self._highest_ifindex = 0
        self._reuses = 0
        self._updating: tuple[Any, ...] = ()  # the devices that `update` is half way through

    def update(self, ifindex: int, link: Link | None) -> None:
        """Take one message; `link` is None if it is gone or out of scope."""
        if self._updating:
            self._forget_half_updated()
        old = self.by_index.get(ifindex)
        if link == old:
            return
        self.tick += 1
        old_device: Any = old and self._key(old)
        device: Any = link and self._key(link)
        self._updating = old_device, device
        if old_device is not None and old_device != device:
            del self.by_index[ifindex]
            self._remove(old_device, ifindex)
        if link is not None and device is not None:
            self.by_index[ifindex] = link
            if device in self.links and self.links[device].ifindex == ifindex:
                self._change(device, link)
            else:
                self._add(device, link)
        self._updating = ()

    def replace(self, links: Iterable[Link]) -> None:
        """Take a whole dump. What happened since the last message is unknown."""
        self._forget_half_updated()
        dump = {link.ifindex: link for link in links}
        for ifindex in sorted(self.by_index.keys() - dump.keys()):
            self.update(ifindex, None)
        for ifindex in sorted(dump):
            self.update(ifindex, dump[ifindex])
        self.tick += 1
        self.events_lost_at = self.tick

    def changed_since(self, tick: int) -> set[str]:
        """Return the devices with a reported field that changed after `tick`."""
        devices = set()
        for device, at in reversed(self._changed_at.items()):
            if at <= tick:
                break
            devices.add(device)
        return devices

    def has_changes(self) -> bool:
        """Tell whether a scan would differ from the last one."""
        if self.tick == self.scanned_at:
            return False
        last_change = next(reversed(self._changed_at.values()), 0)
        lost_events = self.events_lost_at > self.scanned_at and bool(self.links)
        return bool(self.stamps_at_scan) or last_change > self.scanned_at or lost_events

    def mark_scanned(self) -> None:
        self.scanned_at = self.tick
        self.stamps_at_scan, self.removed_links = {}, {}

    def _change(self, device: str, link: Link) -> None:
        old, self.links[device] = self.links[device], link
        if self._reported_fields(old) != self._reported_fields(link):
            self._changed_at.pop(device, None)
            self._changed_at[device] = self.tick

    def _add(self, device: str, link: Link) -> None:
        """Take a link that is not the device yet."""
        if (holder := self.links.get(device)) is None:
            self._new_incarnation(device, link)
            return
        duplicates = self._duplicates.setdefault(device, set())
        if link.up and not holder.up:
            duplicates.discard(link.ifindex)
            duplicates.add(holder.ifindex)
            self._new_incarnation(device, link)
        else:
            duplicates.add(link.ifindex)

    def _remove(self, device: str, ifindex: int) -> None:
        if duplicates := self._duplicates.get(device):
            if self.links[device].ifindex == ifindex:
                ifindex = max(duplicates)
                self._new_incarnation(device, self.by_index[ifindex])
            duplicates.remove(ifindex)
            if not duplicates:
                del self._duplicates[device]
        else:
            self._remove_device(device)

    def _remove_device(self, device: str) -> None:
        if self.stamps_at_scan.setdefault(device, self.stamps.get(device)) is None:
            del self.stamps_at_scan[device]  # it came and went unseen
        elif device in self.links:
            self.removed_links[device] = self.links[device]
        for table in (self.links, self.stamps, self._duplicates, self._changed_at):
            table.pop(device, None)
        self.current.discard(device)

    def _new_incarnation(self, device: str, link: Link) -> None:
        # An ifindex that is not the highest so far may have been used before. Adding
        # a counter to all of those makes them unique with no memory of dead devices.
        stamp = link.ifindex
        if stamp > self._highest_ifindex:
            self._highest_ifindex = stamp
        else:
            self._reuses += 1
            stamp += self._reuses << 32
        self.stamps_at_scan.setdefault(device, self.stamps.get(device))
        self._changed_at.pop(device, None)
        self.links[device] = link
        self.stamps[device] = stamp
        self.current.add(device)

    def _forget_half_updated(self) -> None:
        """Recover from a signal handler's exception in the middle of `update`. A dump follows."""
        for device in self._updating:
            self._remove_device(device)
            self.by_index = {i: ln for i, ln in self.by_index.items() if self._key(ln) != device}
        self._updating = ()
