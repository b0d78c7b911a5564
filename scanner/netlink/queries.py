"""Asks about links' settings, entries and qdiscs, and about routes. It needs no privilege."""

from __future__ import annotations

import collections
import errno
import ipaddress
import socket
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from scanner.core.link import Link, name_to_bytes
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
_PARENT, _OPERSTATE, _PARENTS_NAMESPACE, _ALTNAME = 5, 16, 37, 53
_RUNNING = b"\0", b"\6"  # the operstates "unknown" and "up"
_MASTER_KIND, _PORT_DATA, _PORT_STATE = 4, 5, 1
_NUMBER, _VXLAN_GROUP, _VXLAN_GROUP6 = 1, 2, 16
_PORT_STATES = "disabled", "listening", "learning", "forwarding", "blocking"
_PORT_FLAGS = {"bcast_flood off": (30, b"\0"), "isolated on": (33, b"\1"), "locked on": (39, b"\1")}
_GET_ROUTE, _GET_NEIGHBOUR_TABLES = 26, 66
_ROUTE = struct.Struct("=BBB4xB4x")  # family, the lengths of destination and source, type
_SOURCE, _DEAD_ENDS = 2, (6, 7, 8)  # the types blackhole, unreachable and prohibit
_NO_ROUTE = errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL
_TABLE_LIMIT, _TABLE_CONFIG, _TABLE_STATISTICS = 4, 5, 7
_ENTRIES, _OVERFLOWS = slice(4, 8), slice(80, 88)  # in the last two


class Tunnel(NamedTuple):
    local: str | None
    port: int | None
    answers_arp: bool


class Entry(NamedTuple):
    """A forwarding entry has the address of the MAC's host. A neighbour has the MAC's own."""

    mac: str
    address: str
    is_neighbour: bool = False


class LinkSettings(NamedTuple):
    """A link, with what no message about a change is read for."""

    link: Link
    parent: int | None = None  # the ifindex of the link under a VLAN device or a macvtap
    number: int | None = None  # its VLAN or its VNI
    group: str | None = None  # where a VXLAN device floods to
    port_state: str | None = None  # on its bridge, once the bridge has heard of its carrier
    port_flags: frozenset[str] = frozenset()  # those that keep frames from it, as `bridge` has them


class NeighbourTable(NamedTuple):
    family: str  # "ipv4" or "ipv6"
    entries: int  # with the permanent ones, which do not count against the limit
    limit: int
    overflows: int  # since the boot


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

    def link_settings(self) -> list[LinkSettings]:
        bodies = self._dump(RTM_GETLINK, messages.DUMP_REQUEST)
        return [_settings(link, body) for body in bodies if (link := _link(body))]

    def real_name(self, name: str) -> str:
        """Return the name of the link that has `name` as an altname, or else `name` itself."""
        request = _LINK.pack(0, 0) + messages.pack(_ALTNAME, name_to_bytes(name) + b"\0")
        try:
            (_, _, body), _ = self._channel.request(RTM_GETLINK, NLM_F_ACK, request)
        except OSError:  # there is no such link, or the kernel is older than 5.5
            return name
        return link.name if (link := _link(body)) else name

    def has_route(self, source: str, destination: str) -> bool:
        """Tell whether a packet from one of the host's addresses could leave. None is sent."""
        start, end = (ipaddress.ip_address(address).packed for address in (source, destination))
        family = socket.AF_INET if len(end) == 4 else socket.AF_INET6
        request = _ROUTE.pack(family, 8 * len(end), 8 * len(start), 0)
        request += messages.pack(_DESTINATION, end) + messages.pack(_SOURCE, start)
        try:
            (_, _, body), _ = self._channel.request(_GET_ROUTE, NLM_F_ACK, request)
        except OSError as error:
            if error.errno in _NO_ROUTE:
                return False
            raise
        return _ROUTE.unpack_from(body)[-1] not in _DEAD_ENDS

    def neighbour_tables(self) -> list[NeighbourTable]:
        """All network namespaces share these."""
        found = []
        for family, name in ((socket.AF_INET, "ipv4"), (socket.AF_INET6, "ipv6")):
            for body in self._dump(_GET_NEIGHBOUR_TABLES, bytes([family, 0, 0, 0])):
                # The other messages hold each link's parameters.
                if body[0] == family and messages.attribute(body[4:], _TABLE_STATISTICS):
                    table = messages.attributes_by_tag(body[4:])
                    entries, limit = table[_TABLE_CONFIG][_ENTRIES], table[_TABLE_LIMIT]
                    numbers = map(_number, (entries, limit, table[_TABLE_STATISTICS][_OVERFLOWS]))
                    found.append(NeighbourTable(name, *numbers))
        return found

    def close(self) -> None:
        self._channel.close()

    def _dump(self, kind: int, request: bytes) -> Iterator[bytes]:
        replies = self._channel.request(kind, NLM_F_DUMP, request)
        return (body for reply, _, body in replies if reply > messages.NLMSG_DONE)


def _link(body: bytes) -> Link | None:
    update = messages.read_link(messages.RTM_NEWLINK, body, None)
    return update[1] if update else None


def _settings(link: Link, body: bytes) -> LinkSettings:
    tags = _LINK_INFO, _PARENT, _PARENTS_NAMESPACE, _OPERSTATE
    link_info, parent, is_elsewhere, operstate = messages.link_attributes(body, *tags)
    info, number, group = messages.attributes_by_tag(link_info), None, None
    if link.kind in ("vlan", "vxlan"):
        data = messages.attributes_by_tag(info.get(_INFO_DATA, b""))
        number = _number(data.get(_NUMBER, b""))
        if link.kind == "vxlan" and (packed := data.get(_VXLAN_GROUP) or data.get(_VXLAN_GROUP6)):
            group = _address(packed)
    is_on_bridge = info.get(_MASTER_KIND) == b"bridge\0"
    port = messages.attributes_by_tag(info.get(_PORT_DATA, b"")) if is_on_bridge else {}
    is_running = link.carrier and operstate in _RUNNING
    return LinkSettings(
        link,
        parent=_number(parent) if parent and not is_elsewhere else None,
        number=number,
        group=group,
        port_state=_PORT_STATES[port[_PORT_STATE][0]] if port and is_running else None,
        port_flags=frozenset(f for f, (tag, on) in _PORT_FLAGS.items() if port.get(tag) == on),
    )


def _number(packed: bytes) -> int:
    return int.from_bytes(packed, sys.byteorder)


def _address(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
