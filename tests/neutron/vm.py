"""A port of the real stack, with the test playing its hypervisor."""

import contextlib


class Vm:
    """A port, and the hypervisor's side of it."""

    def __init__(self, stack, port):
        self.stack, self.host = stack, stack.host
        self.id, self.mac = port["id"], port["mac_address"]
        self.address = port["fixed_ips"][0]["ip_address"]
        self.bridge = f"brq{port['network_id'][:11]}"
        self.name = f"tap{self.id[:11]}" if stack.kind == "linuxbridge" else f"macvtap{self.id[:8]}"
        self.device = self.name if stack.kind == "linuxbridge" else self.mac  # the agent's name
        self._heard = 0

    def boot(self, ifindex=0):
        if self.stack.kind == "macvtap":
            self.host.add(self.name, "macvtap", ifindex, link=self.stack.lower, address=self.mac)
            return
        with contextlib.suppress(FileExistsError):
            self.host.add(self.bridge, "bridge")
        self.host.boot(self.name, self.bridge, ifindex)

    def rebuild(self, same_ifindex):
        ifindex = self.host.link(self.name).ifindex
        self.host.delete(self.name)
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
