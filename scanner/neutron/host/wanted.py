"""Reads what Neutron has decided out of its managers' memory."""

from __future__ import annotations

import collections
import ipaddress
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from scanner.core.ports import bridge_of, device_of
from scanner.netlink.queries import Tunnel
from scanner.neutron.common.interfaces import (
    BridgeManager,
    Details,
    Firewall,
    IptablesRule,
    IptablesTable,
    StockManager,
)
from scanner.neutron.firewall import ebtables, spelling
from scanner.neutron.firewall.answers import remote_of
from scanner.neutron.firewall.names import chains_of, programs_of
from scanner.neutron.host.kernel import Kernel
from scanner.neutron.host.state import Guests, Jumps, Network, Table
from scanner.neutron.pipeline.steps import Steps, segment_of

# Without its zones a connection is tracked in the wrong place, so those are restored first.
_TABLES = "raw", "filter", "nat", "mangle"
_MAC = re.compile(r"(?<=--mac-source )\S+")


# Neutron makes every rule anew in each update, and is slow to print one. So this is by its fields.
_Lines = dict[tuple[object, ...], tuple[str, str]]


class _ReadTable(NamedTuple):
    table: Table
    rules: list[IptablesRule]  # what it was read from
    chains: set[str]
    lines: _Lines


class Wanted:
    def __init__(
        self,
        manager: StockManager,
        steps: Steps,
        kernel: Kernel,
        bridge_manager: BridgeManager | None,
    ) -> None:
        self._manager = manager
        self._steps = steps
        self._kernel = kernel
        self._bridge_manager = bridge_manager
        self._iptables: dict[IptablesTable, _ReadTable] = {}
        self._spoofing: dict[str, tuple[Details, dict[str, list[str]]]] = {}
        self._tunnel: tuple[str, Tunnel] | None = None  # the config's, with its local address
        self._vlan_names: dict[tuple[str, int], str] = {}  # Neutron logs each shortening
        self._real_names: dict[str, str] = {}  # of the mappings' links, as of the last `networks`

    def networks(self, firewall: Firewall | None) -> list[Network]:
        """Return those with a wired port, unless that was taken back. [the server's word]

        Where two segments of one share a bridge, it has that of the port that was fetched last.
        """
        bridges = self._bridge_manager.bridge_mappings if self._bridge_manager else {}
        return self._grouped(firewall, lambda port: bridges.get(port["physical_network"]))

    def segments(self, firewall: Firewall | None) -> list[Network]:
        """Return the same, but with one for each segment."""
        return self._grouped(firewall, segment_of)

    def guests(self, firewall: Firewall | None, uplinks: Collection[str]) -> Guests:
        ports = firewall.filtered_ports if firewall else self._protected()
        taps = {tap: self._bridge(tap, port) for tap, port in ports.items() if "network_id" in port}
        others = [*firewall.unfiltered_ports, *firewall.trusted_ports] if firewall else []
        addresses = {tap: ports[tap].get("fixed_ips", ()) for tap in taps if firewall}
        return Guests(taps, others, uplinks, addresses)

    def iptables(self, firewall: Firewall, program: str) -> dict[str, Table]:
        manager = firewall.iptables
        if program not in programs_of(firewall) or not (firewall.ports or firewall.trusted_ports):
            return {}
        tables = manager.ipv4 if program == "iptables" else manager.ipv6
        owners = {
            f"{manager.wrap_name}-{chain}": tap
            for tap in (*firewall.ports, *firewall.trusted_ports)
            for chain in chains_of(tap)
        }
        return {n: self._table(tables[n])._replace(owners=owners) for n in _TABLES if n in tables}

    def ebtables(self, devices: Collection[str]) -> dict[str, Table]:
        """`devices` are those that exist."""
        protected, known = self._protected(), self._spoofing
        self._spoofing = {
            tap: known[tap]
            if tap in known and known[tap][0] is port
            else (port, ebtables.rules(port))
            for tap, port in protected.items()
        }
        chains, jumps = {}, []
        for tap, (_, rules) in self._spoofing.items():
            chains.update({chain: rules[chain] for chain in rules if chain != "PREROUTING"})
            jumps += [Jumps("PREROUTING", rules["PREROUTING"], tap)] if rules else []
        # Neutron neither sets nor clears the ARP chain of a port that may use any address.
        undecided = [tap for tap in devices if tap not in protected or self._spoofing[tap][1]]
        unknown = {prefix + tap for tap in undecided for prefix in ebtables.PREFIXES}
        owners = {prefix + tap: tap for tap in protected for prefix in ebtables.PREFIXES}
        table = Table(chains, jumps, ebtables.PREFIXES, unknown, owners)
        return {"nat": table} if protected else {}

    def _grouped(
        self, firewall: Firewall | None, part_of: Callable[[Details], object]
    ) -> list[Network]:
        self._real_names = {}
        ports: dict[object, dict[str, Details]] = collections.defaultdict(dict)
        for device, port in self._steps.ports.items():
            if port.is_plugged and not port.is_given_up:
                ports[port.details["network_id"], part_of(port.details)][device] = port.details
        return [self._network(taps, firewall) for taps in ports.values()]

    def _real_name(self, mapping: str | None) -> str | None:
        """A mapping may name an altname, and the kernel reports a link by its own name."""
        if mapping and mapping not in self._real_names:
            self._real_names[mapping] = self._kernel.queries.real_name(mapping)
        return mapping and self._real_names[mapping]

    def _protected(self) -> dict[str, Details]:
        return self._bridge_manager.protected.copy() if self._bridge_manager else {}

    def _bridge(self, tap: str, port: Details) -> str:
        known = self._steps.ports.get(tap)
        mappings = self._bridge_manager.bridge_mappings if self._bridge_manager else {}
        mapped = known and self._real_name(mappings.get(known.details["physical_network"]))
        return str(mapped or bridge_of(port["network_id"]))

    def _table(self, table: IptablesTable) -> Table:
        """It takes a tenth of a second at 200 ports, so it is kept until Neutron's changes."""
        known = self._iptables.get(table)
        if not (known and known.chains == table.chains and known.rules == table.rules):
            known = self._iptables[table] = _read_table(table, known.lines if known else {})
        elif known.rules and known.rules[-1] is not table.rules[-1]:
            known.rules[:] = table.rules  # equal ones are slow to compare, and the same are not
        return known.table

    def _network(self, ports: Mapping[str, Details], firewall: Firewall | None) -> Network:
        manager, details = self._bridge_manager, list(ports.values())[-1]  # the one fetched last
        kind, physical, number = segment_of(details)
        mapping = self._manager.interface_mappings.get(physical)
        network = Network(
            id=details["network_id"],
            kind=kind,
            segmentation_id=number,
            mtu=details.get("mtu"),
            bridge=None,
            is_mapped=False,
            uplink=None,
            parent=self._real_name(mapping),
            mapping=mapping,
            taps={device: port["admin_state_up"] for device, port in ports.items()},
        )
        if not manager:
            return network
        filtered = [tap for tap in ports if firewall and tap in firewall.filtered_ports]
        owner = self._steps.segment_owners.get(segment_of(details), network.id)
        network = network._replace(
            bridge=manager.get_bridge_name(network.id),
            filtered=filtered,
            misnamed=[tap for tap, port in ports.items() if tap != device_of(port["port_id"])],
            programs=frozenset(programs_of(firewall) if firewall and filtered else ()),
            has_segment=kind == "local" or owner == network.id,
        )
        if mapped := self._real_name(manager.bridge_mappings.get(physical)):
            return network._replace(bridge=mapped, is_mapped=True, parent=None)
        if kind == "vxlan":
            local_ip, tunnel = self._tunnel = self._tunnel or self._read_tunnel(manager)
            return network._replace(
                uplink=manager.get_vxlan_device_name(number),
                parent=manager.local_int,
                tunnel=tunnel,
                local_ip=local_ip,
            )
        if kind == "vlan" and mapping:
            if (vlan := (mapping, number)) not in self._vlan_names:
                self._vlan_names[vlan] = manager.get_subinterface_name(*vlan)
            return network._replace(uplink=self._vlan_names[vlan])
        return network._replace(uplink=network.parent)

    def _read_tunnel(self, manager: BridgeManager) -> tuple[str, Tunnel]:
        from oslo_config import cfg

        options, local_ip = cfg.CONF.VXLAN, str(ipaddress.ip_address(manager.local_ip))
        port = options.udp_dstport or self._kernel.number("/sys/module/vxlan/parameters/udp_port")
        answers_arp = bool(options.l2_population and options.arp_responder)
        return local_ip, Tunnel(local_ip if options.l2_population else None, port, answers_arp)


def sets(firewall: Firewall) -> dict[str, set[str]]:
    members = firewall.ipset.ipset_sets.items()
    return {name: set(map(spelling.member, addresses)) for name, addresses in members}


def set_users(firewall: Firewall) -> dict[str, list[str]]:
    """By ipset, return the taps whose rules use it."""
    by_group = {
        group: {
            firewall.ipset.get_name(remote, rule["ethertype"])
            for rule in rules
            if (remote := remote_of(rule))
        }
        for group, rules in firewall.sg_rules.items()
    }
    users = collections.defaultdict(list)
    for tap, port in firewall.filtered_ports.items():
        for name in {
            n for group in port.get("security_groups", ()) for n in by_group.get(group, ())
        }:
            users[name].append(tap)
    return users


def _read_table(table: IptablesTable, earlier: _Lines) -> _ReadTable:
    """Order the rules as Neutron does: those for the top first, and of two copies the last."""
    lines: _Lines = {}
    for each in sorted(table.rules, key=lambda rule: not rule.top):
        key = each.chain, each.wrap, each.rule, each.comment
        lines.pop(key, None)
        lines[key] = earlier.get(key) or _line(each)
    prefix = f"{table.wrap_name}-"
    shared: dict[str, list[str]] = collections.defaultdict(list)
    chains: dict[str, list[str]] = {prefix + name: [] for name in sorted(table.chains)}
    for chain, rule in reversed(dict.fromkeys(reversed(lines.values()))):
        (chains if chain in chains else shared)[chain].append(rule)
    jumps = [Jumps(chain, shared[chain]) for chain in sorted(shared, key=str.isupper)]
    return _ReadTable(Table(chains, jumps, (prefix,)), list(table.rules), set(table.chains), lines)


def _line(rule: IptablesRule) -> tuple[str, str]:
    """Return its chain and its text."""
    chain, _, text = str(rule)[len("-A ") :].partition(" ")
    if "--mac-source" in text:  # as the kernel prints it, so that it need not be parsed
        text = _MAC.sub(lambda mac: mac[0].lower(), text)
    return chain, text
