"""Checks along a frame's path, for what the comparison of links does not look at."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from scanner.core.text import listing
from scanner.netlink.queries import LinkSettings
from scanner.neutron.host.compare.links import in_links
from scanner.neutron.host.state import Network
from scanner.neutron.status.checks.facts import Facts
from scanner.neutron.status.checks.finding import Fails, Finding

_LOSSY_QDISCS = {"netem", "blackhole", "plug"}
# These only share out a link, and hold nothing back while it has room. libvirt sets "noqueue".
_FAIR_QDISCS = {"noqueue", "mq", "pfifo_fast", "fq", "fq_codel", "fq_pie", "sfq"}
_LIMIT_QDISCS = {"tbf", "ingress", "htb"}  # those of Neutron's QoS
_USUAL_QDISCS = {"htb", "ingress", "clsact"}  # libvirt's, for a flavor's quota, and BPF programs'


def carrier(facts: Facts) -> Iterator[Finding]:
    if not facts.manager:  # a macvtap has the carrier of the link under it
        return
    silent = (tap for tap, each in facts.taps.items() if not each.link.carrier)
    # The standby of an HA router keeps its ends down.
    if taps := [tap for tap in silent if "router" not in facts.ports[tap].details["device_owner"]]:
        what = "its tap has no carrier, so nothing is at its other end; see whether its guest runs"
        yield Finding("carrier", what, taps)


def tap_mtu(facts: Facts) -> Iterator[Finding]:
    for tap, each in facts.taps.items():
        name, mtu, wanted = each.link.name, each.link.mtu, facts.ports[tap].details.get("mtu")
        if wanted and mtu < wanted and facts.is_at_rest(tap):
            what = f"the tap {name} has MTU {mtu}, so larger frames are lost; set it to {wanted}"
            yield Finding(f"the MTU of {name}", what, [tap])


def bridge_ports(facts: Facts) -> Iterator[Finding]:
    on_bridge = collections.defaultdict(list)
    for each in facts.links.values():
        on_bridge[each.link.master].append(each)
    for segment in facts.segments:
        bridge = facts.links.get(segment.bridge)
        ports = on_bridge[bridge.link.ifindex] if bridge and bridge.link.up else []
        # An isolated port is cut off only from the other isolated ones.
        has_isolation = sum("isolated on" in each.port_flags for each in ports) > 1
        faults = {each.link.name: _port_fault(each, has_isolation) for each in ports}
        affected = {tap: [tap] for tap in segment.taps if tap in faults}
        if segment.is_mapped:  # STP may block a spare uplink, so one that forwards will do
            uplinks = [x.link.name for x in ports if x.port_state and x.link.kind != "tun"]
            uplinks = [name for name in uplinks if name not in facts.ports]
            uplink = uplinks[0] if uplinks and all(map(faults.get, uplinks)) else None
        else:
            uplink = segment.uplink
        affected.update({uplink: list(segment.taps)} if uplink else {})
        for name, taps in affected.items():
            if fault := faults.get(name):
                what = f"the port {name} of {segment.bridge} {fault}; see: bridge -d link show"
                yield Finding(f"the bridge port {name}", what, taps)


def _port_fault(port: LinkSettings, has_isolation: bool) -> str | None:
    if port.port_state not in (None, "forwarding"):
        return f"is {port.port_state}, and forwards nothing"
    flags = port.port_flags - (set() if has_isolation else {"isolated on"})
    return f"has {listing(flags)}" if flags else None


def qdiscs(facts: Facts) -> Iterator[Finding]:
    found = facts.kernel.queries.qdiscs()
    advice = "unless that is meant, delete it with tc"
    for tap, each in facts.taps.items():
        name, kinds = each.link.name, set(found.get(each.link.ifindex, {}).values()) - _FAIR_QDISCS
        if kinds and (facts.policies.of(facts.ports[tap].details) or not facts.is_at_rest(tap)):
            kinds -= _LIMIT_QDISCS
        if harmful := kinds - _USUAL_QDISCS:
            what = f"the tap {name} has a {listing(harmful)} qdisc that is not Neutron's; {advice}"
            yield Finding(f"the qdisc of {name}", what, [tap])
        elif kinds:
            what = f"a qdisc that is not Neutron's may slow or drop its frames: {listing(kinds)}"
            yield Finding(f"the qdisc {listing(kinds)}", what, [tap], Fails.NOTHING)
    for segment in facts.segments:
        for link in {facts.links.get(segment.uplink), facts.links.get(segment.parent)}:
            if link and (lossy := _LOSSY_QDISCS & {*found.get(link.link.ifindex, {}).values()}):
                what = f"the uplink {link.link.name} has a {listing(lossy)} qdisc; {advice}"
                yield Finding(f"the qdisc of {link.link.name}", what, segment.taps)


def macvtaps(facts: Facts) -> Iterator[Finding]:
    for segment in [] if facts.manager else facts.segments:
        if segment.parent not in facts.links:  # the comparison names that
            continue
        wanted = _place(segment.parent, segment.segmentation_id if segment.kind == "vlan" else None)
        for tap in (tap for tap in segment.taps if tap in facts.taps):
            name, lower = facts.taps[tap].link.name, facts.by_ifindex.get(facts.taps[tap].parent)
            if not lower:
                continue
            if wanted not in (lower.link.name, _place_of(facts, lower)):
                what = (
                    f"{name} is on {lower.link.name}, and its network is on {wanted}; "
                    "see to the mappings, and hard-reboot its server"
                )
                yield Finding(f"the link under {name}", what, [tap])
            elif not lower.link.up and lower.link.name != segment.parent:
                what = f"the VLAN device {lower.link.name} is down; set it up"
                yield Finding(lower.link.name, what, [tap])


def uplinks(facts: Facts) -> Iterator[Finding]:
    """Neutron takes any link that has the right name, and never looks at its settings."""
    manager = facts.manager
    for segment in facts.segments:
        name, number = segment.uplink, segment.segmentation_id
        if not (manager and number and (uplink := facts.links.get(name))):
            continue
        if segment.kind == "vlan" and segment.parent in facts.links and uplink.parent:
            found, wanted = _place_of(facts, uplink), _place(segment.parent, number)
        elif segment.kind == "vxlan" and uplink.number not in (None, number):
            found, wanted = f"VNI {uplink.number}", f"VNI {number}"
        elif segment.kind == "vxlan" and manager.vxlan_mode == "multicast_flooding":
            found = f"the group {uplink.group}" if uplink.group else "no multicast group"
            wanted = f"the group {manager.get_vxlan_group(number)}"
        else:
            continue
        if found != wanted:
            what = f"{name} has {found}, where it needs {wanted}; delete it, to have it made again"
            yield Finding(f"the segment of {name}", what, segment.taps)


def _place(link: str | None, vlan: int | None) -> str:
    return f"VLAN {vlan} of {link}" if vlan else str(link)


def _place_of(facts: Facts, each: LinkSettings) -> str:
    parent = facts.by_ifindex.get(each.parent)
    if parent and each.link.kind == "vlan":
        return _place(parent.link.name, each.number)
    return each.link.name


def second_segments(facts: Facts) -> Iterator[Finding]:
    """The comparison knows one segment for each bridge. The others are compared here."""
    counts = collections.Counter((segment.id, segment.bridge) for segment in facts.segments)
    if max(counts.values(), default=0) < 2:
        return
    first = {(n.id, n.uplink, n.parent) for n in facts.survey.wanted.networks(facts.firewall)}
    for segment in facts.segments:
        if (segment.id, segment.uplink, segment.parent) not in first:
            yield from _in_second_segment(facts, segment)


def _in_second_segment(facts: Facts, segment: Network) -> Iterator[Finding]:
    taps = [tap for tap in segment.taps if facts.is_at_rest(tap)]  # or its segment may be changing
    own = [name for name in (segment.uplink, segment.parent, segment.local_ip) if name]
    for difference in in_links([segment], facts.survey.links.observe([segment])) if taps else ():
        if any(name in difference.what for name in own):
            advice = "disable and enable one of its ports, and Neutron wires it anew"
            what = f"{difference.what}; {advice if difference.remedy else difference.advice}"
            yield Finding(f"{difference.subject} ({own[0]})", what, taps)


def routes(facts: Facts) -> Iterator[Finding]:
    """Only l2population says which hosts there are."""
    tunnels = [segment for segment in facts.segments if segment.local_ip]
    if not tunnels or _is_in_a_vrf(facts, tunnels[0].parent):
        return
    local_ip, has_route = str(tunnels[0].local_ip), facts.kernel.queries.has_route
    if not has_route(local_ip, local_ip):  # the comparison names an address that is gone
        return
    hosts = {}
    for segment in tunnels:
        entries = facts.survey.forwarding.networks.get(segment.id)
        told = entries.told.copy().values() if entries else ()
        hosts[segment.id] = {entry.address for entry in told if not entry.is_neighbour}
    same_family = {host for each in hosts.values() for host in each if _is_like(host, local_ip)}
    if cut_off := {host for host in same_family if not has_route(local_ip, host)}:
        what = f"there is no route from {local_ip} to the far hosts [{listing(cut_off, 3)}]"
        taps = [tap for segment in tunnels if hosts[segment.id] & cut_off for tap in segment.taps]
        yield Finding("the routes", f"{what}; see: ip route get {min(cut_off)}", taps)


def _is_like(one: str, other: str) -> bool:
    return (":" in one) == (":" in other)


def _is_in_a_vrf(facts: Facts, name: str | None) -> bool:
    link = facts.links.get(name)
    master = link and facts.by_ifindex.get(link.link.master)
    return any(each and each.link.kind == "vrf" for each in (link, master))
