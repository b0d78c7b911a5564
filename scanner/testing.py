"""`FakeNamespace`: links in memory, for the unit tests of whoever uses a scanner."""

from __future__ import annotations

import collections
import errno
import threading
from typing import Any

from scanner.core.errors import ConfigError, KernelError
from scanner.core.link import MAX_NAME_BYTES, Link, name_to_bytes
from scanner.core.scope import Scope
from scanner.core.tracker import Tracker
from scanner.netlink.monitor import Stats
from scanner.wakeup import WakeupFd

__all__ = ["FakeNamespace"]

_FIELDS = ("name", "mac", "master", "mtu", "up", "carrier")


class FakeNamespace:
    """It goes wherever `netns=` does, and needs no privilege. Any thread may change it.

    Each change reaches the scanner's real table as the kernel's messages would.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._links: dict[str, Link] = {}
        self._last_ifindex = 1  # loopback's
        self._macs_made = 0
        self._sources: list[_Source] = []

    def add(
        self, name: str, kind: str = "tun", mac: str | None = None, ifindex: int | None = None
    ) -> Link:
        """Make a link. It is down, and gets the next free ifindex unless one is given."""
        with self._lock:
            self._check_new_name(name)
            used = {1, *(link.ifindex for link in self._links.values())}
            if ifindex in used:
                raise KernelError(errno.EEXIST, f"ifindex {ifindex} is in use")
            while not ifindex or ifindex in used:
                ifindex = self._last_ifindex = self._last_ifindex + 1
            self._macs_made += 1
            mac = mac or (b"\x02" + self._macs_made.to_bytes(5, "big")).hex(":")
            return self._store(Link(name, ifindex, mac.lower(), kind, None, 1500, False))

    def set(self, name: str, /, **fields: Any) -> Link:
        """Change a link's `name`, `mac`, `master`, `mtu`, `up` or `carrier`.

        `master` is a bridge's name or ifindex, or None. A link that is down has no carrier.
        """
        if unknown := fields.keys() - _FIELDS:
            raise ConfigError(f"cannot set {min(unknown)}; the fields are {', '.join(_FIELDS)}")
        with self._lock:
            link = self._find(name)._replace(**fields)
            master = fields.get("master", link.master)
            if isinstance(master, str):
                master = self._find(master).ifindex
            if link.name != name:
                self._check_new_name(link.name)
                del self._links[name]
            mac, carrier = link.mac and link.mac.lower(), link.carrier and link.up
            return self._store(link._replace(mac=mac, master=master or None, carrier=carrier))

    def delete(self, name: str) -> None:
        """Delete a link. As in the kernel, it first goes down and leaves its bridge."""
        with self._lock:
            ifindex = self.set(name, up=False, master=None).ifindex
            for port in [link for link in self._links.values() if link.master == ifindex]:
                self.set(port.name, master=None)
            del self._links[name]
            self._send(ifindex, None)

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

    def _find(self, name: str) -> Link:
        if name not in self._links:
            raise KernelError(errno.ENODEV, f"no link is called {name!r}")
        return self._links[name]

    def _check_new_name(self, name: str) -> None:
        if name in self._links:
            raise KernelError(errno.EEXIST, f"a link is called {name!r} already")
        too_long = len(name_to_bytes(name)) > MAX_NAME_BYTES
        if too_long or name in ("", ".", "..") or not set(name).isdisjoint("/: \t\n\r\f\v\0"):
            raise KernelError(errno.EINVAL, f"no link can be called {name!r}")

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
        self.sockets = [self._readable.socket]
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
