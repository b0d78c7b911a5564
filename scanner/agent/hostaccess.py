"""Keeps guests from reaching the host through the links that carry their traffic."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
from collections.abc import Collection
from typing import NamedTuple

from scanner.core.errors import ScannerError
from scanner.core.link import Link
from scanner.core.text import describe, printable
from scanner.netlink.addresses import Addresses
from scanner.netlink.namespace import Netns, anchored, inside

LOG = logging.getLogger(__name__)

_PASSING_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class _Outcome(NamedTuple):
    closed: list[str]  # what was open, and is not now
    open_because: str | None


class HostAccess:
    def __init__(self, netns: Netns) -> None:
        self._netns = anchored(netns)
        self._addresses = Addresses(netns)
        self._warnings: dict[str, str] = {}  # the last one for each link, so that none repeats
        self._ipv6_was_off: set[int] = set()  # ifindexes

    def block(self, link: Link) -> None:
        """Turn IPv6 off on a link. A bridge also stops answering ARP for the host's other links."""
        try:
            open_because = inside(self._netns, lambda: self._block(link)).open_because
        except ScannerError as error:
            open_because = describe(error)
        self._warn(link, open_because)

    def block_again(self, links: Collection[Link]) -> None:
        """Check all the links that were blocked, since the kernel forgets without a word."""
        self._ipv6_was_off &= {link.ifindex for link in links}
        outcomes: list[_Outcome] = []
        with contextlib.suppress(OSError, ScannerError):  # until the next time
            inside(self._netns, lambda: outcomes.extend(map(self._block, links)))
        for link, (closed, open_because) in zip(links, outcomes):
            if closed:
                name, what = printable(link.name), " and ".join(closed)
                LOG.warning("Guests could reach this host on %s again; turned off %s", name, what)
            self._warn(link, open_because)

    def close(self) -> None:
        self._addresses.close()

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
