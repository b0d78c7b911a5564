"""Reads the host's settings, and listens to its firewall. It changes nothing."""

from __future__ import annotations

import io
import secrets
import socket
import struct

from scanner.netlink import netfilter
from scanner.netlink.queries import Queries
from scanner.netlink.routing import Routing
from scanner.neutron.common import root

_CREDENTIALS = struct.Struct("=iii")  # pid, uid, gid


class Kernel:
    """All that needs no privilege, or needs it only once. The tests' model takes its place."""

    def __init__(self) -> None:
        self.routing = Routing()
        self.queries = Queries()

    def number(self, path: str) -> int | None:
        """Return what a file under /proc or /sys holds, or None if there is none."""
        try:
            with io.FileIO(path) as file:  # a look reads thousands, and `Path` takes twice as long
                return int(file.read(64))
        except OSError:
            return None

    def listen(self) -> netfilter.Notices:
        """Have root open the socket for us. SELinux allows passing it only over a stream."""
        with socket.socket(socket.AF_UNIX) as listener:
            name = f"l2-scanner-{secrets.token_hex(16)}"
            listener.bind(f"\0{name}")
            listener.listen()
            listener.settimeout(5)
            root.call(pass_notices, name)
            with listener.accept()[0] as sender:
                peer = sender.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(peer)[1]:
                    raise PermissionError("another user than root has answered")
                return netfilter.Notices(socket.recv_fds(sender, 1, 1)[1][0])


def pass_notices(name: str) -> None:
    """Runs as root."""
    with socket.socket(socket.AF_UNIX) as agent:
        agent.connect(f"\0{name}")
        notices = netfilter.listen()
        socket.send_fds(agent, [b"\0"], [notices.fileno()])
