"""IPv6 on links: when it starts, and which addresses somebody has configured."""

from __future__ import annotations

import contextlib
import socket
import struct
import sys

from scanner.core.link import Link
from scanner.netlink import messages
from scanner.netlink.channel import Channel, drain, open_socket
from scanner.netlink.messages import NLM_F_DUMP
from scanner.netlink.namespace import Netns

# From <linux/netlink.h>, <linux/rtnetlink.h> and <linux/if_addr.h>.
_SOL_NETLINK, _FILTER_DUMPS = 270, 12
_RTM_NEWADDR, _RTM_GETADDR = 20, 22
_IFADDR = struct.Struct("=B3xI")
_ADDRESS, _FLAGS, _PROTOCOL = 1, 8, 11
_PERMANENT, _STABLE_PRIVACY, _KERNELS_LINK_LOCAL = 0x80, 0x800, b"\x03"
_LINK_LOCAL = bytes.fromhex("fe80000000000000")
_IPV6_LINKS_AND_SETTINGS = 1 << 11 | 1 << 24  # RTNLGRP_IPV6_IFINFO and RTNLGRP_IPV6_NETCONF
_RTM_NEWNETCONF, _SETTINGS_LINK = 80, 1


class Ipv6Starts:
    """Hears when IPv6 starts on a link, and when a link gets fresh settings, as by a new MTU."""

    def __init__(self, netns: Netns) -> None:
        self._socket = open_socket(netns)
        self._socket.setblocking(False)
        self._socket.bind((0, _IPV6_LINKS_AND_SETTINGS))

    def read(self) -> set[int] | None:
        """Return the ifindexes since the last call, or None if some were lost."""
        received, has_overflowed = drain(self._socket)
        fields = (
            messages.attribute(body[4:], _SETTINGS_LINK) if kind == _RTM_NEWNETCONF else body[4:8]
            for kind, body in received
        )
        return None if has_overflowed else {int.from_bytes(f, sys.byteorder) for f in fields if f}

    def close(self) -> None:
        self._socket.close()


class Addresses:
    def __init__(self, netns: Netns) -> None:
        self._channel = Channel(netns)
        with contextlib.suppress(OSError):  # before Linux 4.20 the kernel walks every link
            self._channel.socket.setsockopt(_SOL_NETLINK, _FILTER_DUMPS, 1)

    def has_configured_ipv6(self, link: Link, count_learnt: bool) -> bool:
        """A learnt address, as from a router advertisement, is one that has a lifetime."""
        wanted = socket.AF_INET6, link.ifindex
        replies = list(self._channel.request(_RTM_GETADDR, NLM_F_DUMP, _IFADDR.pack(*wanted)))
        addresses = (
            body[_IFADDR.size :]
            for kind, _, body in replies
            if kind == _RTM_NEWADDR and _IFADDR.unpack_from(body) == wanted
        )
        return any(
            not _is_the_kernels(address, link) and (count_learnt or _flags(address) & _PERMANENT)
            for address in addresses
        )

    def close(self) -> None:
        self._channel.close()


def _flags(attributes: bytes) -> int:
    return int.from_bytes(messages.attribute(attributes, _FLAGS) or b"", sys.byteorder)


def _is_the_kernels(attributes: bytes, link: Link) -> bool:
    if messages.attribute(attributes, _PROTOCOL) == _KERNELS_LINK_LOCAL:
        return True
    # Before Linux 5.18 only the address itself tells: it is random, or made from the MAC.
    address = messages.attribute(attributes, _ADDRESS) or b""
    mac = bytes.fromhex((link.mac or "00").replace(":", ""))
    from_mac = bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:]
    is_made = bool(_flags(attributes) & _STABLE_PRIVACY) or address[8:] == from_mac
    return link.up and address.startswith(_LINK_LOCAL) and is_made
