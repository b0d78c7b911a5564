"""The bytes of rtnetlink link messages. No I/O.

They are read here, since pyroute2's full decoding costs about thirty times as
much as picking out the few fields of a `Link`.
"""

from __future__ import annotations

import functools
import os
import struct
import sys
from collections.abc import Iterator
from typing import Optional

from scanner.core.link import Link
from scanner.core.scope import Scope

Update = tuple[int, Optional[Link]]  # an ifindex, and None if gone or out of scope

# From <linux/netlink.h>, <linux/rtnetlink.h> and <linux/if.h>.
NLMSG_ERROR, NLMSG_DONE = 2, 3
RTM_NEWLINK, RTM_DELLINK, RTM_GETLINK, RTM_SETLINK = 16, 17, 18, 19
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP_INTR, NLM_F_DUMP = 0x1, 0x4, 0x10, 0x300
NLM_F_EXCL, NLM_F_CREATE = 0x200, 0x400
IFF_UP, IFF_LOOPBACK, IFF_LOWER_UP = 0x1, 0x8, 0x10000

_HEADER = struct.Struct("=IHHII")
HEADER_BYTES = _HEADER.size
_IFINFO = struct.Struct("=B3xiI4x")
_ATTRIBUTE = struct.Struct("=HH")
_INT = struct.Struct("=i")
_ADDRESS, _IFNAME, _MTU, _MASTER, _LINKINFO = 1, 3, 4, 10, 18
_INFO_KIND = _ERROR_TEXT = 1
_TYPE_MASK = 0x3FFF
_NLM_F_CAPPED = 0x100
_MOST_LAYOUTS = 64

# For every link, without its statistics: IFLA_EXT_MASK is RTEXT_FILTER_SKIP_STATS.
DUMP_REQUEST = bytes(_IFINFO.size) + _ATTRIBUTE.pack(8, 29) + _INT.pack(1 << 3)

_layouts: dict[object, tuple[struct.Struct, tuple[int, ...], dict[int, slice]]] = {}


class MalformedError(OSError):
    """Bytes that are not a whole netlink message."""


def frame(kind: int, flags: int, seq: int, body: bytes) -> bytes:
    """Return a request with its header."""
    return _HEADER.pack(HEADER_BYTES + len(body), kind, flags | NLM_F_REQUEST, seq, 0) + body


def link_request(ifindex: int) -> bytes:
    """Return the body of a request for one link."""
    return _IFINFO.pack(0, ifindex, 0)


def split(datagram: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield the type, flags, sequence number and body of each message."""
    at, size = 0, len(datagram)
    while at < size:
        if size - at < HEADER_BYTES:
            raise MalformedError("a netlink header is cut short")
        length, kind, flags, seq, _ = _HEADER.unpack_from(datagram, at)
        if not HEADER_BYTES <= length <= size - at:
            raise MalformedError("a netlink message is cut short")
        yield kind, flags, seq, datagram[at + HEADER_BYTES : at + length]
        at += (length + 3) & ~3


def read_link(kind: int, body: bytes, scope: Scope | None) -> Update | None:
    """Return what one message says of a link, or None if it says nothing.

    Without a `scope` it takes any link, even loopback.
    """
    if kind not in (RTM_NEWLINK, RTM_DELLINK):
        return None
    try:
        family, ifindex, flags = _IFINFO.unpack_from(body)
        if family:  # AF_BRIDGE sends RTM_DELLINK for a link that only left its bridge
            return None
        if kind == RTM_DELLINK or (scope and scope.prefixes is None and flags & IFF_LOOPBACK):
            return ifindex, None
        spans = _spans(body)
        if _IFNAME not in spans or _MTU not in spans:  # wireless events borrow RTM_NEWLINK
            return None
        name = body[spans[_IFNAME]].partition(b"\0")[0]
        if scope and not scope.takes_name(name):
            return ifindex, None
        link = Link(
            name.decode("utf-8", "surrogateescape"),
            ifindex,
            body[spans[_ADDRESS]].hex(":") if _ADDRESS in spans else None,
            _kind(body[spans[_LINKINFO]][:32]) if _LINKINFO in spans else None,
            _INT.unpack(body[spans[_MASTER]])[0] or None if _MASTER in spans else None,
            _INT.unpack(body[spans[_MTU]])[0],
            bool(flags & IFF_UP),
            bool(flags & IFF_LOWER_UP),
        )
    except struct.error as error:
        raise MalformedError("a link message is cut short") from error
    return ifindex, None if scope and not scope.takes_kind(link) else link


def link_attributes(body: bytes, *wanted: int) -> list[bytes]:
    """Return the values of some of a link message's attributes. A missing one is empty."""
    spans = _spans(body)
    return [body[spans[tag]] if tag in spans else b"" for tag in wanted]


def _spans(body: bytes) -> dict[int, slice]:
    """Return where each attribute's value lies.

    Like links have like messages, and checking all forty headers against a
    known layout in one call costs a fifth of walking them.
    """
    key = len(body), body[_IFINFO.size : _IFINFO.size + 2]  # the name comes first
    known = _layouts.get(key)
    if known and known[0].unpack_from(body) == known[1]:
        return known[2]
    spans, at, pattern = {}, _IFINFO.size, ["="]
    gap = at
    while at < len(body):
        length, tag = _ATTRIBUTE.unpack_from(body, at)
        if length < 4 or at + length > len(body):
            raise MalformedError("a netlink attribute is cut short")
        spans[tag & _TYPE_MASK] = slice(at + 4, at + length)
        pattern.append(f"{gap}xI")
        gap = (length - 1) & ~3
        at += 4 + gap
    if len(_layouts) >= _MOST_LAYOUTS:
        _layouts.clear()
    headers = struct.Struct("".join(pattern))
    _layouts[key] = headers, headers.unpack_from(body), spans
    return spans


@functools.lru_cache(maxsize=64)
def _kind(link_info: bytes) -> str | None:
    return text(link_info, _INFO_KIND)  # the kernel puts it first


def check_status(flags: int, body: bytes) -> None:
    """Raise the error that an NLMSG_ERROR or NLMSG_DONE reports, if any."""
    code = -int.from_bytes(body[:4], sys.byteorder, signed=True)
    if code > 0:
        why = text(body[4 + HEADER_BYTES :], _ERROR_TEXT) if flags & _NLM_F_CAPPED else None
        raise OSError(code, why or os.strerror(code))


def attribute(attributes: bytes, wanted: int) -> bytes | None:
    """Return the value of one attribute."""
    at = 0
    while at + 4 <= len(attributes):
        length, tag = _ATTRIBUTE.unpack_from(attributes, at)
        if tag & _TYPE_MASK == wanted:
            return attributes[at + 4 : at + length]
        at += (max(length, 4) + 3) & ~3
    return None


def attributes_by_tag(attributes: bytes) -> dict[int, bytes]:
    """Return the value of each attribute."""
    found, at = {}, 0
    while at + 4 <= len(attributes):
        length, tag = _ATTRIBUTE.unpack_from(attributes, at)
        found[tag & _TYPE_MASK] = attributes[at + 4 : at + length]
        at += (max(length, 4) + 3) & ~3
    return found


def pack(tag: int, value: bytes) -> bytes:
    """Return one attribute, padded."""
    return _ATTRIBUTE.pack(4 + len(value), tag) + value + bytes(-len(value) % 4)


def text(attributes: bytes, wanted: int) -> str | None:
    """Return the value of one attribute that is a string."""
    value = attribute(attributes, wanted)
    return None if value is None else value.partition(b"\0")[0].decode(errors="replace")
