"""Whole frames, as a guest would send them."""

import ipaddress
import struct

from tests.neutron.flows import checksum

BROADCAST = "ff:ff:ff:ff:ff:ff"
SYN, ACK = 0x02, 0x10


def packed(address):
    return ipaddress.ip_address(address).packed


def ethernet(source, destination, kind, payload):
    return (
        bytes.fromhex((destination + source).replace(":", "")) + kind.to_bytes(2, "big") + payload
    )


def arp(mac, address, target, answer_to=None):
    sender = bytes.fromhex(mac.replace(":", "")) + packed(address)
    head = bytes.fromhex("0001 0800 0604 00") + bytes([2 if answer_to else 1])
    return ethernet(mac, answer_to or BROADCAST, 0x806, head + sender + bytes(6) + packed(target))


def ip(macs, addresses, number, payload, checksum_at=None, fragment=0):
    """`macs` and `addresses` are each a source and a destination."""
    ends = b"".join(map(packed, addresses))
    if (at := checksum_at) is not None:
        covered = b"" if number == 1 else ends + struct.pack("!HH", number, len(payload))
        payload = payload[:at] + checksum(covered + payload) + payload[at + 2 :]
    if len(ends) == 32:
        head = struct.pack("!IHBB", 6 << 28, len(payload), number, 255)
        return ethernet(*macs, 0x86DD, head + ends + payload)
    head = struct.pack("!BxHHHBB", 0x45, 20 + len(payload), 7, fragment, 64, number)
    return ethernet(*macs, 0x800, head + checksum(head + ends) + ends + payload)


def tcp(macs, addresses, ports, flags=SYN):
    fields = *ports, int(not flags & SYN), int(flags != SYN), 5 << 4, flags, 65535
    return ip(macs, addresses, 6, struct.pack("!HHIIBBH4x", *fields), 16)


def udp(macs, addresses, ports, data=b""):
    return ip(macs, addresses, 17, struct.pack("!HHH2x", *ports, 8 + len(data)) + data, 6)


def icmp(macs, addresses, kind, rest, **how):
    number = 58 if ":" in addresses[0] else 1
    return ip(macs, addresses, number, bytes([kind, 0, 0, 0]) + rest, 2, **how)


def ping(macs, addresses, number=1, data=b"", **how):
    kind = 128 if ":" in addresses[0] else 8
    return icmp(macs, addresses, kind, struct.pack("!HH", number, 1) + data, **how)


def dhcp_request(mac):
    return udp((mac, BROADCAST), ("0.0.0.0", "255.255.255.255"), (68, 67), bytes(240))


def neighbour_request(mac, address, target):
    tail = packed(target)[-3:]
    group = str(ipaddress.ip_address(packed("ff02::1:ff00:0")[:-3] + tail))
    macs = mac, f"33:33:ff:{tail.hex(':')}"
    return icmp(macs, (address, group), 135, bytes(4) + packed(target))


def neighbour_answer(macs, addresses):
    return icmp(macs, addresses, 136, b"\x60\0\0\0" + packed(addresses[0]))
