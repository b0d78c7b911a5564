"""The forwarding and neighbour entries that l2population has sent for this host's networks.

A table from the server does not say which entries are stale: it leaves out the ports that are in
BUILD, it looks like any other message, and messages overtake each other. So an entry is only
*doubted* after a start or a reconnect. It is *dead* once the server has been asked about its port,
and no message has named it since it was doubted.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import ipaddress
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from typing import Any, NamedTuple

from scanner.netlink.queries import Entry
from scanner.neutron.common.interfaces import Arguments, BridgeManager, Loop, Segment
from scanner.neutron.linuxbridge.l2population import FLOODING_MAC


@dataclasses.dataclass
class NetworkEntries:
    told: dict[tuple[str, ...], Entry] = dataclasses.field(default_factory=dict)  # by `_place`
    doubted: set[Entry] = dataclasses.field(default_factory=set)
    dead: set[Entry] = dataclasses.field(default_factory=set)
    doubted_at: float | None = None  # None until the kernel's entries have been read once
    # The places that Neutron is writing now, on the threads of the server's messages.
    changing: collections.Counter[tuple[str, ...]] = dataclasses.field(
        default_factory=collections.Counter
    )

    def at_rest(self) -> set[Entry]:
        """Return the entries that the kernel must have by now."""
        return {entry for place, entry in self.told.copy().items() if place not in self.changing}

    def add(self, entry: Entry) -> None:
        self.told[_place(entry)] = entry
        self.doubted.discard(entry)
        self.dead.discard(entry)

    def remove(self, entry: Entry) -> None:
        """A late removal must not take out the entry for a port's new place."""
        if self.told.get(_place(entry)) == entry:
            del self.told[_place(entry)]

    def doubt_leftovers(self, found: Set[Entry], macs: Collection[str], now: float) -> None:
        """Take the entries that an earlier agent may have left. `macs` are some of Neutron's.

        An operator's static entries lead to other hosts, and have another vendor's MACs.
        """
        vendors = {mac[:8] for mac in macs}
        ours = {entry for entry in found if entry.mac[:8] in vendors}
        hosts = {entry.address for entry in ours if not entry.is_neighbour}
        ours |= found & {Entry(FLOODING_MAC, host) for host in hosts}
        self.doubted |= ours - set(self.told.values())
        self.doubted_at = now

    def doubt_every_entry(self, now: float) -> None:
        self.doubted.update(self.told.copy().values())
        self.doubted_at = self.doubted_at and now

    def settle(self, asked: Set[Entry], dead: Set[Entry]) -> None:
        """Take the server's answer about the doubted entries in `asked`."""
        for entry in dead & self.doubted:
            self.remove(entry)
            self.dead.add(entry)
        self.doubted -= asked


class FarPort(NamedTuple):
    """A port that is ACTIVE or in BUILD."""

    mac: str
    addresses: Collection[str]
    is_here: bool
    is_on_many_hosts: bool  # as an HA router's


def find_dead(
    doubted: Set[Entry], told: Set[Entry], ports: Collection[FarPort], are_all: bool
) -> set[Entry]:
    """`ports` are those with a doubted MAC, or with `are_all` all of the network's."""
    by_mac = {port.mac: port for port in ports if not port.is_here or port.is_on_many_hosts}
    dead = {
        entry
        for entry in doubted
        if entry.mac != FLOODING_MAC
        and (
            entry.mac not in by_mac
            or (entry.is_neighbour and entry.address not in by_mac[entry.mac].addresses)
        )
    }
    # A host needs no flooding if each live port is known to be somewhere else.
    places = {entry.mac: entry.address for entry in told - doubted if not entry.is_neighbour}
    if are_all and all(mac in places and not port.is_on_many_hosts for mac, port in by_mac.items()):
        hosts = {places[mac] for mac in by_mac}
        dead |= {e for e in doubted if e.mac == FLOODING_MAC and e.address not in hosts}
    return dead


class Forwarding:
    def __init__(
        self, loop: Loop, manager: BridgeManager, read: Callable[[str], Set[Entry]]
    ) -> None:
        """`read` returns what the kernel has on a VXLAN device."""
        self.networks: dict[str, NetworkEntries] = {}
        # Held while entries are compared and changed, so that a message comes before or after.
        self.lock = threading.RLock()
        self._loop = loop
        self._manager = manager
        self._read = read

    def of(self, network: str) -> NetworkEntries:
        return self.networks.setdefault(network, NetworkEntries())

    @contextlib.contextmanager
    def hearing(self, rpc: str, arguments: Arguments) -> Iterator[None]:
        """Take an RPC from the server, for Neutron to serve inside this block. Any thread."""
        if rpc == "network_delete":
            self.networks.pop(arguments.get("network_id", ""), None)
        changes: list[tuple[NetworkEntries, Entry]] = []
        if tables := arguments.get("fdb_entries"):
            with self.lock:
                changes = list(self._take(rpc, tables))
                for network, entry in changes:
                    network.changing[_place(entry)] += 1
        try:
            yield
        finally:
            for network, entry in changes:
                network.changing[_place(entry)] -= 1
                if not network.changing[_place(entry)]:
                    del network.changing[_place(entry)]

    def _take(self, rpc: str, tables: Mapping[str, Any]) -> Iterator[tuple[NetworkEntries, Entry]]:
        """Note a message, and yield the entries that Neutron is to write for it."""
        is_update, is_addition = rpc == "update_fdb_entries", rpc == "add_fdb_entries"
        for name, table in (tables.get("chg_ip", {}) if is_update else tables).items():
            # Every host hears of every network, and of its own ports.
            segment = self._loop.rpc_callbacks.network_map.get(name)
            hosts = table if is_update else table.get("ports", {})
            hosts = {host: hosts[host] for host in hosts if host != self._manager.local_ip}
            if not (hosts and segment and segment.network_type == "vxlan"):
                continue
            network = self.of(name)
            if is_update:
                changes = [
                    (change, entry)
                    for change, when in ((network.add, "after"), (network.remove, "before"))
                    for host, ports in hosts.items()
                    for port in ports.get(when, ())
                    for entry in self._entries(host, *port)[1:]
                ]
            else:
                change = network.add if is_addition else network.remove
                entries = (e for h in hosts for port in hosts[h] for e in self._entries(h, *port))
                changes = [(change, entry) for entry in entries]
            for change, entry in changes:
                change(entry)
            in_place = self._leave_out_present(network, segment, hosts) if is_addition else ()
            yield from ((network, entry) for _, entry in changes if entry not in in_place)

    def _leave_out_present(
        self, network: NetworkEntries, segment: Segment, hosts: Mapping[str, list[Any]]
    ) -> Set[Entry]:
        """Take out of a message what the kernel has already, and return that.

        Neutron would delete each such entry and add it again, which loses frames and takes minutes.
        """
        found = self._read(self._manager.get_vxlan_device_name(segment.segmentation_id))
        in_place = {entry for entry in found if _place(entry) not in network.changing}
        for host, ports in hosts.items():
            ports[:] = [p for p in ports if not in_place.issuperset(self._entries(host, *p))]
            in_place -= {entry for port in ports for entry in self._entries(host, *port)}
        return in_place

    def _entries(self, host: str, mac: str, address: str) -> list[Entry]:
        """Return what Neutron sets for one port of a message."""
        from oslo_config import cfg

        found = [Entry(mac.lower(), str(ipaddress.ip_address(host)))]
        if mac == FLOODING_MAC:
            return found if self._manager.vxlan_mode == "unicast_flooding" else []
        if cfg.CONF.VXLAN.arp_responder:
            found.append(Entry(mac.lower(), str(ipaddress.ip_address(address)), is_neighbour=True))
        return found


def _place(entry: Entry) -> tuple[str, ...]:
    """Two entries with the same place replace each other."""
    if entry.is_neighbour:
        return (entry.address,)
    return (entry.mac, entry.address) if entry.mac == FLOODING_MAC else (entry.mac,)
