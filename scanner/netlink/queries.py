"""Asks about a VXLAN device's settings and entries, and a tap's qdiscs. It needs no privilege."""

from __future__ import annotations

import collections
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from scanner.netlink import messages
from scanner.netlink.channel import Channel
from scanner.netlink.messages import NLM_F_ACK, NLM_F_DUMP, RTM_GETLINK

# From <linux/rtnetlink.h>, <linux/if_link.h>, <linux/neighbour.h> and <linux/pkt_sched.h>.
_GET_NEIGHBOURS, _GET_QDISCS, _GET_FILTERS = 30, 38, 46
_LINK = struct.Struct("=B3xi8x")  # family, ifindex
_NEIGHBOUR = struct.Struct("=B3xiH2x")  # family, ifindex, state
_TRAFFIC_CONTROL = struct.Struct("=4xiII4x")  # ifindex, handle, parent
_LINK_INFO, _INFO_DATA = 18, 2
_VXLAN_LOCAL, _VXLAN_PROXY, _VXLAN_PORT, _VXLAN_LOCAL6 = 4, 11, 15, 17
_DESTINATION, _MAC, _ONLY_LINK, _KIND = 1, 2, 8, 1
_PERMANENT, _BRIDGE_FAMILY = 0x80, 7
_HOOKS = {0xFFFFFFFF: "root", 0xFFFFFFF1: "ingress"}
_INGRESS_HANDLE = 0xFFFF0000


class Tunnel(NamedTuple):
    local: str | None
    port: int | None
    answers_arp: bool


class Entry(NamedTuple):
    """A forwarding entry has the address of the MAC's host. A neighbour has the MAC's own."""

    mac: str
    address: str
    is_neighbour: bool = False


class Queries:
    def __init__(self) -> None:
        self._channel = Channel(None)

    def tunnel(self, ifindex: int) -> Tunnel:
        (_, _, body), _ = self._channel.request(RTM_GETLINK, NLM_F_ACK, _LINK.pack(0, ifindex))
        info = messages.attribute(body[_LINK.size :], _LINK_INFO) or b""
        data = messages.attribute(info, _INFO_DATA) or b""
        local = messages.attribute(data, _VXLAN_LOCAL) or messages.attribute(data, _VXLAN_LOCAL6)
        port = int.from_bytes(messages.attribute(data, _VXLAN_PORT) or b"", "big")
        answers_arp = messages.attribute(data, _VXLAN_PROXY) == b"\1"
        return Tunnel(_address(local) if local else None, port, answers_arp)

    def entries(self, ifindex: int) -> set[Entry]:
        """Return a VXLAN device's permanent entries. The others are what it has learnt."""
        only_link = messages.pack(_ONLY_LINK, struct.pack("=i", ifindex))
        found = set()
        for request in (_LINK.pack(_BRIDGE_FAMILY, ifindex), bytes(_NEIGHBOUR.size) + only_link):
            for body in self._dump(_GET_NEIGHBOURS, request):
                family, link, state = _NEIGHBOUR.unpack_from(body)
                if link == ifindex and state & _PERMANENT:
                    mac = messages.attribute(body[_NEIGHBOUR.size :], _MAC)
                    address = messages.attribute(body[_NEIGHBOUR.size :], _DESTINATION)
                    if mac and address:
                        found.add(Entry(mac.hex(":"), _address(address), family != _BRIDGE_FAMILY))
        return found

    def qdiscs(self) -> dict[int, dict[str, str]]:
        """By ifindex, return the kinds at "root" and "ingress", but for a link's default one.

        An ingress qdisc with no filter does nothing, and is left out too.
        """
        found: dict[int, dict[str, str]] = collections.defaultdict(dict)
        for body in list(self._dump(_GET_QDISCS, bytes(_TRAFFIC_CONTROL.size))):
            ifindex, handle, parent = _TRAFFIC_CONTROL.unpack_from(body)
            if handle and parent in _HOOKS:
                kind = messages.text(body[_TRAFFIC_CONTROL.size :], _KIND) or ""
                filters = _TRAFFIC_CONTROL.pack(ifindex, 0, _INGRESS_HANDLE)
                if kind != "ingress" or list(self._dump(_GET_FILTERS, filters)):
                    found[ifindex][_HOOKS[parent]] = kind
        return found

    def close(self) -> None:
        self._channel.close()

    def _dump(self, kind: int, request: bytes) -> Iterator[bytes]:
        replies = self._channel.request(kind, NLM_F_DUMP, request)
        return (body for reply, _, body in replies if reply > messages.NLMSG_DONE)


def _address(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
