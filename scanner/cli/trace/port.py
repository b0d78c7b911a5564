"""The traced port, as the agent describes it. No I/O."""

from __future__ import annotations

import contextlib
import ipaddress
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Union

Network = Union[ipaddress.IPv4Network, ipaddress.IPv6Network]
_ROLES = {"i": "ingress", "o": "egress", "s": "address", "MAC": "mac", "ARP": "arp"}


class Port(NamedTuple):
    id: str
    tap: str
    network_id: str | None
    trouble: str | None  # what `status` says is wrong with it
    # The rest is from `status.rules.of_port`.
    groups: Sequence[str]
    rules: Sequence[Mapping[str, Any]]
    macs: Sequence[str]
    addresses: Sequence[str]
    chains: Mapping[str, str]
    chain_prefix: str | None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Port:
        guards = (row["guards"][name] for name in cls._fields[4:])
        network_id = row["network"] and row["network"]["network_id"]
        return cls(row["port_id"] or row["tap"], row["tap"], network_id, row["why"], *guards)

    def networks(self) -> list[Network]:
        found: list[Network] = []
        for address in self.addresses:
            with contextlib.suppress(ValueError):  # the API takes an IPv6 netmask too
                found.append(ipaddress.ip_network(address, strict=False))
        return found

    def has(self, address: str) -> bool:
        try:
            wanted = ipaddress.ip_address(address)
        except ValueError:  # a packet that is cut short has only its MACs
            return False
        return any(wanted in network for network in self.networks())

    def role_of(self, chain: str) -> tuple[str, str] | None:
        """If `chain` is any port's, return its role and the start of that port's id."""
        found = re.fullmatch(r"neutron(MAC|ARP)-tap(.+)", chain)
        if not found and self.chain_prefix:
            found = re.fullmatch(rf"{re.escape(self.chain_prefix)}([ios])([0-9a-f-]{{10}})", chain)
        return (_ROLES[found[1]], found[2]) if found else None
