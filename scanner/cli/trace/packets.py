"""Reads a packet's ends and its kind from its headers, and nothing of its contents. No I/O."""

from __future__ import annotations

import functools
import ipaddress
import struct
from typing import NamedTuple

from scanner.netlink.traces import Headers

_IPV4, _ARP, _IPV6, _VLANS = 0x0800, 0x0806, 0x86DD, (0x8100, 0x88A8)
_HOP_BY_HOP, _FRAGMENT, _ICMPV6 = 0, 44, 58
_PROTOCOLS = {1: "icmp", 2: "igmp", 6: "tcp", 17: "udp", 33: "dccp", 47: "gre", 50: "esp"}
_PROTOCOLS |= {51: "ah", 58: "icmpv6", 112: "vrrp", 132: "sctp", 136: "udplite"}
WITH_PORTS = {6: "tcp", 17: "udp", 33: "dccp", 132: "sctp", 136: "udplite"}
_SYN, _ACK = 0x02, 0x10
_FIRST_UNPRIVILEGED, _FIRST_EPHEMERAL = 1024, 32768

DHCP_REQUEST, DHCP_ANSWER = "dhcp request", "dhcp answer"
ARP_REQUEST, ARP_ANSWER = "arp request", "arp answer"
NEIGHBOUR_REQUEST, NEIGHBOUR_ANSWER = "neighbour request", "neighbour answer"
ROUTER_REQUEST, LISTENER = "router request", "multicast listener"
_DHCP = {(4, 68, 67): DHCP_REQUEST, (4, 67, 68): DHCP_ANSWER}
_DHCP |= {(6, 546, 547): DHCP_REQUEST, (6, 547, 546): DHCP_ANSWER}
_ICMP = {
    "icmp": {0: "ping answer", 3: "icmp unreachable", 8: "ping", 11: "icmp time exceeded"},
    "icmpv6": {
        1: "icmpv6 unreachable",
        2: "icmpv6 too big",
        3: "icmpv6 time exceeded",
        128: "ping",
        129: "ping answer",
        **dict.fromkeys((130, 131, 132, 143), LISTENER),
        133: ROUTER_REQUEST,
        134: "router advertisement",
        135: NEIGHBOUR_REQUEST,
        136: NEIGHBOUR_ANSWER,
    },
}


class Packet(NamedTuple):
    protocol: str
    kind: str  # the protocol, or a plainer word such as "ping"
    source: str  # an IP address, or else a MAC
    destination: str
    source_port: int | None = None
    destination_port: int | None = None
    version: int | None = None  # of IP
    source_mac: str = ""
    is_multicast: bool = False
    is_fragment: bool = False
    may_be_split: bool = True
    length: int = 0
    tcp_flags: int = 0
    neighbour: bytes = b""  # the start of the address asked for; the kernel tells no more of it

    @property
    def opens_a_connection(self) -> bool:
        return self.tcp_flags & (_SYN | _ACK) == _SYN

    def source_end(self) -> str:
        return _end(self.source, self.source_port)

    def destination_end(self) -> str:
        return _end(self.destination, self.destination_port)


@functools.lru_cache(maxsize=16)  # each chain that a packet enters tells of its headers again
def read(headers: Headers) -> Packet:
    """A guest can send any bytes, so what is cut short is shown by its MACs."""
    ethernet, network = headers.ethernet, headers.network
    kind = int.from_bytes(ethernet[12:14], "big")
    if kind in _VLANS and len(ethernet) >= 18:  # the kernel has taken the tag out
        kind = int.from_bytes(ethernet[16:18], "big")
    version = network[0] >> 4 if network else None
    if not ethernet:  # it is routed
        kind = _IPV4 if version == 4 else _IPV6
    if kind == _ARP and len(network) >= 28:
        what = ARP_REQUEST if network[7] == 1 else ARP_ANSWER
        packet = Packet("arp", what, _address(network[14:18]), _address(network[24:28]))
    elif (kind, version) == (_IPV4, 4) and len(network) >= 20:
        length, fragment = struct.unpack_from("!H2xH", network, 2)
        packet = _ip(4, network[9], network[12:16], network[16:20], headers.transport)._replace(
            length=length, is_fragment=bool(fragment & 0x3FFF), may_be_split=not fragment & 0x4000
        )
    elif (kind, version) == (_IPV6, 6) and len(network) >= 40:
        # The kernel leaves out extension headers. A multicast listener's report has this one.
        number = _ICMPV6 if (network[6], network[24]) == (_HOP_BY_HOP, 0xFF) else network[6]
        packet = _ip(6, number, network[8:24], network[24:40], headers.transport)._replace(
            length=40 + int.from_bytes(network[4:6], "big"),
            is_fragment=number == _FRAGMENT,
            may_be_split=False,
        )
    else:
        name = f"ethertype {kind:#06x}" if kind >= 0x600 else "802.3"
        packet = Packet(name, name, ethernet[6:12].hex(":"), ethernet[:6].hex(":"))
    is_multicast = bool(ethernet and ethernet[0] & 1)
    return packet._replace(source_mac=ethernet[6:12].hex(":"), is_multicast=is_multicast)


def as_flow(packet: Packet, has_passed: bool) -> Packet:
    """Keep what its flow's packets share, which leaves out the port that a client picks."""
    source, destination = packet.source_port, packet.destination_port
    if source is not None and destination is not None:
        flags = packet.tcp_flags & (_SYN | _ACK)
        seems_an_answer = source < destination >= _FIRST_EPHEMERAL and not packet.opens_a_connection
        if has_passed and (flags == _SYN | _ACK or seems_an_answer):
            destination = None  # a dropped one keeps it, since a rule would have to name it
        elif source >= _FIRST_UNPRIVILEGED:
            source = None
    return Packet(*packet[:4], source, destination)


def in_words(flow: Packet) -> str:
    if flow.kind == ARP_REQUEST:
        return f"{flow.kind} from {flow.source} for {flow.destination}"
    if flow.kind != flow.protocol:
        return f"{flow.kind} {flow.source} > {flow.destination}"
    return f"{flow.kind} {flow.source_end()} > {flow.destination_end()}"


def _ip(version: int, number: int, source: bytes, destination: bytes, transport: bytes) -> Packet:
    protocol = _PROTOCOLS.get(number, f"protocol {number}")
    packet = Packet(protocol, protocol, _address(source), _address(destination), version=version)
    if number in WITH_PORTS and len(transport) >= 4:
        low, high = struct.unpack_from("!HH", transport)
        kind = _DHCP.get((version, low, high), protocol) if protocol == "udp" else protocol
        flags = transport[13] if protocol == "tcp" and len(transport) > 13 else 0
        return packet._replace(kind=kind, source_port=low, destination_port=high, tcp_flags=flags)
    if protocol in _ICMP and transport:
        kind = _ICMP[protocol].get(transport[0], f"{protocol} type {transport[0]}")
        is_about_one = kind in (NEIGHBOUR_REQUEST, NEIGHBOUR_ANSWER)
        return packet._replace(kind=kind, neighbour=transport[8:20] if is_about_one else b"")
    return packet


@functools.lru_cache(maxsize=256)
def _address(packed: bytes) -> str:
    return str(ipaddress.ip_address(packed))


def _end(address: str, port: int | None) -> str:
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
