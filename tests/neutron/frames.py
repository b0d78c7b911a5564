"""Real ARP frames from one guest to another on the same bridge."""

import select
import socket


def arp_request(mac, address, target="10.0.255.254"):
    sender = bytes.fromhex(mac.replace(":", ""))
    addresses = sender + socket.inet_aton(address) + bytes(6) + socket.inet_aton(target)
    return b"\xff" * 6 + sender + bytes.fromhex("0806 0001 0800 0604 0001") + addresses


def guest(host, tap):
    """Return the guest's end of a tap."""
    end = open(host.open_tap(tap), "r+b", buffering=0)  # noqa: SIM115
    host.writer.find(tap)  # which has the kernel tell its bridge of the carrier now, and not soon
    return end


class Wire:
    def __init__(self, sender, listener):
        self._sender, self._listener = sender, listener

    def passed(self, *frames):
        """Send `frames`, and return those that arrive."""
        heard = self.heard(*frames)
        return [frame for frame in frames if frame in heard]

    def heard(self, *frames):
        """Send `frames`, and return all that has arrived. A bridge forwards within the write."""
        for frame in frames:
            self._sender.write(frame)
        heard = []
        while select.select([self._listener], [], [], 0)[0]:
            heard.append(self._listener.read(2048))
        return heard
