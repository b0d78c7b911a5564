"""Notices of changes to the nft tables."""

from __future__ import annotations

import _socket
import contextlib
import socket
from typing import NamedTuple

from scanner.netlink import messages
from scanner.netlink.channel import drain, open_socket

# From <linux/netfilter/nfnetlink.h> and <linux/netfilter/nf_tables.h>.
NETFILTER, _NFTABLES_GROUP, _SO_RCVBUFFORCE = 12, 1 << 6, 33
HEADER_BYTES = 4  # the family comes first
_PROGRAMS = {2: "iptables", 10: "ip6tables", 7: "ebtables"}
NFT = "nft"  # in a program's place, for a table that only it shows
_NEW_TABLE, _PROGRAMS_TABLES = 0xA00, ("raw", "mangle", "nat", "filter", "security", "broute")
_NEW_GENERATION, _PID, _NAME, _TABLE = 0xA0F, 2, 3, 1
# The messages about a deleted table, a chain or a rule, and which attribute names the chain.
# iptables announces its table as new with every command.
_CHAIN_ATTRIBUTES = {
    **dict.fromkeys((0xA02, 0xA1A), 0),
    **dict.fromkeys((0xA03, 0xA05, 0xA1B), 3),
    **dict.fromkeys((0xA06, 0xA08, 0xA1C), 2),
}
_NOTICE_BUFFER = 32 << 20  # a restore of 6,000 rules takes several MiB


class Notice(NamedTuple):
    program: str  # the one that shows this table
    table: str
    chain: str | None  # None if it is about the whole table


# A write to no chain, as to a set of bans. It changes no rule, but makes a listing start again.
OTHER_WRITE = Notice(NFT, "", "")


def listen() -> _socket.socket:
    """Return a socket that hears of each change. Only root can open one, but anyone can read it."""
    sock = open_socket(None, NETFILTER)
    with contextlib.suppress(PermissionError):  # in a user namespace
        sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _NOTICE_BUFFER)
    sock.bind((0, _NFTABLES_GROUP))
    return sock


class Notices:
    def __init__(self, fd: int) -> None:
        self._socket = _socket.socket(fileno=fd)
        self._socket.setblocking(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> tuple[dict[Notice, str | None], bool]:
        """Return what has changed, each with its last writer, and whether notices were lost."""
        received, has_overflowed = drain(self._socket)
        changes: dict[Notice, str | None] = {}
        commit: set[Notice] = set()
        for kind, body in received:
            attributes = body[HEADER_BYTES:]
            if kind == _NEW_GENERATION:
                writer = f"{messages.text(attributes, _NAME)} (pid {number(attributes, _PID)})"
                changes.update(dict.fromkeys(commit or [OTHER_WRITE], writer))
                commit = set()
            elif kind in _CHAIN_ATTRIBUTES:
                chain = messages.text(attributes, _CHAIN_ATTRIBUTES[kind])
                table = messages.text(attributes, _TABLE) or ""
                commit.add(Notice(_PROGRAMS.get(body[0], NFT), table, chain))
            elif kind == _NEW_TABLE and not (
                body[0] in _PROGRAMS and messages.text(attributes, _TABLE) in _PROGRAMS_TABLES
            ):
                commit.add(Notice(NFT, "", None))  # it may have become dormant, or woken
        return {**changes, **dict.fromkeys(commit)}, has_overflowed

    def close(self) -> None:
        self._socket.close()


def number(attributes: bytes, wanted: int) -> int | None:
    """Return the value of one attribute. Netfilter's numbers are big-endian."""
    value = messages.attribute(attributes, wanted)
    return None if value is None else int.from_bytes(value, "big")
