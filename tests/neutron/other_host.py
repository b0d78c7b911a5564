"""A second compute host with the stock linuxbridge agent, on the stack's VXLAN underlay."""

import contextlib

from tests.functional.host import Neighbour
from tests.neutron.stack import LOCAL_IP

NAME, ADDRESS = "other", "198.51.100.2"
INSIDE = "ip", "netns", "exec", NAME


class OtherHost(contextlib.ExitStack):
    def __init__(self, stack, extensions=()):
        super().__init__()
        self.stack = stack
        self.netns = self.enter_context(contextlib.closing(Neighbour(NAME)))
        stack.host.add("uplink", "macvlan", link=stack.host.link("veth0").ifindex)
        stack.host.move("uplink", NAME)
        self.callback(self.netns.host.delete, "uplink")  # its namespace may outlive it for a while
        stack.run(*INSIDE, "ip", "address", "add", f"{ADDRESS}/24", "dev", "uplink")
        self.netns.host.set("uplink", up=True)
        settings = (
            f"[DEFAULT]\nhost = {NAME}\ntransport_url = rabbit://guest:guest@{LOCAL_IP}/\n"
            f"[vxlan]\nlocal_ip = {ADDRESS}\n"
        )
        stack.spawn(NAME, *INSIDE, *stack.agent_command(extensions=extensions, settings=settings))
        self.callback(stack.forget_agents, NAME)
        self.callback(stack.stop, NAME)
        stack.until(lambda: stack.heartbeat(NAME))

    def boot(self, network, **fields):
        """Return an ACTIVE port on this host."""
        vm = self.stack.port(**{**fields, "network_id": network, "binding:host_id": NAME})
        vm.move_to(self)
        vm.boot()
        vm.becomes("ACTIVE")
        return vm

    def forwarding(self, vni):
        return self.stack.forwarding(vni, *INSIDE)

    def floods_to_us(self, vni):
        return f"00:00:00:00:00:00 dst {LOCAL_IP} " in self.forwarding(vni)
