"""Real TCP, UDP and ICMP packets between guests, written to their taps and read from them."""

import ipaddress
import itertools
import select
import struct

from tests.neutron.frames import arp_request

_NUMBERS = itertools.count(20000)
_SYN, _ACK = 0x02, 0x10
SERVICES = {"tcp": 22, "udp": 53, "icmp": None}


def checksum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data)) % 0xFFFF
    return struct.pack("!H", 0xFFFF - total if total else 0xFFFF)


def send(frame, sender, receiver):
    """Tell whether `frame` arrives. An ARP request follows it, to show when it would have."""
    marker = arp_request(sender.mac, sender.address, receiver.address)
    heard = []
    while select.select([receiver.guest], [], [], 0)[0]:
        receiver.guest.read(2048)
    try:
        sender.guest.write(frame)
        sender.guest.write(marker)
    except OSError:  # its tap is down
        return False
    while marker not in heard and select.select([receiver.guest], [], [], 0.2)[0]:
        heard.append(receiver.guest.read(2048)[: max(len(frame), len(marker))])
    return frame in heard


def are_joined(one, other):
    """Tell whether ARP passes both ways. It also teaches the bridges where each is."""
    ways = (one, other), (other, one)
    return all([send(arp_request(a.mac, a.address), a, b) for a, b in ways])  # noqa: C419


class Flow:
    """A connection from `client` to SSH, DNS or ping on `server`."""

    def __init__(self, client, server, protocol="tcp", version=4):
        self.client, self.server, self.protocol, self.version = client, server, protocol, version
        self.number = next(_NUMBERS)
        self.answered = 0  # bytes from the server, for TCP's sequence

    def open(self):
        """Tell whether it could be opened."""
        return (
            send(self._frame(self.client, self.server, _SYN), self.client, self.server)
            and send(self._frame(self.server, self.client, _SYN | _ACK), self.server, self.client)
            and self.passes()
        )

    def passes(self):
        return send(self._frame(self.client, self.server, _ACK), self.client, self.server)

    def passes_back(self):
        return send(self._frame(self.server, self.client, _ACK), self.server, self.client)

    def is_in(self, table):
        return f"sport={self.number} " in table or f" id={self.number} " in table

    def _frame(self, sender, receiver, flags):
        is_request = sender is self.client
        ports = (self.number, SERVICES[self.protocol])[:: 1 if is_request else -1]
        if self.protocol == "tcp":
            sequence, acknowledged = int(not flags & _SYN), int(flags != _SYN)
            sequence += 0 if is_request else self.answered
            fields = *ports, sequence, acknowledged, 5 << 4, flags, 65535
            number, payload, at = 6, struct.pack("!HHIIBBH4x", *fields), 16
        elif self.protocol == "udp":
            number, payload, at = 17, struct.pack("!HHH2x", *ports, 8), 6
        else:
            kind = {4: (0, 8), 6: (129, 128)}[self.version][is_request]
            number = {4: 1, 6: 58}[self.version]
            payload, at = struct.pack("!B3xHH", kind, self.number, 1), 2
        ends = [vm.addresses[self.version] for vm in (sender, receiver)]
        addresses = b"".join(ipaddress.ip_address(address).packed for address in ends)
        covered = b"" if number == 1 else addresses + struct.pack("!HH", number, len(payload))
        payload = payload[:at] + checksum(covered + payload) + payload[at + 2 :]
        if self.version == 4:
            head = struct.pack("!BxH4xBB", 0x45, 20 + len(payload), 64, number)
            head = b"\x08\x00" + head + checksum(head + addresses)
        else:
            head = b"\x86\xdd" + struct.pack("!IHBB", 6 << 28, len(payload), number, 64)
        macs = bytes.fromhex((receiver.mac + sender.mac).replace(":", ""))
        return macs + head + addresses + payload
