"""What nftables tells of the packets that are marked for tracing. It needs root.

`nft monitor trace` has no JSON for these, and its text mixes them with other programs' comments.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from typing import NamedTuple

from scanner.core.link import Link
from scanner.netlink import messages
from scanner.netlink.channel import DATAGRAM_BYTES, Channel, open_socket
from scanner.netlink.messages import NLM_F_ACK, NLM_F_DUMP, attributes_by_tag

# From <linux/netfilter/nfnetlink.h> and <linux/netfilter/nf_tables.h>.
_NETFILTER, _TRACE_GROUP, _SO_RCVBUFFORCE = 12, 9, 33
_SOL_NETLINK, _JOIN, _LEAVE = 270, 1, 2
_HEADER_BYTES = 4  # the family comes first
_RULE, _GET_RULES, _GENERATION, _GET_GENERATION, _TRACE = 0xA06, 0xA07, 0xA0F, 0xA10, 0xA11
_TABLE, _CHAIN, _HANDLE, _VERDICT, _ID = 1, 2, 3, 5, 6
_ETHERNET, _NETWORK, _TRANSPORT, _OUT, _POLICY = 7, 8, 9, 12, 16
_CODE = _GENERATION_ID = 1
_FAMILIES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}
_VERDICTS = {0: "drop", 1: "accept", 2: "stolen", 3: "queue", -3: "jump", -4: "goto", -5: "return"}

_BUFFER = 8 << 20
_MOST_AT_ONCE = 20000  # events; about what the buffer holds


class Place(NamedTuple):
    """A rule, or without a handle a chain's policy or its end."""

    family: str
    table: str
    chain: str
    handle: int | None


class Headers(NamedTuple):
    ethernet: bytes
    network: bytes
    transport: bytes
    goes_to: int  # an ifindex, or 0


class Event(NamedTuple):
    """A packet has matched a rule, or has come to the end of a chain."""

    id: int  # a copy has another, and a later packet may have the same
    place: Place
    verdict: str
    is_policy: bool
    headers: Headers | None  # only the first event in each base chain has them


class Batch(NamedTuple):
    events: list[Event]
    has_lost_some: bool  # after these
    is_all: bool  # that waited


class Traces:
    """It hears of every traced packet in the namespace, whoever has marked it."""

    def __init__(self) -> None:
        self._socket = open_socket(None, _NETFILTER)
        self._requests = Channel(None, _NETFILTER)
        with contextlib.suppress(PermissionError):  # in a user namespace
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER)
        self._socket.setblocking(False)
        try:
            self._socket.bind((0, 1 << (_TRACE_GROUP - 1)))
        except OSError:
            self.close()
            raise

    def read(self) -> Batch:
        """After an overflow it stops listening until the queue is empty, so the gap comes last."""
        events: list[Event] = []
        has_overflowed = False
        while has_overflowed or len(events) < _MOST_AT_ONCE:
            try:
                datagram = self._socket.recv(DATAGRAM_BYTES)
            except BlockingIOError:
                if has_overflowed:
                    self._socket.setsockopt(_SOL_NETLINK, _JOIN, _TRACE_GROUP)
                return Batch(events, has_overflowed, is_all=True)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                has_overflowed = True
                self._socket.setsockopt(_SOL_NETLINK, _LEAVE, _TRACE_GROUP)
            else:
                parts = messages.split(datagram)
                events += [_event(body) for kind, _, _, body in parts if kind == _TRACE]
        return Batch(events, has_lost_some=False, is_all=False)

    def handles(self, place: Place) -> list[int]:
        """Return those of the rules in its chain, in their order."""
        family = next((number for number, name in _FAMILIES.items() if name == place.family), 0)
        names = (_TABLE, place.table), (_CHAIN, place.chain)
        request = bytes([family, 0, 0, 0])
        request += b"".join(messages.pack(tag, os.fsencode(name) + b"\0") for tag, name in names)
        replies = self._requests.request(_GET_RULES, NLM_F_DUMP, request)
        rules = [body[_HEADER_BYTES:] for kind, _, body in replies if kind == _RULE]
        return [_number(attributes_by_tag(rule), _HANDLE) for rule in rules]

    def generation(self) -> int:
        """Return a number that changes whenever any table does."""
        replies = list(self._requests.request(_GET_GENERATION, NLM_F_ACK, bytes(_HEADER_BYTES)))
        found = (body[_HEADER_BYTES:] for kind, _, body in replies if kind == _GENERATION)
        return _number(attributes_by_tag(next(found, b"")), _GENERATION_ID)

    def close(self) -> None:
        self._socket.close()
        self._requests.close()


def links() -> dict[int, Link]:
    """Return all links, by the ifindex with which events name them."""
    with contextlib.closing(Channel(None)) as channel:
        replies = channel.request(messages.RTM_GETLINK, NLM_F_DUMP, messages.DUMP_REQUEST)
        updates = [messages.read_link(kind, body, None) for kind, _, body in replies]
    return {ifindex: link for ifindex, link in filter(None, updates) if link}


def _event(body: bytes) -> Event:
    fields = attributes_by_tag(body[_HEADER_BYTES:])
    raw = fields.get(_POLICY) or attributes_by_tag(fields.get(_VERDICT, b"")).get(_CODE, b"\xff")
    code = int.from_bytes(raw, "big", signed=True)
    verdict = _VERDICTS.get(code if code < 0 else code & 0xFF, "continue")  # the rest is a reason
    table, chain = os.fsdecode(fields[_TABLE][:-1]), os.fsdecode(fields.get(_CHAIN, b"")[:-1])
    place = Place(_FAMILIES.get(body[0], ""), table, chain, _number(fields, _HANDLE) or None)
    headers = None
    if _ETHERNET in fields or _NETWORK in fields:
        ethernet, network = fields.get(_ETHERNET, b""), fields.get(_NETWORK, b"")
        headers = Headers(ethernet, network, fields.get(_TRANSPORT, b""), _number(fields, _OUT))
    return Event(_number(fields, _ID), place, verdict, _POLICY in fields, headers)


def _number(fields: dict[int, bytes], wanted: int) -> int:
    return int.from_bytes(fields.get(wanted, b""), "big")
