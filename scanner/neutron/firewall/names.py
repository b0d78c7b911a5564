"""What the firewall's programs and chains are called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from scanner.core.ports import DEVICE_PREFIX

IPTABLES = "iptables", "ip6tables"
EBTABLES = "ebtables"

Chains = Mapping[str, Sequence[str]]  # one table: the rules of each chain, without "-A CHAIN"


def short_id(tap: str) -> str:
    """Return the part of its port's id that the name of an iptables chain has room for."""
    return tap[len(DEVICE_PREFIX) :][:10]
