"""The ends of a VLAN, and what passes between them.

Frames cross two kernels, so a lack of one proves nothing by itself. Each goes between two ARP
requests, and it was dropped only if both of those arrive.
"""

import ipaddress
import itertools
import os
import select
import socket
import struct
import time

from tests.neutron.flows import Flow
from tests.neutron.frames import arp_request
from tests.uml.inside import INSIDE

PATIENCE = 300
_UNUSED_ADDRESSES = map(str, map(ipaddress.ip_address, itertools.count(0x0A800000)))


class End:
    """A station that writes and reads whole frames on `wire`, with `tag` if it has one."""

    def __init__(self, wire, mac, address, tag=None):
        self.wire, self.mac, self.address = wire, mac, address
        self.addresses = {4: address}
        self._tag = struct.pack("!HH", 0x8100, tag) if tag else b""

    def on_the_wire(self, frame):
        return frame[:12] + self._tag + frame[12:]

    def send(self, frame):
        os.write(self.wire.fileno(), self.on_the_wire(frame))

    def marker(self):
        """Return a frame that no rule drops, and that was never sent before."""
        return arp_request(self.mac, self.address, next(_UNUSED_ADDRESSES))


def _listen(frames, sender, receiver):
    """Send `frames` until ARP passes. Return what came before the two requests, and between."""
    end, heard, attempts = time.monotonic() + PATIENCE, [], {}
    while time.monotonic() < end:
        first, last = sender.marker(), sender.marker()
        for frame in (first, *frames, last):
            sender.send(frame)
        attempts[receiver.on_the_wire(last)] = receiver.on_the_wire(first)
        while select.select([receiver.wire], [], [], 1)[0]:
            frame = os.read(receiver.wire.fileno(), 2048)
            if attempts.get(frame) in heard:
                start = heard.index(attempts[frame])
                return heard[:start], heard[start + 1 :]
            heard.append(frame)
    raise AssertionError(f"No ARP passes from {sender.address} to {receiver.address}")


def heard_with(frame, sender, receiver):
    """Return what is on the receiver's wire when `frame` is sent."""
    return _listen([frame], sender, receiver)[1]


def arrives(frame, sender, receiver):
    return receiver.on_the_wire(frame) in heard_with(frame, sender, receiver)


def can_open(client, server, protocol="tcp"):
    """Tell whether a new flow's first packet arrives, and then its answer."""
    flow, syn, ack = Flow(client, server, protocol), 0x02, 0x10
    return arrives(flow._frame(client, server, syn), client, server) and arrives(
        flow._frame(server, client, syn | ack), server, client
    )


def can_spoof(sender, receiver):
    """Tell whether ARP passes with another's address, or from another's MAC."""
    lies = (sender.mac, "10.0.255.1"), ("02:00:00:00:00:99", sender.address)
    return any(arrives(arp_request(*lie), sender, receiver) for lie in lies)


def finds_the_host(guest, witness):
    """Tell whether the compute host answers a guest's ARP for its address."""
    _listen([arp_request(guest.mac, guest.address, INSIDE)], guest, witness)
    earlier, _ = _listen([], witness, guest)
    return any(frame[28:32] == socket.inet_aton(INSIDE) for frame in earlier)
