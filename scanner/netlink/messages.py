"""The bytes of rtnetlink link messages. No I/O.

pyroute2 encodes our requests. Replies are read here, since its full decoding
costs about thirty times as much as picking out the few fields of a `Link`.
"""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterator
from typing import Any, Optional

from scanner.link import Link

Prefixes = Optional[tuple[bytes, ...]]
Update = tuple[int, Optional[Link]]  # an ifindex, and None if gone or out of scope

# From <linux/netlink.h>, <linux/rtnetlink.h> and <linux/if.h>.
NLMSG_ERROR, NLMSG_DONE = 2, 3
RTM_NEWLINK, RTM_DELLINK, RTM_GETLINK, RTM_SETLINK = 16, 17, 18, 19
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP_INTR, NLM_F_DUMP = 0x1, 0x4, 0x10, 0x300
NLM_F_EXCL, NLM_F_CREATE = 0x200, 0x400
IFF_UP, IFF_LOOPBACK = 0x1, 0x8

_HEADER = struct.Struct("=IHHII")
_IFINFO = struct.Struct("=B3xiI4x")
_ATTRIBUTE = struct.Struct("=HH")
_INT = struct.Struct("=i")
_ADDRESS, _IFNAME, _MTU, _MASTER, _LINKINFO = 1, 3, 4, 10, 18
_INFO_KIND = _ERROR_TEXT = 1
_TYPE_MASK = 0x3FFF
_NLM_F_CAPPED = 0x100


class MalformedError(OSError):
    """Bytes that are not a whole netlink message."""


def encode(kind: int, flags: int, seq: int, fields: dict[str, Any]) -> bytes:
    """Return a link request; `fields` are those of pyroute2's `ifinfmsg`."""
    # Not at the top: Neutron's launchers must let eventlet patch before pyroute2 loads.
    from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

    message = ifinfmsg()
    for name, value in fields.items():
        message[name] = value
    message["header"].update(type=kind, flags=flags | NLM_F_REQUEST, sequence_number=seq)
    message.encode()
    return bytes(message.data)


def split(datagram: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield the type, flags, sequence number and body of each message."""
    at, size = 0, len(datagram)
    while at < size:
        if size - at < _HEADER.size:
            raise MalformedError("a netlink header is cut short")
        length, kind, flags, seq, _ = _HEADER.unpack_from(datagram, at)
        if not _HEADER.size <= length <= size - at:
            raise MalformedError("a netlink message is cut short")
        yield kind, flags, seq, datagram[at + _HEADER.size : at + length]
        at += (length + 3) & ~3


def read_link(kind: int, body: bytes, prefixes: Prefixes) -> Update | None:
    """Return what one message says of a link, or None if it says nothing."""
    if kind not in (RTM_NEWLINK, RTM_DELLINK):
        return None
    try:
        family, ifindex, flags = _IFINFO.unpack_from(body)
        if family:  # AF_BRIDGE sends RTM_DELLINK for a link that only left its bridge
            return None
        if kind == RTM_DELLINK or (prefixes is None and flags & IFF_LOOPBACK):
            return ifindex, None
        name = mac = link_kind = master = mtu = None
        at, size, unpack = _IFINFO.size, len(body), _ATTRIBUTE.unpack_from
        # The hot loop of the package: a generator here would double its cost.
        while at < size:
            length, tag = unpack(body, at)
            if length < 4 or at + length > size:
                raise MalformedError("a netlink attribute is cut short")
            tag &= _TYPE_MASK
            if tag > _LINKINFO:
                pass
            elif tag == _IFNAME:
                name = body[at + 4 : at + length].partition(b"\0")[0]
                if prefixes is not None and not name.startswith(prefixes):
                    return ifindex, None
            elif tag == _MTU:
                mtu = _INT.unpack_from(body, at + 4)[0]
            elif tag == _MASTER:
                master = _INT.unpack_from(body, at + 4)[0] or None
            elif tag == _ADDRESS:
                mac = body[at + 4 : at + length].hex(":")
            elif tag == _LINKINFO:
                link_kind = _text(body[at + 4 : at + length], _INFO_KIND)
            at += (length + 3) & ~3
    except struct.error as error:
        raise MalformedError("a link message is cut short") from error
    if name is None or mtu is None:  # wireless events borrow RTM_NEWLINK
        return None
    return ifindex, Link(
        name.decode("utf-8", "surrogateescape"),
        ifindex,
        mac,
        link_kind and sys.intern(link_kind),
        master,
        mtu,
        bool(flags & IFF_UP),
    )


def check_status(flags: int, body: bytes) -> None:
    """Raise the error that an NLMSG_ERROR or NLMSG_DONE reports, if any."""
    code = -int.from_bytes(body[:4], sys.byteorder, signed=True)
    if code > 0:
        why = _text(body[4 + _HEADER.size :], _ERROR_TEXT) if flags & _NLM_F_CAPPED else None
        raise OSError(code, why or os.strerror(code))


def _text(attributes: bytes, wanted: int) -> str | None:
    at = 0
    while at + 4 <= len(attributes):
        length, tag = _ATTRIBUTE.unpack_from(attributes, at)
        if tag & _TYPE_MASK == wanted:
            return attributes[at + 4 : at + length].partition(b"\0")[0].decode(errors="replace")
        at += (max(length, 4) + 3) & ~3
    return None
