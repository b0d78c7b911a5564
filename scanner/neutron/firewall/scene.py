"""Writes down what connections are judged by: each bridge's ports, and Neutron's rules for them."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from scanner.core.link import Link
from scanner.neutron.common.interfaces import Firewall
from scanner.neutron.firewall.judge import Port
from scanner.neutron.firewall.names import EGRESS, INGRESS, SPOOFING, chain_of, chains_in_memory
from scanner.neutron.firewall.review import Bridge, Scene


class Host(NamedTuple):
    """What the firewall's memory does not tell."""

    links: Mapping[str, Link]
    addresses: Sequence[str]
    routed: Set[int]  # the links for which the host routes, by ifindex
    with_holes: Set[str]  # taps


def scene_for(taps: Set[str], firewall: Firewall, host: Host) -> Scene:
    """Return the bridges of `taps`, which are under review."""
    members = collections.defaultdict(list)
    for link in host.links.values():
        if link.master and link.up:
            members[link.master].append(link.name)
    masters = collections.defaultdict(set)  # by zone; a tap may have been put on another bridge
    for tap in firewall.filtered_ports:
        if tap in host.links and (zone := zone_of(tap, firewall)):
            masters[zone].add(host.links[tap].master or 0)
    chains, records = chains_in_memory(firewall), firewall.ports

    def port(name: str) -> Port:
        record = records.get(name, {})
        # A disabled port's link is about to go down, and its address may be in use elsewhere.
        fixed_ips = record.get("fixed_ips", []) if record.get("admin_state_up", True) else []
        if name not in firewall.filtered_ports:
            return Port(name, fixed_ips)
        rules = {
            program: {c: found.get(chain_of(name, c), []) for c in (INGRESS, EGRESS, SPOOFING)}
            for program, found in chains.items()
        }
        return Port(name, fixed_ips, rules, name in taps, name in host.with_holes)

    bridges = [
        Bridge(
            zone,
            [port(name) for master in masters[zone] for name in members[master]],
            is_routed=not masters[zone].isdisjoint(host.routed),
        )
        for zone in masters.keys() & {zone_of(tap, firewall) for tap in taps}
    ]
    sets = {name: list(addresses) for name, addresses in firewall.ipset.ipset_sets.items()}
    return Scene(bridges, sets, host.addresses)


def zone_of(tap: str, firewall: Firewall) -> int | None:
    """Return the conntrack zone of a tap's network, if the tap has filters."""
    record = firewall.filtered_ports.get(tap)
    return firewall.ipconntrack.get_device_zone(record, create=False) if record else None
