"""`FakeNamespace`: links in memory, for the unit tests of whoever uses a scanner."""

from __future__ import annotations

import collections
import errno
import threading
from typing import Any

from scanner.core import linkrules
from scanner.core.errors import ConfigError, KernelError
from scanner.core.link import Link, name_to_bytes
from scanner.core.scope import Scope
from scanner.core.tracker import Tracker
from scanner.netlink.monitor import Stats
from scanner.wakeup import Descriptor, WakeupFd

__all__ = ["FakeNamespace"]

_FIELDS = ("name", "mac", "master", "mtu", "up", "carrier")
_DEFAULT_MTU = 1500


class FakeNamespace:
    """It goes wherever `netns=` does, and needs no privilege. Any thread may change it.

    Each change reaches the scanner's real table as the kernel's messages would.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._links: dict[str, Link] = {}
        self._asked_for: dict[int, dict[str, Any]] = {}  # the fields that `set` gave each ifindex
        self._last_ifindex = 1  # loopback's
        self._macs_made = 0
        self._sources: list[_Source] = []

    def add(
        self,
        name: str,
        kind: str = "tun",
        mac: str | None = None,
        ifindex: int | None = None,
        **fields: Any,
    ) -> Link:
        """Make a link, with any of the `fields` that `set` takes.

        By default it is down, and gets the next free ifindex.
        """
        with self._lock:
            self._check_new_name(name)
            linkrules.check_kind(kind)
            if mac:
                linkrules.check_mac(mac, kind)
            if ifindex:
                linkrules.check_ifindex(ifindex)
            used = {1, *self._asked_for}
            if ifindex in used:
                raise KernelError(errno.EEXIST, f"ifindex {ifindex} is in use")
            self._checked(Link(name, 0, mac, kind, None, _DEFAULT_MTU, False), fields)
            while not ifindex or ifindex in used:
                ifindex = self._last_ifindex = self._last_ifindex + 1
            self._asked_for[ifindex] = {"mac": mac} if mac else {}
            self._macs_made += 1
            mac = mac or (b"\x02" + self._macs_made.to_bytes(5, "big")).hex(":")
            link = self._store(Link(name, ifindex, mac.lower(), kind, None, _DEFAULT_MTU, False))
            return self.set(name, **fields) if fields else link

    def set(self, name: str, /, **fields: Any) -> Link:
        """Change a link's `name`, `mac`, `master`, `mtu`, `up` or `carrier`.

        `master` is a bridge's name or ifindex, or None. A link that is down has no carrier.
        """
        with self._lock:
            old = self._find(name)
            link = self._checked(old, fields)
            if link.mtu == old.mtu:  # the kernel passes over such a request
                fields.pop("mtu", None)
            asked_for = self._asked_for[link.ifindex]
            asked_for.update(fields)
            if old.master and link.master != old.master:
                self._store(old._replace(master=None))
                self._follow_ports(old.master, "mtu", "mac")
            del self._links[name]
            link = self._store(link._replace(carrier=link.up and bool(asked_for.get("carrier"))))
            if link.master != old.master or "mac" in fields or "mtu" in fields:
                self._follow_ports(link.master, "mac", "mtu")
            return link

    def delete(self, name: str) -> None:
        """Delete a link. As in the kernel, it is last seen down, and still on its bridge."""
        with self._lock:
            for port in self._ports_of(self._find(name).ifindex):
                self._store(port._replace(master=None))
            link = self.set(name, up=False)
            del self._links[name], self._asked_for[link.ifindex]
            self._follow_ports(link.master, "mtu", "mac")
            self._send(link.ifindex, None)

    def overflow(self) -> None:
        """Fill every scanner's buffer, so that changes are lost from now until it next reads."""
        with self._lock:
            for source in self._sources:
                source.needs_dump = True
                source.make_readable()

    def open_source(self, tracker: Tracker, scope: Scope, stats: Stats) -> _Source:
        """For `DeviceScanner`, in place of a netlink socket."""
        with self._lock:
            self._sources.append(_Source(self, tracker, scope, stats))
            return self._sources[-1]

    def _find(self, which: str | int) -> Link:
        """Return the link of that name or ifindex."""
        if isinstance(which, str):
            found = self._links.get(which)
        else:
            found = next((link for link in self._links.values() if link.ifindex == which), None)
        if found is None:
            raise KernelError(errno.ENODEV, f"no link is called {which!r}")
        return found

    def _ports_of(self, ifindex: int) -> list[Link]:
        return [link for link in self._links.values() if link.master == ifindex]

    def _check_new_name(self, name: str) -> None:
        linkrules.check_name(name)
        if name in self._links or name == "lo":
            raise KernelError(errno.EEXIST, f"a link is called {name!r} already")

    def _checked(self, old: Link, fields: dict[str, Any]) -> Link:
        """Return `old` with `fields`, if the kernel could have such a link."""
        if unknown := fields.keys() - _FIELDS:
            raise ConfigError(f"cannot set {min(unknown)}; the fields are {', '.join(_FIELDS)}")
        for flag in ("up", "carrier"):
            if fields.get(flag, False) not in (True, False):
                raise ConfigError(f"{flag} must be True or False, not {fields[flag]!r}")
        link = old._replace(**fields)
        if link.name != old.name:
            self._check_new_name(link.name)
        if "mac" in fields:
            linkrules.check_mac(link.mac, link.kind)
        if "mtu" in fields:
            linkrules.check_mtu(link.mtu, link.kind)
        if not isinstance(link.master, (str, int, type(None))):
            raise ConfigError(f"master must be a name, an ifindex or None, not {link.master!r}")
        master = self._find(link.master) if link.master else None
        if master and master.ifindex != old.master:
            linkrules.check_master(old, master, len(self._ports_of(master.ifindex)))
        mac = link.mac and link.mac.lower()
        return link._replace(mac=mac, master=master and master.ifindex, up=bool(link.up))

    def _follow_ports(self, master: int | None, *fields: str) -> None:
        """Give a bridge the lowest MAC and MTU of its ports, unless it was given its own.

        `fields` are in the order of the kernel's messages, which a scan by MAC can tell.
        """
        if master is None or (bridge := self._find(master)).kind != "bridge":
            return
        ports = self._ports_of(master)
        lowest: dict[str, Any] = {
            "mtu": min((port.mtu for port in ports), default=_DEFAULT_MTU),
            "mac": min((port.mac for port in ports if port.mac), default=linkrules.NO_MAC),
        }
        for field in fields:
            if field not in self._asked_for[master] and getattr(bridge, field) != lowest[field]:
                bridge = self._store(bridge._replace(**{field: lowest[field]}))

    def _store(self, link: Link) -> Link:
        self._links[link.name] = link
        self._send(link.ifindex, link)
        return link

    def _send(self, ifindex: int, link: Link | None) -> None:
        self._sources = [source for source in self._sources if source.sockets[0].fileno() >= 0]
        for source in self._sources:
            if not source.needs_dump:
                source.messages.append((ifindex, link))
                source.make_readable()


class _Source:
    """One scanner's subscription: a `LinkSource`."""

    def __init__(self, namespace: FakeNamespace, tracker: Tracker, scope: Scope, stats: Stats):
        self.messages: collections.deque[tuple[int, Link | None]] = collections.deque()
        self.needs_dump = False
        self._readable = WakeupFd()
        self.sockets: list[Descriptor] = [self._readable]
        self._namespace = namespace
        self._tracker = tracker
        self._scope = scope
        self._stats = stats
        self._dump()

    def read(self) -> None:
        with self._namespace._lock:
            self._readable.clear()
            while self.messages:
                ifindex, link = self.messages.popleft()
                self._stats.events += 1
                self._tracker.update(ifindex, link if link and self._takes(link) else None)
            if self.needs_dump:
                self._stats.overflows += 1
                self._stats.resyncs += 1
                self._dump()

    def make_readable(self) -> None:
        self._readable.set()

    def is_stale(self) -> bool:
        return False

    def _dump(self) -> None:
        self._tracker.replace(filter(self._takes, self._namespace._links.values()))
        self.needs_dump = False

    def _takes(self, link: Link) -> bool:
        return self._scope.takes_name(name_to_bytes(link.name)) and self._scope.takes_kind(link)
