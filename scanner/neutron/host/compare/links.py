"""Compares each network's bridge, uplink and taps."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable, Iterator, Set

from scanner.core.link import Link
from scanner.core.ports import BRIDGE_PREFIX
from scanner.core.text import listing
from scanner.neutron.host.state import (
    HIDING,
    Action,
    Bridge,
    Difference,
    Network,
    Observed,
    Use,
    Verb,
)

_TAP_KINDS = "tun", "veth", "vlan"  # a VM's, a router's or a DHCP agent's, and a trunk's subport
_LEAST_IPV6_MTU = 1280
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
        # [host first] A bridge that has ever had an address of the host may get it back.
        self.is_our_bridge = not network.is_mapped and not self._is_hosts(self.name)

    def differences(self) -> Iterator[Difference]:
        yield from self._in_taps()
        if not self.wanted.has_segment:  # [the server's word]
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
        """Name the taps that are down or off their bridge. [theirs stays] It may be meant."""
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
            advice = self._why_no_command(link) or (
                f"unless it was isolated on purpose, run: ip link set {shlex.quote(name)} {command}"
            )
            yield Difference(tap, f"the tap {name} {what}", [tap], (), advice)

    def _why_no_command(self, link: Link) -> str | None:
        """A link that is not surely its port's must not be joined to that network's guests."""
        if not self.name:
            return None
        # The server takes any start of an id, so a link called tap1 is given someone's port.
        if link.name in self.wanted.misnamed or link.kind not in _TAP_KINDS:
            return "it may be no guest's, and only have a name that fits a port; if so, rename it"
        if not self.wanted.has_segment or self._master_of(link) not in (None, self.name):
            return "unless that is meant, hard-reboot its server, which plugs it anew"
        return None

    def _in_parent(self) -> Difference | None:
        """Name a physical link that is gone or down. [theirs stays]"""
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
        master = self.host.last_masters.get(name, self.name)  # [theirs stays]
        if master != self.name and (self._is_hosts(master) or not master.startswith(BRIDGE_PREFIX)):
            return f"{'is' if self.uplink and self.uplink.master else 'was'} on {master}"
        # [host first] Neutron moves the addresses of a flat or VLAN uplink to its bridge.
        if self._is_hosts(name) or (self._is_hosts(self.name) and self.wanted.kind != "vxlan"):
            return "carries the host's own traffic"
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
        # [host first] An address does not work on a bridge's port, and we made this link one.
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
        """Return the action that has iptables see a bridge. The host's own switch is left alone."""
        # [theirs stays] On a host that has never filtered, running connections would stall.
        off = (self.wanted.programs - bridge.programs) & self.host.programs_ever
        # [host first] The host's own traffic would meet iptables for the first time.
        if not self.is_our_bridge:
            off &= bridge.programs_ever
        if off and self.host.can_filter_bridges:
            return [Action(Verb.FILTER_BRIDGE, self.name, tuple(sorted(off)))]
        return []

    def _in_wiring(self) -> Difference | None:
        """A new bridge is made, hidden and filtered first. Each of those is a remedy of its own."""
        faults, remedy = self._wiring_faults()
        if not faults:
            return None
        bridge, advice = self.host.bridges.get(self.name), ""
        if not self.is_our_bridge and not (self.bridge and self.bridge.up):
            why = "is in bridge_mappings" if self.wanted.is_mapped else "had an address of the host"
            remedy, advice = [], f"it {why}, so it is yours to bring back"
        elif self.is_open:  # [as safe as before]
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
            remedy.append(Action(Verb.BRING_UP, self.name))
        # [theirs stays] A physical link that is down may be half way through a network restart.
        can_wire = self.parent and (self.parent.up or wanted.kind != "flat")
        if wanted.uplink and self.parent and can_wire and not self._why_uplink_is_theirs():
            if uplink is None:
                faults.append(f"{wanted.uplink} is gone")
                mtu = wanted.mtu and min(wanted.mtu, self._largest_mtu())
                segment = wanted.kind, wanted.mapping or wanted.parent, wanted.segmentation_id, mtu
                remedy.append(Action(Verb.MAKE_UPLINK, wanted.uplink, segment))
            elif self._master_of(uplink) != self.name:
                faults.append(f"{uplink.name} is off its bridge")
                remedy.append(Action(Verb.ATTACH, uplink.name, self.name))
            if uplink and not uplink.up and self.parent.up:
                faults.append(f"{uplink.name} is down")
                remedy.append(Action(Verb.BRING_UP, uplink.name))
        if self.orphans:
            faults.append(f"[{listing(self.orphans, 3)}] lost their bridge")
            remedy += [Action(Verb.ATTACH, tap, self.name) for tap in self.orphans]
        return faults, remedy

    def _wanted_hiding(self) -> Set[str]:
        """Return the settings that a new bridge must have before a guest goes onto it.

        A flat network's gets only the old one's, as Neutron may move an IPv6 address to it.
        """
        if self.is_our_bridge and self.wanted.kind != "flat":
            return HIDING.keys()
        return {setting for old in self.lost.values() for setting in old.hidden}

    def _why_unsafe(self, new: Bridge) -> str | None:
        """Say why the new bridge is less safe than the lost one, if it is. [as safe as before]"""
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
        # [theirs stays] A guest may be using a larger MTU that someone has given its path.
        may_lower = all(self.host.links[tap].mtu <= wanted.mtu for tap in self.taps)
        if uplink and self.parent and wanted.kind != "flat" and not self._why_uplink_is_theirs():
            # A VLAN device starts with its parent's MTU, and one that is too large does no harm.
            is_too_large = wanted.kind != "vlan" and uplink.mtu > mtu and may_lower
            if uplink.mtu < mtu or is_too_large:
                wrong.append(uplink)
        if bridge and self.is_our_bridge and (bridge.mtu < mtu or (bridge.mtu > mtu and may_lower)):
            wrong.append(bridge)
        subject = f"the MTU of {self.name}"
        if wrong:
            what = "; ".join(f"{link.name} has MTU {link.mtu} and not {mtu}" for link in wrong)
            remedy = [Action(Verb.SET_MTU, link.name, mtu) for link in wrong]
            if bridge in wrong and bridge and bridge.mtu < _LEAST_IPV6_MTU <= mtu:
                # Below that MTU the kernel drops `disable_ipv6`, so set it again.
                remedy.append(Action(Verb.HIDE_HOST, self.name, ("disable_ipv6",)))
            return Difference(subject, what, self.taps, remedy)
        if self.parent and mtu < wanted.mtu:
            name, needed = self.parent.name, self.parent.mtu + wanted.mtu - mtu
            what = f"the uplink {name} has MTU {self.parent.mtu}, and this network needs {needed}"
            advice = f"raise it, or lower the network's MTU from {wanted.mtu} to {mtu}"
            return Difference(subject, what, self.taps, (), advice)
        return None
