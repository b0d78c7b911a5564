"""Tells whether a connection's first packet would certainly be dropped if it came now. No I/O.

The kernel does not remember by which ports of the bridge a connection came and went. So each way
that it could have taken is tried, and it is forbidden only if none lets it through.
[only if certain]

- It came from a port that may use its source address. Any address may come from an uplink, or from
  a port without filters.
- It went to the port that has its destination as a fixed address. If none has, it went to a port
  that may use that address, or to the host.
"""

from __future__ import annotations

import collections
import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from scanner.netlink.connections import Flow
from scanner.neutron.firewall.names import EGRESS, INGRESS, IPTABLES, SPOOFING
from scanner.neutron.firewall.spelling import Masked, masked, options

_MULTICAST = [masked(each) for each in ("224.0.0.0/3", "ff00::/8")]  # with IPv4's broadcast
_LINK_LOCAL = masked("fe80::/10")


class Port(NamedTuple):
    """A port of the bridge that is up. It goes to a root process as JSON."""

    name: str
    fixed_ips: Sequence[str] = ()
    # By program and kind of chain. None for a port that passes anything.
    rules: Mapping[str, Mapping[str, Sequence[str]]] | None = None
    is_reviewed: bool = False  # only the connections of such a port are judged
    has_hole: bool = False  # so its rules may not be in force


class Verdict(NamedTuple):
    tap: str  # whose rules forbid the connection
    is_certain: bool  # no other way through the bridge lets it pass


class Judge:
    """For one bridge."""

    def __init__(
        self, ports: Iterable[Port], sets: Mapping[str, Iterable[str]], is_routed: bool
    ) -> None:
        """`is_routed` tells that the host routes for this bridge, which skips all filters."""
        self._sets = {name: _Addresses(map(masked, members)) for name, members in sets.items()}
        self._is_routed = is_routed
        self._owners: dict[bytes, Port] = {}
        # The ports whose anti-spoofing names an address, alone or in a range.
        self._by_address: dict[bytes, list[Port]] = collections.defaultdict(list)
        self._by_range: list[tuple[Masked, Port]] = []
        self._with_any_address: dict[str, list[Port]] = {program: [] for program in IPTABLES}
        for port in ports:
            self._owners.update({ipaddress.ip_address(ip).packed: port for ip in port.fixed_ips})
            for program in IPTABLES:
                self._note_addresses(port, program)

    def verdict(self, flow: Flow) -> Verdict | None:
        """Return None if no port under review may have forbidden it."""
        if any(group.holds(flow.destination) for group in _MULTICAST):
            return None  # it gets no answer, so each of its packets meets the rules anew
        if not (suspect := self._suspect(flow)):
            return None
        return Verdict(suspect.name, is_certain=not self._has_a_way(flow))

    def _suspect(self, flow: Flow) -> Port | None:
        """Return a port under review that may be at one end, and whose rules forbid it there."""
        owner = self._owners.get(flow.destination)
        for port in [owner] if owner else self._naming(flow.destination):
            if port.is_reviewed and not self._allows(port, INGRESS, flow):
                is_its_own = self._owners.get(flow.source) is port  # and not to one of its ranges
                if not is_its_own:
                    return port
        for port in self._naming(flow.source):
            if port.is_reviewed and port is not owner and not self._allows(port, EGRESS, flow):
                return port
        return None

    def _has_a_way(self, flow: Flow) -> bool:
        owner = self._owners.get(flow.destination)
        if not owner and (self._is_routed or _LINK_LOCAL.holds(flow.destination)):
            return True  # to the host
        ins = self._passing(self._using(flow.source), EGRESS, flow)
        outs = self._passing([owner] if owner else self._using(flow.destination), INGRESS, flow)
        # A bridge sends no frame back out of the port by which it came.
        return bool(ins and outs and len(ins | outs) > 1)

    def _passing(self, ports: Iterable[Port], chain: str, flow: Flow) -> set[str]:
        return {port.name for port in ports if port.has_hole or self._allows(port, chain, flow)}

    def _naming(self, address: bytes) -> list[Port]:
        in_ranges = [port for addresses, port in self._by_range if addresses.holds(address)]
        return self._by_address.get(address, []) + in_ranges

    def _using(self, address: bytes) -> list[Port]:
        return self._naming(address) + self._with_any_address[_program(address)]

    def _note_addresses(self, port: Port, program: str) -> None:
        chain = [options(rule) for rule in _chain(port, program, SPOOFING)]
        allowed = [rule.get("-s") for rule in chain if rule["-j"] == "RETURN"]
        # Neutron makes no such chain for an IP version of which the port has no address.
        if port.has_hole or not chain or None in allowed:
            self._with_any_address[program].append(port)
        everything = "0.0.0.0/0" if program == IPTABLES[0] else "::/0"
        for addresses in (masked(each or everything) for each in allowed):
            if single := addresses.single:
                self._by_address[single].append(port)
            else:
                self._by_range.append((addresses, port))

    def _allows(self, port: Port, chain: str, flow: Flow) -> bool:
        """Tell whether the first packet may pass one chain. A rule that we cannot read may."""
        for rule in map(options, _chain(port, _program(flow.source), chain)):
            target = rule.get("-j", "")
            decides = target in ("RETURN", "DROP") or target.endswith("-sg-fallback")
            if decides and "--state" not in rule:  # a first packet is NEW
                tests = [self._test(flag, value, flow) for flag, value in rule.items()]
                if False not in tests:
                    return target == "RETURN" or None in tests
        return True

    def _test(self, flag: str, value: str, flow: Flow) -> bool | None:
        """Tell whether one option of a rule matches, or return None if that cannot be told."""
        if flag == "-j":
            return True
        if flag in ("-s", "-d"):
            return masked(value).holds(flow.source if flag == "-s" else flow.destination)
        if flag == "-p" and value.isdigit():
            return flow.protocol == int(value)
        port = {"--sport": flow.source_port, "--dport": flow.destination_port}.get(flag)
        if port is not None:
            low, _, high = value.partition(":")
            return int(low) <= port <= int(high or low)
        if flag == "--icmp-type" and flow.icmp_type is not None:
            return value in ("any", str(flow.icmp_type), f"{flow.icmp_type}/{flow.icmp_code}")
        name, _, end = value.partition(" ")
        if flag == "--match-set" and name in self._sets:
            return (flow.source if end == "src" else flow.destination) in self._sets[name]
        return None


class _Addresses:
    """Most members of a group are single addresses, which need no search."""

    def __init__(self, members: Iterable[Masked]) -> None:
        self._singles: set[bytes] = set()
        self._ranges: list[Masked] = []
        for member in members:
            if single := member.single:
                self._singles.add(single)
            else:
                self._ranges.append(member)

    def __contains__(self, address: bytes) -> bool:
        return address in self._singles or any(each.holds(address) for each in self._ranges)


def _chain(port: Port, program: str, kind: str) -> Sequence[str]:
    return (port.rules or {}).get(program, {}).get(kind, ())


def _program(address: bytes) -> str:
    return IPTABLES[0] if len(address) == 4 else IPTABLES[1]
