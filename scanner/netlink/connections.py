"""The kernel's table of connections. It needs root."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from scanner.netlink import messages
from scanner.netlink.channel import Channel
from scanner.netlink.messages import NLM_F_ACK, NLM_F_DUMP
from scanner.netlink.netfilter import HEADER_BYTES, NETFILTER, number

ANY = "*"  # in an address's place

# From <linux/netfilter/nfnetlink_conntrack.h> and nf_conntrack_common.h.
_CONNECTION, _GET, _DELETE = 0x100, 0x101, 0x102
_ORIGINAL, _REPLY, _STATUS, _ID, _ZONE, _NESTED = 1, 2, 3, 12, 18, 0x8000
_ADDRESSES, _PROTOCOL = 1, 2
_EXPECTED, _TRANSLATED = 0x1, 0x30
_PROTOCOL_STATE, _TCP, _TCP_FLAGS, _BE_LIBERAL = 4, 1, (4, 5), 0x08


class Flow(NamedTuple):
    """The header of a connection's first packet."""

    protocol: int
    source: bytes
    destination: bytes
    source_port: int | None = None
    destination_port: int | None = None
    icmp_type: int | None = None
    icmp_code: int | None = None


class Connection(NamedTuple):
    key: bytes  # names this one connection, and no later one with the same ends
    zone: int
    sent: Flow
    forwarded: Flow  # as the filters see it, after any DNAT
    is_translated: bool


class Connections:
    def __init__(self) -> None:
        self._reader, self._writer = Channel(None, NETFILTER), Channel(None, NETFILTER)

    def in_zones(self) -> Iterator[Connection]:
        """Yield each connection outside the default zone.

        One that a helper expected, such as FTP's data, is left out: its first packet was RELATED.
        """
        return filter(None, map(_connection, self._dump(socket.AF_UNSPEC)))

    def with_keys(self, keys: Iterable[bytes]) -> Iterator[Connection]:
        """Yield those that have not ended."""
        for key in keys:
            try:
                (_, _, body), _ = self._reader.request(_GET, NLM_F_ACK, key)
            except FileNotFoundError:
                continue
            if (found := _connection(body)) and found.key == key:
                yield found

    def ends(self, family: int) -> Iterator[tuple[bytes, bytes]]:
        """Yield the source and the destination of each connection, in any zone."""
        for body in self._dump(family):
            yield _ends(messages.attribute(body[HEADER_BYTES:], _ORIGINAL) or b"")

    def delete(self, key: bytes) -> None:
        with contextlib.suppress(FileNotFoundError):  # it has ended meanwhile
            list(self._writer.request(_DELETE, NLM_F_ACK, key))

    def ignore_window(self, key: bytes) -> None:
        """Let a TCP connection go on though its packets have bypassed the table for a while."""
        flags = b"".join(messages.pack(way, bytes([_BE_LIBERAL] * 2)) for way in _TCP_FLAGS)
        state = messages.pack(_PROTOCOL_STATE | _NESTED, messages.pack(_TCP | _NESTED, flags))
        with contextlib.suppress(FileNotFoundError):
            list(self._writer.request(_CONNECTION, NLM_F_ACK, key + state))

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _dump(self, family: int) -> Iterator[bytes]:
        replies = self._reader.request(_GET, NLM_F_DUMP, bytes([family, 0, 0, 0]))
        return (body for kind, _, body in replies if kind == _CONNECTION)


def find_pairs(family: int, pairs: Iterable[str]) -> list[str]:
    """Return those of `pairs` that some connection has. Each is "SOURCE DESTINATION".

    Either may be `ANY`. The table can be huge, and is never held in memory.
    """
    wanted = {
        tuple(None if end == ANY else socket.inet_pton(family, end) for end in pair.split()): pair
        for pair in pairs
    }
    found = []
    with contextlib.closing(Connections()) as connections:
        for source, destination in connections.ends(family):
            for ends in (source, destination), (source, None), (None, destination):
                if ends in wanted:
                    found.append(wanted.pop(ends))
    return found


def _connection(body: bytes) -> Connection | None:
    attributes = body[HEADER_BYTES:]
    zone = messages.attribute(attributes, _ZONE)
    if not zone or (status := number(attributes, _STATUS) or 0) & _EXPECTED:
        return None
    original = messages.attribute(attributes, _ORIGINAL) or b""
    key = body[:HEADER_BYTES] + messages.pack(_ORIGINAL | _NESTED, original)
    key += messages.pack(_ZONE, zone) + messages.pack(
        _ID, messages.attribute(attributes, _ID) or b""
    )
    forwarded = sent = _flow(original)
    if is_translated := bool(status & _TRANSLATED):
        reply = _flow(messages.attribute(attributes, _REPLY) or b"")
        forwarded = sent._replace(destination=reply.source, destination_port=reply.source_port)
    return Connection(key, int.from_bytes(zone, "big"), sent, forwarded, is_translated)


def _flow(header: bytes) -> Flow:
    source, destination = _ends(header)
    fields = messages.attribute(header, _PROTOCOL) or b""
    icmp = (5, 6) if len(source) == 4 else (8, 9)
    protocol, *rest = (number(fields, which) for which in (1, 2, 3, *icmp))
    return Flow(protocol or 0, source, destination, *rest)


def _ends(header: bytes) -> tuple[bytes, bytes]:
    """The two addresses are two attributes of one size, each with a header of four bytes."""
    addresses = messages.attribute(header, _ADDRESSES) or b""
    half = len(addresses) // 2
    return addresses[4:half], addresses[half + 4 :]
