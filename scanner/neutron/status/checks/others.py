"""Checks other programs' firewall rules. It names what is certain, and lists the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from scanner.neutron.common.interfaces import Details
from scanner.neutron.host.state import Network
from scanner.neutron.status.checks import drops
from scanner.neutron.status.checks.drops import Packets, is_address, is_link, is_mac, is_new
from scanner.neutron.status.checks.facts import Facts
from scanner.neutron.status.checks.finding import Finding
from scanner.neutron.status.checks.rulesets import Chain, Table

_BRIDGED = "prerouting", "forward", "postrouting"  # the hooks that a guest's frames pass
_LOCAL = "input", "output"  # and those that tunnels pass too
_SWITCHES = {"ip": "iptables", "ip6": "ip6tables"}
_ADVICE = "unless that is meant, let them through"


class _Traffic(NamedTuple):
    what: str
    taps: Collection[str]
    family: str
    hooks: Collection[str]
    packets: Packets


def tunnels(facts: Facts) -> Iterator[Finding]:
    segments = [segment for segment in facts.segments if segment.tunnel and segment.tunnel.port]
    if not segments:
        return
    first, taps = segments[0], [tap for segment in segments for tap in segment.taps]
    address, port = str(first.local_ip), (first.tunnel and first.tunnel.port) or 0
    is_parent = is_link(first.parent or "")

    def is_underlay(name: str) -> bool | None:
        return is_parent(name) or (False if name == "lo" else None)  # routes may use any link

    family, what = _family(address), f"the tunnels' packets to UDP port {port}"
    udp = {"-p": lambda name: name in ("17", "udp"), "--dport": drops.is_port(port)}
    udp["--family"] = family.__eq__
    udp["--state"] = is_new  # each way has its own source port, so none is a reply
    inward = {**udp, "-d": is_address(address), "-i": is_underlay}
    outward = {**udp, "-s": is_address(address), "-o": is_underlay}
    traffic = [
        _Traffic(what, taps, family, ("prerouting", "input"), inward),
        _Traffic(what, taps, family, ("output", "postrouting"), outward),
    ]
    yield from _sure_drops(facts, traffic)


def guests(facts: Facts) -> Iterator[Finding]:
    if not any(
        _busy_chains(facts, table, _BRIDGED) for table in filter(drops.can_drop, facts.tables)
    ):
        return
    traffic = (
        each
        for segment in facts.segments
        for families in [_families_that_see(facts, segment)]
        for tap in segment.taps
        for each in _of_guest(tap, facts.ports[tap].details, segment.bridge or "", families)
    )
    yield from _sure_drops(facts, list(traffic))


def other_tables(facts: Facts) -> Iterator[Finding]:
    has_tunnels = any(segment.tunnel for segment in facts.segments)
    hooks = *_BRIDGED, "ingress", "egress", *(_LOCAL if has_tunnels else ())
    places = [
        f"{', '.join(names)} in {table.name}"
        for table in facts.tables
        if (names := _busy_chains(facts, table, hooks))
    ]
    if places and facts.ports:
        what = f"other programs' rules may drop or change guests' packets [{'; '.join(places)}]"
        advice = "l2-scanner trace shows whether they do"
        yield Finding("other programs' rules", f"{what}; {advice}", list(facts.ports))


def _busy_chains(facts: Facts, table: Table, hooks: Collection[str]) -> list[str]:
    """Return the chains at `hooks` that do anything before Neutron has accepted a packet."""

    def is_busy(name: str, chain: Chain) -> bool:
        if _is_neutrons(facts, table, name):
            return bool(table.above_neutrons)
        return bool(chain.rules) or chain.policy == "DROP"

    return [name for name, c in table.chains.items() if c.hook in hooks and is_busy(name, c)]


def _is_neutrons(facts: Facts, table: Table, chain: str) -> bool:
    """The comparison of the tables names what blocks a port there."""
    return bool(facts.firewall) and table.above_neutrons is not None and chain == "FORWARD"


def _family(address: str) -> str:
    return "ip6" if ":" in address else "ip"


def _families_that_see(facts: Facts, segment: Network) -> set[str]:
    number, own_switch = facts.kernel.number, f"/sys/class/net/{segment.bridge}/bridge/nf_call_"
    switches = {f: number(f"/proc/sys/net/bridge/bridge-nf-call-{p}") for f, p in _SWITCHES.items()}
    return {
        f for f, on in switches.items() if on or (on == 0 and number(own_switch + _SWITCHES[f]))
    }


def _of_guest(tap: str, port: Details, bridge: str, seen_by: set[str]) -> Iterator[_Traffic]:
    addresses = {_family(ip["ip_address"]): ip["ip_address"] for ip in port.get("fixed_ips", ())}
    ways = ("-i", "-s", "--physdev-in"), ("-o", "-d", "--physdev-out")  # from it, and to it
    on_bridge, what = is_link(bridge), "a guest's packets"
    for family, address in addresses.items():
        for link, end, physdev in ways:
            frames = {link: is_link(tap), end: is_mac(port["mac_address"])}
            frames.update({"--logical-in": on_bridge, "--logical-out": on_bridge})
            frames["-p"] = _is_ethertype("IPv4" if family == "ip" else "IPv6")
            frames["--family"] = family.__eq__
            yield _Traffic(what, [tap], "bridge", _BRIDGED, frames)
            if family in seen_by:
                packets = {"-i": on_bridge, "-o": on_bridge, physdev: is_link(tap)}
                packets.update({end: is_address(address), "--state": is_new})
                packets.update({"--physdev-is-bridged": lambda _: True, "--family": family.__eq__})
                yield _Traffic(what, [tap], family, _BRIDGED, packets)


def _is_ethertype(wanted: str) -> drops.Test:
    return lambda name: name == wanted if name in ("IPv4", "IPv6", "ARP") else None


def _sure_drops(facts: Facts, traffic: list[_Traffic]) -> Iterator[Finding]:
    walker = drops.Walker()
    for table in filter(drops.can_drop, facts.tables):
        families = ("ip", "ip6") if table.family == "inet" else (table.family,)
        starts = [
            c
            for c in _busy_chains(facts, table, (*_BRIDGED, *_LOCAL))
            if not _is_neutrons(facts, table, c)
        ]
        for start, each in ((start, each) for start in starts for each in traffic):
            is_seen = each.family in families and table.chains[start].hook in each.hooks
            if is_seen and (drop := walker.sure_drop(table, start, each.packets)):
                cause = f'"{drop.rule}" in' if drop.rule else "the policy of"
                place = f"{cause} the chain {drop.chain} of {table.name}"
                yield Finding(place, f"{place} drops {each.what}; {_ADVICE}", each.taps)
    if walker.has_given_up:
        facts.unread.append("some of the other programs' rules (there are too many)")
