"""Netfilter's netlink: notices of changes to the nft tables, and the table of connections."""

from __future__ import annotations

import _socket
import contextlib
import socket
from collections.abc import Iterator
from typing import NamedTuple

from scanner.netlink import messages
from scanner.netlink.channel import Channel, drain, open_socket
from scanner.netlink.messages import NLM_F_ACK, NLM_F_DUMP

# From <linux/netfilter/nfnetlink.h>, <linux/netfilter/nf_tables.h> and nfnetlink_conntrack.h.
_NETFILTER, _NFTABLES_GROUP, _SO_RCVBUFFORCE = 12, 1 << 6, 33
_HEADER_BYTES = 4  # the family comes first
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
_CONNECTION, _GET_CONNECTIONS, _DELETE_CONNECTION = 0x100, 0x101, 0x102
_ORIGINAL, _ZONE, _ADDRESSES, _PROTOCOL, _NESTED = 1, 18, 1, 2, 0x8000
_STATUS, _EXPECTED = 3, 0x1
_PROTOCOL_STATE, _TCP, _TCP_FLAGS, _BE_LIBERAL = 4, 1, (4, 5), 0x08
_NOTICE_BUFFER = 32 << 20  # a restore of 6,000 rules takes several MiB


class Notice(NamedTuple):
    program: str  # the one that shows this table
    table: str
    chain: str | None  # None if it is about the whole table


def listen() -> _socket.socket:
    """Return a socket that hears of each change. Only root can open one, but anyone can read it."""
    sock = open_socket(None, _NETFILTER)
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
            attributes = body[_HEADER_BYTES:]
            if kind == _NEW_GENERATION:
                writer = f"{messages.text(attributes, _NAME)} (pid {_number(attributes, _PID)})"
                changes.update(dict.fromkeys(commit, writer))
                commit = set()
            elif kind in _CHAIN_ATTRIBUTES:
                chain = messages.text(attributes, _CHAIN_ATTRIBUTES[kind])
                table = messages.text(attributes, _TABLE) or ""
                commit.add(Notice(_PROGRAMS.get(body[0], NFT), table, chain))
            elif kind == _NEW_TABLE and messages.text(attributes, _TABLE) not in _PROGRAMS_TABLES:
                commit.add(Notice(NFT, "", None))  # it may have become dormant, or woken
        return {**changes, **dict.fromkeys(commit)}, has_overflowed

    def close(self) -> None:
        self._socket.close()


class Flow(NamedTuple):
    """A connection, as its first packet had it."""

    zone: int
    protocol: int
    source: bytes
    destination: bytes
    source_port: int | None
    destination_port: int | None
    icmp_type: int | None
    icmp_code: int | None


class Connections:
    """It needs root."""

    def __init__(self) -> None:
        self._reader, self._writer = Channel(None, _NETFILTER), Channel(None, _NETFILTER)

    def in_zones(self) -> Iterator[tuple[Flow, bytes]]:
        """Yield each connection outside the default zone, with its key.

        One that a helper expected, such as FTP's data, is left out: its first packet was RELATED.
        """
        for kind, _, body in self._reader.request(_GET_CONNECTIONS, NLM_F_DUMP, bytes(4)):
            attributes = body[_HEADER_BYTES:]
            if kind == _CONNECTION and (zone := messages.attribute(attributes, _ZONE)):
                if (_number(attributes, _STATUS) or 0) & _EXPECTED:
                    continue
                original = messages.attribute(attributes, _ORIGINAL) or b""
                key = messages.pack(_ORIGINAL | _NESTED, original) + messages.pack(_ZONE, zone)
                yield _flow(int.from_bytes(zone, "big"), original), body[:_HEADER_BYTES] + key

    def delete(self, key: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):  # it has ended meanwhile
            list(self._writer.request(_DELETE_CONNECTION, NLM_F_ACK, key))

    def ignore_window(self, key: bytes) -> None:
        """Let a TCP connection go on though its packets have bypassed the table for a while."""
        flags = b"".join(messages.pack(way, bytes([_BE_LIBERAL] * 2)) for way in _TCP_FLAGS)
        state = messages.pack(_PROTOCOL_STATE | _NESTED, messages.pack(_TCP | _NESTED, flags))
        with contextlib.suppress(FileNotFoundError):
            list(self._writer.request(_CONNECTION, NLM_F_ACK, key + state))

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def _flow(zone: int, original: bytes) -> Flow:
    addresses = messages.attribute(original, _ADDRESSES) or b""
    source, destination = (
        messages.attribute(addresses, ipv4) or messages.attribute(addresses, ipv6) or b""
        for ipv4, ipv6 in ((1, 3), (2, 4))
    )
    fields = messages.attribute(original, _PROTOCOL) or b""
    icmp = (5, 6) if len(source) == 4 else (8, 9)
    protocol, *rest = (_number(fields, which) for which in (1, 2, 3, *icmp))
    return Flow(zone, protocol or 0, source, destination, *rest)


def _number(attributes: bytes, wanted: int) -> int | None:
    value = messages.attribute(attributes, wanted)
    return None if value is None else int.from_bytes(value, "big")
