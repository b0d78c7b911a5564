"""Lists how the host differs from what is wanted, with each remedy. No I/O, clock or memory.

Every rule about what a repair may touch is here, and the comments give its number.

1. The host's own connection comes before any guest's. A link that has ever had one of the host's
   addresses or routes may be given it back at any moment, so it is the operator's.
2. What is the operator's is not touched: that, a physical link, a mapped bridge, a link on a
   master of theirs, a tap that they have isolated, and their rules and qdiscs.
3. A guest goes only onto a bridge that is as safe as the one that it lost, whoever made the new
   one, and only while its filters are whole.
4. We repair only for what the server still knows, and the newest claim to a segment wins.
5. What cannot be read is not written, and stops no other repair.

The other two are about when: `repairs` needs no server and holds up no port, and `catchup` only
reads.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Set

from scanner.core.link import Link
from scanner.core.ports import BRIDGE_PREFIX, DEVICE_PREFIX
from scanner.core.text import listing
from scanner.netlink.queries import Entry
from scanner.neutron.host import blocks, chains
from scanner.neutron.host.state import (
    EBTABLES,
    HIDING,
    Action,
    Bridge,
    Difference,
    Found,
    Guests,
    Network,
    Observed,
    Table,
    Use,
    Verb,
    short_id,
)

_LEAST_IPV6_MTU = 1280
_LIMIT_QDISCS = {"root": "tbf", "ingress": "ingress"}
# Where an ACCEPT above Neutron's jumps would take a guest past its zone, filters or anti-spoofing.
_GUARDED = {"raw": ["PREROUTING"], "filter": ["FORWARD"], (EBTABLES, "nat"): ["PREROUTING"]}
_BY_NEUTRON = "to have Neutron take it back, disable and enable a port of that network"


def in_links(
    networks: Iterable[Network], host: Observed, open_taps: Set[str] = frozenset()
) -> list[Difference]:
    """`open_taps` are those whose filters are known not to be whole."""
    found: dict[str, Difference] = {}
    for network in networks:
        for new in _Network(network, host, open_taps).differences():
            if old := found.get(new.subject):  # networks can share a parent or a mapped bridge
                new = old._replace(taps=[*old.taps, *new.taps], remedy=[*old.remedy, *new.remedy])
            found[new.subject] = new
    return list(found.values())


def left_alone(network: Network, host: Observed) -> Collection[str]:
    """Return the taps whose wiring by Neutron would undo something that the operator has done."""
    return _Network(network, host, frozenset()).left_alone()


class _Network:
    def __init__(self, network: Network, host: Observed, open_taps: Set[str]) -> None:
        self.wanted, self.host = network, host
        self.taps = [tap for tap in network.taps if tap in host.links]
        self.name = network.bridge or ""
        self.bridge, self.uplink, self.parent = (
            host.links.get(name or "") for name in (network.bridge, network.uplink, network.parent)
        )
        self.is_open = not open_taps.isdisjoint(self.taps)
        lost = {name: host.lost.get(name or "") for name in (*self.taps, network.uplink)}
        self.lost = {name: old for name, old in lost.items() if old and old.name == self.name}
        self.orphans = [tap for tap in self.taps if tap in self.lost]
        # On a tenant's network only a guest sends router advertisements.
        self.least_use = Use.LEARNT if network.kind in ("flat", "vlan") else Use.CONFIGURED
        self.is_our_bridge = not network.is_mapped and not self._is_hosts(self.name)  # 1, 2

    def differences(self) -> Iterator[Difference]:
        yield from self._in_taps()
        if not self.wanted.has_segment:  # 4
            what = "a newer network has its segment, so the server has probably deleted this one"
            yield Difference(f"the network of {self.name}", what, self.taps, (), "delete its taps")
            return
        checks = [self._in_parent]
        if self.wanted.bridge:
            checks += [self._in_uplinks_owner, self._in_switches, self._in_wiring]
            checks += [self._in_tunnel, self._in_mtus]
        yield from filter(None, (check() for check in checks))

    def left_alone(self) -> Collection[str]:
        is_wired = self.uplink and self._master_of(self.uplink) == self.name
        is_uplink_held = self.wanted.uplink and self._why_uplink_is_theirs() and not is_wired
        is_bridge_held = not (self.is_our_bridge or (self.bridge and self.bridge.up))
        if is_uplink_held or is_bridge_held:
            return self.taps
        return [difference.subject for difference in self._in_taps()]

    def _is_hosts(self, name: str | None) -> bool:
        return self.host.uses.get(name or "", Use.NONE) >= self.least_use

    def _master_of(self, link: Link) -> str | None:
        return self.host.names.get(link.master or 0)

    def _in_taps(self) -> Iterator[Difference]:
        """2: so that an operator can isolate a VM by hand."""
        for tap in self.taps:
            link = self.host.links[tap]
            if not self.wanted.taps[tap] or (tap in self.lost and link.up):
                continue
            master, name = self._master_of(link), link.name
            if not link.up:
                what, command = "is down", "up"
            elif self.name and master != self.name:
                what, command = f"is on {master or 'no bridge'}", f"master {self.name}"
            else:
                continue
            advice = f"unless it was isolated on purpose, run: ip link set {name} {command}"
            yield Difference(tap, f"the tap {name} {what}", [tap], (), advice)

    def _in_parent(self) -> Difference | None:
        """2: these are only named."""
        wanted, name, links = self.wanted, self.wanted.parent, self.host.links
        if wanted.is_mapped and (bridge := self.host.bridges.get(self.name)):
            ports = [links[port] for port in sorted(bridge.other_ports)]
            if ports and not any(port.carrier for port in ports):
                name = ports[0].name
        link = links.get(name or "")
        if name and not (link and link.carrier):
            what = "has no carrier" if link and link.up else "is down" if link else "is gone"
            advice = "check its cable and switch" if link and link.up else "bring it back"
            return Difference(name, f"the uplink {name} {what}", self.taps, (), advice)
        if wanted.local_ip and not self._has_address(wanted.local_ip):
            what = f"no link has the tunnels' address {wanted.local_ip}"
            return Difference("local_ip", what, self.taps, (), "give it back, or change local_ip")
        return None

    def _has_address(self, address: str) -> bool:
        return any(address in addresses for addresses in self.host.addresses.values())

    def _why_uplink_is_theirs(self) -> str | None:
        name = self.wanted.uplink or ""
        master = self.host.last_masters.get(name, self.name)
        if master != self.name and (self._is_hosts(master) or not master.startswith(BRIDGE_PREFIX)):
            return f"{'is' if self.uplink and self.uplink.master else 'was'} on {master}"  # 2
        # Neutron moves the addresses of a flat or VLAN uplink to its bridge.
        if self._is_hosts(name) or (self._is_hosts(self.name) and self.wanted.kind != "vxlan"):
            return "carries the host's own traffic"  # 1
        return None

    def _in_uplinks_owner(self) -> Difference | None:
        name, uplink = self.wanted.uplink, self.uplink
        if not name or not (why := self._why_uplink_is_theirs()):
            return None
        subject = f"the uplink of {self.name}"
        if not uplink or self._master_of(uplink) != self.name:
            if self.wanted.kind == "flat" and not uplink:
                return None  # it is named as the parent
            what = f"{name} {why}, so it is not put back on {self.name}"
            return Difference(subject, what, self.taps, (), _BY_NEUTRON)
        # 1: an address does not work on a bridge's port, and without us it would be on none.
        addresses = self.host.addresses
        has_moved = name in addresses and self.name not in addresses
        if name in self.host.put_back and (has_moved or not self._is_hosts(self.name)):
            what = f"{name} has got an address or a route since it was put back on its bridge"
            return Difference(subject, what, self.taps, [Action(Verb.DETACH, name)])
        if not uplink.up and self.wanted.kind != "flat":
            what = f"{name} is down, and it {why}"
            return Difference(subject, what, self.taps, (), "set it up")
        return None

    def _in_switches(self) -> Difference | None:
        bridge = self.host.bridges.get(self.name)
        if not bridge or not (off := self.wanted.programs - bridge.programs):
            return None
        subject, switches = (
            f"the filtering on {self.name}",
            listing(f"bridge-nf-call-{p}" for p in off),
        )
        what = f"no security group is in force on {self.name}, as {switches} is off"
        if remedy := self._filtering(bridge):
            return Difference(subject, what, self.wanted.filtered, remedy, is_hole=True)
        advice = "set it to 1" if self.host.can_filter_bridges else "run: modprobe br_netfilter"
        return Difference(subject, what, self.wanted.filtered, (), advice, is_hole=True)

    def _filtering(self, bridge: Bridge) -> list[Action]:
        """The host's own switch is the operator's, so only the bridge's is set."""
        # 2: on a host that never filtered, running connections would stall, and it may be meant.
        off = (self.wanted.programs - bridge.programs) & self.host.programs_ever
        # 1: the host's own traffic would meet iptables for the first time.
        if not self.is_our_bridge:
            off &= bridge.programs_ever
        if off and self.host.can_filter_bridges:
            return [Action(Verb.FILTER_BRIDGE, self.name, tuple(sorted(off)))]
        return []

    def _in_wiring(self) -> Difference | None:
        faults, remedy = self._wiring_faults()
        if not faults:
            return None
        bridge, advice = self.host.bridges.get(self.name), ""
        if not self.is_our_bridge and not (self.bridge and self.bridge.up):
            why = "is in bridge_mappings" if self.wanted.is_mapped else "had an address of the host"
            remedy, advice = [], f"it {why}, so it is yours to bring back"
        elif self.is_open:  # 3
            remedy, advice = [], "that waits until its ports' filters are whole"
        elif self.bridge is None:
            remedy = [Action(Verb.MAKE_BRIDGE, self.name)]
        elif bridge is None:
            remedy, advice = [], f"{self.name} is no bridge, so delete it"
        elif why_unsafe := self._why_unsafe(bridge):
            remedy, advice = [], f"no guest goes onto the new one, as {why_unsafe}"
        elif self.is_our_bridge and (exposed := bridge.exposed & self._wanted_hiding()):
            remedy = [Action(Verb.HIDE_HOST, self.name, tuple(sorted(exposed)))]
        else:
            remedy = self._filtering(bridge) or remedy
        return Difference(self.name, "; ".join(faults), self.taps, remedy, advice)

    def _wiring_faults(self) -> tuple[list[str], list[Action]]:
        wanted, uplink, faults, remedy = self.wanted, self.uplink, [], []
        if not (self.bridge and self.bridge.up):
            faults.append(f"{self.name} is {'down' if self.bridge else 'gone'}")
            remedy.append(Action(Verb.SET_UP, self.name))
        # 2: a physical link that is down may be half way through a restart of the network.
        can_wire = self.parent and (self.parent.up or wanted.kind != "flat")
        if wanted.uplink and self.parent and can_wire and not self._why_uplink_is_theirs():
            if uplink is None:
                faults.append(f"{wanted.uplink} is gone")
                mtu = wanted.mtu and min(wanted.mtu, self._largest_mtu())
                segment = wanted.kind, wanted.parent, wanted.segmentation_id, mtu
                remedy.append(Action(Verb.MAKE_UPLINK, wanted.uplink, segment))
            elif self._master_of(uplink) != self.name:
                faults.append(f"{uplink.name} is off its bridge")
                remedy.append(Action(Verb.ATTACH, uplink.name, self.name))
            if uplink and not uplink.up and self.parent.up:
                faults.append(f"{uplink.name} is down")
                remedy.append(Action(Verb.SET_UP, uplink.name))
        if self.orphans:
            faults.append(f"[{listing(self.orphans, 3)}] lost their bridge")
            remedy += [Action(Verb.ATTACH, tap, self.name) for tap in self.orphans]
        return faults, remedy

    def _wanted_hiding(self) -> Set[str]:
        """Neutron may have to move an IPv6 address to a flat network's bridge."""
        if self.is_our_bridge and self.wanted.kind != "flat":
            return HIDING.keys()
        return {setting for old in self.lost.values() for setting in old.hidden}

    def _why_unsafe(self, new: Bridge) -> str | None:
        """3"""
        for old in self.lost.values():
            if new.use >= self.least_use > old.use:
                return "it has an address of the host, and the old one had none"
            if extra := new.other_ports - old.other_ports - {self.wanted.uplink}:
                return f"the old one did not lead to {listing(extra)}"
            if not self.is_our_bridge and (exposed := new.exposed & old.hidden):
                return f"the old one had {listing(exposed)} set"
            off = (self.wanted.programs & old.programs) - new.programs
            if off and not self._filtering(new):
                return f"{listing(off)} would not see its traffic"
        return None

    def _in_tunnel(self) -> Difference | None:
        name, wanted = self.wanted.uplink or "", self.wanted.tunnel
        found = self.host.tunnels.get(name)
        if not (wanted and found) or self._why_uplink_is_theirs():
            return None
        fields = zip(("local_ip", "udp_dstport", "arp_responder"), found, wanted)
        changes = [
            f"{key} {old} and not {new}"
            for key, old, new in fields
            if None not in (old, new) and old != new
        ]
        if not changes:
            return None
        subject, what = f"the settings of {name}", f"{name} has {', '.join(changes)}"
        is_dead = found.local and not self._has_address(found.local)
        if is_dead and wanted.local and self._has_address(wanted.local):
            return Difference(subject, what, self.taps, [Action(Verb.DELETE, name)])
        advice = f"its peers may still use those; once they do not, run: ip link delete {name}"
        return Difference(subject, what, self.taps, (), advice)

    def _largest_mtu(self) -> int:
        assert self.parent is not None
        headers = 70 if ":" in (self.wanted.local_ip or "") else 50
        return self.parent.mtu - (headers if self.wanted.kind == "vxlan" else 0)

    def _in_mtus(self) -> Difference | None:
        wanted, uplink, bridge = self.wanted, self.uplink, self.bridge
        if not wanted.mtu:
            return None
        mtu = min(wanted.mtu, self._largest_mtu()) if self.parent else wanted.mtu
        wrong = []
        may_lower = all(self.host.links[tap].mtu <= wanted.mtu for tap in self.taps)  # 2
        if uplink and self.parent and wanted.kind != "flat" and not self._why_uplink_is_theirs():
            # A VLAN device starts with its parent's MTU, and one that is too large does no harm.
            is_too_large = wanted.kind != "vlan" and uplink.mtu > mtu and may_lower
            wrong += [uplink] if uplink.mtu < mtu or is_too_large else []
        if bridge and self.is_our_bridge and (bridge.mtu < mtu or (bridge.mtu > mtu and may_lower)):
            wrong.append(bridge)
        subject = f"the MTU of {self.name}"
        if wrong:
            what = "; ".join(f"{link.name} has MTU {link.mtu} and not {mtu}" for link in wrong)
            remedy = [Action(Verb.SET_MTU, link.name, mtu) for link in wrong]
            if bridge in wrong and bridge and bridge.mtu < _LEAST_IPV6_MTU <= mtu:
                remedy.append(Action(Verb.HIDE_HOST, self.name, ("disable_ipv6",)))  # it forgets
            return Difference(subject, what, self.taps, remedy)
        if self.parent and mtu < wanted.mtu:  # 2
            name, needed = self.parent.name, self.parent.mtu + wanted.mtu - mtu
            what = f"the uplink {name} has MTU {self.parent.mtu}, and this network needs {needed}"
            advice = f"raise it, or lower the network's MTU from {wanted.mtu} to {mtu}"
            return Difference(subject, what, self.taps, (), advice)
        return None


def in_tables(
    program: str, wanted: Mapping[str, Table], found: Found, guests: Guests
) -> Iterator[Difference]:
    """Compare the tables of iptables, ip6tables or ebtables."""
    all_taps = [*guests.taps, *guests.other_taps]
    faults: dict[str, list[chains.Fault]] = {}
    for name, table in wanted.items():
        if name in found.unreadable:  # 5
            what = f"the {name} table of {program} cannot be read: {found.unreadable[name]}"
            advice = "it is neither checked nor repaired until it can"
            yield Difference(f"{program} {name}", what, all_taps, (), advice)
            continue
        guarded = _GUARDED.get((program, name) if program == EBTABLES else name, [])
        read = found.tables.get(name, {})
        all_faults = chains.faults(table, read, guarded, guests)
        faults[name] = [fault for fault in all_faults if fault.commands]
        for fault in (fault for fault in all_faults if not fault.commands):  # 2
            what = f"{fault.chain} in the {name} table of {program} {fault.what}"
            advice = "it is left so, as moving the jumps would undo a block below that rule"
            taps = _affected([fault], all_taps, guests)
            yield Difference(f"{program} {name} {fault.chain}", what, taps, (), advice)
        if rule := chains.accepting_rule(table, read, chains.SHARED_CHAIN, guests):  # 2
            what = f'"{rule}" in {chains.SHARED_CHAIN} of {program} lets guests past their rules'
            yield Difference(f"{program} {chains.SHARED_CHAIN}", what, guests.taps, (), "delete it")
        for chain, rule, blocked in blocks.find(table, read, guests) if name == "filter" else ():
            what = f'"{rule}" in {chain} of {program} blocks its traffic'  # 2
            advice = "unless that is meant, delete the rule"
            yield Difference(f"{program} {chain} {rule}", what, blocked, (), advice)
    if every := [(name, fault) for name in faults for fault in faults[name]]:
        table_name, first = every[0]
        what = f"{first.chain} in the {table_name} table of {program} {first.what}"
        what += f", and {len(every) - 1} more chains differ" * (len(every) > 1)
        writers = found.writers
        if writer := writers.get((table_name, first.chain)) or writers.get((table_name, None)):
            what += f"; last written by {writer}"
        commands = tuple(
            (name, tuple(command for fault in faults[name] for command in fault.commands))
            for name in faults
            if faults[name]
        )
        taps = _affected([fault for _, fault in every], all_taps, guests)
        remedy = [Action(Verb.WRITE_RULES, program, commands)]
        yield Difference(program, what, taps, remedy, is_hole=True)


def _affected(faults: list[chains.Fault], taps: list[str], guests: Guests) -> set[str]:
    """A chain's name holds ten characters of a port's id, and a comment lacks the first."""
    start = len(DEVICE_PREFIX)
    marks = {mark: tap for tap in taps for mark in (tap, short_id(tap), tap[start + 1 :])}
    found: set[str] = set()
    for fault in faults:
        in_name = re.search(r"(?:-qos-[io]|-[ios](?!g-)|-(?=tap))(.+)$", fault.chain)
        in_rules = [re.search(r'(tap\S+)|"(?:Set zone for|Make) ([^ "]+)', r) for r in fault.rules]
        if in_name or (in_rules and all(in_rules)):
            named = [in_name[1]] if in_name else [m[1] or m[2] for m in in_rules if m]
            found.update(marks[mark] for mark in named if mark in marks)
        elif fault.what != "is left over":
            found.update(guests.taps if fault.is_skipped else taps)
    return found


def in_sets(
    wanted: Mapping[str, Set[str]],
    found: Mapping[str, Mapping[str, bool]],
    users: Mapping[str, Collection[str]],
) -> Iterator[Difference]:
    """`found` tells of each member whether it matches: "nomatch" is an operator's block (2)."""
    if gone := wanted.keys() - found.keys():  # together, as all of iptables waits for them
        changes = tuple((name, True, tuple(sorted(wanted[name])), ()) for name in sorted(gone))
        taps = {tap for name in gone for tap in users[name]}
        remedy = [Action(Verb.WRITE_SETS, "", changes)]
        yield Difference("ipsets", f"the ipsets [{listing(gone, 3)}] are gone", taps, remedy)
    for name in (name for name in wanted if name in found):
        missing = wanted[name] - found[name].keys()
        extra = {member for member in found[name].keys() - wanted[name] if found[name][member]}
        if extra or missing:
            what = f"has {listing(extra, 3)}" if extra else f"lacks {listing(missing, 3)}"
            change = name, False, tuple(sorted(missing)), tuple(sorted(extra))
            subject, remedy = f"ipset {name}", [Action(Verb.WRITE_SETS, name, (change,))]
            yield Difference(subject, f"{subject} {what}", users[name], remedy, is_hole=bool(extra))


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


def in_limits(tap: str, hooks: Iterable[str], found: Mapping[str, str]) -> Iterator[Difference]:
    """`hooks` are where the tap needs a qdisc, and `found` has the kinds that are there."""
    wrong = [hook for hook in hooks if found.get(hook) != _LIMIT_QDISCS[hook]]
    subject = f"the limits of {tap}"
    if remedy := [Action(Verb.SET_LIMIT, tap, hook) for hook in wrong if hook not in found]:
        yield Difference(subject, f"{tap} has lost its bandwidth limit", [tap], remedy)
    elif wrong:  # 2
        what = f"{tap} has a {found[wrong[0]]} qdisc in place of its bandwidth limit"
        yield Difference(subject, what, [tap], (), "the limit is back once that is deleted")
