"""Follows which links the host itself uses: those that have one of its addresses or routes."""

from __future__ import annotations

import collections
import contextlib
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from scanner.netlink import messages, routefilter
from scanner.netlink.channel import Channel, drain, open_socket
from scanner.netlink.messages import NLM_F_DUMP
from scanner.netlink.routefilter import LINK_SCOPE, MULTIPATH, NEW_ROUTE, OUTPUT_LINK, UNICAST

# From <linux/rtnetlink.h>, <linux/if_addr.h> and <linux/nexthop.h>.
_ADDRESS_AND_ROUTE_GROUPS, _HOP_OBJECT_GROUP = 0x10 | 0x40 | 0x100 | 0x400, 1 << 31
_NEW_HOP_OBJECT, _GET_HOP_OBJECTS, _HOPS_LINK, _HOPS_GATEWAY = 104, 106, 5, 6
_HOP_OBJECT = struct.Struct("=2xB5x")  # protocol
_NEW_ADDRESS, _DELETED_ADDRESS, _GET_ADDRESSES, _GET_ROUTES = 20, 21, 22, 26
_ADDRESS = struct.Struct("=BxBBI")  # family, flags, scope, ifindex
_ROUTE = struct.Struct("=4xBBxB4x")  # table, protocol, type
_NEXT_HOP = struct.Struct("=H2xI")
_PEER, _LOCAL = 1, 2
_PERMANENT, _LOCAL_TABLE = 0x80, 255
_BY_KERNEL, _BY_ADVERTISEMENT, _BY_FRR = 2, 9, 11

_BUSY = 32  # routes over one link, in one read
_BUFFER_BYTES = 4 << 20  # or as much as net.core.rmem_max allows


class Use(NamedTuple):
    """An address or a route. The link-local ones that every IPv6 link has are left out."""

    ifindex: int
    address: str | None  # None for a route
    is_learnt: bool  # from a router advertisement, which a guest can send too


class Routing:
    """One route shows that a link is used, so the kernel is told to be silent about a busy link."""

    def __init__(self) -> None:
        self._channel = Channel(None)
        self._socket = open_socket(None)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        self._muted: list[int] = []  # ifindexes, the oldest first
        self._mute([])
        self._socket.bind((0, _ADDRESS_AND_ROUTE_GROUPS | _HOP_OBJECT_GROUP))
        self._needs_dump = True

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> list[Use]:
        """Return the addresses that came or went since the last call, and the routes that came.

        The first call returns all that there are, and so does one after an overflow. A muted
        link may have got a route at any time, and under a new name, so every call returns it.
        """
        received, has_overflowed = drain(self._socket)
        uses = _count(received)
        self._needs_dump |= has_overflowed
        if self._needs_dump:
            uses.update(self.addresses())
            uses.update(self._dump(_GET_ROUTES, _ROUTE.size))
            with contextlib.suppress(OSError):  # they need Linux 5.3
                uses.update(self._dump(_GET_HOP_OBJECTS, _HOP_OBJECT.size))
            self._needs_dump = False
        muted = [Use(ifindex, None, False) for ifindex in self._muted]
        busy = (u for u in uses if uses[u] >= _BUSY and not (u.address or u.is_learnt))
        if new := [use.ifindex for use in busy if use not in muted]:
            self._mute(new)
        return [*uses, *muted]

    def addresses(self) -> list[Use]:
        return list(self._dump(_GET_ADDRESSES, _ADDRESS.size))

    def close(self) -> None:
        self._socket.close()
        self._channel.close()

    def _mute(self, links: list[int]) -> None:
        muted = [*self._muted, *links][-routefilter.MOST_LINKS :]
        with contextlib.suppress(OSError):  # the old filter stays, and we only hear more
            routefilter.attach(self._socket, muted)
            self._muted = muted

    def _dump(self, request: int, size: int) -> collections.Counter[Use]:
        replies = self._channel.request(request, NLM_F_DUMP, bytes(size))
        return _count((kind, body) for kind, _, body in replies)


def _count(received: Iterable[tuple[int, bytes]]) -> collections.Counter[Use]:
    return collections.Counter(use for kind, body in received for use in _uses(kind, body))


def _uses(kind: int, body: bytes) -> Iterator[Use]:
    if kind in (_NEW_ADDRESS, _DELETED_ADDRESS):
        family, flags, scope, ifindex = _ADDRESS.unpack_from(body)
        is_ipv6, attributes = family == socket.AF_INET6, body[_ADDRESS.size :]
        address = messages.attribute(attributes, _LOCAL) or messages.attribute(attributes, _PEER)
        if address and (family == socket.AF_INET or (is_ipv6 and scope != LINK_SCOPE)):
            is_learnt = is_ipv6 and not flags & _PERMANENT
            yield Use(ifindex, socket.inet_ntop(family, address), is_learnt)
    elif kind == NEW_ROUTE:
        table, protocol, route_type = _ROUTE.unpack_from(body)
        # The kernel's own routes only follow from an address.
        if route_type == UNICAST and table != _LOCAL_TABLE and protocol != _BY_KERNEL:
            for ifindex in _next_hops(body[_ROUTE.size :]):
                yield Use(ifindex, None, protocol == _BY_ADVERTISEMENT)
    elif kind == _NEW_HOP_OBJECT:  # without nexthop_compat_mode, a route over one names no link
        (protocol,), attributes = _HOP_OBJECT.unpack_from(body), body[_HOP_OBJECT.size :]
        link = messages.attribute(attributes, _HOPS_LINK)
        # FRR makes one for each link with an address, even if that is only link-local.
        if link and (protocol != _BY_FRR or messages.attribute(attributes, _HOPS_GATEWAY)):
            yield Use(int.from_bytes(link, sys.byteorder), None, protocol == _BY_ADVERTISEMENT)


def _next_hops(attributes: bytes) -> Iterator[int]:
    if link := messages.attribute(attributes, OUTPUT_LINK):
        yield int.from_bytes(link, sys.byteorder)
    hops = messages.attribute(attributes, MULTIPATH) or b""
    while len(hops) >= _NEXT_HOP.size:
        length, ifindex = _NEXT_HOP.unpack_from(hops)
        yield ifindex
        hops = hops[max(length, _NEXT_HOP.size) :]
