"""Tells a link's configured IPv6 addresses from the link-local one that the kernel makes."""

from __future__ import annotations

import contextlib
import socket
import struct
import sys

from scanner.core.link import Link
from scanner.netlink import messages
from scanner.netlink.channel import Channel
from scanner.netlink.messages import NLM_F_DUMP
from scanner.netlink.namespace import Netns

# From <linux/netlink.h>, <linux/rtnetlink.h> and <linux/if_addr.h>.
_SOL_NETLINK, _FILTER_DUMPS = 270, 12
_RTM_NEWADDR, _RTM_GETADDR = 20, 22
_IFADDR = struct.Struct("=B3xI")
_ADDRESS, _FLAGS, _PROTOCOL = 1, 8, 11
_PERMANENT, _STABLE_PRIVACY, _KERNELS_LINK_LOCAL = 0x80, 0x800, b"\x03"
_LINK_LOCAL = bytes.fromhex("fe80000000000000")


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
