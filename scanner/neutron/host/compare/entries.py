"""Compares a VXLAN device's forwarding and neighbour entries."""

from __future__ import annotations

from collections.abc import Iterator, Set

from scanner.netlink.queries import Entry
from scanner.neutron.host.state import (
    Action,
    Difference,
    Network,
    Observed,
    Verb,
)


def is_tunnel_wired(network: Network, host: Observed) -> bool:
    """Only then are its entries this network's (2, 4)."""
    link = host.links.get(network.uplink or "")
    is_vxlan = network.kind == "vxlan" and network.has_segment
    return bool(
        is_vxlan and link and link.up and host.names.get(link.master or 0) == network.bridge
    )


def in_entries(
    network: Network, wanted: Set[Entry], dead: Set[Entry], found: Set[Entry]
) -> Iterator[Difference]:
    """4: only an entry that the server has shown to be `dead` is deleted."""
    name, faults, remedy = network.uplink or "", [], []
    if stale := found & dead:
        faults.append(f"has {len(stale)} entries for ports that are gone")
        remedy.append(Action(Verb.DELETE_ENTRIES, name, frozenset(stale)))
    if missing := wanted - found:
        faults.append(f"lacks {len(missing)} of its forwarding and neighbour entries")
        remedy.append(Action(Verb.ADD_ENTRIES, name, frozenset(missing)))
    if faults:
        what = f"{name} {' and '.join(faults)}"
        yield Difference(f"the entries of {name}", what, list(network.taps), remedy)
