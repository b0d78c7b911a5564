"""A port of the real stack, with the test playing its hypervisor."""

import contextlib
import functools

from scanner.netlink import namespace
from tests.neutron.frames import guest


class Vm:
    """A port, and the hypervisor's side of it."""

    def __init__(self, stack, port):
        self.stack, self.host = stack, stack.host
        self.id, self.mac = port["id"], port["mac_address"]
        addresses = [fixed["ip_address"] for fixed in port["fixed_ips"]]
        self.addresses = {6 if ":" in address else 4: address for address in addresses}
        self.address = self.addresses[4]
        self.network = port["network_id"]
        self.bridge = f"brq{self.network[:11]}"
        self.name = f"tap{self.id[:11]}" if stack.kind == "linuxbridge" else f"macvtap{self.id[:8]}"
        self.device = self.name if stack.kind == "linuxbridge" else self.mac  # the agent's name
        self._heard = 0
        self._netns = None

    @functools.cached_property
    def guest(self):
        """The guest's end of its tap."""
        return self._on_its_host(lambda: guest(self.host, self.name))

    def run_guest(self):
        """Give its tap a carrier, as a running guest does."""
        return self.stack.kind == "macvtap" or self.guest

    def move_to(self, other_host):
        """Its next tap is on that host, or with None on the stack's own."""
        self._close_guest()
        self.host = other_host.netns.host if other_host else self.stack.host
        self._netns = other_host and other_host.netns.path

    def unplug(self):
        self._close_guest()
        self.host.delete(self.name)

    def boot(self, ifindex=0):
        if self.stack.kind == "macvtap":
            self.host.add(self.name, "macvtap", ifindex, link=self.stack.lower, address=self.mac)
            return
        with contextlib.suppress(FileExistsError):
            self.host.add(self.bridge, "bridge")
        self._on_its_host(lambda: self.host.boot(self.name, self.bridge, ifindex))

    def rebuild(self, same_ifindex):
        ifindex = self.host.link(self.name).ifindex
        self.unplug()
        self.boot(ifindex if same_ifindex else 0)

    def update(self, **fields):
        self.stack.api("PUT", f"ports/{self.id}", {"port": fields})

    def status(self):
        return self.stack.status(self.id)

    def becomes(self, status):
        """Wait for it: the server tells Nova of a status before it commits it."""
        self.stack.until(lambda: self.status() == status)

    def is_up(self):
        return self.host.link(self.name).up

    def news(self):
        """Return what Nova has heard since the last call."""
        events = self.stack.nova.of(self.id)
        fresh, self._heard = events[self._heard :], len(events)
        return fresh

    def hears(self, count):
        self.stack.until(
            lambda: len(self.stack.nova.of(self.id)) >= self._heard + count, every=0.02
        )
        return self.news()

    def _on_its_host(self, action):
        return namespace.inside(self._netns, action) if self._netns else action()

    def _close_guest(self):
        if "guest" in vars(self):
            vars(self).pop("guest").close()
