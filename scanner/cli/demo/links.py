"""Makes and deletes links by name, for the demo, the tests and the benchmarks."""

from __future__ import annotations

import errno
import os
import struct
from typing import Any

from scanner.core.link import Link, name_to_bytes
from scanner.netlink.writer import Writer

_TUN = "/dev/net/tun"
_TUNSETIFF, _TUNSETPERSIST, _TUNSETIFINDEX = 0x400454CA, 0x400454CB, 0x400454DA
_IFF_TAP, _IFF_NO_PI = 0x0002, 0x1000


class LinkMaker:
    """Plays the hypervisor in the calling thread's namespace, a throwaway one."""

    def __init__(self) -> None:
        self.writer = Writer()
        self.real_taps = os.access(_TUN, os.R_OK | os.W_OK)

    def add_tap(self, name: str, ifindex: int = 0) -> Link:
        """Make a tap, or a veth of that name for a user who may not make taps."""
        if not self.real_taps:
            return self.add(name, "veth", ifindex)
        os.close(self.open_tap(name, ifindex))
        return self.link(name)

    def open_tap(self, name: str, ifindex: int = 0) -> int:
        """Return the guest's end of a tap, making the tap if it is missing."""
        import fcntl  # not on every system that may ask for --help

        fd = os.open(_TUN, os.O_RDWR)
        try:
            if ifindex:
                fcntl.ioctl(fd, _TUNSETIFINDEX, struct.pack("I", ifindex))
            request = struct.pack("16sH22x", name_to_bytes(name), _IFF_TAP | _IFF_NO_PI)
            fcntl.ioctl(fd, _TUNSETIFF, request)
            fcntl.ioctl(fd, _TUNSETPERSIST, 1)
        except OSError:
            os.close(fd)
            raise
        return fd

    def add(self, name: str, kind: str, ifindex: int = 0, **attrs: Any) -> Link:
        self.writer.create(name, kind, ifindex, **attrs)
        return self.link(name)

    def link(self, name: str) -> Link:
        link = self.writer.find(name)
        if link is None:
            raise OSError(errno.ENODEV, f"no link is called {name!r}")
        return link

    def set(self, name: str, **attrs: Any) -> None:
        self.writer.set(self.link(name).ifindex, **attrs)

    def attach(self, name: str, bridge: str | None) -> None:
        self.set(name, master=0 if bridge is None else self.link(bridge).ifindex)

    def delete(self, name: str) -> None:
        self.writer.delete(self.link(name).ifindex)

    def rebuild(self, name: str, same_ifindex: bool = False) -> Link:
        old = self.link(name)
        self.writer.delete(old.ifindex)
        return self.add_tap(name, old.ifindex if same_ifindex else 0)

    def close(self) -> None:
        self.writer.close()
