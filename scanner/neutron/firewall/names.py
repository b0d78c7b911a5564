"""The firewall's programs and chains, by their names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from scanner.core.ports import DEVICE_PREFIX
from scanner.neutron.common.interfaces import Firewall

IPTABLES = "iptables", "ip6tables"
EBTABLES = "ebtables"
SHARED_CHAIN = "neutron-filter-top"  # all of Neutron's agents jump to it, and none owns it
# The kinds of a tap's iptables chains. The last is QoS's.
INGRESS, EGRESS, SPOOFING, _MARKS = "i", "o", "s", "qos-o"
_LONGEST_NAME = 11

Chains = Mapping[str, Sequence[str]]  # one table: the rules of each chain, without "-A CHAIN"


def chain_of(tap: str, kind: str) -> str:
    """Return the name of one of a tap's iptables chains, without the agent's prefix."""
    return (kind + tap[len(DEVICE_PREFIX) :])[:_LONGEST_NAME]


def chains_of(tap: str) -> list[str]:
    return [chain_of(tap, kind) for kind in (INGRESS, EGRESS, SPOOFING, _MARKS)]


def programs_of(firewall: Firewall) -> tuple[str, ...]:
    """Return those of `IPTABLES` that it uses."""
    return IPTABLES if firewall.iptables.use_ipv6 else IPTABLES[:1]


def chains_in_memory(firewall: Firewall) -> dict[str, Chains]:
    """By program, return the filter chains that Neutron wants, named without their prefix."""
    found: dict[str, Chains] = {}
    families = firewall.iptables.ipv4, firewall.iptables.ipv6
    for program, family in zip(programs_of(firewall), families):
        chains: dict[str, list[str]] = {}
        for rule in family["filter"].rules:
            chains.setdefault(rule.chain, []).append(rule.rule)
        found[program] = chains
    return found
