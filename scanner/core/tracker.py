"""Link messages in, a table of devices and their stamps out. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from scanner.core.link import FrozenLinks, Link

_MOST_NEWER = 64  # links that may differ from the frozen table before it is copied again


class Tracker:
    """The devices that exist, and what became of them since the last scan.

    A rename or a new MAC is one device going and another coming. A device
    gets a new stamp whenever a link starts to stand for it.
    """

    def __init__(self, key: str = "name") -> None:
        self.links: dict[str, Link] = {}
        self.stamps: dict[str, int] = {}
        self.current: set[str] = set()  # a set copies faster than it is built
        self.tick = 0  # advances with every change to the table
        self.scanned_at = 0
        self.lost_at = 0
        self._key = Link._fields.index(key)
        self._by_index: dict[int, Link] = {}
        # Links that share a device's key with the one that stands for it.
        self._shadowed: dict[str, set[int]] = {}
        # The devices that came or went since the scan, with the stamp that it saw.
        self.moved: dict[str, int | None] = {}
        self._changed_at: dict[str, int] = {}  # oldest first
        self._frozen: dict[str, Link] | None = None
        self._newer: dict[str, Link | None] = {}
        self._highest = 0
        self._reuses = 0
        self._in_hand: tuple[Any, ...] = ()  # the devices that a message is being applied to

    def update(self, ifindex: int, link: Link | None) -> None:
        """Take one message; `link` is None if it is gone or out of scope."""
        if self._in_hand:
            self._drop_half_done()
        old = self._by_index.get(ifindex)
        if link == old:
            return
        self.tick += 1
        was: Any = old and old[self._key]
        device: Any = link and link[self._key]
        self._in_hand = was, device
        if was is not None and was != device:
            del self._by_index[ifindex]
            self._leave(was, ifindex)
        if link is not None and device is not None:
            self._by_index[ifindex] = link
            if was != device:
                self._join(device, link)
            elif (standing := self.links[device]).ifindex == ifindex:
                self._put(device, link)
                if (standing.master, standing.mtu, standing.up) != (link.master, link.mtu, link.up):
                    self._changed_at.pop(device, None)
                    self._changed_at[device] = self.tick
            elif self._takes_over(link, standing):
                self._shadowed[device].remove(ifindex)
                self._join(device, link)
        self._in_hand = ()

    def replace(self, links: Iterable[Link]) -> None:
        """Take a whole dump. What happened since the last message is unknown."""
        self._drop_half_done()
        dump = {link.ifindex: link for link in links}
        for ifindex in sorted(self._by_index.keys() - dump.keys()):
            self.update(ifindex, None)
        for ifindex in sorted(dump):
            self.update(ifindex, dump[ifindex])
        self.tick += 1
        self.lost_at = self.tick

    def changed_since(self, tick: int) -> set[str]:
        """Return the devices whose bridge, MTU or up flag changed after `tick`."""
        devices = set()
        for device, at in reversed(self._changed_at.items()):
            if at <= tick:
                break
            devices.add(device)
        return devices

    def freeze_links(self) -> FrozenLinks:
        """Return `links` as they are now, mostly without copying them."""
        if self._frozen is None:
            self._frozen = self.links.copy()
        return self._frozen, self._newer.copy()

    def has_news(self) -> bool:
        """Tell whether a scan would differ from the last one."""
        return self.tick > self.scanned_at and bool(
            self.moved
            or next(reversed(self._changed_at.values()), 0) > self.scanned_at
            or (self.lost_at > self.scanned_at and self.links)
        )

    def mark_scanned(self) -> None:
        self.scanned_at = self.tick
        self.moved = {}

    def _drop_half_done(self) -> None:
        """Forget the devices that a signal handler's exception caught in hand. A dump follows."""
        for device in self._in_hand:
            if self.moved.setdefault(device, self.stamps.get(device)) is None:
                del self.moved[device]
            for table in (self.links, self.stamps, self._shadowed, self._changed_at):
                table.pop(device, None)
            self.current.discard(device)
            self._by_index = {i: ln for i, ln in self._by_index.items() if ln[self._key] != device}
            self._frozen, self._newer = None, {}
        self._in_hand = ()

    def _takes_over(self, link: Link, standing: Link) -> bool:
        """Tell whether `link` stands for their device from now on, in place of `standing`."""
        return link.ifindex > standing.ifindex

    def _join(self, device: str, link: Link) -> None:
        standing = self.links.get(device)
        if standing is None:
            self._incarnate(device, link)
        elif self._takes_over(link, standing):
            self._shadowed.setdefault(device, set()).add(standing.ifindex)
            self._incarnate(device, link)
        else:
            self._shadowed.setdefault(device, set()).add(link.ifindex)

    def _leave(self, device: str, ifindex: int) -> None:
        shadowed = self._shadowed.get(device)
        if shadowed:
            if self.links[device].ifindex == ifindex:
                ifindex = max(shadowed)
                self._incarnate(device, self._by_index[ifindex])
            shadowed.remove(ifindex)
            if not shadowed:
                del self._shadowed[device]
            return
        seen = self.moved.setdefault(device, self.stamps[device])
        self._put(device, None)
        del self.stamps[device]
        self.current.remove(device)
        self._changed_at.pop(device, None)
        if seen is None:
            del self.moved[device]  # it came and went unseen

    def _incarnate(self, device: str, link: Link) -> None:
        # An index that is not the highest so far may have been used before.
        # Salting all of those needs no memory of dead devices.
        stamp = link.ifindex
        if stamp > self._highest:
            self._highest = stamp
        else:
            self._reuses += 1
            stamp += self._reuses << 32
        self.moved.setdefault(device, self.stamps.get(device))
        self._changed_at.pop(device, None)
        self._put(device, link)
        self.stamps[device] = stamp
        self.current.add(device)

    def _put(self, device: str, link: Link | None) -> None:
        if link is None:
            del self.links[device]
        else:
            self.links[device] = link
        if self._frozen is not None:
            self._newer[device] = link
            if len(self._newer) > _MOST_NEWER:
                self._frozen, self._newer = None, {}


class SteadyTracker(Tracker):
    """Where links share a MAC, the one that stands for it stays while it is in use."""

    def _takes_over(self, link: Link, standing: Link) -> bool:
        return link.up and not standing.up
