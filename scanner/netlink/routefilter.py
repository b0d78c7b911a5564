"""A socket filter, with which the kernel drops the route messages that would tell us nothing.

A routing daemon can change more routes at once than an unprivileged socket's buffer holds.
The filter is classic BPF, which needs no privilege.
"""

from __future__ import annotations

import _socket
import ctypes
import socket
import struct
import sys
from collections.abc import Collection

# From <linux/filter.h>. A is the accumulator, X the index register, and K the operand.
_INSTRUCTION = struct.Struct("=HBBI")  # code, how many to skip if true and if false, K
_SET_A, _SET_X, _A_TO_X, _SAVE, _RESTORE, _RETURN = 0x00, 0x01, 0x07, 0x02, 0x60, 0x06
_WORD, _SHORT, _BYTE, _WORD_AFTER_X, _SHORT_AFTER_X = 0x20, 0x28, 0x30, 0x40, 0x48  # load into A
_ADD, _ADD_X, _MULTIPLY, _AND, _SHIFT_RIGHT = 0x04, 0x0C, 0x24, 0x54, 0x74
_IF_EQUAL, _IF_ABOVE_X = 0x15, 0x2D
_FIND_ATTRIBUTE = 0xFFFFF00C  # loads the offset of attribute X, looking from offset A on
_ATTACH_FILTER = 26

# From <linux/rtnetlink.h> and <linux/if_addr.h>. The first five are offsets in a message.
_TYPE, _FAMILY, _ADDRESS_SCOPE, _ROUTE_TYPE, _ROUTE_ATTRIBUTES = 4, 16, 19, 23, 28
NEW_ROUTE, _DELETED_ROUTE = 24, 25
OUTPUT_LINK, MULTIPATH = 4, 9
UNICAST, LINK_SCOPE = 1, 253

# Classic BPF has no loops, and old kernels give a filter little memory.
_MOST_HOPS = 8
MOST_LINKS = 32

_Code = list[tuple[int, int, int, int]]
_KEEP: _Code = [(_RETURN, 0, 0, 0xFFFFFFFF)]
_DROP: _Code = [(_RETURN, 0, 0, 0)]


def attach(sock: _socket.socket, muted: Collection[int]) -> None:
    """Of the routes, keep only new unicast ones with a next hop that is not on a `muted` link.

    IPv6's link-local addresses are dropped too.
    """
    if_link_local = _do(_BYTE, _ADDRESS_SCOPE) + _if(LINK_SCOPE, _DROP)
    addresses = _do(_BYTE, _FAMILY) + _if(socket.AF_INET6, if_link_local) + _KEEP
    code = _do(_SHORT, _TYPE) + _if(_as_loaded(_DELETED_ROUTE, 2), _DROP)
    code += _unless([_as_loaded(NEW_ROUTE, 2)], addresses)
    code += _do(_BYTE, _ROUTE_TYPE) + _unless([UNICAST], _DROP) + _next_hops(muted)
    program = ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*each) for each in code))
    where = struct.pack("HP", len(code), ctypes.addressof(program))
    sock.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, where)


def _next_hops(muted: Collection[int]) -> _Code:
    # An attribute and a next hop both start with their length, and have the ifindex at 4.
    links = [_as_loaded(ifindex, 4) for ifindex in muted]
    keep_unless_muted = _do(_WORD_AFTER_X, 4) + _unless(links, _KEEP)
    find_the_end = _do(_SHORT_AFTER_X)
    if sys.byteorder == "little":
        find_the_end += _do(_MULTIPLY, 0x10001) + _do(_SHIFT_RIGHT, 8) + _do(_AND, 0xFFFF)
    find_the_end += _do(_ADD_X)
    drop_at_the_end = [*_do(_RESTORE), (_IF_ABOVE_X, 1, 0, 0), *_DROP]

    code = _find(OUTPUT_LINK) + _unless([0], _do(_A_TO_X) + keep_unless_muted)
    code += _find(MULTIPATH) + _if(0, _DROP) + _do(_A_TO_X) + find_the_end + _do(_SAVE)
    code += _find(MULTIPATH) + _do(_ADD, 4) + _do(_A_TO_X)
    code += (keep_unless_muted + find_the_end + _do(_A_TO_X) + drop_at_the_end) * _MOST_HOPS
    return code + _KEEP


def _do(code: int, operand: int = 0) -> _Code:
    return [(code, 0, 0, operand)]


def _find(attribute: int) -> _Code:
    """Load a route attribute's offset, or 0."""
    return _do(_SET_A, _ROUTE_ATTRIBUTES) + _do(_SET_X, attribute) + _do(_WORD, _FIND_ATTRIBUTE)


def _if(value: int, then: _Code) -> _Code:
    return [(_IF_EQUAL, 0, len(then), value), *then]


def _unless(values: Collection[int], then: _Code) -> _Code:
    for value in values:
        then = [(_IF_EQUAL, len(then), 0, value), *then]
    return then


def _as_loaded(value: int, size: int) -> int:
    """The filter loads numbers as big-endian, and netlink has them in the machine's order."""
    return int.from_bytes(value.to_bytes(size, sys.byteorder), "big")
