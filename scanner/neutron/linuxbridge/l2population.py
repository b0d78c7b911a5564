"""Makes sure that this host has each VXLAN network's table, and that the others flood to it.

The server sees to both only when an up report finds one or two ACTIVE ports of the network on
this host. That holds for the stock loop, which sets all ports to BUILD and then reports one at
a time. Our reports overlap, so we ask for both outright, until we hear the server tell the hosts
to flood to us. It sends our table just before that.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from scanner.neutron.common.interfaces import Arguments, Details, Loop

FLOODING_MAC = "00:00:00:00:00:00"


class L2Population:
    def __init__(self, loop: Loop) -> None:
        self.joined: set[str] = set()  # the networks that need no asking
        self._loop = loop

    @property
    def is_on(self) -> bool:
        return bool(self._configuration.get("l2_population"))

    def needs_table(self, details: Details) -> bool:
        is_vxlan = details.get("network_type") == "vxlan"
        return is_vxlan and self.is_on and details["network_id"] not in self.joined

    def report_up_and_ask_for_table(
        self, context: object, device: str, agent: str, host: str
    ) -> None:
        report = self._loop.plugin_rpc.update_device_list
        answer = report(context, [device], [], agent, host, refresh_tunnels=True)
        if answer["failed_devices_up"]:
            raise RuntimeError("the server cannot set its port up; the server's log says why")

    def hear(self, rpc: str, arguments: Arguments) -> set[str]:
        """Take an RPC from the server. Return the networks that no longer flood to this host."""
        left: set[str] = set()
        if rpc == "add_fdb_entries":
            self.joined.update(self._with_our_flooding(arguments))
        elif rpc == "remove_fdb_entries":
            left.update(self._with_our_flooding(arguments))
            self.joined -= left
        return left

    def _with_our_flooding(self, arguments: Arguments) -> Iterator[str]:
        address = self._configuration.get("tunneling_ip")
        for network, table in (arguments.get("fdb_entries") or {}).items():
            if any(mac == FLOODING_MAC for mac, _ in table.get("ports", {}).get(address, ())):
                yield network

    @property
    def _configuration(self) -> Mapping[str, object]:
        return self._loop.agent_state["configurations"]
