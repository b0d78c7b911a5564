"""The forwarding and neighbour entries that l2population has sent for this host's networks.

No message proves that an entry is stale: a table leaves out the ports that are in BUILD, and an
operator may have added entries too. So this only remembers what the server has named.
[the server's word] [only if certain]
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import ipaddress
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

from scanner.netlink.queries import Entry
from scanner.neutron.common.interfaces import Arguments, BridgeManager, Loop, Segment
from scanner.neutron.linuxbridge.l2population import FLOODING_MAC


@dataclasses.dataclass
class NetworkEntries:
    vni: int
    told: dict[tuple[str, ...], Entry] = dataclasses.field(default_factory=dict)  # by `_place`
    # Those that were last named before a reconnect, in which their removal may have been lost.
    unconfirmed: set[Entry] = dataclasses.field(default_factory=set)
    # The places that Neutron is writing now, on the threads of the server's messages.
    changing: collections.Counter[tuple[str, ...]] = dataclasses.field(
        default_factory=collections.Counter
    )

    def confirmed(self) -> set[Entry]:
        """Return the entries that the server has named since the last start or reconnect."""
        return set(self.told.copy().values()) - self.unconfirmed

    def at_rest(self) -> set[Entry]:
        """Return the entries that the kernel must have by now."""
        return {entry for entry in self.confirmed() if _place(entry) not in self.changing}

    def add(self, entry: Entry) -> None:
        self.told[_place(entry)] = entry
        self.unconfirmed.discard(entry)

    def remove(self, entry: Entry) -> None:
        """A late removal must not take out the entry for a port's new place."""
        if self.told.get(_place(entry)) == entry:
            del self.told[_place(entry)]


def settable(entries: Iterable[Entry], found: Set[Entry]) -> set[Entry]:
    """Leave out the IPv6 neighbours, unless the device has some.

    Neutron turns IPv6 off on a VXLAN device, and from Linux 5.1 on the kernel then refuses them.
    """
    if any(map(_is_ipv6_neighbour, found)):
        return set(entries)
    return {entry for entry in entries if not _is_ipv6_neighbour(entry)}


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

    def of(self, network: str, vni: int) -> NetworkEntries:
        return self.networks.setdefault(network, NetworkEntries(vni))

    def left_by_others(self, network: str, vni: int, found: Set[Entry]) -> set[Entry]:
        """Return those of `found` that the server sent for the networks that had `vni` before."""
        left: set[Entry] = set()
        for name, earlier in self.networks.copy().items():
            if name != network and earlier.vni == vni:
                earlier.told = {place: e for place, e in earlier.told.copy().items() if e in found}
                left.update(earlier.told.values())
        return left

    def note_reconnect(self) -> None:
        with self.lock:
            for network in self.networks.copy().values():
                network.unconfirmed = set(network.told.values())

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
            network = self.of(name, segment.segmentation_id)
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
        sent = {e for host in hosts for port in hosts[host] for e in self._entries(host, *port)}
        in_place |= sent - settable(sent, found)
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


def _is_ipv6_neighbour(entry: Entry) -> bool:
    return entry.is_neighbour and ":" in entry.address
