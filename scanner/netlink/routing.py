"""Follows which links the host itself uses: those that have one of its addresses or routes."""

from __future__ import annotations

import socket
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from scanner.netlink import messages
from scanner.netlink.channel import Channel, drain, open_socket
from scanner.netlink.messages import NLM_F_DUMP

# From <linux/rtnetlink.h> and <linux/if_addr.h>.
_ADDRESS_AND_ROUTE_GROUPS = 0x10 | 0x40 | 0x100 | 0x400
_NEW_ADDRESS, _DELETED_ADDRESS, _GET_ADDRESSES, _NEW_ROUTE, _GET_ROUTES = 20, 21, 22, 24, 26
_ADDRESS = struct.Struct("=BxBBI")  # family, flags, scope, ifindex
_ROUTE = struct.Struct("=4xBBxB4x")  # table, protocol, type
_NEXT_HOP = struct.Struct("=H2xI")
_PEER, _LOCAL, _OUTPUT_LINK, _MULTIPATH = 1, 2, 4, 9
_PERMANENT, _LINK_SCOPE, _LOCAL_TABLE, _UNICAST = 0x80, 253, 255, 1
_BY_KERNEL, _BY_ADVERTISEMENT = 2, 9


class Use(NamedTuple):
    """An address or a route. The link-local ones that every IPv6 link has are left out."""

    ifindex: int
    address: str | None  # None for a route
    is_learnt: bool  # from a router advertisement, which a guest can send too


class Routing:
    def __init__(self) -> None:
        self._channel = Channel(None)
        self._socket = open_socket(None)
        self._socket.setblocking(False)
        self._socket.bind((0, _ADDRESS_AND_ROUTE_GROUPS))
        self._needs_dump = True

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> list[Use]:
        """Return the addresses that came or went since the last call, and the routes that came.

        The first call returns all that there are, and so does one after an overflow.
        """
        received, has_overflowed = drain(self._socket)
        uses = [use for kind, body in received for use in _uses(kind, body)]
        self._needs_dump |= has_overflowed
        if self._needs_dump:
            uses += self.addresses() + self._dump(_GET_ROUTES, _ROUTE.size)
            self._needs_dump = False
        return uses

    def addresses(self) -> list[Use]:
        return self._dump(_GET_ADDRESSES, _ADDRESS.size)

    def close(self) -> None:
        self._socket.close()
        self._channel.close()

    def _dump(self, request: int, size: int) -> list[Use]:
        replies = self._channel.request(request, NLM_F_DUMP, bytes(size))
        return [use for kind, _, body in replies for use in _uses(kind, body)]


def _uses(kind: int, body: bytes) -> Iterator[Use]:
    if kind in (_NEW_ADDRESS, _DELETED_ADDRESS):
        family, flags, scope, ifindex = _ADDRESS.unpack_from(body)
        is_ipv6, attributes = family == socket.AF_INET6, body[_ADDRESS.size :]
        address = messages.attribute(attributes, _LOCAL) or messages.attribute(attributes, _PEER)
        if address and (family == socket.AF_INET or (is_ipv6 and scope != _LINK_SCOPE)):
            is_learnt = is_ipv6 and not flags & _PERMANENT
            yield Use(ifindex, socket.inet_ntop(family, address), is_learnt)
    elif kind == _NEW_ROUTE:
        table, protocol, route_type = _ROUTE.unpack_from(body)
        # The kernel's own routes only follow from an address.
        if route_type == _UNICAST and table != _LOCAL_TABLE and protocol != _BY_KERNEL:
            for ifindex in _next_hops(body[_ROUTE.size :]):
                yield Use(ifindex, None, protocol == _BY_ADVERTISEMENT)


def _next_hops(attributes: bytes) -> Iterator[int]:
    if link := messages.attribute(attributes, _OUTPUT_LINK):
        yield int.from_bytes(link, sys.byteorder)
    hops = messages.attribute(attributes, _MULTIPATH) or b""
    while len(hops) >= _NEXT_HOP.size:
        length, ifindex = _NEXT_HOP.unpack_from(hops)
        yield ifindex
        hops = hops[max(length, _NEXT_HOP.size) :]
