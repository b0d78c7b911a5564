"""Describes one port's path and what guards it, for people. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from scanner.core.text import listing
from scanner.neutron.common.interfaces import Details, Firewall, QosPolicy
from scanner.neutron.host.state import Network, Observed


def path(device: str, network: Network | None, host: Observed) -> list[dict[str, Any]]:
    """Return the links from a tap to the wire, as they should follow each other."""
    roles = [("tap", device)]
    if network:
        roles += [("bridge", network.bridge or ""), (network.kind, network.uplink or "")]
        if network.parent == network.uplink:
            roles.pop()
        roles.append(("uplink", network.parent or ""))
        if network.is_mapped and (bridge := host.bridges.get(network.bridge or "")):
            roles += [("uplink", name) for name in sorted(bridge.other_ports)]
    return [_hop(role, name, host) for role, name in roles if name]


def _hop(role: str, name: str, host: Observed) -> dict[str, Any]:
    link, tunnel = host.links.get(name), host.tunnels.get(name)
    state = "gone" if not link else "up" if link.up else "down"
    if link and link.up and role == "uplink" and not link.carrier:
        state = "no carrier"
    return {
        "role": role,
        "name": link.name if link else name,
        "state": state,
        "mtu": link and link.mtu,
        "master": link and host.names.get(link.master or 0),
        "tunnel": tunnel and {"local_ip": tunnel.local, "udp_port": tunnel.port},
    }


def filters(device: str, firewall: Firewall | None) -> str:
    if not firewall:
        return "none that we check: the agent has no iptables firewall"
    if port := firewall.filtered_ports.get(device):
        groups = port.get("security_groups") or ()
        count = sum(len(firewall.sg_rules.get(group, ())) for group in groups)
        return f"{count} rules of the groups [{listing(groups)}]"
    if device in firewall.unfiltered_ports:
        return "none: port security is off"
    return "none: it is trusted" if device in firewall.trusted_ports else "not set yet"


def anti_spoofing(details: Details | None) -> str:
    """`details` are those from which it was set."""
    if details is None:
        return "none"
    if not details.get("port_security_enabled", True):
        return "none: port security is off"
    if details["device_owner"].startswith("network:"):
        return "none: it is trusted"
    pairs = details.get("allowed_address_pairs") or []
    macs = {details["mac_address"], *(pair["mac_address"] for pair in pairs)}
    addresses = {each["ip_address"] for each in (*details.get("fixed_ips", ()), *pairs)}
    return f"only from [{listing(macs)}] and [{listing(addresses)}]"


def limits(policy: QosPolicy | None) -> str:
    return f"{', '.join(_rules(policy)) or 'no rules'} (policy {policy.id})" if policy else "none"


def _rules(policy: QosPolicy) -> Iterator[str]:
    for rule in policy.rules:
        if rule.rule_type == "bandwidth_limit":
            yield f"{rule.direction} {rule.max_kbps} kbit/s"
        else:
            yield f"DSCP {rule.dscp_mark}" if rule.rule_type == "dscp_marking" else rule.rule_type
