"""Says what to try next, once for each cause that a trace has found. No I/O."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator, Sequence

from scanner.cli.trace import packets
from scanner.cli.trace.flows import Row
from scanner.cli.trace.port import Port

_ADDRESS = (
    "The guest sends from an address that the port does not have. Correct it in the guest. Only if "
    "the address is meant for this guest: openstack port set --allowed-address "
    "ip-address={address} {port}"
)
_BY_CAUSE = {
    "ingress": "If what comes in should pass for the whole group, add a rule: "
    "openstack security group rule create --ingress {rule} {group}",
    "egress": "If what goes out should pass for the whole group, add a rule: "
    "openstack security group rule create --egress {rule} {group}",
    "address": _ADDRESS,
    "arp": _ADDRESS,
    "mac": "The guest sends from a MAC that the port does not have. Correct it in the guest. Only "
    "if the MAC is meant for this guest: openstack port set --allowed-address "
    "ip-address={address},mac-address=MAC {port}",
    "server": "A guest can serve DHCP or advertise routes only on a port without port security.",
    "invalid": "Packets of no known connection are usual after a migration. If they go on, see "
    "whether the two ways take different paths, or the table of connections is full.",
    "peer": "Another port on this host drops some packets. Trace that one to see its rules.",
    "foreign": "Another program's rule drops packets. Neutron and the agent leave it alone. "
    "Unless the block is meant, change it in the program or the script that wrote it.",
    "nat": "Another program's NAT rule applies to guests' packets. Unless that is meant, delete "
    "or narrow it. Connections keep their NAT until they end; to see them: conntrack -L --any-nat",
    "hole": "Some packets pass that no rule of Neutron's has admitted: l2-scanner status {port}",
    "astray": "See whether the links are up, and where the bridge has learnt the MAC: "
    "l2-scanner status {port}; bridge fdb show",
    "kernel": "The kernel drops some packets by itself. See dmesg for a full table, bridge link "
    "for a port that does not forward, and iptables-legacy-save for rules that no trace shows.",
    "mtu": "The sender's MTU is larger than the network's. Lower it there.",
}
_NO_DHCP = (
    "The guest's DHCP request leaves, and no server answers. See whether its subnet has DHCP, "
    "whether the tunnel or the VLAN works, and whether the network's DHCP agent is alive: "
    "openstack network agent list --network {network}"
)
_NO_NEIGHBOUR = (
    "The guest asks for a neighbour that does not answer. See whether that address is in use, and "
    "trace its port on its own host. If no neighbour answers, check the tunnel or the VLAN."
)
_NO_GUEST = (
    "The guest is asked for its address, and does not answer. See on its console whether it runs, "
    "and has that address."
)
_NO_SERVICE = (
    "A connection reaches the guest, and the guest does not answer. See to its service, its own "
    "firewall and its routes."
)
_NO_PEER = (
    "The guest's connection passes this host, and gets no answer. Look at the router, and trace "
    "the other end's port on its own host."
)
_NOTHING = (
    "No packet came from this port, and none for its addresses. Trace again while you try the "
    "connection. If there is still none, the packets do not reach this bridge: look at the "
    "sender's host, the router and the tunnel or the VLAN, and at the guest's console."
)
_ONLY_IN = "Packets reach the guest, and it sends none. See on its console whether it is up."


def after_trace(rows: Sequence[Row], port: Port, is_complete: bool) -> list[str]:
    """`is_complete` says that no packet has escaped the trace."""
    lines = for_causes(rows, port)
    if lines or any(row["way"] == "out" for row in rows):
        return lines
    if any(row["cause"] == "rule" for row in rows):
        return [_ONLY_IN]
    return [_NOTHING] if is_complete and all(_is_noise(row, port) for row in rows) else []


def for_causes(rows: Sequence[Row], port: Port) -> list[str]:
    lines: dict[str, str] = {}
    for row in rows:
        if (template := _template(row)) and not _is_noise(row, port):
            names = {"port": port.id, "network": port.network_id or "NETWORK"}
            names["group"] = port.groups[0] if len(port.groups) == 1 else "GROUP"
            names["address"] = row["source"] if _is_from_an_address(row) else "ADDRESS"
            lines.setdefault(template, template.format(**names, rule=" ".join(_rule_for(row))))
    if _NO_DHCP in lines or _ADDRESS in lines:  # which says why it does not answer
        lines.pop(_NO_GUEST, None)
    return list(lines.values())


def _template(row: Row) -> str | None:
    if row["cause"] != "unanswered":
        return _BY_CAUSE.get(row["cause"])
    if row["kind"] == packets.DHCP_REQUEST:
        return _NO_DHCP if row["way"] == "out" else None
    if row["protocol"] == "tcp":
        return _NO_PEER if row["way"] == "out" else _NO_SERVICE
    return _NO_NEIGHBOUR if row["way"] == "out" else _NO_GUEST


def _is_from_an_address(row: Row) -> bool:
    """A counter knows none, and a frame that is not IP or ARP is shown by its MACs."""
    try:
        return not ipaddress.ip_address(row.get("source") or "").is_unspecified
    except ValueError:
        return False


def _is_noise(row: Row, port: Port) -> bool:
    """Others' broadcasts are dropped all day. Those of VRRP are often missed, though."""
    if row["cause"] != "ingress" or not row["flow"] or row["protocol"] == "vrrp":
        return False
    return not port.has(row["destination"])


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
