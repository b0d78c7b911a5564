"""Says what became of a packet, and why, in Neutron's words. No I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from scanner.cli.trace.journeys import Journey, Leg
from scanner.cli.trace.packets import Packet
from scanner.cli.trace.port import Port
from scanner.core.link import Link
from scanner.core.text import listing
from scanner.netlink.traces import Event, Place
from scanner.neutron.firewall import counters, spelling

PASSED, DROPPED = "passed", "dropped"
_DIRECTIONS = {"in": "ingress", "out": "egress"}
_NAT = re.compile(r"-j (DNAT|REDIRECT|NETMAP|SNAT|MASQUERADE)\b|\b([ds]nat|redirect|masquerade)\b")
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_LONGEST_RULE = 300
_SHORT_ID = 8
_VLAN_ROOM = 4  # bytes by which a bridge lets a frame exceed the MTU


class Fate(NamedTuple):
    verdict: str
    cause: str  # one word, for programs
    why: str
    place: Place | None = None  # that decided it


class Judge:
    """`rule` gives a rule's text, or None if it cannot be read. `links` are by ifindex."""

    def __init__(
        self, port: Port, rule: Callable[[Place], str | None], links: Mapping[int, Link]
    ) -> None:
        self._port = port
        self._rule = rule
        self._links = links

    def fate(self, journey: Journey) -> Fate:
        leg = self._deciding_leg(journey)
        first = journey.legs[0]
        steps = first.steps if leg is first else [*first.steps, *leg.steps]
        if drop := leg.drop():
            fate = self._dropped(journey.packet, drop, steps)
        elif self._has_arrived(journey, leg):
            fate = self._too_big(journey, leg) or self._passed(journey, leg, steps)
        else:
            fate = self._lost(journey, leg)
        return self._with_nat(fate, journey, leg, steps)

    def _deciding_leg(self, journey: Journey) -> Leg:
        """Of its copies, take the one for the tap, or else the one that came furthest.

        A guest's broadcast is meant for the network, so other guests' rules may well drop it.
        """

        def rank(leg: Leg) -> tuple[bool, ...]:
            name, has_passed = self._name(leg), bool(leg.end and not leg.drop())
            is_copy, is_dropped = bool(leg.goes_to), bool(leg.drop())
            if journey.way == "in":
                return name == self._port.tap, has_passed, is_copy, is_dropped
            return is_copy and not name.startswith("tap"), has_passed, is_copy, is_dropped

        return max(reversed(journey.legs), key=rank)

    def _has_arrived(self, journey: Journey, leg: Leg) -> bool:
        if journey.way == "in":
            return leg.end == "bridged" and self._name(leg) == self._port.tap
        # No chain of ours sees the host take what is not IP.
        is_taken = leg.hook == "input" and not (leg.packet.version or leg.packet.is_multicast)
        return bool(leg.end) or is_taken

    def _name(self, leg: Leg) -> str:
        link = self._links.get(leg.goes_to)
        return link.name if link else f"the link {leg.goes_to}"

    def _where(self, leg: Leg) -> str:
        if not leg.goes_to:
            return "to this host"
        if leg.end == "routed":
            return f"through this host's routes to {self._name(leg)}"
        return "to the guest" if self._name(leg) == self._port.tap else f"to {self._name(leg)}"

    def _dropped(self, packet: Packet, drop: Event, steps: Sequence[Event]) -> Fate:
        port, decisive = self._port, drop
        is_fallback = drop.place.chain == f"{port.chain_prefix}sg-fallback"
        if is_fallback and len(steps) > 1 and self._is_plain_drop(drop.place):
            decisive = steps[-2]  # the jump from a port's chain
        place = decisive.place
        if owner := port.role_of(place.chain):
            role, port_id = owner
            if cause := counters.cause(role, self._rule(place) or ""):
                if place.chain in port.chains.values():
                    return Fate(DROPPED, cause, self._own_drop(cause, packet), place)
                what = _OTHERS_DROPS.get(cause, "its anti-spoofing refuses it")
                return Fate(DROPPED, "peer", f"at the port {port_id} on this host: {what}", place)
        return Fate(DROPPED, "foreign", self._foreign(decisive), place)

    def _is_plain_drop(self, place: Place) -> bool:
        return spelling.options(self._rule(place) or "") == {"-j": "DROP"}

    def _own_drop(self, cause: str, packet: Packet) -> str:
        port = self._port
        if cause in ("ingress", "egress"):
            if not port.groups:
                return f"the port has no security group, so no {cause} rule admits it"
            groups = "group" if len(port.groups) == 1 else "groups"
            names = listing(group[:_SHORT_ID] for group in port.groups)
            return f"no {cause} rule of the {groups} {names} admits it"
        if cause == "invalid":
            return "it belongs to no connection that this host knows, and opens none"
        if cause == "server":
            return "anti-spoofing: a guest may not be a DHCP server or an IPv6 router"
        if cause == "mac":
            macs = listing(port.macs)
            return f"anti-spoofing: it is from {packet.source_mac}, and the port has only {macs}"
        if packet.source.startswith("fe80:"):
            return "anti-spoofing: a link-local address must be made from the port's MAC"
        if packet.source != packet.source_mac and port.has(packet.source):
            return f"anti-spoofing: the port may not use this address with {packet.source_mac}"
        return f"anti-spoofing: the port has only {listing(port.addresses) or 'its MAC'}"

    def _foreign(self, step: Event) -> str:
        family, table, chain, handle = step.place
        where = f"the chain {chain} of the table {family} {table}"
        if step.is_policy:
            return f"the policy of {where}, which is not Neutron's"
        if (text := self._rule(step.place)) is None:
            return f"the rule with the handle {handle} of {where}; it is gone or cannot be read"
        if len(text) > _LONGEST_RULE:
            text = f"{text[:_LONGEST_RULE]}..."
        return f"another program's rule, in {where}: {text}"

    def _too_big(self, journey: Journey, leg: Leg) -> Fate | None:
        """The bridge drops those after the last chain. TCP and UDP may yet be cut into segments."""
        link, packet = self._links.get(leg.goes_to), journey.packet
        if packet.may_be_split or packet.is_fragment or packet.protocol in ("tcp", "udp"):
            return None
        if not (link and leg.end == "bridged" and packet.length > link.mtu + _VLAN_ROOM):
            return None
        return Fate(DROPPED, "mtu", f"it is too big for {link.name}, whose MTU is {link.mtu}")

    def _passed(self, journey: Journey, leg: Leg, steps: Sequence[Event]) -> Fate:
        where, direction = self._where(leg), _DIRECTIONS[journey.way]
        chain = self._port.chains.get(direction)
        if not (chain and journey.packet.version):
            return Fate(PASSED, "unfiltered", where if chain else f"{where}; the port has no rules")
        if journey.legs[0].hook == "output":
            return Fate(PASSED, "unfiltered", f"{where}; no rule applies to what this host sends")
        leaving = ("return", "accept")
        own = [step for step in steps if step.place.chain == chain and step.verdict in leaving]
        if own and own[-1].place.handle:
            cause, what = self._admission(own[-1], direction)
            return Fate(PASSED, cause, f"{where}; {what}", own[-1].place)
        if leg.hook == "input":  # Neutron's jumps match only what is bridged
            return Fate(PASSED, "unfiltered", f"{where}; security groups do not apply to that")
        for step in steps:
            family, table, name, _ = step.place
            is_in_filter = family in ("ip", "ip6") and table == "filter" and not step.is_policy
            is_neutrons = name.startswith(self._port.chain_prefix or "")
            if is_in_filter and step.verdict == "accept" and not is_neutrons:
                why = f"{where}, past its security groups; admitted by {self._foreign(step)}"
                return Fate(PASSED, "hole", why, step.place)
        return Fate(PASSED, "hole", f"{where}, and its security groups have not judged it")

    def _admission(self, step: Event, direction: str) -> tuple[str, str]:
        text = self._rule(step.place) or ""
        options, family = spelling.options(text), "IPv4" if step.place.family == "ip" else "IPv6"
        if options == {"--state": "ESTABLISHED,RELATED", "-j": "RETURN"}:
            return "connection", "it belongs to a connection that was admitted"
        if _is_given_to_all(options, direction):
            return "basic", "Neutron admits this for every port"
        for rule in self._port.rules:
            is_its_kind = (rule["direction"], rule["ethertype"]) == (direction, family)
            if is_its_kind and any(spelling.is_same(text, each) for each in rule["iptables"]):
                if not rule["group"]:
                    return "basic", f'admitted by Neutron\'s own rule "{rule["text"]}"'
                group = rule["group"][:_SHORT_ID]
                return "rule", f'admitted by "{rule["text"]}" of the group {group}'
        return "hole", f"admitted by {self._foreign(step)}"

    def _lost(self, journey: Journey, leg: Leg) -> Fate:
        """No rule has dropped it, and it has not arrived."""
        last = leg.steps[-1] if leg.steps else None
        if last and last.verdict in ("queue", "stolen"):
            return Fate(DROPPED, "foreign", f"taken away by {self._foreign(last)}", last.place)
        if leg.end:
            return Fate(DROPPED, "astray", f"the bridge sent it {self._where(leg)}, not to the tap")
        if leg.hook == "input" and not leg.packet.is_multicast:
            return Fate(DROPPED, "astray", "it went to this host, which did not take or route it")
        if leg.hook == "input":
            return Fate(DROPPED, "astray", "the bridge has no other port that takes it")
        if leg.packet.is_fragment:
            return Fate(DROPPED, "kernel", "it is a fragment, and the others did not come")
        if leg.hook == "prerouting":
            return Fate(DROPPED, "kernel", "no rule dropped it, but the bridge sent it nowhere")
        return Fate(DROPPED, "kernel", f"no nft rule dropped it on its way {self._where(leg)}")

    def _with_nat(self, fate: Fate, journey: Journey, leg: Leg, steps: Sequence[Event]) -> Fate:
        """Only a connection's first packet passes the rule. The rest show it in their headers."""
        changes = list(_changes(journey.packet, leg.packet))
        if not changes and fate.cause != "kernel":
            return fate
        rules = (step for step in steps if step.verdict == "accept" and step.place.handle)
        rule = next((step for step in rules if self._is_nat(step.place)), None)
        if not (changes or rule):
            return fate
        what = " and ".join(changes) or "sent it elsewhere"
        by = self._foreign(rule) if rule else "a rule that its connection's first packet met"
        is_all = fate.cause in ("astray", "kernel")
        then = "" if is_all else f"; then it {_VERBS[fate.verdict]} {fate.why}"
        return Fate(fate.verdict, "nat", f"NAT has {what}, by {by}{then}", rule and rule.place)

    def _is_nat(self, place: Place) -> bool:
        if place.family == "bridge" or place.chain.startswith(self._port.chain_prefix or "\0"):
            return False
        return bool(_NAT.search(_QUOTED.sub("", self._rule(place) or "")))


_VERBS = {PASSED: "passed", DROPPED: "was dropped:"}
_OTHERS_DROPS = {
    "ingress": "none of its ingress rules admits it",
    "egress": "none of its egress rules admits it",
    "invalid": "it belongs to no connection that this host knows",
}


def _changes(first: Packet, last: Packet) -> Iterator[str]:
    if not first.version:
        return
    if first.source_port is None:  # a fragment of IPv6 shows no ports
        last = last._replace(source_port=None, destination_port=None)
    if last.destination_end() != first.destination_end():
        yield f"sent it to {last.destination_end()}"
    if last.source != first.source:
        yield f"given it the source {last.source}"


def _is_given_to_all(options: Mapping[str, str], direction: str) -> bool:
    """Tell whether it is one of the rules for DHCP and ICMPv6 that are in Neutron's code."""
    protocol, kind = options.get("-p"), options.get("--icmp-type")
    if options.get("-j") != "RETURN":
        return False
    if direction == "ingress":
        return protocol == "58" and kind in ("130", "135", "136")
    ports = options.get("--sport"), options.get("--dport")
    return protocol == "58" or (protocol == "17" and ports in (("68", "67"), ("546", "547")))
