"""Compares a VXLAN device's forwarding and neighbour entries."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set

from scanner.netlink.queries import Entry
from scanner.neutron.common.interfaces import Details
from scanner.neutron.host.state import (
    Action,
    Difference,
    Network,
    Observed,
    Verb,
)
from scanner.neutron.linuxbridge.forwarding import settable

# A router's port has a tap on each of its hosts, and the entry rightly leads to the active one.
_ON_MANY_HOSTS = (
    "network:ha_router_replicated_interface",
    "network:router_ha_interface",
    "network:router_interface",
    "network:router_interface_distributed",
    "network:router_centralized_snat",
    "network:router_gateway",
)


def is_tunnel_wired(network: Network, host: Observed) -> bool:
    """Tell whether the VXLAN device serves this network. Only then are its entries touched."""
    link = host.links.get(network.uplink or "")
    is_vxlan = network.kind == "vxlan" and network.has_segment
    return bool(
        is_vxlan and link and link.up and host.names.get(link.master or 0) == network.bridge
    )


def in_entries(
    network: Network, wanted: Set[Entry], stale: Set[Entry], found: Set[Entry]
) -> Iterator[Difference]:
    name, faults, remedy = network.uplink or "", [], []
    if stale:
        faults.append(f"has {len(stale)} entries of ports that are now here, or of an old network")
        remedy.append(Action(Verb.DELETE_ENTRIES, name, frozenset(stale)))
    if missing := settable(wanted, found) - found:
        faults.append(f"lacks {len(missing)} of its forwarding and neighbour entries")
        remedy.append(Action(Verb.ADD_ENTRIES, name, frozenset(missing)))
    if faults:
        what = f"{name} {' and '.join(faults)}"
        yield Difference(f"the entries of {name}", what, list(network.taps), remedy)


def of_local_ports(ports: Iterable[Details], found: Set[Entry]) -> set[Entry]:
    """Return the entries that lead away from `ports`, which are ACTIVE here. [only if certain]"""
    only_here = [port for port in ports if port["device_owner"] not in _ON_MANY_HOSTS]
    macs = {port["mac_address"].lower() for port in only_here}
    addresses = {fixed["ip_address"] for port in only_here for fixed in port["fixed_ips"]}
    return {e for e in found if (e.address in addresses if e.is_neighbour else e.mac in macs)}
