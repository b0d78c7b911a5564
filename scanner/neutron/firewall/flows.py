"""Cuts the connections that no rule allows, where Neutron would not know to.

It judges each connection's first packet by the rules that Neutron has made for the port. On any
doubt a connection lives on. The table can be huge, so a root process of its own goes through it.
"""

from __future__ import annotations

import contextlib
import ipaddress
import logging
import socket
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from scanner.core.text import describe
from scanner.netlink.netfilter import Connections, Flow
from scanner.netlink.routing import Routing
from scanner.neutron.common import root
from scanner.neutron.common.interfaces import Firewall
from scanner.neutron.firewall import spelling
from scanner.neutron.firewall.filters import Doubt
from scanner.neutron.firewall.names import IPTABLES, short_id
from scanner.neutron.host.state import Table

LOG = logging.getLogger(__name__)


class Guest(NamedTuple):
    """It goes to the root process as JSON."""

    zone: int
    addresses: Sequence[str]
    pairs: Sequence[str]
    # By program, its ingress and its egress chain. None for a port whose connections all stay.
    rules: Mapping[str, Sequence[Sequence[str]]] | None
    has_lost_a_rule: bool = False
    was_open: bool = False
    is_beside_unfiltered: bool = False  # as a router's port, through which any address may pass


class Judge:
    """No I/O."""

    def __init__(
        self, guests: Iterable[Guest], sets: Mapping[str, Iterable[str]], hosts: Iterable[str]
    ) -> None:
        self._sets = {name: _Addresses(members) for name, members in sets.items()}
        self._hosts = _Addresses(hosts)
        self._fixed: dict[tuple[int, bytes], Guest] = {}
        self._pairs: dict[int, list[tuple[_Addresses, Guest]]] = {}
        self._networks: dict[str, _Addresses] = {}
        for guest in guests:
            self._fixed.update({(guest.zone, a): guest for a in _Addresses(guest.addresses).single})
            if guest.pairs:
                self._pairs.setdefault(guest.zone, []).append((_Addresses(guest.pairs), guest))

    def is_forbidden(self, flow: Flow) -> bool:
        # The host's own address can be on a flat network's bridge, and so in that one's zone.
        if flow.source in self._hosts or flow.destination in self._hosts:
            return False
        ends = (flow.destination, flow.source), (flow.source, flow.destination)
        for direction, (address, other) in enumerate(ends):
            claims = self._claims(flow.zone, address, other)
            is_allowed = any(self._allows(guest, direction, flow) for guest, _ in claims)
            if any(is_sure for _, is_sure in claims) and not is_allowed:
                return True
        return False

    def _claims(self, zone: int, address: bytes, other: bytes) -> list[tuple[Guest, bool]]:
        """Return the ports that may be at one end, and whether each is likely enough for a cut.

        An address pair may be in use on another host, as a standby's is. The connection is then
        in this host's table only if it has passed some other port here.
        """
        owner = self._fixed.get((zone, address))
        claims = [(owner, True)] if owner else []
        for pairs, guest in self._pairs.get(zone, ()):
            may_be_anothers = (zone, other) in self._fixed or guest.is_beside_unfiltered
            if address in pairs.single:
                claims.append((guest, guest.has_lost_a_rule or not may_be_anothers))
            elif address in pairs and not owner:
                claims.append((guest, not may_be_anothers and other not in pairs))
        return claims

    def _allows(self, guest: Guest, direction: int, flow: Flow) -> bool:
        program = IPTABLES[len(flow.source) != 4]
        if not guest.rules or program not in guest.rules:
            return True
        for rule in map(spelling.options, guest.rules[program][direction]):
            verdict = rule.get("-j", "")
            is_last_word = verdict in ("RETURN", "DROP") or verdict.endswith("-sg-fallback")
            if is_last_word and "--state" not in rule:
                tests = [self._test(flag, value, flow) for flag, value in rule.items()]
                if False not in tests:
                    return verdict == "RETURN" or None in tests
        return True

    def _test(self, flag: str, value: str, flow: Flow) -> bool | None:
        """Return None if it cannot be told."""
        if flag == "-j":
            return True
        if flag in ("-s", "-d"):
            network = self._networks.get(value) or self._networks.setdefault(
                value, _Addresses([value])
            )
            return (flow.source if flag == "-s" else flow.destination) in network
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
    def __init__(self, texts: Iterable[str]) -> None:
        networks = [ipaddress.ip_network(text, strict=False) for text in texts]
        self.single = {n.network_address.packed for n in networks if n.num_addresses == 1}
        self._ranges = [
            (n.network_address.packed, n.broadcast_address.packed)
            for n in networks
            if n.num_addresses > 1
        ]

    def __contains__(self, address: bytes) -> bool:
        return address in self.single or any(
            len(low) == len(address) and low <= address <= high for low, high in self._ranges
        )


def guests(
    firewall: Firewall,
    tables: Callable[[str], Mapping[str, Table]],
    doubts: Mapping[Doubt, Collection[str]],
    networks: Mapping[str, str],
) -> list[Guest]:
    """Return the firewall's ports, with the rules of those in doubt. `networks` is by tap."""
    taps = {tap for each in doubts.values() for tap in each}
    with_unfiltered = {networks[tap] for tap in networks if tap not in firewall.filtered_ports}
    filters = {p: found["filter"] for p in IPTABLES if (found := tables(p))}
    found_guests = []
    for tap, port in firewall.ports.items():
        if zone := firewall.ipconntrack.get_device_zone(port, create=False):
            own_id, rules = short_id(tap), None
            if tap in taps and tap in firewall.filtered_ports:
                rules = {
                    program: [table.chains.get(table.prefixes[0] + c + own_id, []) for c in "io"]
                    for program, table in filters.items()
                }
            pairs = [pair["ip_address"] for pair in port.get("allowed_address_pairs") or ()]
            guest = Guest(
                *(zone, port.get("fixed_ips", []), pairs, rules),
                has_lost_a_rule=tap in doubts.get(Doubt.REVOCATION, ()),
                was_open=tap in doubts.get(Doubt.HOLE, ()),
                is_beside_unfiltered=networks.get(tap) in with_unfiltered,
            )
            found_guests.append(guest)
    return found_guests


def cut_forbidden(ports: Iterable[Sequence[Any]], sets: Mapping[str, list[str]]) -> int:
    """Runs as root. Return how many were cut."""
    with contextlib.closing(Routing()) as routing:
        hosts = [use.address for use in routing.addresses() if use.address]
    all_guests = [Guest(*port) for port in ports]
    judge, count = Judge(all_guests, sets, hosts), 0
    open_zones = {guest.zone for guest in all_guests if guest.was_open}
    with contextlib.closing(Connections()) as connections:
        for flow, key in connections.in_zones():
            if judge.is_forbidden(flow):
                connections.delete(key)
                count += 1
            elif flow.zone in open_zones and flow.protocol == socket.IPPROTO_TCP:
                connections.ignore_window(key)  # or the filters would take its packets for invalid
    return count


class Cutter:
    """Runs `cut_forbidden` beside the loop, one at a time."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.is_busy = False
        self._wake = wake

    def start(self, ports: list[Guest], sets: Mapping[str, list[str]]) -> None:
        def cut() -> None:
            try:
                if count := root.call(cut_forbidden, ports, sets):
                    LOG.warning("Cut %d connections that no rule allows", count)
            except Exception as error:
                LOG.warning("Cannot cut the connections that no rule allows: %s", describe(error))
            finally:
                self.is_busy = False
                self._wake()

        self.is_busy = True
        try:
            threading.Thread(target=cut, name="l2-scanner-flows", daemon=True).start()
        except RuntimeError:  # the process may have no more threads
            cut()
