"""Throwaway namespaces. Nothing here touches the machine's own links or mounts."""

import contextlib
import ctypes
import os
import threading
from pathlib import Path

from pyroute2 import IPRoute

from scanner.cli.demo.links import LinkMaker
from scanner.netlink import namespace
from scanner.netlink.writer import Writer

MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000


def mount(source, target, kind="none", flags=0, options=""):
    names = map(os.fsencode, (source, target, kind))
    namespace.libc("mount", *names, ctypes.c_ulong(flags), options.encode())


def overlay(source, target, scratch):
    """Show `source` at `target`, with every change going to the new folder `scratch`."""
    for name in ("changes", "work"):
        (scratch / name).mkdir(parents=True)
    layers = f"lowerdir={source},upperdir={scratch}/changes,workdir={scratch}/work"
    mount("overlay", target, "overlay", options=layers)


def unmount(target):
    namespace.libc("umount2", os.fsencode(target), 2)


def isolate():
    """Give the process a network and mounts of its own, for good."""
    namespace.unshare(namespace.CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    mount("none", "/run", "tmpfs")
    os.mkdir("/run/netns")
    Host().close()


class SharedWriter(Writer):
    """For tests whose hooks change links from the thread under test."""

    def __init__(self):
        super().__init__()
        self._lock = threading.RLock()

    def _ask(self, *args, **fields):
        with self._lock:
            return super()._ask(*args, **fields)


class Host(LinkMaker):
    """A new namespace, which the calling thread and its later children are in."""

    def __init__(self):
        namespace.unshare()
        super().__init__()
        self.writer.close()
        self.writer = SharedWriter()
        self.set("lo", up=True)

    def mount_sysfs(self):
        mount("none", "/sys", "sysfs")

    def kernel(self, prefix="tap"):
        """Return name -> ifindex, as pyroute2's own decoder reads it."""
        with IPRoute() as ipr:
            links = {link.get_attr("IFLA_IFNAME"): link["index"] for link in ipr.get_links()}
        return {name: index for name, index in links.items() if name.startswith(prefix)}

    def boot(self, name, bridge, ifindex=0):
        """Make a tap as libvirt does."""
        self.add_tap(name, ifindex)
        self.attach(name, bridge)
        self.set(name, up=True)
        return self.link(name)

    def flood(self, name, changes=300):
        ifindex = self.link(name).ifindex
        for count in range(changes):
            self.writer.set(ifindex, mtu=1400 + count % 2)

    def move(self, name, netns):
        with open(f"/run/netns/{netns}") as file:
            self.set(name, net_ns_fd=file.fileno())

    def delete_all(self, names):
        """Delete in one call, which is a hundred times quicker."""
        for name in names:
            self.set(name, group=77)
        self.writer.delete(group=77)


class Neighbour:
    """A second namespace, with a name."""

    def __init__(self, name):
        self.name, self.path = name, Path("/run/netns", name)
        self.path.touch()
        with open(namespace.OWN) as home:
            self.host = Host()
            mount(namespace.OWN, self.path, flags=MS_BIND)
            namespace.libc("setns", home.fileno(), namespace.CLONE_NEWNET)

    def add_tap(self, name):
        return namespace.inside(self.path, lambda: self.host.add_tap(name))

    def send_home(self, name):
        with open(namespace.OWN) as home:
            self.host.set(name, net_ns_fd=home.fileno())

    def close(self):
        self.host.close()
        with contextlib.suppress(OSError):
            unmount(self.path)
            self.path.unlink()
