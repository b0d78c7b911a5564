"""Says what to try next, once for each cause that a trace has found. No I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from scanner.cli.trace import packets
from scanner.cli.trace.flows import Row
from scanner.cli.trace.port import Port

_ADDRESS = (
    "The guest sends from an address that the port does not have. Correct it in the guest, or "
    "allow it: openstack port set --allowed-address ip-address=ADDRESS {port}"
)
_BY_CAUSE = {
    "ingress": "If what comes in should pass, add a rule: "
    "openstack security group rule create --ingress {rule} {group}",
    "egress": "If what goes out should pass, add a rule: "
    "openstack security group rule create --egress {rule} {group}",
    "address": _ADDRESS,
    "arp": _ADDRESS,
    "mac": "The guest sends from a MAC that the port does not have. Correct it in the guest, or "
    "allow it: openstack port set --allowed-address ip-address=ADDRESS,mac-address=MAC {port}",
    "server": "A guest can serve DHCP or advertise routes only on a port without port security.",
    "invalid": "Packets of no known connection are usual after a migration. If they go on, see "
    "whether the two ways take different paths, or the table of connections is full.",
    "peer": "Another port on this host drops some packets. Trace that one to see its rules.",
    "foreign": "Another program's rule takes packets. Neutron and the agent leave it alone, so "
    "change it where it comes from. To see it: nft list ruleset",
    "nat": "Another program's NAT rule applies to guests' packets. Narrow it, for example to the "
    "host's own addresses. Connections keep their NAT until they end: conntrack -L --any-nat",
    "hole": "Some packets pass that no rule of Neutron's has admitted: l2-scanner status {port}",
    "astray": "See whether the links are up, and where the bridge has learnt the MAC: "
    "l2-scanner status {port}; bridge fdb show",
    "kernel": "The kernel drops some packets by itself. See dmesg for a full table, bridge link "
    "for a port that does not forward, and iptables-legacy-save for rules that no trace shows.",
    "mtu": "The sender's MTU is larger than the network's. Lower it there.",
}
_NO_DHCP = (
    "The guest's DHCP request leaves, and no server answers. See whether its subnet has DHCP, and "
    "whether the network's DHCP agent is alive: openstack network agent list --network NETWORK"
)
_NO_NEIGHBOUR = (
    "The guest asks for a neighbour that does not answer. See whether that address is in use, and "
    "trace its port on its own host. If no neighbour answers, check the tunnel or the VLAN."
)
_NO_GUEST = (
    "The guest is asked for its address, and does not answer. See on its console whether it runs, "
    "and has that address."
)
_NOTHING = (
    "No packet came to or from this port. Trace again while you try the connection. If there is "
    "still none, the packets do not reach this bridge: look at the sender's host, the router and "
    "the tunnel or the VLAN, and at the guest's console."
)
_ONLY_IN = "Packets reach the guest, and it sends none. See on its console whether it is up."


def after_trace(rows: Sequence[Row], port: Port, has_seen_any: bool) -> list[str]:
    if not rows:
        return [] if has_seen_any else [_NOTHING]
    lines = for_causes(rows, port)
    is_silent = all(row["way"] == "in" for row in rows)
    if is_silent and not lines and any(row["cause"] == "rule" for row in rows):
        lines.append(_ONLY_IN)
    return lines


def for_causes(rows: Sequence[Row], port: Port) -> list[str]:
    """Others' broadcasts are dropped all day, so a rule is suggested for the port's own flows."""
    lines: dict[str, str] = {}
    for row in rows:
        if row["cause"] == "unanswered":
            is_dhcp = row["kind"] == packets.DHCP_REQUEST
            if row["way"] == "out" or not is_dhcp:
                line = _NO_DHCP if is_dhcp else _NO_NEIGHBOUR if row["way"] == "out" else _NO_GUEST
                lines[line] = line
        elif (template := _BY_CAUSE.get(row["cause"])) and not _is_noise(row, port):
            group = port.groups[0] if len(port.groups) == 1 else "GROUP"
            line = template.format(port=port.id, group=group, rule=" ".join(_rule_for(row)))
            lines.setdefault(template, line)
    return list(lines.values())


def _is_noise(row: Row, port: Port) -> bool:
    return row["cause"] == "ingress" and bool(row["flow"]) and not port.has(row["destination"])


def _rule_for(row: Row) -> Iterator[str]:
    if not row["flow"]:  # a counter knows none
        yield "--protocol PROTOCOL --dst-port PORT --remote-ip CIDR"
        return
    peer = row["source" if row["way"] == "in" else "destination"]
    if ":" in peer:
        yield "--ethertype IPv6"
    yield f"--protocol {row['protocol'].removeprefix('protocol ').replace('icmpv6', 'ipv6-icmp')}"
    if row["destination_port"] is not None:
        yield f"--dst-port {row['destination_port']}"
    yield f"--remote-ip {peer}/{128 if ':' in peer else 32}"
