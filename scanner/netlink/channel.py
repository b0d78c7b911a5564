"""A socket for requests to the kernel and their replies."""

from __future__ import annotations

import _socket
import contextlib
import errno
import os
from collections.abc import Iterator

from scanner.netlink import messages
from scanner.netlink.messages import NLMSG_DONE, NLMSG_ERROR
from scanner.netlink.namespace import OWN, Netns, inside

# A link with all the alternative names that the kernel allows still fits.
DATAGRAM_BYTES = 96 * 1024
_SOL_NETLINK, _CAP_ACK, _EXT_ACK = 270, 10, 11
_SO_NETNS_COOKIE = 71


def open_socket(netns: Netns, protocol: int = 0) -> _socket.socket:
    """Return a socket, by default for routing. It stays in `netns`, whichever thread uses it."""
    # Eventlet leaves _socket alone, so this is the same socket with or without it.
    return inside(netns, lambda: _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, protocol))


def drain(sock: _socket.socket) -> tuple[list[tuple[int, bytes]], bool]:
    """Return the type and body of each message that waits, and whether any were lost."""
    received: list[tuple[int, bytes]] = []
    has_overflowed = False
    while True:
        try:
            datagram = sock.recv(DATAGRAM_BYTES)
        except BlockingIOError:
            return received, has_overflowed
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            has_overflowed = True
        else:
            received += [(kind, body) for kind, _, _, body in messages.split(datagram)]


def ifindex_space(netns: Netns) -> str:
    """Name the boot and the namespace, outside of which an ifindex means nothing."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        boot = file.read().strip()
    with contextlib.closing(open_socket(netns)) as sock:
        try:
            # Unlike the inode number, the cookie is never used again. Linux 5.14.
            return f"{boot}/{sock.getsockopt(_socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8).hex()}"
        except OSError:
            return f"{boot}/inode-{inside(netns, lambda: os.stat(OWN).st_ino)}"


class Channel:
    """Asks the kernel, one request at a time."""

    def __init__(self, netns: Netns, protocol: int = 0) -> None:
        self.socket = open_socket(netns, protocol)
        self.socket.setblocking(True)  # the kernel answers within the call
        self._seq = 0
        with contextlib.suppress(OSError):  # errors in words need Linux 4.12
            self.socket.setsockopt(_SOL_NETLINK, _CAP_ACK, 1)
            self.socket.setsockopt(_SOL_NETLINK, _EXT_ACK, 1)

    def request(self, kind: int, flags: int, body: bytes) -> Iterator[tuple[int, int, bytes]]:
        """Yield each reply's type, flags and body; `flags` ask for an ack or a dump."""
        self._seq = self._seq % 0xFFFFFFFF + 1
        self.socket.send(messages.frame(kind, flags, self._seq, body))
        while True:
            for reply, reply_flags, seq, data in messages.split(self.socket.recv(DATAGRAM_BYTES)):
                if seq != self._seq:  # left over from a request that was interrupted
                    continue
                yield reply, reply_flags, data
                if reply in (NLMSG_DONE, NLMSG_ERROR):
                    messages.check_status(reply_flags, data)
                    return

    def discard_replies(self) -> None:
        """Throw away the rest of a dump, which would block the next one."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self.socket.recv(DATAGRAM_BYTES, _socket.MSG_DONTWAIT)

    def close(self) -> None:
        self.socket.close()
