"""Keeps guests from reaching the host through the links that carry their traffic."""

from __future__ import annotations

import errno
import logging
import os

from scanner.core.errors import ScannerError
from scanner.core.link import Link
from scanner.core.text import describe, printable
from scanner.netlink.addresses import Addresses
from scanner.netlink.namespace import Netns, inside

LOG = logging.getLogger(__name__)

_PASSING_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class HostAccess:
    def __init__(self, netns: Netns) -> None:
        self._netns = netns
        self._addresses = Addresses(netns)
        self._warnings: dict[str, str] = {}  # the last one for each link, so that none repeats

    def block(self, link: Link) -> None:
        """Turn IPv6 off on a link. A bridge also stops answering ARP for the host's other links."""
        try:
            open_because = inside(self._netns, lambda: self._block(link))
        except (OSError, ScannerError) as error:
            code = getattr(error, "errno", None)
            if code in (errno.ENOENT, errno.ENODEV):  # the link is gone
                return
            if code in _PASSING_ERRORS:
                raise  # the port is retried
            open_because = describe(error)
        if not open_because:
            self._warnings.pop(link.name, None)
        elif self._warnings.get(link.name) != open_because:
            self._warnings[link.name] = open_because
            LOG.warning("Guests can reach this host on %s: %s", printable(link.name), open_because)

    def close(self) -> None:
        self._addresses.close()

    def _block(self, link: Link) -> str | None:
        open_because = None
        if _read("ipv6", link.name, "disable_ipv6") == "0":
            if self._addresses.has_configured_ipv6(link):
                open_because = "IPv6 stays on, as turning it off would remove an address"
            else:
                _write("ipv6", link.name, "disable_ipv6", "1")
        if link.kind == "bridge" and _read("ipv4", link.name, "arp_ignore") == "0":
            _write("ipv4", link.name, "arp_ignore", "1")
            _write("ipv4", link.name, "arp_announce", "2")
        return open_because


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
