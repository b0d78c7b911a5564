"""Compares each network's bridge, uplink and taps with what the agent has made of them."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from scanner.core.link import Link
from scanner.core.retry import Clock
from scanner.core.text import listing
from scanner.devices import LoopScanner
from scanner.neutron.pipeline.backlog import Step
from scanner.neutron.pipeline.steps import Details, Port, StepError
from scanner.neutron.repair.damage import Damage

# A bridge that is being deleted lets go of its taps first.
_TAKEN_OFF_AFTER = 1.0


class Network(NamedTuple):
    details: Details  # of the port that was fetched last
    devices: list[Any]
    bridge: str
    is_own_bridge: bool  # and not one of `bridge_mappings`
    uplink: str | None
    parent: str | None  # the host's own link, on which the uplink depends

    @property
    def is_vxlan(self) -> bool:
        return bool(self.details["network_type"] == "vxlan")


class Bridges:
    def __init__(self, manager: Any, clock: Clock) -> None:
        self.scanner = LoopScanner(None, "name", manager.scanner_netns)
        self.emptied: set[str] = set()  # VXLAN devices that have lost their forwarding entries
        self._manager = manager
        self._clock = clock
        self._links: Mapping[str, Link] = {}
        self._by_index: dict[Any, Link] = {}
        self._seen_on: dict[str, Link] = {}  # each link's bridge, until a person takes it off
        self._off_since: dict[str, float] = {}
        self._note(set(), set())

    def read(self) -> bool:
        """Take in the link changes, and tell whether there were any."""
        if changes := self.scanner.scan_changes():
            gone = changes.removed | changes.replugged
            self._note(gone, {name for name, link in changes.links.items() if not link.up})
        for name, since in list(self._off_since.items()):
            if self._clock() >= since + _TAKEN_OFF_AFTER:
                del self._off_since[name]
                if name in self._seen_on and not self._is_orphan(name):
                    del self._seen_on[name]
        return bool(changes)

    def due_times(self) -> list[float]:
        return [since + _TAKEN_OFF_AFTER for since in self._off_since.values()]

    def networks(self, ports: Mapping[Any, Port]) -> list[Network]:
        devices = collections.defaultdict(list)
        for device, port in ports.items():
            devices[port.details["network_id"]].append(device)
        return [self._network(ports[names[-1]].details, names) for names in devices.values()]

    def find_damage(self, network: Network) -> Damage | None:
        # Only whoever made those can bring them back.
        waits_for = {network.parent, None if network.is_own_bridge else network.bridge}
        if missing := [name for name in waits_for if name and name not in self._links]:
            return Damage(missing[0], f"{listing(missing)} is gone", Step.MEND, [])
        what = "; ".join(self._faults(network))
        return Damage(network.bridge, what, Step.MEND, network.devices) if what else None

    def mend(self, network: Network) -> None:
        """Do what wiring a port does for its network, and what that leaves out."""
        from neutron.agent.linux import bridge_lib, ip_lib

        manager, details = self._manager, network.details
        bridge = bridge_lib.BridgeDevice(network.bridge)
        is_new = network.bridge not in self._links
        if details["network_type"] == "local":
            manager.ensure_local_bridge(details["network_id"], network.bridge)
        else:
            fields = "network_id", "network_type", "physical_network", "segmentation_id", "mtu"
            manager.ensure_physical_in_bridge(*map(details.get, fields))
        self.read()
        if is_new and not (network.parent and network.uplink == network.parent):
            bridge.disable_ipv6()  # as Nova does, or its guests reach the host
        if self._is_uplink_down(network):
            ip_lib.IPDevice(network.uplink).link.set_up()
        for device in self.orphans(network):
            bridge.addif(device)
        self.read()
        for name, mtu in self._wrong_mtus(network):
            ip_lib.IPDevice(name).link.set_mtu(mtu)
        self.read()
        if left := list(self._faults(network)):
            raise StepError(f"after a repair, {'; '.join(left)}")

    def orphans(self, network: Network) -> list[Any]:
        """Return the taps that we saw on the network's bridge, and that lost it as it went."""
        lost = filter(self._is_orphan, network.devices)
        return [device for device in lost if self._seen_on[device].name == network.bridge]

    def _note(self, gone: set[str], down: set[str]) -> None:
        for name in gone | down:
            if (old := self._links.get(name)) and old.kind == "vxlan" and old.up:
                self.emptied.add(name)
        for name in gone:
            self._seen_on.pop(name, None)
        self._links = self.scanner.links_now()
        self._by_index = {link.ifindex: link for link in self._links.values()}
        for name, link in self._links.items():
            if link.master in self._by_index:
                self._seen_on[name] = self._by_index[link.master]
                self._off_since.pop(name, None)
            elif name in self._seen_on and not self._is_orphan(name):
                self._off_since.setdefault(name, self._clock())

    def _is_orphan(self, name: str) -> bool:
        link, bridge = self._links.get(name), self._seen_on.get(name)
        return bool(link and bridge and not link.master and bridge.ifindex not in self._by_index)

    def _network(self, details: Details, devices: list[Any]) -> Network:
        manager, kind = self._manager, details["network_type"]
        mapped = manager.bridge_mappings.get(details["physical_network"])
        uplink = parent = None
        if kind == "vxlan":
            uplink = manager.get_vxlan_device_name(details["segmentation_id"])
            parent = manager.local_int
        elif kind != "local" and not mapped:
            uplink = parent = manager.interface_mappings[details["physical_network"]]
            if kind == "vlan":
                uplink = manager.get_subinterface_name(parent, details["segmentation_id"])
        bridge = mapped or manager.get_bridge_name(details["network_id"])
        return Network(details, devices, bridge, not mapped, uplink, parent)

    def _faults(self, network: Network) -> Iterator[str]:
        bridge = self._links.get(network.bridge)
        if bridge is None or (network.is_own_bridge and not bridge.up):
            yield f"{network.bridge} is {'down' if bridge else 'gone'}"
        if network.uplink and network.uplink not in self._links:
            yield f"{network.uplink} is gone"
        elif network.uplink and bridge and self._links[network.uplink].master != bridge.ifindex:
            yield f"{network.uplink} is off its bridge"
        if self._is_uplink_down(network):
            yield f"{network.uplink} is down"
        for name, mtu in self._wrong_mtus(network):
            yield f"{name} has MTU {self._links[name].mtu} and not {mtu}"
        if orphans := self.orphans(network):
            yield f"[{listing(orphans)}] lost their bridge"

    def _is_uplink_down(self, network: Network) -> bool:
        """The host's own link is never set up: a person may have set it down."""
        uplink, parent = (
            self._links.get(network.uplink or ""),
            self._links.get(network.parent or ""),
        )
        return bool(uplink and parent and parent.up and not uplink.up)

    def _wrong_mtus(self, network: Network) -> Iterator[tuple[str, int]]:
        mtu, uplink = network.details.get("mtu"), self._links.get(network.uplink or "")
        if not mtu or not network.is_own_bridge:
            return
        if uplink and not network.is_vxlan:  # that link is the host's, and so may the bridge be
            mtu = min(mtu, uplink.mtu)
        for link in (uplink if network.is_vxlan else None, self._links.get(network.bridge)):
            if link and link.mtu != mtu:
                yield link.name, mtu
