"""Keeps guests from reaching the host through the links that carry their traffic."""

from __future__ import annotations

import collections
import contextlib
import errno
import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

from scanner.core.errors import ScannerError
from scanner.core.link import Link
from scanner.core.text import describe, printable
from scanner.netlink.addresses import Addresses, Ipv6Starts
from scanner.netlink.namespace import Netns, anchored, inside

LOG = logging.getLogger(__name__)

_PASSING_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_IN_TURN = 16  # links at each check


class _Outcome(NamedTuple):
    closed: list[str]  # what was open, and is not now
    open_because: str | None


class HostAccess:
    def __init__(self, netns: Netns) -> None:
        self._netns = anchored(netns)
        self._addresses = Addresses(netns)
        self._warnings: dict[str, str] = {}  # the last one for each link, so that none repeats
        self._ipv6_was_off: set[int] = set()  # ifindexes
        self._starts = Ipv6Starts(netns)
        self._guarded: Mapping[int, Link] = {}
        self._bridges: set[int] = set()
        self._turns: collections.deque[int] = collections.deque()
        self._doubted: set[int] = set()  # until a check finds them closed

    def block(self, link: Link) -> None:
        """Turn IPv6 off on a link. A bridge also stops answering ARP for the host's other links."""
        try:
            open_because = inside(self._netns, lambda: self._block(link)).open_because
        except ScannerError as error:
            open_because = describe(error)
        self._warn(link, open_because)

    def guard(self, links: Mapping[int, Link]) -> None:
        """Set the links, by ifindex, that `block_again` checks."""
        self._doubted |= links.keys() - self._guarded.keys()
        self._guarded = links
        self._bridges = {ifindex for ifindex, link in links.items() if link.kind == "bridge"}
        self._ipv6_was_off.intersection_update(links)

    def block_again(self) -> None:
        """Check the links that may be open, since a `sysctl` or an MTU can undo `block`.

        The kernel tells when IPv6 starts on a link, which is by the time that a guest is on it.
        So a tap needs a check only then. A few more take their turn, in case a kernel is silent.
        Nothing tells of a bridge's ARP settings.
        """
        started = self._starts.read()
        self._doubted.update(self._guarded if started is None else started)
        if len(self._guarded) <= _IN_TURN or not self._turns:
            self._turns = collections.deque(self._guarded)
        in_turn = {self._turns.popleft() for _ in range(min(_IN_TURN, len(self._turns)))}
        first = self._doubted | self._bridges | in_turn
        if self._check(first):  # one `sysctl` can open them all
            self._check(self._guarded.keys() - first)

    def close(self) -> None:
        self._addresses.close()
        self._starts.close()

    def _check(self, ifindexes: set[int]) -> bool:
        """Tell whether anything had to be closed."""
        links = [self._guarded[ifindex] for ifindex in ifindexes if ifindex in self._guarded]
        self._doubted = (self._doubted - ifindexes) | {link.ifindex for link in links}
        outcomes: list[_Outcome] = []
        with contextlib.suppress(OSError, ScannerError):  # until the next time
            inside(self._netns, lambda: outcomes.extend(map(self._block, links)))
        for link, (closed, open_because) in zip(links, outcomes):
            if closed:
                name, what = printable(link.name), " and ".join(closed)
                LOG.warning("Guests could reach this host on %s again; turned off %s", name, what)
            if not open_because:
                self._doubted.remove(link.ifindex)
            self._warn(link, open_because)
        return any(outcome.closed for outcome in outcomes)

    def _warn(self, link: Link, open_because: str | None) -> None:
        if not open_because:
            self._warnings.pop(link.name, None)
        elif self._warnings.get(link.name) != open_because:
            self._warnings[link.name] = open_because
            LOG.warning("Guests can reach this host on %s: %s", printable(link.name), open_because)

    def _block(self, link: Link) -> _Outcome:
        closed, open_because = [], None
        try:
            is_on = _read("ipv6", link.name, "disable_ipv6") == "0"
            # In the moment that IPv6 is back, a guest can advertise an address to keep it on.
            count_learnt = link.ifindex not in self._ipv6_was_off
            if is_on and self._addresses.has_configured_ipv6(link, count_learnt):
                open_because = "IPv6 stays on, as turning it off would remove an address"
            else:
                self._ipv6_was_off.add(link.ifindex)
                if is_on:
                    _write("ipv6", link.name, "disable_ipv6", "1")
                    closed.append("IPv6")
            if link.kind == "bridge" and _read("ipv4", link.name, "arp_ignore") == "0":
                _write("ipv4", link.name, "arp_ignore", "1")
                _write("ipv4", link.name, "arp_announce", "2")
                closed.append("ARP for the host's other addresses")
        except OSError as error:
            if error.errno in _PASSING_ERRORS:
                raise  # the port is retried
            if error.errno not in (errno.ENOENT, errno.ENODEV):  # or the link is gone
                open_because = describe(error)
        return _Outcome(closed, open_because)


def _read(family: str, name: str, setting: str) -> str | None:
    try:
        fd = os.open(f"/proc/sys/net/{family}/conf/{name}/{setting}", os.O_RDONLY)
    except FileNotFoundError:  # a kernel without IPv6, or an MTU that is too small for it
        return None
    try:
        return os.read(fd, 16).decode().strip()
    finally:
        os.close(fd)


def _write(family: str, name: str, setting: str, value: str) -> None:
    with open(f"/proc/sys/net/{family}/conf/{name}/{setting}", "wb", buffering=0) as file:
        file.write(value.encode())
